"""Runs an Op on NumPy arrays, masked arrays and plain Python containers."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from softmaxx.cpu.runtime import threads
from softmaxx.frameworks import Axis, Op, Role, Shape, layouts
from softmaxx.frameworks.assertions import raise_unless
from softmaxx.frameworks.numpy_buffers import allocator
from softmaxx.frameworks.numpy_groups import apply_to_groups as apply_to_groups
from softmaxx.frameworks.numpy_inputs import as_array, unmask
from softmaxx.frameworks.numpy_random import generator
from softmaxx.frameworks.numpy_routines import add_rows as add_rows
from softmaxx.frameworks.numpy_routines import as_operand as as_operand
from softmaxx.frameworks.numpy_routines import cast as cast
from softmaxx.frameworks.numpy_routines import crew as crew
from softmaxx.frameworks.numpy_routines import default_float as default_float
from softmaxx.frameworks.numpy_routines import factors as factors
from softmaxx.frameworks.numpy_routines import linear as linear
from softmaxx.frameworks.numpy_routines import perform as perform

xp = np

Key = tuple[Any, ...]  # op, axis, dtype, keepdims, thread count; then the fields of a layouts.Array for each array

# (run, allocate). `run` takes the arrays that were described and returns the results. It is None if they will not
# do as they are: an input needs converting, or `out` must be filled by a copy. If there is an `allocate`, `run`
# instead takes one more array, from it, and fills that.
Prepared = tuple[Any, Callable[[], ndarray] | None]

_PREPARED: dict[Key, Prepared] = {}
_UNCONVERTED = ("", (), (), np.dtype(object))  # describes an input that is no plain array of numbers yet
_FLOAT64 = np.dtype(np.float64)
_OVERLAP_EFFORT: Any = 1000  # enough for NumPy to tell apart interleaved slices of one array


def apply(
    op: Op,
    x: Any,
    others: dict[str, Any],
    axis: Axis,
    dtype: str | None,
    out: Any,
    keepdims: bool,
    thread_count: int = 0,
) -> Any:
    """The op's result, or a tuple if it has several. `others` are its inputs besides x."""
    # On small arrays this Python is most of the time, so plain arrays go by the shortest way.
    if out is None and type(x) is ndarray:
        key: Key = (op, axis, dtype, keepdims, thread_count or threads.count, "x", x.shape, x.strides, x.dtype)
        if others:
            for name, array in others.items():
                if type(array) is ndarray:
                    key += (name, array.shape, array.strides, array.dtype)
                else:
                    key += (name, (), (), _FLOAT64) if type(array) is float else _UNCONVERTED
        run, allocate = _PREPARED.get(key) or _prepare(key)
        if allocate is not None:
            result = allocate()
            if others:
                run(x, *others.values(), result)
            else:
                run(x, result)
            return result
        if run is not None:
            return run(x, *others.values())
    return _convert_and_apply(op, {"x": x, **others}, axis, dtype, out, keepdims, thread_count)


def to_array(name: str, value: Any) -> Any:
    """An array of this kind, or else NumPy's, whose values can then be checked with no wait."""
    return as_array(name, value)


def beside(x: Any, name: str, value: Any) -> Any:
    """Another input as an array that can go with x."""
    return as_array(name, value)


def uniforms(x: Any, shape: Shape, rng: Any) -> ndarray:
    """Random float64 numbers from 0 up to 1, to go with x."""
    return generator(rng).random(shape)


def positions(x: Any, count: int) -> ndarray:
    """The integers up to `count`, to go with x."""
    return np.arange(count)


def peek(array: Any) -> Any:
    """The values, if looking costs no wait and ends no trace. Otherwise None."""
    return array


def is_deferred(array: Any) -> bool:
    """Whether it is traced or lazy, so that its values can be checked only by `asserted`."""
    return False


def can_assert(array: Any) -> bool:
    """Whether `asserted` costs no wait for a device."""
    return True


def asserted(is_valid: Any, values: Any, message: str, is_required: bool = False) -> Any:
    """`is_valid`, once it is found to be all True. Otherwise ValueError: see assertions.raise_unless.

    `values` has the same shape. A traced or lazy array is checked when it is computed, so the result must be used.
    Where no check can run there is none, unless the user has asked for it: then that is an error.
    """
    raise_unless(np.asarray(is_valid), np.asarray(values), message)
    return is_valid


def to_numpy(array: Any) -> Any:
    return array


def dtype_name(dtype: Any) -> str | None:
    try:
        return layouts.type_name(np.dtype(dtype).newbyteorder("="))
    except (TypeError, ValueError, SyntaxError):
        return None


