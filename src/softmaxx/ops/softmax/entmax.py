"""sparsemax and 1.5-entmax: relatives of softmax that give exact zeros. Each is (logits - threshold)+ to some power."""

import functools
import math
from typing import Any, Literal

from softmaxx.backends.dispatch import apply
from softmaxx.backends.formulas import Rows
from softmaxx.backends.vjp import Backward
from softmaxx.core import kernels
from softmaxx.core.op import Op, Role
from softmaxx.core.types import Array, ArrayLike, ArrayT, Input, OneAxis, Operand
from softmaxx.ops import checks
from softmaxx.ops.softmax.formula import LOGIT_OPERANDS, ranking, read_logits
from softmaxx.ops.softmax.gradients import temperature_vjp


def _support(rows: Rows, z: Array, power: int) -> Array:
    """An entry is in it if, as the threshold, it would leave those above it less than all the mass."""
    xp, backend, (axis,) = rows.xp, rows.backend, rows.axes
    moved = xp.moveaxis(backend.stop_gradient(z), axis, -1)
    falling = backend.cast(backend.take_along_rows(moved, ranking(rows, moved)), "float64")
    counts, sums = backend.arange(moved.shape[-1], z) + 1, xp.cumsum(falling, -1)
    squares = xp.cumsum(falling * falling, -1) - 2 * sums * falling + counts * falling * falling
    is_in = (sums - counts * falling if power == 1 else squares) < 1
    return z >= -rows.max(xp.moveaxis(xp.where(is_in, -falling, 0.0), -1, axis))


def _entmax(power: int, rows: Rows, x: Array, where: Array | None = None, temperature: Operand = 1.0) -> list[Array]:
    xp, logits = rows.xp, read_logits(rows, x, where=where)
    top = rows.backend.stop_gradient(rows.max(logits))
    is_near = (rows.backend.stop_gradient(logits) - top) / temperature > -2 * power
    gaps = xp.where(is_near, logits - xp.where(xp.isfinite(top), top, 0.0), 0.0) / temperature / power
    z = xp.where(is_near | (logits == top) | (top != top), gaps, -2.0)
    is_in = _support(rows, z, power) if rows.axes else z == z
    count = rows.sum(xp.where(is_in, xp.ones_like(z), 0.0))
    centred = xp.where(is_in, z - rows.sum(xp.where(is_in, z, 0.0)) / count, 0.0)
    lift = 1 / count if power == 1 else xp.sqrt((1 - rows.sum(centred * centred)) / count)
    has_no_limit = (top != top) | ((top == math.inf) & (count > 1))
    p = xp.where(is_in & (top != -math.inf), xp.clip(centred + lift, 0.0, None) ** power, 0.0)
    return [
        p + xp.where(has_no_limit, x, 0.0) * xp.where(has_no_limit, math.nan, xp.zeros_like(top))
    ]  # and its gradient


def _entmax_grad(power: int, rows: Rows, p: Array, grad_output: Array, temperature: Operand = 1.0) -> list[Array]:
    xp = rows.xp
    slopes = xp.where(p == 0, 0.0, 1 + 0 * p if power == 1 else xp.sqrt(xp.where(p == 0, 1.0, p)))
    weighted, total = slopes * xp.where(p == 0, 0.0, grad_output), rows.sum(slopes)
    return [(weighted - slopes * rows.sum(weighted) / xp.where(total == 0, 1.0, total)) / temperature]


def _ops(name: str, power: Literal[1, 2]) -> tuple[Op, Op]:
    def vjp(backward: Backward, upstream: Array) -> Array:
        operands = checks.present(grad_output=upstream, temperature=backward.saved.get("temperature"))
        return backward.apply(grad, backward.saved["out"], operands)

    kernel, roles = kernels.Entmax(power), {"grad_output": Role.MATCHING, "temperature": Role.PER_ROW}
    grad = Op(f"{name}_grad", roles, formula=functools.partial(_entmax_grad, power), kernel=kernel, x_name="probs")
    return grad, Op(
        name,
        LOGIT_OPERANDS,
        formula=functools.partial(_entmax, power),
        kernel=kernel,
        vjps={"x": vjp, "temperature": temperature_vjp},
        saves={"x": ("out", "temperature"), "temperature": ("out", "temperature", "x")},
        logits=("x",),
    )


(_SPARSEMAX_GRAD, _SPARSEMAX), (_ENTMAX15_GRAD, _ENTMAX15) = _ops("sparsemax", 1), _ops("entmax15", 2)


def _run(op: Op, x: object, axis: object, temperature: object, **operands: object) -> Any:
    present = checks.present(**operands) | checks.positive("temperature", temperature, x)
    return apply(op, x, present, axis=checks.one_axis(axis, x))


def sparsemax(
    x: Input[ArrayT], axis: OneAxis = -1, *, temperature: ArrayLike = 1.0, where: ArrayLike | None = None
) -> ArrayT:
    """The distribution along `axis` that is nearest to x / temperature. The arguments and special rows are `softmax`'s.

    >>> smx.sparsemax([1.0, 0.5, -1.0])
    array([0.75, 0.25, 0.  ])
    """
    return _run(_SPARSEMAX, x, axis, temperature, where=where)


def sparsemax_grad(
    probs: Input[ArrayT], grad_output: ArrayLike, axis: OneAxis = -1, *, temperature: ArrayLike = 1.0
) -> ArrayT:
    """As `softmax_grad`, for `sparsemax`.

    >>> smx.sparsemax_grad([0.75, 0.25, 0.0], [1.0, 0.0, 9.0])
    array([ 0.5, -0.5,  0. ])
    """
    return _run(_SPARSEMAX_GRAD, probs, axis, temperature, grad_output=grad_output)


def entmax15(
    x: Input[ArrayT], axis: OneAxis = -1, *, temperature: ArrayLike = 1.0, where: ArrayLike | None = None
) -> ArrayT:
    """Between softmax and `sparsemax`: max(x / (2 * temperature) - t, 0)**2, for the t at which that sums to 1.

    >>> smx.entmax15([1.0, 0.5, -1.0]).round(3)
    array([0.674, 0.326, 0.   ])
    """
    return _run(_ENTMAX15, x, axis, temperature, where=where)


def entmax15_grad(
    probs: Input[ArrayT], grad_output: ArrayLike, axis: OneAxis = -1, *, temperature: ArrayLike = 1.0
) -> ArrayT:
    """As `softmax_grad`, for `entmax15`.

    >>> smx.entmax15_grad([0.25, 0.25, 0.25, 0.25], [1.0, 0.0, 0.0, 0.0])
    array([ 0.375, -0.125, -0.125, -0.125])
    """
    return _run(_ENTMAX15_GRAD, probs, axis, temperature, grad_output=grad_output)
