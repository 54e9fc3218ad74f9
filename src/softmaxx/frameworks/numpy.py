"""Runs an Op on NumPy arrays, masked arrays and plain Python containers."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy import ndarray

from softmaxx.cpu import threads
from softmaxx.frameworks import Axis, Op
from softmaxx.frameworks.numpy_inputs import as_array, unmask
from softmaxx.frameworks.numpy_layouts import PREPARED, UNCONVERTED, Key, prepare

_OVERLAP_EFFORT: Any = 1000  # enough for NumPy to tell apart interleaved slices of one array


def apply(op: Op, x: Any, others: dict[str, Any], axis: Axis, dtype: np.dtype | None, out: Any, keepdims: bool) -> Any:
    """The op's result, or a tuple if it has several. `others` are its inputs besides x."""
    # On small arrays this Python is most of the time, so plain arrays go by the shortest way.
    if out is None and type(x) is ndarray:
        key: Key = (op, axis, dtype, keepdims, threads.count, "x", x.shape, x.strides, x.dtype)
        if others:
            for name, array in others.items():
                key += (name, array.shape, array.strides, array.dtype) if type(array) is ndarray else UNCONVERTED
        run, allocate = PREPARED.get(key) or prepare(key)
        if allocate is not None:
            result = allocate()
            if others:
                run(x, *others.values(), result)
            else:
                run(x, result)
            return result
        if run is not None:
            return run(x, *others.values())
    return _convert_and_apply(op, {"x": x, **others}, axis, dtype, out, keepdims)


def _convert_and_apply(op: Op, given: dict[str, Any], axis: Axis, dtype: Any, out: Any, keepdims: bool) -> Any:
    inputs = {name: as_array(name, value) for name, value in given.items()}
    has_masks = any(type(array) is not ndarray for array in inputs.values())
    if has_masks or (out is not None and type(out) is not ndarray):
        return _apply_to_subclasses(op, inputs, axis, dtype, out, keepdims)
    if out is not None:
        if not out.flags.writeable:
            raise ValueError("out is read-only; pass a writeable array, or leave it out")
        key: Key = (op, axis, dtype, keepdims, threads.count)
        for name, array in (*inputs.items(), ("out", out)):
            key += (name, array.shape, array.strides, array.dtype)
        run, _ = prepare(key)
        if run is not None and not _clobbers(out, inputs.values()):
            return run(*inputs.values(), out)
    results = apply(op, inputs.pop("x"), inputs, axis, dtype, None, keepdims)
    if out is None:
        return results
    out[...] = results[0] if op.row_results else results
    return (out, *results[1:]) if op.row_results else out


def _clobbers(out: ndarray, inputs: Iterable[ndarray]) -> bool:
    """Kernels read an entry before they write the same entry, so only an exact alias is safe."""
    for array in inputs:
        overlaps = array is not out and np.may_share_memory(array, out, _OVERLAP_EFFORT)
        if overlaps and _place(array) != _place(out):
            return True
    return False


def _place(array: ndarray) -> tuple[Any, ...]:
    return array.ctypes.data, array.shape, array.strides, array.itemsize


def _apply_to_subclasses(op: Op, inputs: dict[str, Any], axis: Axis, dtype: Any, out: Any, keepdims: bool) -> Any:
    if out is not None and not isinstance(out, ndarray):
        raise TypeError(f"out is a {type(out).__name__}; pass a NumPy array")
    others = unmask(inputs)
    returned = apply(op, others.pop("x"), others, axis, dtype, None if out is None else np.asarray(out), keepdims)
    results = list(returned) if isinstance(returned, tuple) else [returned]
    if np.ma.isMaskedArray(inputs["x"]):
        is_scalar = [not result.ndim and (i or not op.writes_elements) for i, result in enumerate(results)]
        results = [each if plain else np.ma.MaskedArray(each) for each, plain in zip(results, is_scalar, strict=True)]
    if out is not None:
        results[0] = out
    if op.writes_elements and np.ma.isMaskedArray(results[0]):
        results[0].mask = np.broadcast_to(others.get("mask", False), results[0].shape)
    return tuple(results) if len(results) > 1 else results[0]
