"""Runs an Op on Dask arrays: lazily, chunk by chunk, and on one thread a task, since Dask fills the cores itself."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from numpy.typing import DTypeLike

from softmaxx.backends import formulas, groups, integers
from softmaxx.backends.base import Backend
from softmaxx.backends.inputs import as_array
from softmaxx.backends.numpy.backend import NumpyBackend
from softmaxx.core import shapes
from softmaxx.core.dtypes import check_real, dtype_name, float_type, numpy_dtype
from softmaxx.core.op import Call, Chunked, Op, Result, Role
from softmaxx.core.shapes import Geometry
from softmaxx.core.types import Axis, Operands, Rng, Shape
from softmaxx.core.validation import raise_unless
from softmaxx.cpu.runtime.threads import ThreadConfig

_ON_CHUNKS = NumpyBackend(ThreadConfig(1))
_FAN_IN = 16  # summaries that one task merges


class _Unknown(int):
    """Stands for an unknown length in the checks of shapes, since Dask's NaN does not equal itself."""

    def __repr__(self) -> str:
        return "nan"


_UNKNOWN = _Unknown(2**62)
_ADVICE = "call compute_chunk_sizes() first"


def _known(shape: Shape) -> Shape:
    return tuple(_UNKNOWN if math.isnan(size) else size for size in shape)


class DaskBackend(Backend[da.Array]):
    xp = da

    def apply(
        self,
        op: Op,
        x: da.Array,
        operands: Operands,
        axis: Axis = (),
        dtype: str | None = None,
        out: object = None,
        keepdims: bool = False,
        options: tuple[object, ...] | None = None,
    ) -> Any:
        if out is not None:
            raise TypeError("out is given, but a Dask array cannot be written in place; leave it out, or see da.store")
        call = Call(op, ("x", *operands), axis, dtype, keepdims, options)
        values = [x, *(self.asarray_like(name, value, x) for name, value in operands.items())]
        if integers.may_round(self, call, values):
            return integers.apply_shifted(self, call, values)
        specs = formulas.specs_of(self, call, values)
        geometry = shapes.infer(call, specs, "float64")
        arrays = {
            name: each if type(each) is float else self.reshape(each, shape)
            for name, each, shape in zip(call.names, values, _align(op, specs, geometry), strict=True)
        }
        if _UNKNOWN in geometry.shape:
            _check_unknown_chunks(op, arrays, geometry)
        if op.is_composite:
            results = formulas.evaluate(self, call, values)
        else:
            pairs = zip(_by_chunks(op, arrays, geometry), op.returned, strict=True)
            results = tuple(
                each.squeeze(geometry.axes) if result.shape == "rows" and not keepdims else each
                for each, result in pairs
            )
        return results if len(results) > 1 else results[0]

    def apply_to_groups(self, op: Op, x: da.Array, segment_ids: object) -> da.Array:
        """The ids are computed now, and a group may reach anywhere, so each chunk gets all of axis 0."""
        ids = as_array("segment_ids", segment_ids).copy()  # the caller may change theirs
        if x.ndim and math.isnan(x.shape[0]):
            raise ValueError(f"x has chunks of unknown size along axis 0; {_ADVICE}")
        check_real("x", dtype_name(x.dtype))
        groups.check_ids(ids.shape, dtype_name(ids.dtype), x.shape)
        x = _with_whole_rows(x, (0,))
        length = len(ids) if op.results[0].shape == "entries" else int(ids.max()) + 1 if len(ids) else 0
        task = functools.partial(_ON_CHUNKS.apply_to_groups, op, segment_ids=ids)
        return x.map_blocks(task, chunks=((length,), *x.chunks[1:]), meta=_blank(x.ndim, float_type(x.dtype)))

    def cast(self, array: da.Array, dtype: str) -> da.Array:
        return array.astype(numpy_dtype(dtype))

    def asarray(self, name: str, value: object) -> Any:
        return value if isinstance(value, da.Array) else as_array(name, value)

    def asarray_like(self, name: str, value: object, like: da.Array) -> da.Array | float:
        """`from_array` takes a copy, so later changes to the caller's array do not reach the result."""
        if isinstance(value, da.Array):
            return value
        return float(value) if isinstance(value, float) else da.from_array(as_array(name, value), -1, asarray=False)

    def to_numpy(self, array: da.Array) -> np.ndarray:
        return array.compute()

    def is_deferred(self, array: da.Array) -> bool:
        return True

    def assert_all(self, is_valid: da.Array, values: da.Array, message: str, is_required: bool = False) -> da.Array:
        def check(is_valid: np.ndarray, values: np.ndarray, block_id: Shape) -> np.ndarray:
            starts = [sum(sizes[:block]) for sizes, block in zip(chunks, block_id, strict=True)]
            raise_unless(np.ma.filled(is_valid, False), values, message, np.nan_to_num(starts))
            return is_valid

        chunks = is_valid.chunks
        return da.map_blocks(check, is_valid, values, meta=_blank(is_valid.ndim, bool))

    def uniforms(self, shape: Shape, rng: Rng, like: da.Array) -> Any:
        if _UNKNOWN not in _known(shape):
            drawn = super().uniforms(shape, rng, like)
            return drawn if shape else float(drawn)
        rows = _with_whole_rows(like, (like.ndim - 1,)) if not math.isnan(like.shape[-1]) else like
        seeds = _chunked_as(rows.chunks, Role.SEED, self.uniforms((), rng, like))
        chunks = (*rows.chunks[:-1], shape[-1:] * rows.numblocks[-1])
        return da.map_blocks(_draw_for_chunk, rows, seeds, shape[-1], chunks=chunks, meta=_blank(like.ndim, float))

    def contiguous(self, array: da.Array) -> da.Array:
        return array.map_blocks(np.ascontiguousarray, meta=meta_from_array(array))

    def shape_of(self, array: da.Array) -> Shape:
        return _known(array.shape)

    def reshape(self, array: da.Array, shape: Shape) -> da.Array:
        """Dask's own needs every length. This one carries the axes of unknown length over, in their order."""
        own, shape = _known(array.shape), _known(shape)
        if own == shape or _UNKNOWN not in own:
            return array if own == shape else array.reshape(shape)
        unknown = (axis for axis, size in enumerate(own) if size == _UNKNOWN)
        axes = tuple(next(unknown) if size == _UNKNOWN else len(own) + i for i, size in enumerate(shape))
        new = {axis: size for axis, size in zip(axes, shape, strict=True) if size != _UNKNOWN}
        task, meta = functools.partial(_reshape_chunk, axes, new), meta_from_array(array, len(shape))
        return da.blockwise(task, axes, array, range(len(own)), new_axes=new, concatenate=True, meta=meta)

    def arange(self, count: int, like: da.Array) -> Any:
        return np.arange(count)

    def take_rows(self, table: da.Array, ids: da.Array, is_sparse: bool = False) -> da.Array:
        """For a table with one axis."""
        axes, meta = tuple(range(ids.ndim)), _blank(ids.ndim, table.dtype)
        return da.blockwise(np.take, axes, table, (ids.ndim,), ids, axes, concatenate=True, meta=meta)