def _prepare(key: Key) -> Prepared:
    if len(_PREPARED) >= layouts.MOST_REMEMBERED:
        _PREPARED.clear()
    op, axis, dtype, keepdims, thread_count = key[:5]
    arrays = [layouts.Array(*key[start : start + 4]) for start in range(5, len(key), 4)]
    has_out, binding = arrays[-1].name == "out", None
    if not any(array.dtype.hasobject and array.name != "out" for array in arrays):
        binding = layouts.bind_on_cpu(threads.ThreadConfig(thread_count), op, arrays, axis, dtype, keepdims, "float64")
    prepared: Prepared = None, None
    if binding is not None:
        run = binding.run or functools.partial(_fill_empty, op)
        allocators = [allocator(shape, dtype, strides) for _, shape, strides, dtype in binding.results[has_out:]]
        if len(binding.results) == 1 and not has_out and binding.results[0].shape:
            prepared = run, allocators[0]
        else:
            prepared = functools.partial(_run_for_results, run, allocators, has_out), None
    _PREPARED[key] = prepared
    return prepared


def _run_for_results(run: Callable[..., None], allocators: Sequence[Any], has_out: bool, *arrays: ndarray) -> Any:
    fresh = [allocate() for allocate in allocators]
    run(*arrays, *fresh)
    results = [arrays[-1]] * has_out + [result if result.ndim else result[()] for result in fresh]
    return tuple(results) if len(results) > 1 else results[0]


def _fill_empty(op: Op, *arrays: ndarray) -> None:
    for result, array in zip(reversed(op.returned), reversed(arrays), strict=False):
        array.fill(result.empty or 0)


def _convert_and_apply(
    op: Op, given: dict[str, Any], axis: Axis, dtype: Any, out: Any, keepdims: bool, thread_count: int
) -> Any:
    inputs = {name: as_array(op.x_name if name == "x" else name, value) for name, value in given.items()}
    has_masks = any(type(array) is not ndarray for array in inputs.values())
    if has_masks or (out is not None and type(out) is not ndarray):
        return _apply_to_subclasses(op, inputs, axis, dtype, out, keepdims, thread_count)
    if out is not None:
        if not out.flags.writeable:
            raise ValueError("out is read-only; pass a writeable array, or leave it out")
        key: Key = (op, axis, dtype, keepdims, thread_count or threads.count)
        for name, array in (*inputs.items(), ("out", out)):
            key += (name, array.shape, array.strides, array.dtype)
        run, _ = _PREPARED.get(key) or _prepare(key)
        if run is not None and not clobbers(out, inputs.values()):
            return run(*inputs.values(), out)
    results = apply(op, inputs.pop("x"), inputs, axis, dtype, None, keepdims, thread_count)
    if out is None:
        return results
    out[...] = results[0] if isinstance(results, tuple) else results
    return (out, *results[1:]) if isinstance(results, tuple) else out


def clobbers(out: ndarray, inputs: Iterable[ndarray]) -> bool:
    """Kernels read an entry before they write the same entry, so only an exact alias is safe."""
    for array in inputs:
        overlaps = array is not out and np.may_share_memory(array, out, _OVERLAP_EFFORT)
        if overlaps and _place(array) != _place(out):
            return True
    return False


def _place(array: ndarray) -> tuple[Any, ...]:
    return array.ctypes.data, array.shape, array.strides, array.itemsize


def _apply_to_subclasses(
    op: Op, inputs: dict[str, Any], axis: Axis, dtype: Any, out: Any, keepdims: bool, thread_count: int
) -> Any:
    if out is not None and not isinstance(out, ndarray):
        raise TypeError(f"out is a {type(out).__name__}; pass a NumPy array")
    for name, array in inputs.items():
        if op.role(name) in (Role.PER_ROW, Role.LABELS, Role.PER_CLASS) and np.ma.is_masked(array):
            raise ValueError(f"{name} has masked entries; say what they stand for with `{name}.filled(...)`")
    others = unmask(inputs)
    returned = apply(
        op, others.pop("x"), others, axis, dtype, None if out is None else np.asarray(out), keepdims, thread_count
    )
    results = list(returned) if isinstance(returned, tuple) else [returned]
    if np.ma.isMaskedArray(inputs["x"]):
        stays_plain = [
            kind.extent == "lists" or (not each.ndim and kind.extent != "entries")
            for each, kind in zip(results, op.returned, strict=True)
        ]
        results = [each if plain else np.ma.MaskedArray(each) for each, plain in zip(results, stays_plain, strict=True)]
    if out is not None:
        results[0] = out
    if op.results[0].extent == "entries" and np.ma.isMaskedArray(results[0]):
        results[0].mask = np.broadcast_to(others.get("mask", False), results[0].shape)
    return tuple(results) if len(results) > 1 else results[0]
