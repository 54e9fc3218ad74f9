"""The way in from XLA's foreign function interface (xla/ffi/api/c_api.h), which runs no Python."""

from typing import NamedTuple

from softmaxx.cpu.compiler.control import Exports, choose, for_range, when
from softmaxx.cpu.compiler.memory import WORD, Struct, call_c, constant_bytes, load, on_stack, store
from softmaxx.cpu.compiler.values import I32, Int, Value, constant
from softmaxx.cpu.runtime.launcher import new_arguments, run_plan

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


def _data(buffers: Value, position: Int) -> Value:
    return load(load(buffers + WORD * position) + 3 * WORD)


def _report_version(extension: Struct) -> Value:
    """XLA first asks for our version and traits."""
    with when(extension.kind.to(I32) == _METADATA_EXTENSION):
        for i, number in enumerate((*_API_VERSION, 0)):
            store(extension.metadata + 3 * WORD + 4 * i, constant(number, I32))
    return constant(0)


def _run(frame: Struct) -> Value:
    """The first input holds the addresses of the plan and the pool."""
    header, inputs = _data(frame.inputs, 0), frame.input_count - 1
    arguments = new_arguments(load(header), load(header + WORD))
    for i in for_range(0, inputs):
        store(arguments.after(i), _data(frame.inputs, i + 1))
    for i in for_range(0, frame.result_count):
        store(arguments.after(inputs + i), _data(frame.results, i))
    run_plan(arguments)
    return choose(arguments.lacks_memory == 0, lambda: constant(0), lambda: _out_of_memory(frame))


def _out_of_memory(frame: Struct) -> Value:
    """XLA_FFI_Error_Create follows the size, extension, version and internal interface in the table of functions."""
    arguments, message = on_stack(4), constant_bytes("out_of_memory", b"out of memory\0")
    words: list[Int] = [3 * WORD + 4, 0, message, _RESOURCE_EXHAUSTED]
    for i, word in enumerate(words):
        store(arguments + WORD * i, word)
    return call_c(load(frame.api + 6 * WORD), arguments)


def _handler(address: Value) -> Value:
    frame = Struct(_Frame, address)
    return choose(
        frame.extension == 0, lambda: _run(frame), lambda: _report_version(Struct(_Extension, frame.extension))
    )


def exports(variant: None) -> Exports:
    return {"handler": _handler}