BACKEND = DaskBackend()


def _align(op: Op, specs: Sequence[shapes.Spec], geometry: Geometry) -> list[Shape]:
    try:
        return shapes.align(op, specs, geometry)
    except ValueError as error:
        if not any(_UNKNOWN in each.shape for each in specs):
            raise
        raise ValueError(f"{error}. To match a length that is unknown with a known one, {_ADVICE}") from None


def _check_unknown_chunks(op: Op, inputs: Operands, geometry: Geometry) -> None:
    """They cannot be cut anew, so each must hold whole rows, and have its counterpart in the other inputs."""
    x = inputs["x"]
    if _known(x.shape) != geometry.shape:
        raise ValueError(f"{op.x_name} must be broadcast, but a length is unknown; {_ADVICE}")
    for axis in (i for i, size in enumerate(geometry.shape) if size == _UNKNOWN):
        if axis in geometry.axes:
            raise ValueError(f"{op.x_name} has chunks of unknown size along axis {axis}; {_ADVICE}")
        for name, each in inputs.items():
            if type(each) is not float and each.shape[axis] != 1 and each.numblocks[axis] != x.numblocks[axis]:
                raise ValueError(f"{name} and {op.x_name} have different chunks of unknown size; {_ADVICE}")


def _reshape_chunk(axes: Shape, new: dict[int, int], chunk: np.ndarray) -> np.ndarray:
    return chunk.reshape([new[axis] if axis in new else chunk.shape[axis] for axis in axes])


def _with_whole_rows(x: da.Array, axes: Shape) -> da.Array:
    """The other axes are cut anew to keep the chunks' size, if that is known."""
    others = -1 if not x.size else None if math.isnan(x.size) else "auto"
    return x.rechunk({i: -1 if i in axes else None if math.isnan(x.shape[i]) else others for i in range(x.ndim)})


