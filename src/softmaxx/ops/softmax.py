"""softmax and log_softmax, and what logsumexp shares with them."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from softmaxx.core import kernels as ks
from softmaxx.core.kernels import Kernel
from softmaxx.frameworks import OUT, Axis, Op, Result, Role, shapes
from softmaxx.frameworks.assertions import raise_unless
from softmaxx.frameworks.dispatch import framework_of, labels_of
from softmaxx.frameworks.formulas import Rows
from softmaxx.frameworks.numpy import apply as apply_to_numpy
from softmaxx.frameworks.numpy_inputs import unmask, work_type
from softmaxx.ops import checks
from softmaxx.ops.formulas import Distribution, distribution, read_logits
from softmaxx.ops.gradients import LOG_SOFTMAX_GRAD, SOFTMAX_GRAD, by_temperature
from softmaxx.ops.parts import Parts

_ONE = 1.0


def _distribution(rows: Rows, x: Any, temperature: Any = 1.0, **logit_parts: Any) -> Distribution:
    return distribution(rows, read_logits(rows, x, **logit_parts), temperature)


def _softmax(rows: Rows, x: Any, **others: Any) -> list[Any]:
    return [_distribution(rows, x, **others).p]


def _log_softmax(rows: Rows, x: Any, **others: Any) -> list[Any]:
    found = _distribution(rows, x, **others)
    return [rows.xp.where(found.is_impossible, -math.inf, found.log_p)]


def _softmax_and_logsumexp(rows: Rows, x: Any, **others: Any) -> list[Any]:
    found = _distribution(rows, x, **others)
    return [found.p, found.logsumexp]


def _logsumexp(rows: Rows, x: Any, **others: Any) -> list[Any]:
    return [_distribution(rows, x, **others).logsumexp]


def _logsumexp_grad(rows: Rows, x: Any, grad_scale: Any, **others: Any) -> list[Any]:
    return [_distribution(rows, x, **others).p * rows.spread(grad_scale) / others.get("temperature", 1.0)]


def _from_probabilities(run: Any, saved: dict[str, Any], upstream: Any, op: Op = SOFTMAX_GRAD) -> Any:
    return run(op, saved["out"], {"grad_output": upstream, **checks.present(temperature=saved.get("temperature"))})


def _from_logs(run: Any, saved: dict[str, Any], upstream: Any) -> Any:
    return _from_probabilities(run, saved, upstream, LOG_SOFTMAX_GRAD)


def from_logsumexp(run: Any, saved: dict[str, Any], upstream: Any, of_sign: Any = None) -> Any:
    others = {name: saved[name] for name in _LOGIT_PARTS if name in saved}
    return run(LOGSUMEXP_GRAD, saved["x"], others | {"grad_scale": upstream})


def _from_both(run: Any, saved: dict[str, Any], of_probabilities: Any, of_logsumexp: Any) -> Any:
    return _from_probabilities(run, saved, of_probabilities) + from_logsumexp(run, saved, of_logsumexp)


def family_op(name: str, kernel: Kernel, formula: Any, derivative: Any = None, saves: Any = (), **fields: Any) -> Op:
    """`saves` is what the derivative reads, if that is not the inputs."""
    roles = {"temperature": Role.PER_ROW, "grad_scale": Role.PER_ROW}
    derivatives = {"x": derivative, "bias": derivative, "temperature": by_temperature} if derivative else {}
    saves = {"x": saves, "bias": saves, "temperature": (*saves, "x", "bias")} if saves else {}
    if derivative:
        fields["in_parts"] = Parts(gives_logs=kernel.output == "logs")
    return Op(name, kernel, formula, roles=roles, derivatives=derivatives, saves=saves, autocasts=True, **fields)


_LOGIT_PARTS, _OUTPUT = ("bias", "where", "temperature"), ("out", "temperature")
ROW_TOTAL = Result("logsumexp", "rows", -math.inf)
_LOGS = ks.Softmax("logsumexp")
_PROBABILITIES = ks.Softmax("probabilities", is_chunk=False)

SOFTMAX = family_op("softmax", _PROBABILITIES, _softmax, _from_probabilities, saves=_OUTPUT)
APPROXIMATE_SOFTMAX = family_op(
    "approximate_softmax", ks.Softmax("probabilities", True), _softmax, _from_probabilities, saves=_OUTPUT
)
LOG_SOFTMAX = family_op("log_softmax", ks.Softmax("logs", is_chunk=False), _log_softmax, _from_logs, saves=_OUTPUT)
SOFTMAX_AND_LOGSUMEXP = family_op(
    "softmax_and_logsumexp",
    _PROBABILITIES,
    _softmax_and_logsumexp,
    _from_both,
    results=(OUT, ROW_TOTAL),
    saves=("x", "out", *_LOGIT_PARTS),
)
LOGSUMEXP = family_op("logsumexp", _LOGS, _logsumexp, from_logsumexp, results=(ROW_TOTAL,))
LOGSUMEXP_GRAD = family_op(
    "logsumexp_grad", ks.Softmax("logsumexp_grad"), _logsumexp_grad, results=(OUT._replace(empty=0.0),)
)


def softmax(
    x: Any,
    axis: Axis = -1,
    *,
    temperature: Any = _ONE,
    bias: Any = None,
    where: Any = None,
    dtype: Any = None,
    out: Any = None,
    approx: bool = False,
    check_finite: bool = False,
) -> Any:
    """exp(z) / sum(exp(z)) along `axis`, for z = (x + bias) / temperature.

    A row with NaN, or with several +inf, gives NaN. A row with one +inf gives 1 there and 0 elsewhere.
    A row that is all -inf, or all dropped, gives zeros.

    Args:
        x: The logits. Floats keep their type; integers and booleans give float64, or for tensors
            the default float.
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
        apply = apply_to_numpy if type(x) is ndarray else framework_of(type(x)).apply
        return apply(op, x, {}, axis, None, out, False)  # nothing to check, and on a small array a call is dear
    return _normalise(op, x, axis, temperature, bias, where, dtype, out, check_finite)


