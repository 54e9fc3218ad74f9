"""The machine-code side of the thread pool: the entry from Python, and a parallel loop.

The caller works too. Each member has its own share of the indices, so that repeated calls find their data in
the same cache, and then helps with the others'. A worker that is slow to wake is simply not waited for.
"""

from typing import Any, NamedTuple

from softmaxx.cpu.codegen import simd
from softmaxx.cpu.codegen.bridge import compiled, traced
from softmaxx.cpu.codegen.memory import (
    Record,
    atomic_add,
    atomic_load,
    atomic_swap,
    call_c,
    compare_and_swap,
    load,
    on_stack,
    store,
)
from softmaxx.cpu.codegen.simd import Int
from softmaxx.cpu.records import MAILBOX_BYTES, MAX_OPERANDS, WORD, Mailbox, Plan, Pool

IDLE, ASLEEP, RUNNING, DISMISSED = range(4)  # any other state is the address of a loop on offer
SPINS = 4000  # about 0.1 ms: bridges the gap between calls in a loop, and wastes little otherwise
FOREVER, NAP_MICROSECONDS = -1, 50

pause, store_word = traced(simd.pause), traced(store)


class Loop(NamedTuple):
    body: int  # body(context, index, workspace)
    close: int  # close(workspace), which each member calls last; 0 for none
    context: int
    indices: int
    members: int
    flushes_subnormals: int


class Call(NamedTuple):
    """A call from Python. The operands' addresses follow."""

    plan: int
    pool: int


def parallel_for(pool: Record, workspace: Int, loop: Loop) -> None:
    record = Record(Loop, on_stack(len(loop)))
    record.set(**loop._asdict())
    call_c(pool.parallel_for, pool.address, record.address, workspace)


@traced
def _mailbox(pool: Record, member: Int) -> Record:
    return Record(Mailbox, pool.address + member * MAILBOX_BYTES)


@traced
def _next_index(pool: Record, member: Int) -> Int:
    """The address of a member's counter. Mailbox 0 is the pool's head, so the caller's is its last word."""
    own = _mailbox(pool, member).address_of("next_index")
    return simd.where(member == 0, pool.address + MAILBOX_BYTES - WORD, own)


@traced
def _loop_at(address: Int) -> Record:
    return Record(Loop, address)


@traced
def _set_members(loop: Record, members: Int) -> None:
    loop.set(members=members)


@traced
def _in_float_mode(loop: Record, run: Any, *arguments: Any) -> None:
    with simd.float_mode(loop.flushes_subnormals):
        run(loop, *arguments)


@compiled
def _run_alone(loop: Record, workspace: Int) -> None:
    for index in range(loop.indices):
        call_c(loop.body, loop.context, index, workspace)
    if loop.close:
        call_c(loop.close, workspace)


@compiled
def _run_shares(loop: Record, workspace: Int, pool: Record, member: Int) -> None:
    members = loop.members
    for turn in range(members):
        owner = (member + turn) % members
        counter, stop = _next_index(pool, owner), loop.indices * (owner + 1) // members
        while atomic_load(counter) < stop:
            index = atomic_add(counter, 1)
            if index < stop:
                call_c(loop.body, loop.context, index, workspace)
    if loop.close:
        call_c(loop.close, workspace)


@compiled
def _post(pool: Record, member: Int, state: Int) -> None:
    mailbox = _mailbox(pool, member)
    if atomic_swap(mailbox.address, state) == ASLEEP:
        call_c(pool.release_lock, mailbox.lock)


@compiled
def _wait(pool: Record, spins: Int) -> Int:
    """Spin at first, then nap: what we wait for may need this very core."""
    if spins < SPINS:
        pause()
    else:
        call_c(pool.acquire_lock, pool.held_lock, NAP_MICROSECONDS, 0)
    return spins + 1


@compiled
def _parallel_for(pool: Record, loop: Record, workspace: Int) -> None:
    if loop.members == 1 or not compare_and_swap(pool.address, 0, 1):  # busy with another thread's call
        _in_float_mode(loop, _run_alone, workspace)
        return
    members = loop.members if loop.members <= pool.workers else pool.workers + 1
    _set_members(loop, members)
    for member in range(members):
        store_word(_next_index(pool, member), loop.indices * member // members)
    for member in range(1, members):
        _post(pool, member, loop.address)
    _in_float_mode(loop, _run_shares, workspace, pool, 0)
    for member in range(1, members):
        state, spins = _mailbox(pool, member).address, 0
        if not compare_and_swap(state, loop.address, IDLE):
            while atomic_load(state) == RUNNING:
                spins = _wait(pool, spins)
    atomic_swap(pool.address, 0)


@compiled
def _serve(pool: Record, member: Int) -> None:
    mailbox, spins = _mailbox(pool, member), 0
    while True:
        state = atomic_load(mailbox.address)
        if state == DISMISSED:
            return
        if state != IDLE:
            if compare_and_swap(mailbox.address, state, RUNNING):
                _in_float_mode(_loop_at(state), _run_shares, mailbox.workspace, pool, member)
                atomic_swap(mailbox.address, IDLE)
            spins = 0
        elif spins < SPINS:
            spins = _wait(pool, spins)
        elif compare_and_swap(mailbox.address, IDLE, ASLEEP):
            call_c(pool.acquire_lock, mailbox.lock, FOREVER, 0)
            spins = 0


@compiled
def _dismiss(pool: Record, workers_address: Int) -> None:
    spins = 0
    while not compare_and_swap(pool.address, 0, 1):
        spins = _wait(pool, spins)
    for member in range(1, atomic_swap(workers_address, 0) + 1):
        _post(pool, member, DISMISSED)
    atomic_swap(pool.address, 0)


@traced
def _copy_address(call: Record, operand: Int, arrays: Int, data_offset: Int) -> None:
    store(call.after(operand), load(load(arrays + WORD * operand) + data_offset))


@compiled
def _copy_addresses(call: Record, arrays: Int, count: Int, data_offset: Int) -> None:
    for operand in range(count):
        _copy_address(call, operand, arrays, data_offset)


def _launch(pool_array: Int, arguments: Int, count: Int) -> Int:
    """A CPython fast-call function of a plan, a workspace and the operands, all NumPy arrays."""
    data_offset = object.__basicsize__  # an array's first field, after the object header, points to its data
    pool = Record(Pool, load(pool_array + data_offset))
    plan = Record(Plan, load(load(arguments) + data_offset))
    workspace = load(load(arguments + WORD) + data_offset)
    call = Record(Call, on_stack(len(Call._fields) + MAX_OPERANDS))
    call.set(plan=plan.address, pool=pool.address)
    _copy_addresses(call, arguments + 2 * WORD, count - 2, data_offset)

    keeps_gil = plan.releases_gil == 0
    thread_state = simd.choose(keeps_gil, lambda: simd.constant(0), lambda: call_c(pool.release_gil))
    loop = Loop(plan.run_tile, plan.close, call.address, plan.tiles, plan.tile_threads, plan.flushes_subnormals)
    parallel_for(pool, workspace, loop)
    with simd.when(~keeps_gil):
        call_c(pool.acquire_gil, thread_state)
    return call_c(pool.new_reference, pool.none)


def exports(variant: None) -> dict[str, Any]:
    return {
        "launch": _launch,
        "parallel_for": lambda pool, loop, workspace: _parallel_for(Record(Pool, pool), _loop_at(loop), workspace),
        "serve": lambda pool, member: _serve(Record(Pool, pool), member),
        "dismiss": lambda pool: _dismiss(Record(Pool, pool), Record(Pool, pool).address_of("workers")),
    }