def _by_chunks(op: Op, inputs: Operands, geometry: Geometry) -> list[da.Array]:
    """Inputs and results have x's rank, but for totals."""
    x, axes = inputs["x"], geometry.axes
    x = x if _UNKNOWN in geometry.shape else da.broadcast_to(x, geometry.shape)
    chunks = [tuple(filter(None, sizes)) or (0,) for sizes in x.chunks]
    is_cut = any(len(chunks[axis]) > 1 for axis in axes)
    if is_cut and (op.chunked is None or 0 in geometry.shape):
        chunks, is_cut = _with_whole_rows(x, axes).chunks, False
    inputs = {name: _chunked_as(chunks, op.role(name), each) for name, each in (inputs | {"x": x}).items()}
    if not is_cut:
        return _of_chunks(op, inputs, geometry)

    chunked, task = op.chunked, functools.partial(_run_chunk, names=tuple(inputs), geometry=geometry)
    assert chunked is not None
    one_each = tuple((1,) * len(sizes) if i in axes else sizes for i, sizes in enumerate(chunks))
    meta, temperature = _blank(x.ndim, chunked.record), inputs.get("temperature", 1.0)
    summarise = functools.partial(_summarise, chunked, task)
    own = da.map_blocks(summarise, temperature, *inputs.values(), chunks=one_each, meta=meta)
    total = da.reduction(own, _as_it_is, chunked.merge, axes, True, chunked.record, split_every=_FAN_IN, meta=meta)

    def finish(result: Result) -> da.Array:
        dtype = geometry.dtype_of(result)
        if result.shape == "rows":
            return da.map_blocks(chunked.row_result, total, result.name, dtype, meta=_blank(x.ndim, dtype))
        write, meta = functools.partial(_write_chunk, chunked, task), _meta_of(result, x, geometry)
        return da.map_blocks(write, own, total, *inputs.values(), chunks=tuple(chunks), meta=meta)

    return [finish(result) for result in op.returned]


def _as_it_is(summaries: np.ndarray, **settings: object) -> np.ndarray:
    return summaries


def _summarise(
    chunked: Chunked, task: Callable[..., Any], temperature: np.ndarray | float, *values: object
) -> np.ndarray:
    return chunked.pack(*task(chunked.summarise, *values), temperature)


def _write_chunk(
    chunked: Chunked, task: Callable[..., Any], own: np.ndarray, total: np.ndarray, *values: object
) -> np.ndarray:
    return task(chunked.write, *values, chunk_weight=chunked.chunk_weight(own, total))


def _meta_of(result: Result, x: da.Array, geometry: Geometry) -> np.ndarray:
    meta = _blank(x.ndim, geometry.dtype_of(result))
    return np.ma.MaskedArray(meta) if np.ma.isMaskedArray(meta_from_array(x)) and result.shape == "entries" else meta


def _blank(rank: int, dtype: DTypeLike) -> np.ndarray:
    return np.empty((0,) * rank, dtype)


def _chunked_as(chunks: Sequence[Shape], role: Role | str, value: Any) -> Any:
    if role is Role.SEED:  # each chunk needs its own
        first = int(value * 2**53)
        return da.from_array(np.random.default_rng(first).random(tuple(map(len, chunks))), 1)
    if type(value) is float:
        return value
    known = [(axis, size) for axis, size in enumerate(value.shape) if not math.isnan(size)]
    return value.rechunk({axis: chunks[axis] if sum(chunks[axis]) == size else (size,) for axis, size in known})


def _of_chunks(op: Op, inputs: Operands, geometry: Geometry) -> list[da.Array]:
    """The op's results for each chunk alone. Totals are then added up."""
    x = inputs["x"]
    task = functools.partial(_run_chunk, op, names=tuple(inputs), geometry=geometry)

    def mapped(result: Result, function: Callable[..., object], *arguments: object) -> da.Array:
        reduced = {"entries": (), "total": range(x.ndim)}.get(result.shape, geometry.axes)
        length = geometry.sizes["lists"] if result.shape == "lists" else 1
        chunks = tuple((length,) * len(sizes) if i in reduced else sizes for i, sizes in enumerate(x.chunks))
        return da.map_blocks(function, *arguments, chunks=chunks, meta=_meta_of(result, x, geometry))

    found = mapped(op.returned[0], task, *inputs.values())
    if len(op.returned) == 1:
        return [found]
    results = [mapped(result, operator.getitem, found, i) for i, result in enumerate(op.returned)]
    return [each.sum() if result.shape == "total" else each for each, result in zip(results, op.returned, strict=True)]


def _run_chunk(op: Op, x: Any, *values: Any, names: Sequence[str], geometry: Geometry, **more: Any) -> Any:
    others = dict(zip(names[1:], values, strict=True)) | more
    found = _ON_CHUNKS.apply(op, x, others, geometry.axes, geometry.dtype, keepdims=True)
    if len(op.returned) == 1:
        return found
    return tuple(np.reshape(each, (1,) * x.ndim) if not each.ndim else each for each in found)


def _draw_for_chunk(rows: np.ndarray, seed: np.ndarray, draws: int) -> np.ndarray:
    return np.random.default_rng(int(seed.item() * 2**53)).random((*rows.shape[:-1], draws))
