"""Runs an Op on Dask arrays: lazily, chunk by chunk, and on one thread a task, since Dask fills the cores itself."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from softmaxx.frameworks import Axis, InParts, Op, Result, Role, Shape, calls, layouts, numpy, numpy_groups, shapes
from softmaxx.frameworks.formulas import Rows
from softmaxx.frameworks.numpy import dtype_name as dtype_name
from softmaxx.frameworks.numpy import positions as positions
from softmaxx.frameworks.numpy_inputs import as_array, float_type

xp = da
_FAN_IN = 16  # summaries that one task merges


class Call(calls.Call):
    def type_of(self, array: Any) -> str:
        return layouts.type_name(array.dtype)

    def default_float(self) -> str:
        return "float64"

    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype)

    def rows(self, geometry: shapes.Geometry) -> Rows:
        return Rows(da, geometry.axes)


def apply(op: Op, x: Any, others: dict[str, Any], axis: Axis, dtype: str | None, out: Any, keepdims: bool) -> Any:
    if out is not None:
        raise TypeError("out is given, but a Dask array cannot be written in place; leave it out, or see da.store")
    call = Call(op, ("x", *others), axis, dtype, keepdims)
    values = [beside(x, name, value) for name, value in zip(call.names, (x, *others.values()), strict=True)]
    inputs = call.outlines(values)
    geometry = call.measure(inputs)
    aligned = shapes.align(op, inputs, geometry)
    if op.is_composite:
        results = call.by_formula(*values)
    else:
        arrays = [
            each if type(each) is float else each.reshape(shape) for each, shape in zip(values, aligned, strict=True)
        ]
        found = _by_chunks(op, dict(zip(call.names, arrays, strict=True)), geometry)
        drops = [result.extent == "rows" and not keepdims for result in op.returned]
        results = tuple(each.squeeze(geometry.axes) if drop else each for each, drop in zip(found, drops, strict=True))
    return results if len(results) > 1 else results[0]


def _by_chunks(op: Op, inputs: dict[str, Any], geometry: shapes.Geometry) -> list[Any]:
    """Inputs and results have x's rank, but for totals."""
    x, axes = da.broadcast_to(inputs["x"], geometry.shape), geometry.axes
    chunks = [tuple(filter(None, sizes)) or (0,) for sizes in x.chunks]
    is_cut = any(len(chunks[axis]) > 1 for axis in axes)
    if is_cut and (op.in_parts is None or 0 in geometry.shape):
        chunks, is_cut = x.rechunk({i: -1 if i in axes or not x.size else "auto" for i in range(x.ndim)}).chunks, False
    inputs = {name: _chunked_as(chunks, op.role(name), each) for name, each in (inputs | {"x": x}).items()}
    if not is_cut:
        return _of_chunks(op, inputs, geometry)

    parts, task = op.in_parts, functools.partial(_run_chunk, names=tuple(inputs), geometry=geometry)
    assert parts is not None
    one_each = tuple((1,) * len(sizes) if i in axes else sizes for i, sizes in enumerate(chunks))
    meta, temperature = _blank(x.ndim, parts.record), inputs.get("temperature", 1.0)
    summarise = functools.partial(_summarise, parts, task)
    own = da.map_blocks(summarise, temperature, *inputs.values(), chunks=one_each, meta=meta)
    total = da.reduction(own, _as_it_is, parts.merge, axes, True, parts.record, split_every=_FAN_IN, meta=meta)

    def finish(result: Result) -> Any:
        dtype = geometry.dtype_of(result)
        if result.extent == "rows":
            return da.map_blocks(parts.of_rows, total, result.name, dtype, meta=_blank(x.ndim, dtype))
        write, meta = functools.partial(_write_part, parts, task), _meta_of(result, x, geometry)
        return da.map_blocks(write, own, total, *inputs.values(), chunks=tuple(chunks), meta=meta)

    return [finish(result) for result in op.returned]


def _as_it_is(summaries: Any, **settings: Any) -> Any:
    return summaries


def _summarise(parts: InParts, task: Any, temperature: Any, *values: Any) -> Any:
    return parts.pack(*task(parts.summarise, *values), temperature)


def _write_part(parts: InParts, task: Any, own: Any, total: Any, *values: Any) -> Any:
    return task(parts.write, *values, share=parts.share(own, total))


