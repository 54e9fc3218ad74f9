"""Runs an Op on NumPy arrays, masked arrays and plain Python containers."""

from typing import Any

import numpy as np

from softmaxx.cpu import threads
from softmaxx.frameworks import Axis, Op
from softmaxx.frameworks.numpy_inputs import as_array, unmask
from softmaxx.frameworks.numpy_layouts import prepare


def apply(
    op: Op,
    x: Any,
    others: dict[str, Any],
    axis: Axis,
    dtype: np.dtype | None = None,
    out: Any = None,
    keepdims: bool = False,
) -> list[Any]:
    """The op's results. `others` are its inputs besides x."""
    if type(x) is np.ndarray and not others and out is None and x.ndim and not x.dtype.hasobject:
        # On small arrays this Python is most of the time, so the commonest call skips what it has no need of.
        run, allocators, _ = prepare(op, axis, dtype, keepdims, threads.count, ("x", x.shape, x.strides, x.dtype))
        if op.writes_elements and not op.row_results:
            result = allocators[0]()
            run(x, result)
            return [result]

    inputs, descriptions, has_masks = {"x": x, **others}, [], False
    for name, array in inputs.items():
        if type(array) is not np.ndarray or array.dtype.hasobject:
            array = inputs[name] = as_array(name, array)
            has_masks |= type(array) is not np.ndarray
        descriptions.append((name, array.shape, array.strides, array.dtype))
    if has_masks or (out is not None and type(out) is not np.ndarray):
        return _apply_to_subclasses(op, inputs, axis, dtype, out, keepdims)
    if out is not None:
        if not out.flags.writeable:
            raise ValueError("out is read-only; pass a writeable array, or leave it out")
        descriptions.append(("out", out.shape, out.strides, out.dtype))

    run, allocators, writes_to_out = prepare(op, axis, dtype, keepdims, threads.count, *descriptions)
    if out is None:
        results = [allocate() for allocate in allocators]
        run(*inputs.values(), *results)
    elif writes_to_out and not any(_is_clobbered(array, out) for array in inputs.values()):
        results = [out, *[allocate() for allocate in allocators[1:]]]
        run(*inputs.values(), *results)
    else:
        results = apply(op, x, others, axis, dtype, None, keepdims)
        out[...], results[0] = results[0], out
    return [result if result.ndim or result is out else result[()] for result in results]


def _is_clobbered(array: np.ndarray, out: np.ndarray) -> bool:
    """Kernels read an entry before they write the same entry, so only an exact alias is safe."""
    if array is out or not np.may_share_memory(array, out):
        return False
    first, second = ((each.ctypes.data, each.shape, each.strides, each.itemsize) for each in (array, out))
    return first != second


def _apply_to_subclasses(
    op: Op, inputs: dict[str, Any], axis: Axis, dtype: np.dtype | None, out: Any, keepdims: bool
) -> list[Any]:
    if out is not None and not isinstance(out, np.ndarray):
        raise TypeError(f"out is a {type(out).__name__}; pass a NumPy array")
    others = unmask(inputs)
    results = apply(op, others.pop("x"), others, axis, dtype, None if out is None else np.asarray(out), keepdims)
    if np.ma.isMaskedArray(inputs["x"]):
        results = [np.ma.MaskedArray(result) if result.ndim else result for result in results]
    if out is not None:
        results[0] = out
    if op.writes_elements and np.ma.isMaskedArray(results[0]):
        results[0].mask = others.get("mask", False)
    return results
