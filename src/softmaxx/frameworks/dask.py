"""Runs an Op on Dask arrays: lazily, chunk by chunk, and on one thread a task, since Dask fills the cores itself."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from softmaxx.frameworks import Axis, InParts, Op, Result, Role, Shape, calls, layouts, numpy, numpy_groups, shapes
from softmaxx.frameworks.assertions import raise_unless
from softmaxx.frameworks.formulas import Rows
from softmaxx.frameworks.numpy import dtype_name as dtype_name
from softmaxx.frameworks.numpy import positions as positions
from softmaxx.frameworks.numpy_inputs import as_array, float_type

xp = da
_FAN_IN = 16  # summaries that one task merges


class _Unknown(int):
    """Stands for an unknown length in the checks of shapes, since Dask's NaN does not equal itself."""

    def __repr__(self) -> str:
        return "nan"


_UNKNOWN = _Unknown(2**62)
_MEND_UNKNOWN = "call compute_chunk_sizes() first"


def _known(shape: Shape) -> Shape:
    return tuple(_UNKNOWN if math.isnan(size) else size for size in shape)


class Call(calls.Call):
    def type_of(self, array: Any) -> str:
        return layouts.type_name(array.dtype)

    def default_float(self) -> str:
        return "float64"

    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype)

    def rows(self, geometry: shapes.Geometry) -> Rows:
        return _Rows(da, geometry.axes)

    def outlines(self, values: Sequence[Any]) -> list[shapes.Input]:
        return [each._replace(shape=_known(each.shape)) for each in super().outlines(values)]

    def by_aligned_formula(self, inputs: dict[str, Any], geometry: shapes.Geometry) -> tuple[Any, ...]:
        """As `by_formula`, whose reshaping needs every length."""
        rows = self.rows(geometry)
        x, *others = (
            each if type(each) is float else self._for_formula(rows, name, each, geometry)
            for name, each in inputs.items()
        )
        found = self.op.formula(rows, x, **dict(zip(self.names[1:], others, strict=True)))
        return tuple(
            self.cast(reshape(each, geometry.shape_of(result, self.keepdims)), geometry.dtype_of(result))
            for each, result in zip(found, self.op.returned, strict=True)
        )


class _Rows(Rows):
    def pick(self, table: Any, ids: Any) -> Any:
        table, axes = table.reshape(-1), tuple(range(ids.ndim))
        return da.blockwise(
            np.take, axes, table, (ids.ndim,), ids, axes, concatenate=True, meta=_blank(ids.ndim, table.dtype)
        )


def apply(op: Op, x: Any, others: dict[str, Any], axis: Axis, dtype: str | None, out: Any, keepdims: bool) -> Any:
    if out is not None:
        raise TypeError("out is given, but a Dask array cannot be written in place; leave it out, or see da.store")
    call = Call(op, ("x", *others), axis, dtype, keepdims)
    values = [beside(x, name, value) for name, value in zip(call.names, (x, *others.values()), strict=True)]
    inputs = call.outlines(values)
    geometry = call.measure(inputs)
    arrays = {
        name: each if type(each) is float else reshape(each, shape)
        for name, each, shape in zip(call.names, values, _align(op, inputs, geometry), strict=True)
    }
    if _UNKNOWN in geometry.shape:
        _check_unknown_chunks(op, arrays, geometry)
    if op.is_composite:
        results = call.by_aligned_formula(arrays, geometry) if _UNKNOWN in geometry.shape else call.by_formula(*values)
    else:
        found = _by_chunks(op, arrays, geometry)
        drops = [result.extent == "rows" and not keepdims for result in op.returned]
        results = tuple(each.squeeze(geometry.axes) if drop else each for each, drop in zip(found, drops, strict=True))
    return results if len(results) > 1 else results[0]


def _align(op: Op, inputs: Sequence[shapes.Input], geometry: shapes.Geometry) -> list[Shape]:
    try:
        return shapes.align(op, inputs, geometry)
    except ValueError as error:
        if not any(_UNKNOWN in each.shape for each in inputs):
            raise
        raise ValueError(f"{error}. To match a length that is unknown with a known one, {_MEND_UNKNOWN}") from None


def _check_unknown_chunks(op: Op, inputs: dict[str, Any], geometry: shapes.Geometry) -> None:
    """They cannot be cut anew, so each must hold whole rows, and have its counterpart in the other inputs."""
    x = inputs["x"]
    if _known(x.shape) != geometry.shape:
        raise ValueError(f"{op.x_name} must be broadcast, but a length is unknown; {_MEND_UNKNOWN}")
    for axis in (i for i, size in enumerate(geometry.shape) if size == _UNKNOWN):
        if axis in geometry.axes:
            raise ValueError(f"{op.x_name} has chunks of unknown size along axis {axis}; {_MEND_UNKNOWN}")
        for name, each in inputs.items():
            if type(each) is not float and each.shape[axis] != 1 and each.numblocks[axis] != x.numblocks[axis]:
                raise ValueError(f"{name} and {op.x_name} have different chunks of unknown size; {_MEND_UNKNOWN}")


