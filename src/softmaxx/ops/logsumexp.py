"""logsumexp, with weights of either sign."""

import functools
import math
from typing import Any

from softmaxx.core import kernels as ks
from softmaxx.frameworks import Axis, Op, Result, Role
from softmaxx.frameworks.dispatch import framework_of
from softmaxx.frameworks.formulas import Rows
from softmaxx.ops import checks
from softmaxx.ops.curves import Maths, entry_by_entry
from softmaxx.ops.formulas import distribution, read_logits
from softmaxx.ops.losses import scaled_by_upstream
from softmaxx.ops.softmax import LOGSUMEXP, ROW_TOTAL, family_op, from_logsumexp, logit_parts


def _signed_logsumexp(rows: Rows, x: Any, b: Any = None, **logit_parts: Any) -> list[Any]:
    xp, logits = rows.xp, read_logits(rows, x, **logit_parts)
    if b is None:
        result = distribution(rows, logits).logsumexp
        return [result, xp.where(result != result, result, xp.where(result == -math.inf, 0.0, xp.ones_like(result)))]
    b = xp.where(logits == -math.inf, 0.0, b + xp.zeros_like(logits))
    top = rows.max(xp.where(b == 0, -math.inf, logits))
    top = xp.where(xp.isinf(top), 0.0, top)
    is_harmless = logits - top < 700  # such an entry stays, so that its weight of 0 still gets a gradient
    total = rows.sum(b * xp.exp(xp.where((b == 0) & ~is_harmless, -math.inf, logits) - top))
    size = xp.log(xp.where(total == 0, 1.0, abs(total)))
    return [xp.where(total == 0, -math.inf, top + size), xp.where(total != total, total, xp.sign(total))]


def _unsigned_logsumexp(rows: Rows, x: Any, **others: Any) -> list[Any]:
    result, sign = _signed_logsumexp(rows, x, **others)
    return [rows.xp.where(sign < 0, math.nan, result)]


@entry_by_entry
def _kept(m: Maths, x: Any, b: Any) -> Any:
    return m.where(b == 0, -math.inf, x)


@entry_by_entry
def _terms(m: Maths, x: Any, top: Any, b: Any, factor: Any) -> Any:
    """factor * exp(x - top). An entry of weight 0 may hold anything, and is left out if that would not be finite."""
    gaps = x - top
    is_absent = (x == -math.inf) | ((b == 0) & ((gaps >= 700) | (gaps != gaps)))
    return m.where(is_absent, 0.0, factor * m.exp(m.where(is_absent, 0.0, gaps)))


def _weighted_grad(name: str, is_signed: bool, rows: Rows, x: Any, b: Any, grad_scale: Any, **parts: Any) -> list[Any]:
    """Each term over their sum. A result that is -inf, or NaN for its sign, has no gradient."""
    xp, logits = rows.xp, read_logits(rows, x, **parts)
    top = rows.max(_kept(rows.frozen(logits), b=b if type(b) is float else rows.frozen(b)))
    top = xp.where(xp.isinf(top), 0.0, top)
    terms = _terms(logits, top=top, b=b, factor=b)
    total = rows.sum(terms)
    is_flat = total == 0 if is_signed else total <= 0
    scale = xp.where(is_flat, 0.0, grad_scale / xp.where(is_flat, 1.0, total))
    return [_terms(logits, top=top, b=b, factor=scale) if name == "b" else terms * scale]


def _weighted_op(name: str, formula: Any, results: tuple[Result, ...]) -> Op:
    roles = {"b": Role.WIDENING, "grad_scale": Role.PER_ROW}

    def derivative(by: str) -> Any:
        gradient = functools.partial(_weighted_grad, by, len(results) > 1)
        result = Result("out", "entries", 0.0, is_wide=by == "b")
        op = Op(f"{name}_by_{by}", NotImplemented, gradient, (result,), roles, computes_in_float64=True)
        return lambda run, saved, upstream, *of_sign: scaled_by_upstream(op, run, saved, upstream)

    derivatives = dict.fromkeys(("x", "bias"), derivative("x")) | {"b": derivative("b")}
    return Op(
        name, ks.WeightedLogsumexp(), formula, results, roles, derivatives, computes_in_float64=True, autocasts=True
    )


_WITH_SIGN = ROW_TOTAL, Result("sign", "rows", 0.0)
_OPS = {  # by whether it is weighted, and whether it returns the sign
    (False, False): LOGSUMEXP,
    (False, True): family_op(
        "signed_logsumexp", LOGSUMEXP.kernel, _signed_logsumexp, from_logsumexp, results=_WITH_SIGN
    ),
    (True, False): _weighted_op("weighted_logsumexp", _unsigned_logsumexp, (ROW_TOTAL,)),
    (True, True): _weighted_op("signed_weighted_logsumexp", _signed_logsumexp, _WITH_SIGN),
}


def logsumexp(
    x: Any,
    axis: Axis = None,
    *,
    b: Any = None,
    bias: Any = None,
    where: Any = None,
    keepdims: bool = False,
    return_sign: bool = False,
    dtype: Any = None,
) -> Any:
    """log(sum(b * exp(x + bias))) along `axis`, by default over all entries.

    An empty or wholly dropped row gives -inf, a row with NaN gives NaN, and any other row with +inf gives +inf.
    `x`, `axis`, `bias`, `where` and `dtype` are as in `softmax`.

    Args:
        b: Weights of any sign, which broadcast with `x`. A weight of 0 drops its entry.
        keepdims: Keep the reduced axes, with length 1.
        return_sign: Return the log of the sum's magnitude and its sign. Otherwise a negative sum gives NaN.
    """
    others, framework = logit_parts(bias, where), framework_of(type(x))
    if b is not None:
        others["b"] = b
    op, dtype = _OPS[b is not None, bool(return_sign)], checks.float_dtype(dtype, framework)
    return framework.apply(op, x, others, checks.axis(axis, x), dtype, None, bool(keepdims))
