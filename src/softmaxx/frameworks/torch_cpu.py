"""Runs CPU kernels straight on the memory of tensors, and on PyTorch's own threads."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, get_default_dtype, get_num_threads

from softmaxx.cpu.runtime.threads import MAX_THREADS
from softmaxx.cpu.runtime import threads
from softmaxx.frameworks import layouts, numpy_buffers
from softmaxx.frameworks.torch_calls import Call, dtype_name
from softmaxx.frameworks.torch_memory import FLOAT, address_of, describe, with_huge_pages

# The call, the thread counts of PyTorch and of ours, and the default float type; then each input's shape, strides, type
Key = tuple[Any, ...]
Prepared = tuple[Any, list[Callable[[], Tensor]]]  # a function of the operands, and an allocator for each fresh result

# By op, axis, dtype, keepdims, the two thread counts, x's shape and the other inputs' names:
# a guard, a function of the operands, and an allocator.
SHORTCUTS: dict[Key, tuple[Callable[[Tensor], bool], Any, Callable[[], Tensor]]] = {}
_HAS_OPENMP = threads.borrow_openmp(torch._C.__file__)
_guards: Any = torch._C._dynamo.guards
_empty_strided = _guards._empty_strided_cpu  # Inductor's allocator, at half the cost of torch.empty


def crew(team: int, chosen_count: int | None) -> threads.ThreadConfig:
    """Given PyTorch's thread count, and ours if the user has set it."""
    return threads.ThreadConfig(min(team, chosen_count or MAX_THREADS), team if _HAS_OPENMP else 0)


@functools.lru_cache(layouts.MOST_REMEMBERED)
def prepare(key: Key) -> Prepared:
    """The function is None if the last input is "out", and must be filled by a copy."""
    (op, names, axis, dtype, keepdims), team, chosen_count, default_float, *described = key
    arrays = [describe(name, *each) for name, each in zip(names, described, strict=True)]
    binding = layouts.bind_on_cpu(
        crew(team, chosen_count), op, arrays, axis, dtype, keepdims, dtype_name(default_float)
    )
    if binding is None:
        return None, []
    fresh = list(zip(binding.results, op.returned, strict=True))[names[-1] == "out" :]
    if binding.run is None:
        return (lambda *addresses: None), [functools.partial(_filled, array, result.empty) for array, result in fresh]
    return binding.run, [_allocator(array) for array, _ in fresh]


def _allocator(array: layouts.Array) -> Callable[[], Tensor]:
    dtype, size = getattr(torch, array.dtype.name), math.prod(array.shape) * array.dtype.itemsize
    allocate = functools.partial(_empty_strided, array.shape, array.steps, dtype)
    return (lambda: with_huge_pages(allocate())) if numpy_buffers.is_large(size) else allocate


def _filled(array: layouts.Array, value: float | None) -> Tensor:
    return _allocator(array)().fill_(value or 0)


def scan(call: Call, values: Sequence[Any]) -> tuple[Key, list[Any]] | None:
    """The call's key and operands, if every value is a float or a plain tensor."""
    key: list[Any] = [call, get_num_threads(), threads.chosen_count, get_default_dtype()]
    operands: list[Any] = []
    for value in values:
        if type(value) is float:
            key.append(FLOAT)
            operands.append(value)
            continue
        address = address_of(value)
        if not (address and value.is_cpu) or value.is_nested:
            return None
        key.append((value.shape, value.stride(), value.dtype))
        operands.append(address)
    return tuple(key), operands


def launch(key: Key, operands: list[Any]) -> tuple[Tensor, ...]:
    """The fresh results. The tensors that were scanned must still be alive."""
    run, allocators = prepare(key)
    results = tuple(map(operator.call, allocators))
    run(*operands, *map(Tensor.data_ptr, results))
    return results


def launch_with_gradient(grad_scale: float, key: Key, operands: list[Any]) -> tuple[Tensor, ...]:
    """Run the op's `with_gradient` instead."""
    op, names, *settings = key[0]
    return launch(((op.with_gradient, (*names, "grad_scale"), *settings), *key[1:], FLOAT), [*operands, grad_scale])


def learn_shortcut(call: Call, x: Tensor) -> None:
    """For a call of x and floats, with one result. One guard, in C, stands for all that `scan` looks at."""
    scanned = len(call.op.returned) == 1 and x.is_floating_point() and scan(call, [x, *[0.0] * (len(call.names) - 1)])
    if scanned:
        (run, (allocate,)), sizes, strides = prepare(scanned[0]), [list(x.shape)], [list(x.stride())]
        guards = _guards.TensorGuards(x, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        if len(SHORTCUTS) >= layouts.MOST_REMEMBERED:
            SHORTCUTS.clear()
        key = call.op, call.axis, call.dtype, call.keepdims, get_num_threads(), threads.chosen_count, x.shape
        SHORTCUTS[(*key, call.names[1:])] = guards.check, run, allocate
