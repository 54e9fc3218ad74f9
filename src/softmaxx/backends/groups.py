"""Runs an op on ragged groups: brings equal ids together, and passes the bounds of their runs as an operand."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from softmaxx.backends.inputs import as_array
from softmaxx.core.dtypes import INTEGERS, dtype_name
from softmaxx.core.op import Op
from softmaxx.core.types import Array, Shape

if TYPE_CHECKING:
    from softmaxx.backends.base import Backend

_NEGATIVE_ID = "segment_ids holds {value} at index {index}; ids must be 0 or more"


def apply(backend: Backend[Any], op: Op, x: Array, segment_ids: object) -> Array:
    """The op's one result: for each entry, or for each id from 0 to the largest."""
    x, ids = backend.as_matrix_operand("x", x, x), backend.asarray("segment_ids", segment_ids)
    is_ours, width = not isinstance(ids, np.ndarray), math.prod(x.shape[1:])
    ids = backend.as_matrix_operand("segment_ids", ids, x) if is_ours else ids
    check_ids(tuple(ids.shape), backend.dtype_of(ids) if is_ours else dtype_name(ids.dtype), tuple(x.shape))
    is_per_id, known = op.results[0].shape == "rows", backend.peek(ids) if is_ours else ids
    order: Array | None
    if known is None:
        order, bounds = _sort_deferred(backend, backend.cast(ids, "int64"), is_per_id)
    else:
        host_order, host_bounds = _sort_on_host(as_array("segment_ids", known), is_per_id, width)
        order = None if host_order is None else backend.from_host(host_order, x)
        bounds = backend.from_host(host_bounds, x)
    table = backend.reshape(x if order is None else backend.take_rows(x, order), (x.shape[0], width))
    result = backend.apply(op, table, {"bounds": bounds}, 0, keepdims=True)
    result = result if x.ndim == 2 else result.reshape(result.shape[0], *x.shape[1:])
    return result if order is None or is_per_id else backend.unpermute(result, order)


def check_ids(shape: Shape, dtype: str, x_shape: Shape) -> None:
    if dtype not in INTEGERS and 0 not in shape:
        raise TypeError(
            f"segment_ids has dtype {dtype}; pass integers, such as np.unique(labels, return_inverse=True)[1]"
        )
    if not x_shape or shape != x_shape[:1]:
        raise ValueError(f"segment_ids has shape {shape} and x has {x_shape}; pass one id for each entry of axis 0")


def _sort_deferred(backend: Backend[Any], ids: Array, is_per_id: bool) -> tuple[Array, Array]:
    xp = backend.xp
    waits_anyway = is_per_id and not backend.is_deferred(ids)
    ids = xp.where(backend.assert_all(ids >= 0, ids, _NEGATIVE_ID, is_required=waits_anyway), ids, ids - 1)
    rising = backend.take_rows(ids, order := xp.argsort(ids, stable=True))
    if is_per_id:
        return order, backend.searchsorted(rising, backend.arange(backend.count_segments(ids) + 1, ids) - 1)
    # Each entry gives the start of its run, so there are as many groups as entries, and all but one a run are empty.
    end = backend.arange(1, ids) + ids.shape[0]
    return order, xp.concatenate([backend.searchsorted(rising, rising - 1), end])


def _sort_on_host(ids: np.ndarray, is_per_id: bool, width: int) -> tuple[np.ndarray | None, np.ndarray]:
    if type(ids) is not np.ndarray and np.ma.is_masked(ids):
        raise ValueError("segment_ids has masked entries; give every entry an id, and mask x to drop some")
    order, bounds, unique = sort_into_runs(np.asarray(ids))
    if len(unique) and unique[0] < 0:
        raise ValueError(_NEGATIVE_ID.format(value=unique[0], index=ids.argmin()))
    count = int(unique[-1]) + 1 if len(unique) else 0
    if not is_per_id or count == len(unique):
        return order, bounds
    if count * width > 1 << 27 and count > 1024 * len(unique):
        advice = "number the groups densely with np.unique(segment_ids, return_inverse=True)[1]"
        raise ValueError(
            f"segment_ids reaches {count - 1}, and the result has an entry for every id up to that; {advice}"
        )
    return order, bounds.repeat(np.diff(np.concatenate([[-1], unique.astype(np.int64), [count]])))


def _runs(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bounds of each run of equal ids, and its id."""
    is_bound = np.empty(len(ids) + 1, bool)
    is_bound[0] = is_bound[-1] = True
    np.not_equal(ids[1:], ids[:-1], out=is_bound[1:-1])
    bounds = is_bound.nonzero()[0]
    return bounds, ids.take(bounds[:-1])


def _is_sorted(ids: np.ndarray) -> bool:
    return not (ids[1:] < ids[:-1]).any()


def sort_into_runs(ids: np.ndarray) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
    """The stable order that sorts the ids (None if they are sorted), and the runs in that order."""
    if _is_sorted(ids[:64]):
        bounds, unique = _runs(ids)
        if _is_sorted(unique):
            return None, bounds, unique
    index_bits = len(ids).bit_length()
    if max(int(ids.max()), -int(ids.min())).bit_length() + index_bits > 63:
        order = np.argsort(ids, kind="stable")
        return order, *_runs(ids[order])
    keys = np.left_shift(ids, index_bits, dtype=np.int64, casting="unsafe")  # a plain sort is far faster than argsort
    keys |= np.arange(len(ids))
    keys.sort()
    order = keys & (1 << index_bits) - 1
    keys >>= index_bits
    return order, *_runs(keys)
