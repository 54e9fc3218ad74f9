"""logsumexp, with weights of either sign."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypedDict, Unpack, overload

from softmaxx.backends.dispatch import backend_of
from softmaxx.backends.formulas import Rows
from softmaxx.core import kernels
from softmaxx.core.op import Op, Result, Role
from softmaxx.core.types import Array, ArrayLike, ArrayT, AxisLike, DTypeLike, Input, Operand
from softmaxx.ops import checks
from softmaxx.ops.elementwise import Maths, fused
from softmaxx.ops.softmax.formula import LOGIT_OPERANDS, distribution, read_logits
from softmaxx.ops.softmax.forward import LOGSUMEXP, ROW_TOTAL, family_op, logit_operands, logsumexp_vjp


def _signed_logsumexp(rows: Rows, x: Array, b: Operand | None = None, **operands: Any) -> list[Array]:
    xp, logits = rows.xp, read_logits(rows, x, **operands)
    if b is None:
        result = distribution(rows, logits).logsumexp
        return [result, xp.where(result != result, result, xp.where(result == -math.inf, 0.0, xp.ones_like(result)))]
    weights = xp.where(logits == -math.inf, 0.0, b + xp.zeros_like(logits))
    top = rows.max(xp.where(weights == 0, -math.inf, logits))
    top = xp.where(xp.isinf(top), 0.0, top)
    is_harmless = logits - top < 700  # such an entry stays, so that its weight of 0 still gets a gradient
    total = rows.sum(weights * xp.exp(xp.where((weights == 0) & ~is_harmless, -math.inf, logits) - top))
    size = xp.log(xp.where(total == 0, 1.0, abs(total)))
    return [xp.where(total == 0, -math.inf, top + size), xp.where(total != total, total, xp.sign(total))]


def _unsigned_logsumexp(rows: Rows, x: Array, **operands: Any) -> list[Array]:
    result, sign = _signed_logsumexp(rows, x, **operands)
    return [rows.xp.where(sign < 0, math.nan, result)]


@fused
def _kept(m: Maths, x: Array, b: Array) -> Array:
    return m.where(b == 0, -math.inf, x)


@fused
def _terms(m: Maths, x: Array, top: Array, b: Array, factor: Array) -> Array:
    """factor * exp(x - top). An entry of weight 0 may hold anything, and is left out if that would not be finite."""
    gaps = x - top
    is_absent = (x == -math.inf) | ((b == 0) & ((gaps >= 700) | (gaps != gaps)))
    return m.where(is_absent, 0.0, factor * m.exp(m.where(is_absent, 0.0, gaps)))


def _weighted_grad(
    name: str, is_signed: bool, rows: Rows, x: Array, b: Operand, grad_scale: Array, **operands: Any
) -> list[Array]:
    """Each term over their sum. A result that is -inf, or NaN for its sign, has no gradient."""
    xp, logits, constant = rows.xp, read_logits(rows, x, **operands), rows.backend.stop_gradient
    top = rows.max(_kept(constant(logits), b=b if type(b) is float else constant(b)))
    top = xp.where(xp.isinf(top), 0.0, top)
    terms = _terms(logits, top=top, b=b, factor=b)
    total = rows.sum(terms)
    is_flat = total == 0 if is_signed else total <= 0
    scale = xp.where(is_flat, 0.0, grad_scale / xp.where(is_flat, 1.0, total))
    return [_terms(logits, top=top, b=b, factor=scale) if name == "b" else terms * scale]


def _weighted_op(name: str, formula: Callable[..., list[Array]], results: tuple[Result, ...]) -> Op:
    operands = LOGIT_OPERANDS | {"b": Role.WIDENING, "grad_scale": Role.PER_ROW}

    def vjp(by: str) -> Callable[..., Array]:
        result = Result("out", "entries", "float64" if by == "b" else "input", empty=0.0)
        gradient = functools.partial(_weighted_grad, by, len(results) > 1)
        op = Op(f"{name}_by_{by}", operands, (result,), formula=gradient, computes_in_float64=True)
        return lambda backward, upstream, *of_sign: backward.apply_scaled(op, upstream)

    vjps, kernel = dict.fromkeys(("x", "bias"), vjp("x")) | {"b": vjp("b")}, kernels.WeightedLogsumexp()
    return Op(
        name, operands, results, formula=formula, kernel=kernel, vjps=vjps, computes_in_float64=True, autocasts=True
    )


_WITH_SIGN = ROW_TOTAL, Result("sign", "rows", empty=0.0)
_OPS = {  # by whether it is weighted, and whether it returns the sign
    (False, False): LOGSUMEXP,
    (False, True): family_op(
        "signed_logsumexp", _WITH_SIGN, _signed_logsumexp, kernels.Softmax("logsumexp"), logsumexp_vjp
    ),
    (True, False): _weighted_op("weighted_logsumexp", _unsigned_logsumexp, (ROW_TOTAL,)),
    (True, True): _weighted_op("signed_weighted_logsumexp", _signed_logsumexp, _WITH_SIGN),
}


class _Options(TypedDict, total=False):
    b: ArrayLike | None
    bias: ArrayLike | None
    where: ArrayLike | None
    keepdims: bool
    dtype: DTypeLike


@overload
def logsumexp(
    x: Input[ArrayT], axis: AxisLike = ..., *, return_sign: Literal[False] = ..., **options: Unpack[_Options]
) -> ArrayT: ...
@overload
def logsumexp(
    x: Input[ArrayT], axis: AxisLike = ..., *, return_sign: Literal[True], **options: Unpack[_Options]
) -> tuple[ArrayT, ArrayT]: ...
def logsumexp(
    x: Input[ArrayT],
    axis: AxisLike = None,
    *,
    b: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    dtype: DTypeLike = None,
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """log(sum(b * exp(x + bias))) along `axis`, by default over all entries.

    Args:
        x, axis, bias, where, dtype: As in `softmax`.
        b: Weights of any sign, which broadcast with `x`. A weight of 0 drops its entry.
        keepdims: Keep the reduced axes, with length 1.
        return_sign: Return the log of the sum's magnitude and its sign. Otherwise a negative sum gives NaN.

    Returns:
        A number for each row: -inf if it is empty or all dropped, NaN if it has NaN, and else +inf if it has that.

    >>> print(smx.logsumexp([1000, 1000]).round(3))
    1000.693
    """
    operands, backend = logit_operands(bias, where), backend_of(x)
    if b is not None:
        operands["b"] = b
    op, result_type = _OPS[b is not None, bool(return_sign)], checks.float_dtype(dtype, backend)
    return backend.apply(op, x, operands, checks.axis(axis, x), result_type, keepdims=bool(keepdims))
