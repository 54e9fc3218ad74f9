"""Scratch memory for kernels: a workspace for each thread, which is reused, and the heap for anything larger."""

import contextlib
from collections.abc import Iterator

from softmaxx.cpu.compiler.control import Variable, choose, loop, when
from softmaxx.cpu.compiler.memory import (
    LINE_BYTES,
    WORD,
    Struct,
    atomic_load,
    atomic_swap,
    call_c,
    compare_and_swap,
    load,
    store,
)
from softmaxx.cpu.compiler.values import Value, where
from softmaxx.cpu.runtime.structs import WORKSPACE_BYTES, Pool


def _aligned(block: Value) -> Value:
    """The first line of a block that has a whole line before it, or 0 for no block."""
    return where(block == 0, 0, (block + 2 * LINE_BYTES - 1) & -LINE_BYTES)


def new_workspace(pool: Struct) -> Value:
    """Zeroed, and never freed. It is 0 if memory runs out."""
    return _aligned(call_c(pool.calloc, WORKSPACE_BYTES + 2 * LINE_BYTES, 1))


@contextlib.contextmanager
def callers_workspace(arguments: Struct) -> Iterator[Value]:
    """Borrows one from a list that grows to the most calls that ever ran at once. Without memory, the body is skipped.

    The line before each holds a word that says it is in use, and then the address of the next.
    """
    pool = Struct(Pool, arguments.pool)
    head = pool.address_of("caller_workspaces")
    found = Variable(atomic_load(head))
    with loop() as break_if:
        break_if(found.value == 0)
        break_if(compare_and_swap(found.value - LINE_BYTES, 0, 1))
        found.value = atomic_load(found.value - LINE_BYTES + WORD)
    with when(found.value == 0):
        found.value = new = new_workspace(pool)
        with when(new != 0):
            store(new - LINE_BYTES, 1)
            atomic_swap(new - LINE_BYTES + WORD, atomic_swap(head, new))
    workspace = found.value
    arguments.set(lacks_memory=workspace == 0)
    with when(workspace != 0):
        yield workspace
        atomic_swap(workspace - LINE_BYTES, 0)


def allocate(arguments: Struct, size: Value) -> Value:
    """Aligned heap memory; pages that are never touched cost nothing. If it is 0, the call raises MemoryError."""
    block = call_c(Struct(Pool, arguments.pool).malloc, size + 2 * LINE_BYTES)
    address = _aligned(block)
    choose(block != 0, lambda: store(address - WORD, block), lambda: arguments.set(lacks_memory=1))
    return address


def free(arguments: Struct, address: Value) -> None:
    call_c(Struct(Pool, arguments.pool).free, load(address - WORD))


@contextlib.contextmanager
def allocated(arguments: Struct, size: Value) -> Iterator[Value]:
    """Without memory, the body is skipped."""
    address = allocate(arguments, size)
    with when(address != 0):
        yield address
        free(arguments, address)
