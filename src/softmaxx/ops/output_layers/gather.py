"""Products of each vector with a few rows of a large matrix, and their gradients. An id of -1 stands for no row."""

import math
from typing import NamedTuple

from softmaxx.backends.formulas import Context
from softmaxx.backends.vjp import Backward
from softmaxx.core import kernels
from softmaxx.core.op import Op, Result
from softmaxx.core.types import Array


class GatherOptions(NamedTuple):
    is_sparse: bool  # the gradients of the matrix and the bias


def _rows(context: Context, table: Array, ids: Array, like: Array, is_sparse: bool = False) -> Array:
    backend = context.backend
    if not table.shape[0]:  # a tree of one class has no nodes
        return backend.cast(table.sum(0), backend.dtype_of(like))
    return backend.cast(backend.take_rows(table, context.xp.clip(ids, 0, None), is_sparse), backend.dtype_of(like))


def _gather_dot(context: Context, x: Array, matrix: Array, ids: Array, bias: Array | None = None) -> list[Array]:
    xp, is_sparse = context.xp, context.options.is_sparse
    x = xp.where(xp.all(ids < 0, 0)[:, None], 0.0, x)  # zero the ignored rows first, since NaN times 0 is NaN
    scores = (_rows(context, matrix, ids, x, is_sparse) * x).sum(-1)
    return [xp.where(ids < 0, -math.inf, scores if bias is None else scores + _rows(context, bias, ids, x, is_sparse))]


def _gather_sum(context: Context, x: Array, matrix: Array, ids: Array) -> list[Array]:
    return [(context.xp.where(ids < 0, 0.0, x)[..., None] * _rows(context, matrix, ids, x)).sum(0)]


def _scatter_add(context: Context, x: Array, ids: Array, scales: Array, matrix: Array) -> list[Array]:
    """The matrix gives only its shape."""
    xp, (rows, width) = context.xp, matrix.shape
    terms = xp.where(ids[..., None] < 0, 0.0, scales[..., None] * x).reshape(math.prod(ids.shape), width)
    return [context.backend.segment_sum(terms, xp.where(ids < 0, rows, ids).reshape(-1), rows + 1)[:rows]]


GATHER_SUM = Op(
    "gather_sum",
    {"x": "k n", "matrix": "v d", "ids": "k n"},
    (Result("out", "n d"),),
    formula=_gather_sum,
    kernel=kernels.GatherSum(),
)
_SCATTER_ADD = Op(
    "scatter_add",
    {"x": "n d", "ids": "k n", "scales": "k n", "matrix": "v d"},
    (Result("out", "v d"),),
    formula=_scatter_add,
    kernel=kernels.ScatterAdd(accumulates=False),
)


def _vectors_vjp(backward: Backward, upstream: Array) -> Array:
    return backward.apply(GATHER_SUM, upstream, {"matrix": backward.saved["matrix"], "ids": backward.saved["ids"]})


def _table_gradient(backward: Backward, table: Array, scales: Array, vectors: Array) -> object:
    ids, is_vector = backward.saved["ids"], table.ndim == 1
    if backward.call.options == GatherOptions(is_sparse=True):
        return backward.backend.sparse_gradient(tuple(table.shape), ids, scales, vectors)
    operands = {
        "ids": ids,
        "scales": scales,
        "matrix": backward.backend.stop_gradient(table[:, None] if is_vector else table),
    }
    gradient = backward.apply(_SCATTER_ADD, vectors, operands)
    return gradient[:, 0] if is_vector else gradient


def _matrix_vjp(backward: Backward, upstream: Array) -> object:
    return _table_gradient(backward, backward.saved["matrix"], upstream, backward.saved["x"])


def _bias_vjp(backward: Backward, upstream: Array) -> object:
    return _table_gradient(
        backward, backward.saved["bias"], upstream, backward.backend.xp.ones_like(upstream[0])[:, None]
    )


GATHER_DOT = Op(
    "gather_dot",
    {"x": "n d", "matrix": "v d", "ids": "k n", "bias": "v"},
    (Result("scores", "k n"),),
    formula=_gather_dot,
    kernel=kernels.GatherDot(),
    options=GatherOptions,
    vjps={"x": _vectors_vjp, "matrix": _matrix_vjp, "bias": _bias_vjp},
)