def log_softmax(
    x: Any,
    axis: Axis = -1,
    *,
    temperature: Any = _ONE,
    bias: Any = None,
    where: Any = None,
    dtype: Any = None,
    out: Any = None,
    check_finite: bool = False,
) -> Any:
    """z - logsumexp(z) along `axis`, for z = (x + bias) / temperature. The arguments are those of `softmax`.

    It is accurate for a dominant class too: log_softmax([0, -20])[0] is -2.06e-9, not 0.
    Dropped entries give -inf, even if the whole row is dropped.
    """
    if temperature is _ONE and bias is where is dtype is None and type(axis) is int and not check_finite:
        apply = apply_to_numpy if type(x) is ndarray else framework_of(type(x)).apply
        return apply(LOG_SOFTMAX, x, {}, axis, None, out, False)
    return _normalise(LOG_SOFTMAX, x, axis, temperature, bias, where, dtype, out, check_finite)


def softmax_and_logsumexp(
    x: Any,
    axis: Axis = -1,
    *,
    temperature: Any = _ONE,
    bias: Any = None,
    where: Any = None,
    dtype: Any = None,
    out: Any = None,
    check_finite: bool = False,
) -> tuple[Any, Any]:
    """The softmax and the logsumexp of z = (x + bias) / temperature from one pass, as an EM step needs.

    The arguments are those of `softmax`, and `out` takes the probabilities. The logsumexp lacks `axis`.
    """
    return _normalise(SOFTMAX_AND_LOGSUMEXP, x, axis, temperature, bias, where, dtype, out, check_finite)


def logit_parts(bias: Any, where: Any) -> dict[str, Any]:
    """As `checks.present`, in a third of the time."""
    others = {} if bias is None else {"bias": bias}
    if where is not None:
        others["where"] = where
    return others


def _normalise(
    op: Op, x: Any, axis: Any, temperature: Any, bias: Any, where: Any, dtype: Any, out: Any, check_finite: bool
) -> Any:
    others, framework = logit_parts(bias, where), framework_of(type(x))
    if check_finite:
        others = _check_finite(framework, x, others, dtype)
    if temperature is not _ONE:
        others |= checks.positive("temperature", temperature, x)
    return framework.apply(op, x, others, checks.axis(axis, x), checks.float_dtype(dtype, framework), out, False)


def _check_finite(framework: Any, x: Any, others: dict[str, Any], dtype: Any) -> dict[str, Any]:
    """The other inputs. In traced code `where` comes to depend on the check, or the compiler would drop it."""
    total = framework.apply(LOGSUMEXP, x, others, None, checks.float_dtype(dtype, framework), None, False)
    if (known := framework.to_numpy(total)) is not None:  # a logsumexp notices a bad entry at full speed, with no copy
        if not float(known) < math.inf:
            _raise_at_first_bad_entry(x, others, known.dtype)
        return others
    bias, where = (name in others and framework.beside(x, name, others[name]) for name in ("bias", "where"))
    logits = framework.cast(x, shapes.work_type(*(framework.dtype_name(each.dtype) for each in (x, total))))
    logits = logits + bias if "bias" in others else logits
    is_valid = (logits < math.inf) | ~where if "where" in others else logits < math.inf
    passed = framework.asserted(is_valid, logits, _not_finite(others), is_required=True).all()
    return others | {"where": where & passed if "where" in others else passed}


def _not_finite(others: dict[str, Any]) -> str:
    name = "x + bias" if "bias" in others else "x"
    return name + " is {value} at index {index}; make it finite, or drop it with `where`"


def _raise_at_first_bad_entry(x: Any, others: dict[str, Any], dtype: np.dtype) -> None:
    if (labelled := labels_of("x", x)) is not None:
        others = {name: labelled.line_up(name, value, range(x.ndim)) for name, value in others.items()}
    arrays = unmask({name: checks.host_array(name, value) for name, value in {"x": x, **others}.items()})
    with np.errstate(all="ignore"):
        logits = (arrays["x"].astype(np.float64) + arrays.get("bias", 0)).astype(work_type(arrays["x"].dtype, dtype))
        is_bad = ~(logits < math.inf) & arrays.get("where", True) & ~arrays.get("mask", np.False_)
    raise_unless(~is_bad, logits, _not_finite(others))
