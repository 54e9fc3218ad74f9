"""The maxout unit."""

import math
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from softmaxx.core import kernels as ks
from softmaxx.frameworks import Op, Result, Role, Shape
from softmaxx.frameworks.dispatch import framework_of, labels_of
from softmaxx.frameworks.formulas import Rows
from softmaxx.ops import checks
from softmaxx.ops.curves import copied


def _maxout(rows: Rows, x: Any) -> list[Any]:
    top = rows.max(x)
    return [rows.xp.where(top == -math.inf, -math.inf, top)]


def _maxout_grad(rows: Rows, x: Any, grad_output: Any) -> list[Any]:
    xp, top = rows.xp, rows.max(x)
    ties = xp.where((x == top) & (top > -math.inf), xp.ones_like(x), 0.0)
    return [xp.where(ties > 0, grad_output / xp.clip(rows.sum(ties), 1, None), xp.where(top == top, 0.0, top))]


_MAXOUT_GRAD = Op("maxout_grad", ks.Maxout(), _maxout_grad, roles={"grad_output": Role.PER_ROW})
_MAXOUT = Op(
    "maxout",
    ks.Maxout(),
    _maxout,
    (Result("largest", "rows"),),
    derivatives={"x": lambda run, saved, upstream: run(_MAXOUT_GRAD, saved["x"], {"grad_output": upstream})},
)


def maxout(x: Any, pieces: int, axis: int = -1, *, out: Any = None) -> Any:
    """The largest of each run of `pieces` adjacent entries along `axis`, whose length that must divide."""
    axis = checks.one_axis(axis, x)
    if (labelled := labels_of("x", x)) is not None:
        axes = [None if i == axis % x.ndim else i for i in range(x.ndim)]
        result = labelled.relabelled(maxout(labelled.values, pieces, axis), axes)
        return result if out is None else copied(result, None, out)
    runs, axis = _runs(checks.array("x", x), pieces, axis)
    return framework_of(type(x)).apply(_MAXOUT, runs, {}, axis + 1, None, out, False)


def maxout_grad(x: Any, grad_output: Any, pieces: int, axis: int = -1, *, out: Any = None) -> Any:
    """grad_output at each run's largest entry, and 0 at the others. Ties share it evenly."""
    x, axis = checks.array("x", x), checks.one_axis(axis, x)
    if (labelled := labels_of("x", x)) is not None:
        upstream = labelled.line_up(
            "grad_output", grad_output, [None if i == axis % x.ndim else i for i in range(x.ndim)]
        )
        gradient = labelled.relabelled(maxout_grad(labelled.values, upstream, pieces, axis), range(x.ndim))
    else:
        (runs, axis), others = _runs(x, pieces, axis), {"grad_output": grad_output}
        gradient = framework_of(type(x)).apply(_MAXOUT_GRAD, runs, others, axis + 1, None, None, False)
        gradient = _reshape(gradient, x.shape)
    return gradient if out is None else copied(gradient, None, out)


def _runs(x: Any, pieces: Any, axis: int) -> tuple[Any, int]:
    """A view with the axis split in two."""
    pieces = checks.integer("pieces", pieces)
    if not -x.ndim <= axis < x.ndim:
        normalize_axis_index(axis, x.ndim)
    shape, axis = tuple(x.shape), axis % x.ndim
    if shape[axis] != shape[axis]:  # NaN, which is how Dask marks it
        raise ValueError(f"x has chunks of unknown size along axis {axis}; call compute_chunk_sizes() first")
    if pieces < 1 or shape[axis] % pieces:
        raise ValueError(f"pieces is {pieces}; pass a number that divides the length of axis {axis}, {shape[axis]}")
    return _reshape(x, (*shape[:axis], shape[axis] // pieces, pieces, *shape[axis + 1 :])), axis


def _reshape(x: Any, shape: Shape) -> Any:
    """A Dask array's method fails where the length of another axis is unknown."""
    reshape = getattr(framework_of(type(x)), "reshape", None)
    return reshape(x, shape) if reshape else x.reshape(shape)
