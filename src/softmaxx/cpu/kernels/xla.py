"""The way in from XLA's foreign function interface (xla/ffi/api/c_api.h), which runs no Python."""

from typing import Any, NamedTuple

import numpy as np

from softmaxx.cpu.codegen import loops, simd
from softmaxx.cpu.codegen.memory import Record, call_c, load, on_stack, store
from softmaxx.cpu.codegen.simd import I32, Int
from softmaxx.cpu.kernels.runtime import new_call, run_plan
from softmaxx.cpu.records import WORD, Pool

_API_VERSION, _METADATA_EXTENSION, _RESOURCE_EXHAUSTED = (0, 1), 1, 8


class _Frame(NamedTuple):
    size: int
    extension: int
    api: int
    context: int
    stage: int
    inputs_size: int
    inputs_extension: int
    input_count: int
    input_types: int
    inputs: int
    results_size: int
    results_extension: int
    result_count: int
    result_types: int
    results: int


class _Extension(NamedTuple):
    size: int
    kind: int
    following: int
    metadata: int


def _data(buffers: Int, position: Int) -> Int:
    return load(load(buffers + WORD * position) + 3 * WORD)


def _introduce(extension: Record) -> Int:
    """XLA first asks for our version and traits."""
    with simd.when(extension.kind.to(I32) == _METADATA_EXTENSION):
        for i, number in enumerate((*_API_VERSION, 0)):
            store(extension.metadata + 3 * WORD + 4 * i, simd.constant(number, I32))
    return simd.constant(0)


def _run(frame: Record) -> Int:
    """The first input holds the addresses of the plan and the pool."""
    header, inputs = _data(frame.inputs, 0), frame.input_count - 1
    call = new_call(load(header), Record(Pool, load(header + WORD)))
    loops.for_each(inputs, lambda i: store(call.after(i), _data(frame.inputs, i + 1)))
    loops.for_each(frame.result_count, lambda i: store(call.after(inputs + i), _data(frame.results, i)))
    run_plan(call)
    return simd.choose(call.lacks_memory == 0, lambda: simd.constant(0), lambda: _out_of_memory(frame))


def _out_of_memory(frame: Record) -> Int:
    """XLA_FFI_Error_Create follows the size, extension, version and internal interface in the table of functions."""
    arguments, message = on_stack(4), on_stack(2)
    store(message, simd.vector(b"out of memory\0\0\0", np.dtype(np.uint8)))
    for i, word in enumerate((3 * WORD + 4, 0, message, _RESOURCE_EXHAUSTED)):
        store(arguments + WORD * i, word)
    return call_c(load(frame.api + 6 * WORD), arguments)


def _handler(address: Int) -> Int:
    frame = Record(_Frame, address)
    return simd.choose(
        frame.extension == 0, lambda: _run(frame), lambda: _introduce(Record(_Extension, frame.extension))
    )


def exports(variant: None) -> dict[str, Any]:
    return {"handler": _handler}
