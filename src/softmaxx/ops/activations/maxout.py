"""The maxout unit."""

import math
from typing import SupportsIndex

from numpy.exceptions import AxisError

from softmaxx.backends.dispatch import apply, backend_of, labels_of
from softmaxx.backends.formulas import Rows
from softmaxx.backends.vjp import Backward
from softmaxx.core import kernels
from softmaxx.core.op import Op, Result, Role
from softmaxx.core.types import Array, ArrayLike, ArrayT, Input, OneAxis
from softmaxx.ops import checks
from softmaxx.ops.elementwise import copied


def _maxout(rows: Rows, x: Array) -> list[Array]:
    top = rows.max(x)
    return [rows.xp.where(top == -math.inf, -math.inf, top)]  # so that a row of -inf gets no gradient


def _maxout_grad(rows: Rows, x: Array, grad_output: Array) -> list[Array]:
    xp, top = rows.xp, rows.max(x)
    ties = xp.where((x == top) & (top > -math.inf), xp.ones_like(x), 0.0)
    return [xp.where(ties > 0, grad_output / xp.clip(rows.sum(ties), 1, None), xp.where(top == top, 0.0, top))]


def _vjp(backward: Backward, upstream: Array) -> Array:
    return backward.apply(_MAXOUT_GRAD, backward.saved["x"], {"grad_output": upstream})


_MAXOUT = Op("maxout", {}, (Result("largest", "rows"),), formula=_maxout, kernel=kernels.Maxout(), vjps={"x": _vjp})
_MAXOUT_GRAD = Op("maxout_grad", {"grad_output": Role.PER_ROW}, formula=_maxout_grad, kernel=kernels.Maxout())


def maxout(x: Input[ArrayT], pieces: SupportsIndex, axis: OneAxis = -1, *, out: ArrayT | None = None) -> ArrayT:
    """The largest of each run of `pieces` adjacent entries along `axis`, whose length that must divide.

    >>> act.maxout([1.0, 4.0, 3.0, 2.0], 2)
    array([4., 3.])
    """
    array, axis = checks.array("x", x), checks.one_axis(axis, x)
    if (labelled := labels_of("x", x)) is not None:
        result = labelled.relabelled(maxout(labelled.values, pieces, axis), _other_axes(array, axis))
        return result if out is None else copied(result, None, out)
    runs, axis = _runs(array, pieces, axis)
    return apply(_MAXOUT, runs, {}, axis=axis + 1, out=out)


def maxout_grad(
    x: Input[ArrayT], grad_output: ArrayLike, pieces: SupportsIndex, axis: OneAxis = -1, *, out: ArrayT | None = None
) -> ArrayT:
    """grad_output at each run's largest entry, and 0 at the others, in x's shape. Ties share it evenly.

    >>> act.maxout_grad([1.0, 4.0, 3.0, 3.0], [1.0, 1.0], 2)
    array([0. , 1. , 0.5, 0.5])
    """
    array, axis = checks.array("x", x), checks.one_axis(axis, x)
    if (labelled := labels_of("x", x)) is not None:
        upstream = labelled.align("grad_output", grad_output, _other_axes(array, axis))
        gradient = labelled.relabelled(maxout_grad(labelled.values, upstream, pieces, axis), range(array.ndim))
    else:
        runs, axis = _runs(array, pieces, axis)
        gradient = apply(_MAXOUT_GRAD, runs, {"grad_output": grad_output}, axis=axis + 1)
        gradient = backend_of(array).reshape(gradient, tuple(array.shape))
    return gradient if out is None else copied(gradient, None, out)


def _other_axes(x: Array, axis: int) -> list[int | None]:
    return [None if i == axis % x.ndim else i for i in range(x.ndim)]


def _runs(x: Array, pieces: object, axis: int) -> tuple[Array, int]:
    """A view with the axis split in two."""
    pieces = checks.integer("pieces", pieces)
    if not -x.ndim <= axis < x.ndim:
        raise AxisError(axis, x.ndim)
    shape, axis = tuple(x.shape), axis % x.ndim
    if isinstance(shape[axis], float):  # NaN, which is how Dask marks it
        raise ValueError(f"x has chunks of unknown size along axis {axis}; call compute_chunk_sizes() first")
    if pieces < 1 or shape[axis] % pieces:
        raise ValueError(f"pieces is {pieces}; pass a number that divides the length of axis {axis}, {shape[axis]}")
    return backend_of(x).reshape(x, (*shape[:axis], shape[axis] // pieces, pieces, *shape[axis + 1 :])), axis
