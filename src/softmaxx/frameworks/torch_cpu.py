"""Runs CPU kernels straight on the memory of tensors, and on PyTorch's own threads."""

import functools
import math
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes  # noqa: F401 (gives NumPy the name "bfloat16")
import numpy as np
import torch
from torch import Tensor, get_num_threads

from softmaxx.cpu import threads
from softmaxx.cpu.records import MAX_THREADS
from softmaxx.frameworks import Op, layouts, numpy_buffers, shapes
from softmaxx.frameworks.torch_calls import Call, dtype_name

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})

# op, axis, dtype, keepdims, the thread counts of PyTorch and of ours; then each input's name, shape, strides and type
Key = tuple[Any, ...]
Prepared = tuple[Any, list[Callable[[], Tensor]]]  # a function of the operands, and an allocator for each fresh result

_PREPARED: dict[Key, Prepared] = {}
SHORTCUTS: dict[
    Key, tuple[Callable[[Tensor], bool], Any, Callable[[], Tensor]]
] = {}  # by the start of a key, and x's shape
_HAS_OPENMP = threads.borrow_openmp(torch._C.__file__)
_guards: Any = torch._C._dynamo.guards
_empty_strided = _guards._empty_strided_cpu  # Inductor's allocator, at half the cost of torch.empty


def address_of(tensor: Any) -> int:
    """Not 0 if this, the strides and the type say all there is to know about a tensor's values."""
    try:
        return 0 if type(tensor) not in PLAIN_TYPES or tensor.is_neg() else tensor.data_ptr() or int(not tensor.numel())
    except RuntimeError:  # it is sparse, say, or a transform's wrapper
        return 0


def is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and not tensor.is_nested and address_of(tensor) != 0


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
    """The function is None if the last array is "out", and must be filled by a copy."""
    if key in _PREPARED:
        return _PREPARED[key]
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
        if len(_PREPARED) >= layouts.MOST_REMEMBERED:
            _PREPARED.clear()
            SHORTCUTS.clear()
        _PREPARED[key] = prepared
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


def scan(call: Call, values: Sequence[Any]) -> tuple[Key, list[Any]] | None:
    """The call's key and operands, if every value is a float or a plain tensor."""
    op, names, axis, dtype, keepdims = call
    key: list[Any] = [op, axis, dtype, keepdims, get_num_threads(), threads.chosen_count]
    operands: list[Any] = []
    for name, value in zip(names, values):  # noqa: B905 (`strict` takes as long as the rest)
        if type(value) is float:
            key += name, (), (), torch.float64
            operands.append(value)
            continue
        address = address_of(value)
        if not (address and value.is_cpu) or value.is_nested:
            return None
        key += name, value.shape, value.stride(), value.dtype
        operands.append(address)
    return tuple(key), operands


def launch(key: Key, operands: list[Any]) -> tuple[Tensor, ...]:
    """The fresh results. The tensors that were scanned must still be alive."""
    run, allocators = _PREPARED.get(key) or prepare(key)
    results = tuple(map(operator.call, allocators))
    run(*operands, *map(Tensor.data_ptr, results))
    return results


def learn_shortcut(call: Call, x: Tensor) -> None:
    """For a call with one input and one result. One guard, in C, stands for all that `scan` looks at."""
    scanned = len(call.op.returned) == 1 and scan(call, [x])
    if scanned and scanned[0] in _PREPARED:
        (run, (allocate,)), sizes, strides = _PREPARED[scanned[0]], [list(x.shape)], [list(x.stride())]
        guards = _guards.TensorGuards(x, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        SHORTCUTS[*scanned[0][:6], x.shape] = guards.check, run, allocate


def launch_scaled(op: Op, grad_scale: float, key: Key, operands: list[Any]) -> tuple[Tensor, ...]:
    """Run another op on the same inputs, and one more."""
    return launch((op, *key[1:], "grad_scale", (), (), torch.float64), [*operands, grad_scale])
