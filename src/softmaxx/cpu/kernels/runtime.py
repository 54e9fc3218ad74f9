"""The way in from Python: finds the arrays' data and a workspace, and runs a plan's tiles."""

import contextlib
from typing import Any, NamedTuple

from softmaxx.cpu.codegen import loops, simd
from softmaxx.cpu.codegen.bridge import compiled
from softmaxx.cpu.codegen.memory import (
    Record,
    atomic_load,
    atomic_swap,
    call_c,
    compare_and_swap,
    load,
    on_stack,
    store,
)
from softmaxx.cpu.codegen.simd import Int
from softmaxx.cpu.kernels.pool import EXPORTS, Loop, hire, new_workspace, parallel_for, store_word
from softmaxx.cpu.records import LINE_BYTES, MAX_OPERANDS, WORD, Plan, Pool


class Call(NamedTuple):
    """A call from Python. The operands' addresses follow."""

    plan: int
    pool: int
    shared: int  # what a kernel's prologue leaves for its tiles
    lacks_memory: int


def _data_of_array(array: Int) -> Int:
    """An array's first field, after the object header, points to its data."""
    return load(array + object.__basicsize__)


def _data_of(pool: Record, arguments: Int, position: Int) -> Int:
    """An operand is an array; or a float, whose first field is its value; or an int, which is an address."""
    operand = load(arguments + WORD * position)
    kind = load(operand + object.__basicsize__ - WORD)
    return simd.choose(
        kind != pool.int_type,
        lambda: simd.where(kind == pool.float_type, operand + object.__basicsize__, _data_of_array(operand)),
        lambda: call_c(pool.address_from_int, operand),
    )


@compiled
def _lease_workspace(pool: Record, first_link: Int) -> Int:
    """A lease is the line before a workspace: a word that says it is in use, and the address of the next.

    The list grows to the most calls that ever ran at once. Returns 0 if memory runs out.
    """
    lease = atomic_load(first_link)
    while lease:
        if compare_and_swap(lease, 0, 1):
            return lease
        lease = atomic_load(lease + WORD)
    workspace = new_workspace(pool)
    if not workspace:
        return 0
    lease = workspace - LINE_BYTES
    store_word(lease, 1)
    atomic_swap(lease + WORD, atomic_swap(first_link, lease))
    return lease


def allocate(call, size):
    block = call_c(Record(Pool, call.pool).allocate, size + LINE_BYTES + WORD)
    aligned = simd.where(block == 0, 0, (block + LINE_BYTES + WORD - 1) & -LINE_BYTES)
    simd.choose(block != 0, lambda: store(aligned - WORD, block), lambda: call.set(lacks_memory=1))
    return aligned


def free(call, address):
    call_c(Record(Pool, call.pool).free, load(address - WORD))


@contextlib.contextmanager
def allocated(call, size):
    address = allocate(call, size)
    with simd.when(address != 0):
        yield address
        free(call, address)


def new_call(plan: Int, pool: Record) -> Record:
    call = Record(Call, on_stack(len(Call._fields) + MAX_OPERANDS))
    call.set(plan=plan, pool=pool.address, lacks_memory=0)
    return call


def run_plan(call: Record) -> None:
    """Needs no GIL."""
    pool, plan = Record(Pool, call.pool), Record(Plan, call.plan)
    lease = _lease_workspace(pool, pool.address_of("workspaces"))
    call.set(lacks_memory=lease == 0)
    with simd.when(lease != 0):
        tiles = Loop(
            plan.run_tile,
            plan.close,
            call.address,
            plan.tiles,
            plan.tile_threads,
            plan.batch,
            plan.flushes_subnormals,
            plan.team,
        )
        workspace = lease + LINE_BYTES
        with simd.when(plan.prologue != 0):
            call_c(plan.prologue, call.address, workspace)
        parallel_for(pool, workspace, tiles)
        with simd.when(plan.epilogue != 0):
            call_c(plan.epilogue, call.address, workspace)
        atomic_swap(lease, 0)


def _launch(pool_array: Int, arguments: Int, count: Int) -> Int:
    """A CPython fast-call function of a plan and its operands."""
    pool, plan = Record(Pool, _data_of_array(pool_array)), Record(Plan, _data_of_array(load(arguments)))
    call, keeps_gil = new_call(plan.address, pool), plan.releases_gil == 0
    loops.for_each(count - 1, lambda position: store(call.after(position), _data_of(pool, arguments, position + 1)))
    hire(pool, simd.maximum(plan.tile_threads, plan.block_threads), plan.team)
    thread_state = simd.choose(keeps_gil, lambda: simd.constant(0), lambda: call_c(pool.release_gil))
    run_plan(call)
    with simd.when(~keeps_gil):
        call_c(pool.acquire_gil, thread_state)
    return simd.choose(
        call.lacks_memory == 0, lambda: call_c(pool.new_reference, pool.none), lambda: call_c(pool.raise_no_memory)
    )


def exports(variant: None) -> dict[str, Any]:
    return {"launch": _launch, **EXPORTS}
