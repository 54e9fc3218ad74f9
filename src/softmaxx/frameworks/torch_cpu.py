"""Runs CPU kernels straight on the memory of tensors, and on PyTorch's own threads."""

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import ml_dtypes  # noqa: F401 (gives NumPy the name "bfloat16")
import numpy as np
import torch
from torch import Tensor, get_num_threads

from softmaxx.cpu import threads
from softmaxx.cpu.records import MAX_THREADS
from softmaxx.frameworks import Axis, Op, layouts, numpy_buffers, shapes
from softmaxx.frameworks.torch_calls import dtype_name

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})

# op, axis, dtype, keepdims, the thread counts of PyTorch and of ours; then each input's name, shape, strides and type
Key = tuple[Any, ...]
Prepared = tuple[Any, list[Callable[[], Tensor]]]  # a function of addresses, and an allocator for each fresh result

PREPARED: dict[Key, Prepared] = {}
_HAS_OPENMP = threads.borrow_openmp(torch._C.__file__)
_empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # Inductor's allocator, at half the cost of torch.empty


def has_own_memory(tensor: Tensor) -> bool:
    """Whether its address, strides and type say all there is to know about its values."""
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.layout == torch.strided
        and torch._C._has_storage(tensor)
        and not tensor.is_neg()
        and bool(tensor.data_ptr() or not tensor.numel())
    )


def _array(name: str, shape: Any, strides: Any, dtype: torch.dtype) -> layouts.Array:
    shapes.check_real(name, dtype_name(dtype))
    return layouts.Array(
        name, tuple(shape), tuple(each * dtype.itemsize for each in strides), np.dtype(dtype_name(dtype))
    )


def describe(name: str, tensor: Tensor) -> layouts.Array:
    return _array(name, tensor.shape, tensor.stride(), tensor.dtype)


def as_numpy(tensor: Tensor) -> np.ndarray:
    """A view. Tensor.numpy() refuses bfloat16, and stops the user's tensor from ever being resized."""
    _, shape, strides, dtype = describe("a tensor", tensor)
    if not tensor.numel():
        return np.empty(shape, dtype)
    interface = {
        "data": (tensor.data_ptr(), False),
        "shape": shape,
        "strides": strides,
        "typestr": f"u{dtype.itemsize}",
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=tensor)).view(dtype)


def crew() -> threads.Crew:
    team = get_num_threads()
    return threads.Crew(min(team, threads.chosen_count or MAX_THREADS), team if _HAS_OPENMP else 0)


def prepare(key: Key) -> Prepared:
    op, axis, dtype, keepdims = key[:4]
    arrays = [_array(*key[start : start + 4]) for start in range(6, len(key), 4)]
    default_float = dtype_name(torch.get_default_dtype())
    binding = layouts.bind(op, arrays, axis, dtype, keepdims, crew(), default_float)
    if binding is None:
        return None, []
    fresh = list(zip(binding.results, op.returned, strict=True))[arrays[-1].name == "out" :]
    if binding.run is None:
        return (lambda *addresses: None), [functools.partial(_filled, array, result.empty) for array, result in fresh]
    prepared = binding.run, [_allocator(array) for array, _ in fresh]
    if all(array.dtype.name in shapes.FLOATS or array.name != "x" for array in arrays):  # else the default type matters
        if len(PREPARED) >= layouts.MOST_REMEMBERED:
            PREPARED.clear()
        PREPARED[key] = prepared
    return prepared


def _allocator(array: layouts.Array) -> Callable[[], Tensor]:
    dtype, size = getattr(torch, array.dtype.name), math.prod(array.shape) * array.dtype.itemsize
    strides = tuple(each // array.dtype.itemsize for each in array.strides)
    if not numpy_buffers.reuses_pages(size):
        return functools.partial(_empty_strided, array.shape, strides, dtype)

    def allocate() -> Tensor:
        storage = torch.from_numpy(numpy_buffers.large_block(size)).untyped_storage()
        return _empty_strided((0,), (1,), dtype).set_(storage, 0, array.shape, strides)

    return allocate


def _filled(array: layouts.Array, value: float | None) -> Tensor:
    return _allocator(array)().fill_(value or 0)


def launch(op: Op, inputs: dict[str, Any], axis: Axis, dtype: str | None, keepdims: bool) -> list[Tensor] | None:
    """The fresh results. Inputs are floats, or tensors with their own memory, and the last may be "out".

    Returns None, with nothing done, if `out` must be filled by a copy.
    """
    key: Key = (op, axis, dtype, keepdims, get_num_threads(), threads.chosen_count)
    operands = []
    for name, value in inputs.items():
        if type(value) is float:
            key += (name, (), (), torch.float64)
            operands.append(value)
        else:
            key += (name, value.shape, value.stride(), value.dtype)
            operands.append(value.data_ptr())
    run, allocators = PREPARED.get(key) or prepare(key)
    if run is None:
        return None
    results = [allocate() for allocate in allocators]
    run(*operands, *map(Tensor.data_ptr, results))
    return results
