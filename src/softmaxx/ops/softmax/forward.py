"""softmax and log_softmax, and what logsumexp shares with them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from softmaxx.backends.dispatch import backend_of, labels_of
from softmaxx.backends.formulas import Rows
from softmaxx.backends.inputs import unmask
from softmaxx.backends.vjp import Backward
from softmaxx.core import kernels
from softmaxx.core.dtypes import compute_type, dtype_name
from softmaxx.core.op import OUT, Op, Result, Role
from softmaxx.core.types import Array, ArrayLike, ArrayT, Axis, AxisLike, DTypeLike, Input, Operand, Operands
from softmaxx.core.validation import raise_unless
from softmaxx.ops import checks
from softmaxx.ops.softmax.chunked import ChunkedSoftmax
from softmaxx.ops.softmax.formula import LOGIT_OPERANDS, Distribution, distribution, read_logits
from softmaxx.ops.softmax.gradients import LOG_SOFTMAX_GRAD, SOFTMAX_GRAD, temperature_vjp

_ONE = 1.0
ROW_TOTAL = Result("logsumexp", "rows", empty=-math.inf)


def _distribution(rows: Rows, x: Array, temperature: Operand = 1.0, **operands: Any) -> Distribution:
    return distribution(rows, read_logits(rows, x, **operands), temperature)


def _softmax(rows: Rows, x: Array, **operands: Any) -> list[Array]:
    return [_distribution(rows, x, **operands).p]


def _log_softmax(rows: Rows, x: Array, **operands: Any) -> list[Array]:
    found = _distribution(rows, x, **operands)
    return [rows.xp.where(found.is_impossible, -math.inf, found.log_p)]


def _softmax_and_logsumexp(rows: Rows, x: Array, **operands: Any) -> list[Array]:
    found = _distribution(rows, x, **operands)
    return [found.p, found.logsumexp]


def _logsumexp(rows: Rows, x: Array, **operands: Any) -> list[Array]:
    return [_distribution(rows, x, **operands).logsumexp]


def _logsumexp_grad(rows: Rows, x: Array, grad_scale: Array, **operands: Any) -> list[Array]:
    return [_distribution(rows, x, **operands).p * rows.broadcast(grad_scale) / operands.get("temperature", 1.0)]


def _softmax_vjp(backward: Backward, upstream: Array, op: Op = SOFTMAX_GRAD) -> Array:
    operands = checks.present(grad_output=upstream, temperature=backward.saved.get("temperature"))
    return backward.apply(op, backward.saved["out"], operands)


def logsumexp_vjp(backward: Backward, upstream: Array, of_sign: Array | None = None) -> Array:
    operands = {name: backward.saved[name] for name in LOGIT_OPERANDS if name in backward.saved}
    return backward.apply(LOGSUMEXP_GRAD, backward.saved["x"], operands | {"grad_scale": upstream})


def _both_vjp(backward: Backward, of_probabilities: Array, of_logsumexp: Array) -> Array:
    return _softmax_vjp(backward, of_probabilities) + logsumexp_vjp(backward, of_logsumexp)


def family_op(
    name: str,
    results: tuple[Result, ...],
    formula: Callable[..., list[Array]],
    kernel: kernels.Softmax,
    vjp: Callable[..., Array],
    saves: tuple[str, ...] = ("x", *LOGIT_OPERANDS),
) -> Op:
    return Op(
        name,
        LOGIT_OPERANDS,
        results,
        formula=formula,
        kernel=kernel,
        vjps={"x": vjp, "bias": vjp, "temperature": temperature_vjp},
        saves={"x": saves, "bias": saves, "temperature": (*saves, "x", "bias")},
        logits=() if kernel.output == "logsumexp" else ("x",),
        chunked=ChunkedSoftmax(gives_logs=kernel.output == "logs"),
        autocasts=True,
    )


_PROBABILITIES, _RESULT = kernels.Softmax("probabilities"), ("out", "temperature")
SOFTMAX = family_op("softmax", (OUT,), _softmax, _PROBABILITIES, _softmax_vjp, _RESULT)
_APPROXIMATE_SOFTMAX = family_op(
    "approximate_softmax",
    (OUT,),
    _softmax,
    kernels.Softmax("probabilities", is_approximate=True),
    _softmax_vjp,
    _RESULT,
)
LOG_SOFTMAX = family_op(
    "log_softmax",
    (OUT,),
    _log_softmax,
    kernels.Softmax("logs"),
    functools.partial(_softmax_vjp, op=LOG_SOFTMAX_GRAD),
    _RESULT,
)
SOFTMAX_AND_LOGSUMEXP = family_op(
    "softmax_and_logsumexp",
    (OUT, ROW_TOTAL),
    _softmax_and_logsumexp,
    _PROBABILITIES,
    _both_vjp,
    ("x", "out", *LOGIT_OPERANDS),
)
LOGSUMEXP = family_op("logsumexp", (ROW_TOTAL,), _logsumexp, kernels.Softmax("logsumexp"), logsumexp_vjp)
LOGSUMEXP_GRAD = Op(
    "logsumexp_grad",
    LOGIT_OPERANDS | {"grad_scale": Role.PER_ROW},
    (OUT._replace(empty=0.0),),
    formula=_logsumexp_grad,
    kernel=kernels.Softmax("logsumexp_grad"),
)


def softmax(
    x: Input[ArrayT],
    axis: AxisLike = -1,
    *,
    temperature: ArrayLike = _ONE,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    dtype: DTypeLike = None,
    out: ArrayT | None = None,
    approx: bool = False,
    check_finite: bool = False,
) -> ArrayT:
    """exp(z) / sum(exp(z)) along `axis`, for z = (x + bias) / temperature.

    Args:
        x: The logits. Floats keep their type; integers and booleans give float64, or for tensors the default float.
        axis: An axis, a tuple of them, or None for all. SciPy's default is None; this one is the last axis.
        temperature: Finite and above 0. A scalar, or one per row.
        bias: Added to `x` first. It broadcasts, and is never expanded in memory.
        where: Booleans that broadcast. An entry counts as -inf where this is False, whatever it holds.
        dtype: The type of the result.
        out: Where to write the result. It may be `x`.
        approx: Use a cheaper exp, for a relative error of up to 1e-3.
        check_finite: Raise ValueError if an entry that counts is NaN or +inf.

    Returns:
        Probabilities, in x's shape. A row with NaN or several +inf gives NaN, one with a single +inf gives 1 there,
        and one that is all -inf or dropped gives zeros.

    >>> smx.softmax([1000, 1001, 1002]).round(3)
    array([0.09 , 0.245, 0.665])
    """
    op = _APPROXIMATE_SOFTMAX if approx else SOFTMAX
    if temperature is _ONE and bias is where is dtype is None and type(axis) is int and not check_finite:
        return backend_of(x).apply(op, x, {}, axis, None, out)  # nothing to check, and on a small array a call is dear
    return _normalise(op, x, axis, temperature, logit_operands(bias, where), dtype, out, check_finite)


def log_softmax(
    x: Input[ArrayT],
    axis: AxisLike = -1,
    *,
    temperature: ArrayLike = _ONE,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    dtype: DTypeLike = None,
    out: ArrayT | None = None,
    check_finite: bool = False,
) -> ArrayT:
    """z - logsumexp(z) along `axis`, for z = (x + bias) / temperature. The arguments are those of `softmax`.

    Returns:
        Log-probabilities, accurate for a dominant class too. Dropped entries give -inf, even if the whole row is.

    >>> print(f"{smx.log_softmax([0, -40])[0]:.3g}")
    -4.25e-18
    """
    if temperature is _ONE and bias is where is dtype is None and type(axis) is int and not check_finite:
        return backend_of(x).apply(LOG_SOFTMAX, x, {}, axis, None, out)
    return _normalise(LOG_SOFTMAX, x, axis, temperature, logit_operands(bias, where), dtype, out, check_finite)


def softmax_and_logsumexp(
    x: Input[ArrayT],
    axis: AxisLike = -1,
    *,
    temperature: ArrayLike = _ONE,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    dtype: DTypeLike = None,
    out: ArrayT | None = None,
    check_finite: bool = False,
) -> tuple[ArrayT, ArrayT]:
    """softmax(z) and logsumexp(z) from one pass, as an EM step needs. The arguments are those of `softmax`.

    Returns:
        The probabilities, in any `out`; and the logsumexp, which lacks `axis`.

    >>> smx.softmax_and_logsumexp(np.log([[0.25, 0.25]]))
    (array([[0.5, 0.5]]), array([-0.69314718]))
    """
    operands = logit_operands(bias, where)
    return _normalise(SOFTMAX_AND_LOGSUMEXP, x, axis, temperature, operands, dtype, out, check_finite)


def logit_operands(bias: object, where: object) -> Operands:
    """As `checks.present`, in a third of the time."""
    operands = {} if bias is None else {"bias": bias}
    if where is not None:
        operands["where"] = where
    return operands


def _normalise(
    op: Op,
    x: object,
    axis: object,
    temperature: object,
    operands: Operands,
    dtype: object,
    out: object,
    check_finite: bool,
) -> Any:
    backend = backend_of(x)
    axes, result_type = checks.axis(axis, x), checks.float_dtype(dtype, backend)
    if check_finite:
        operands = _check_finite(checks.array("x", x), operands, axes, result_type)
    if temperature is not _ONE:
        operands |= checks.positive("temperature", temperature, x)
    return backend.apply(op, x, operands, axes, result_type, out)


def _check_finite(x: Array, operands: Operands, axis: Axis, dtype: str | None) -> Operands:
    """The other operands. In traced code `where` comes to depend on the check, or the compiler would drop it."""
    backend, name = backend_of(x), "x + bias" if "bias" in operands else "x"
    message = name + " is {value} at index {index}; make it finite, or drop it with `where`"
    is_unknown = any(isinstance(size, float) for size in x.shape)  # Dask cannot join rows of an unknown number
    totals = backend.apply(LOGSUMEXP, x, operands, axis if is_unknown else None, dtype)  # a fast pass, with no copy
    if (known := backend_of(totals).to_numpy(totals)) is not None:
        if not np.all(known < math.inf):
            _raise_at_first_bad_entry(x, operands, dtype_name(known.dtype), message)
        return operands
    bias, where = (backend.asarray_like(each, operands.get(each, 0.0), x) for each in ("bias", "where"))
    logits = backend.cast(x, compute_type(backend.dtype_of(x), backend.dtype_of(totals))) + bias
    is_valid = (logits < math.inf) | ~where if "where" in operands else logits < math.inf  # type: ignore[operator]
    passed = backend.assert_all(is_valid, logits, message, is_required=True).all()
    return operands | {"where": where & passed if "where" in operands else passed}


def _raise_at_first_bad_entry(x: Array, operands: Operands, dtype: str, message: str) -> None:
    if (labelled := labels_of("x", x)) is not None:
        operands = {name: labelled.align(name, value, range(x.ndim)) for name, value in operands.items()}
    arrays = unmask({name: checks.host_array(name, value) for name, value in {"x": x, **operands}.items()})
    with np.errstate(all="ignore"):
        logits = arrays["x"].astype(np.float64) + arrays.get("bias", 0)
        logits = logits.astype(compute_type(dtype_name(arrays["x"].dtype), dtype))
        is_bad = ~(logits < math.inf) & arrays.get("where", True) & ~arrays.get("mask", np.False_)
    raise_unless(~is_bad, logits, message)