def reshape(array: Any, shape: Shape) -> Any:
    """Dask's own needs every length. This one carries the axes of unknown length over, in their order."""
    own, shape = _known(array.shape), _known(shape)
    if own == shape:
        return array
    if _UNKNOWN not in own:
        return array.reshape(shape)
    unknown = (axis for axis, size in enumerate(own) if size == _UNKNOWN)
    axes = tuple(next(unknown) if size == _UNKNOWN else len(own) + i for i, size in enumerate(shape))
    new = {axis: size for axis, size in zip(axes, shape, strict=True) if size != _UNKNOWN}
    task, meta = functools.partial(_reshape_chunk, axes, new), array._meta.reshape((0,) * len(shape))
    return da.blockwise(task, axes, array, range(len(own)), new_axes=new, concatenate=True, meta=meta)


def _reshape_chunk(axes: Shape, new: dict[int, int], chunk: np.ndarray) -> np.ndarray:
    return chunk.reshape([new[axis] if axis in new else chunk.shape[axis] for axis in axes])


def _with_whole_rows(x: Any, axes: Shape) -> Any:
    """The other axes are cut anew to keep the chunks' size, if that is known."""
    others = -1 if not x.size else None if math.isnan(x.size) else "auto"
    return x.rechunk({i: -1 if i in axes else None if math.isnan(x.shape[i]) else others for i in range(x.ndim)})


def _by_chunks(op: Op, inputs: dict[str, Any], geometry: shapes.Geometry) -> list[Any]:
    """Inputs and results have x's rank, but for totals."""
    x, axes = inputs["x"], geometry.axes
    x = x if _UNKNOWN in geometry.shape else da.broadcast_to(x, geometry.shape)
    chunks = [tuple(filter(None, sizes)) or (0,) for sizes in x.chunks]
    is_cut = any(len(chunks[axis]) > 1 for axis in axes)
    if is_cut and (op.in_parts is None or 0 in geometry.shape):
        chunks, is_cut = _with_whole_rows(x, axes).chunks, False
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
    return task(parts.write, *values, chunk_weight=parts.share(own, total))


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
    known = [(axis, size) for axis, size in enumerate(value.shape) if not math.isnan(size)]
    return value.rechunk({axis: chunks[axis] if sum(chunks[axis]) == size else (size,) for axis, size in known})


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
    """`from_array` takes a copy, so later changes to the caller's array do not reach the result."""
    if isinstance(value, da.Array):
        return value
    return float(value) if isinstance(value, float) else da.from_array(as_array(name, value), -1, asarray=False)


def as_operand(x: Any, name: str, value: Any) -> Any:
    raise TypeError(f"{name} is a Dask array, which functions of a matrix do not take; call this through map_blocks")


def uniforms(x: Any, shape: Shape, rng: Any) -> Any:
    if _UNKNOWN not in _known(shape):
        drawn = numpy.uniforms(x, shape, rng)
        return drawn if shape else float(drawn)
    rows = _with_whole_rows(x, (x.ndim - 1,)) if not math.isnan(x.shape[-1]) else x
    seeds = _chunked_as(rows.chunks, Role.SEED, float(numpy.uniforms(x, (), rng)))
    chunks = (*rows.chunks[:-1], shape[-1:] * rows.numblocks[-1])
    return da.map_blocks(_draw_for_chunk, rows, seeds, shape[-1], chunks=chunks, meta=_blank(x.ndim, float))


def _draw_for_chunk(rows: np.ndarray, seed: np.ndarray, draws: int) -> np.ndarray:
    return np.random.default_rng(int(seed.item() * 2**53)).random((*rows.shape[:-1], draws))


def add_rows(matrix: Any, gradient: Any, factor: float) -> None:
    raise TypeError("matrix is a Dask array, which cannot be changed in place; pass a NumPy array")


def peek(array: Any) -> None:
    """Looking would compute it."""


def is_deferred(array: Any) -> bool:
    return True


def can_assert(array: Any) -> bool:
    return True


def asserted(is_valid: Any, values: Any, message: str, is_required: bool = False) -> Any:
    def check(is_valid: np.ndarray, values: np.ndarray, block_id: Shape) -> np.ndarray:
        starts = [sum(sizes[:block]) for sizes, block in zip(chunks, block_id, strict=True)]
        raise_unless(np.ma.filled(is_valid, False), values, message, np.nan_to_num(starts))
        return is_valid

    chunks = is_valid.chunks
    return da.map_blocks(check, is_valid, values, meta=_blank(is_valid.ndim, bool))


def cast(array: Any, dtype: str) -> Any:
    return array.astype(dtype)


def to_numpy(array: Any) -> Any:
    return array.compute()


def apply_to_groups(op: Op, x: Any, segment_ids: Any) -> Any:
    """The ids are computed now, and a group may reach anywhere, so each chunk gets all of axis 0."""
    x, ids = beside(x, "x", x), as_array("segment_ids", segment_ids).copy()  # the caller may change theirs
    if x.ndim and math.isnan(x.shape[0]):
        raise ValueError(f"x has chunks of unknown size along axis 0; {_MEND_UNKNOWN}")
    shapes.check_real("x", layouts.type_name(x.dtype))
    numpy_groups.check_ids(shapes.Input("segment_ids", ids.shape, layouts.type_name(ids.dtype)), x.shape)
    x = _with_whole_rows(x, (0,))
    length = len(ids) if op.results[0].extent == "entries" else int(ids.max()) + 1 if len(ids) else 0
    task = functools.partial(numpy.apply_to_groups, op, segment_ids=ids, thread_count=1)
    return x.map_blocks(task, chunks=((length,), *x.chunks[1:]), meta=_blank(x.ndim, float_type(x.dtype)))