def _meta_of(result: Result, x: Any, geometry: shapes.Geometry) -> np.ndarray:
    meta = _blank(x.ndim, geometry.dtype_of(result))
    return np.ma.MaskedArray(meta) if np.ma.isMaskedArray(x._meta) and result.extent == "entries" else meta


def _blank(rank: int, dtype: Any) -> np.ndarray:
    return np.empty((0,) * rank, dtype)


def _chunked_as(chunks: Sequence[Shape], role: Role, value: Any) -> Any:
    if role is Role.SEED:  # each chunk needs its own
        first = int(value * 2**53)
        return da.from_array(np.random.default_rng(first).random(tuple(map(len, chunks))), 1)
    if type(value) is float:
        return value
    return value.rechunk(
        tuple(sizes if sum(sizes) == size else (size,) for sizes, size in zip(chunks, value.shape, strict=True))
    )


def _of_chunks(op: Op, inputs: dict[str, Any], geometry: shapes.Geometry) -> list[Any]:
    """The op's results for each chunk alone. Totals are then added up."""
    x = inputs["x"]
    task = functools.partial(_run_chunk, op, names=tuple(inputs), geometry=geometry)

    def mapped(result: Result, function: Any, *arguments: Any) -> Any:
        reduced = {"entries": (), "total": range(x.ndim)}.get(result.extent, geometry.axes)
        length = geometry.list_length if result.extent == "lists" else 1
        chunks = tuple((length,) * len(sizes) if i in reduced else sizes for i, sizes in enumerate(x.chunks))
        return da.map_blocks(function, *arguments, chunks=chunks, meta=_meta_of(result, x, geometry))

    found = mapped(op.returned[0], task, *inputs.values())
    if len(op.returned) == 1:
        return [found]
    results = [mapped(result, operator.getitem, found, i) for i, result in enumerate(op.returned)]
    return [each.sum() if result.extent == "total" else each for each, result in zip(results, op.returned, strict=True)]


def _run_chunk(op: Op, x: Any, *values: Any, names: Sequence[str], geometry: shapes.Geometry, **more: Any) -> Any:
    others = dict(zip(names[1:], values, strict=True)) | more
    found = numpy.apply(op, x, others, geometry.axes, geometry.dtype, None, True, thread_count=1)
    if len(op.returned) == 1:
        return found
    return tuple(np.reshape(each, (1,) * x.ndim) if not each.ndim else each for each in found)


def to_array(name: str, value: Any) -> Any:
    return value if isinstance(value, da.Array) else as_array(name, value)


def beside(x: Any, name: str, value: Any) -> Any:
    if not isinstance(value, da.Array):
        return float(value) if isinstance(value, float) else da.from_array(as_array(name, value), -1, asarray=False)
    if any(map(math.isnan, value.shape)):
        raise ValueError(f"{name} has chunks of unknown size; call its compute_chunk_sizes() first")
    return value


def as_operand(x: Any, name: str, value: Any) -> Any:
    raise TypeError(f"{name} is a Dask array, which functions of a matrix do not take; call this through map_blocks")


def uniforms(x: Any, shape: Shape, rng: Any) -> Any:
    drawn = numpy.uniforms(x, shape, rng)
    return drawn if shape else float(drawn)


def add_rows(matrix: Any, gradient: Any, factor: float) -> None:
    raise TypeError("matrix is a Dask array, which cannot be changed in place; pass a NumPy array")


def peek(array: Any) -> None:
    """Looking would compute it."""


def to_numpy(array: Any) -> Any:
    return array.compute()


def apply_to_groups(op: Op, x: Any, segment_ids: Any) -> Any:
    """The ids are computed now, and a group may reach anywhere, so each chunk gets all of axis 0."""
    x, ids = beside(x, "x", x), as_array("segment_ids", segment_ids)
    shapes.check_real("x", layouts.type_name(x.dtype))
    numpy_groups.check_ids(shapes.Input("segment_ids", ids.shape, layouts.type_name(ids.dtype)), x.shape)
    x = x.rechunk((-1, *["auto"] * (x.ndim - 1)))
    length = len(ids) if op.results[0].extent == "entries" else int(ids.max()) + 1 if len(ids) else 0
    task = functools.partial(numpy.apply_to_groups, op, segment_ids=ids, thread_count=1)
    return x.map_blocks(task, chunks=((length,), *x.chunks[1:]), meta=_blank(x.ndim, float_type(x.dtype)))
