"""softmax, log_softmax and logsumexp."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from softmaxx.cpu.calls import Kernel
from softmaxx.frameworks import Axis, Op
from softmaxx.frameworks.numpy import apply
from softmaxx.frameworks.numpy_inputs import as_array, unmask, work_type
from softmaxx.ops import checks

_ONE = 1.0
_TEMPERED, _LOGSUMEXP, _SIGN = ("temperature",), ("logsumexp", -math.inf), ("sign", 0.0)
_PROBABILITIES = Kernel("softmax", flushes_subnormals=True)

SOFTMAX = Op(_PROBABILITIES, row_inputs=_TEMPERED)
APPROXIMATE_SOFTMAX = Op(_PROBABILITIES._replace(options="approx"), row_inputs=_TEMPERED)
LOG_SOFTMAX = Op(Kernel("softmax", "log"), row_inputs=_TEMPERED)
SOFTMAX_AND_LOGSUMEXP = Op(_PROBABILITIES, row_results=(_LOGSUMEXP,), row_inputs=_TEMPERED)
LOGSUMEXP = {  # by whether it is weighted, and whether it returns the sign
    (weighted, signed): Op(
        Kernel("weighted" if weighted else "softmax"),
        writes_elements=False,
        row_results=(_LOGSUMEXP, _SIGN) if signed else (_LOGSUMEXP,),
        widening_inputs=("b",),
        computes_in_float64=weighted,
    )
    for weighted in (False, True)
    for signed in (False, True)
}


def softmax(
    x: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: ArrayLike = _ONE,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    out: np.ndarray | None = None,
    approx: bool = False,
    check_finite: bool = False,
) -> np.ndarray:
    """exp(z) / sum(exp(z)) along `axis`, for z = (x + bias) / temperature.

    A row with NaN, or with several +inf, gives NaN. A row with one +inf gives 1 there and 0 elsewhere.
    A row that is all -inf, or all dropped, gives zeros.

    Args:
        x: The logits. Floats keep their type; integers and booleans give float64.
        axis: An axis, a tuple of them, or None for all. SciPy's default is None; this one is the last axis.
        temperature: Finite and above 0. A scalar, or one per row.
        bias: Added to `x` first. It broadcasts, and is never expanded in memory.
        where: Booleans that broadcast. An entry counts as -inf where this is False, whatever it holds.
        dtype: The type of the result.
        out: Where to write the result. It may be `x`.
        approx: Use a cheaper exp, for a relative error of up to 1e-3.
        check_finite: Raise ValueError if an entry that counts is NaN or +inf.

    See also:
        log_softmax, logsumexp, softmax_and_logsumexp
    """
    op = APPROXIMATE_SOFTMAX if approx else SOFTMAX
    if temperature is _ONE and bias is where is dtype is None and type(axis) is int and not check_finite:
        return apply(op, x, {}, axis, None, out, False)  # nothing to check, and on a small array a call is dear
    return _normalise(op, x, axis, temperature, bias, where, dtype, out, check_finite)


def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: ArrayLike = _ONE,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    out: np.ndarray | None = None,
    check_finite: bool = False,
) -> np.ndarray:
    """z - logsumexp(z) along `axis`, for z = (x + bias) / temperature. The arguments are those of `softmax`.

    It is accurate for a dominant class too: log_softmax([0, -20])[0] is -2.06e-9, not 0.
    Dropped entries give -inf, even if the whole row is dropped.
    """
    if temperature is _ONE and bias is where is dtype is None and type(axis) is int and not check_finite:
        return apply(LOG_SOFTMAX, x, {}, axis, None, out, False)
    return _normalise(LOG_SOFTMAX, x, axis, temperature, bias, where, dtype, out, check_finite)


def softmax_and_logsumexp(
    x: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: ArrayLike = _ONE,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    out: np.ndarray | None = None,
    check_finite: bool = False,
) -> tuple[np.ndarray, Any]:
    """The softmax and the logsumexp of z = (x + bias) / temperature from one pass, as an EM step needs.

    The arguments are those of `softmax`, and `out` takes the probabilities. The logsumexp lacks `axis`.
    """
    return _normalise(SOFTMAX_AND_LOGSUMEXP, x, axis, temperature, bias, where, dtype, out, check_finite)


def logsumexp(
    x: ArrayLike,
    axis: Axis = None,
    *,
    b: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    dtype: DTypeLike | None = None,
) -> Any:
    """log(sum(b * exp(x + bias))) along `axis`, by default over all entries.

    An empty or wholly dropped row gives -inf, a row with NaN gives NaN, and any other row with +inf gives +inf.
    `x`, `axis`, `bias`, `where` and `dtype` are as in `softmax`.

    Args:
        b: Weights of any sign, which broadcast with `x`. A weight of 0 drops its entry.
        keepdims: Keep the reduced axes, with length 1.
        return_sign: Return the log of the sum's magnitude and its sign. Otherwise a negative sum gives NaN.
    """
    others = _present(bias, where)
    if b is not None:
        others["b"] = b
    axis = checks.axis(axis)
    dtype = None if dtype is None else checks.float_dtype(dtype)
    return apply(LOGSUMEXP[b is not None, bool(return_sign)], x, others, axis, dtype, None, bool(keepdims))


def _present(bias: Any, where: Any) -> dict[str, Any]:
    others = {} if bias is None else {"bias": bias}
    if where is not None:
        others["where"] = where
    return others


def _normalise(
    op: Op, x: Any, axis: Any, temperature: Any, bias: Any, where: Any, dtype: Any, out: Any, check_finite: bool
) -> Any:
    others = _present(bias, where)
    if check_finite:
        _check_finite(x, others, dtype)
    if temperature is not _ONE:
        others |= checks.temperature(temperature)
    axis = checks.axis(axis)
    return apply(op, x, others, axis, None if dtype is None else checks.float_dtype(dtype), out, False)


def _check_finite(x: Any, others: dict[str, Any], dtype: Any) -> None:
    """A logsumexp notices a bad entry at full speed and with no copy. Only then is it looked for."""
    total = logsumexp(x, dtype=dtype, **others)
    if float(total) < math.inf:
        return
    arrays = unmask({name: as_array(name, value) for name, value in {"x": x, **others}.items()})
    with np.errstate(all="ignore"):
        logits = (arrays["x"].astype(np.float64) + arrays.get("bias", 0)).astype(
            work_type(arrays["x"].dtype, total.dtype)
        )
        is_bad = ~(logits < math.inf) & arrays.get("where", True) & ~arrays.get("mask", np.False_)
    if is_bad.any():
        index = tuple(map(int, np.unravel_index(is_bad.argmax(), is_bad.shape)))
        name = "x + bias" if "bias" in others else "x"
        raise ValueError(f"{name} is {logits[index]} at index {index}; make it finite, or drop it with `where`")
