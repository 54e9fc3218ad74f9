"""Entropy, Kullback-Leibler divergence and distillation, straight from logits."""

import functools
import math
from typing import Any

from softmaxx.frameworks import Axis, Role
from softmaxx.frameworks.dispatch import framework_of
from softmaxx.frameworks.formulas import Rows
from softmaxx.ops import checks
from softmaxx.ops.formulas import distribution, read_logits
from softmaxx.ops.gradients import by_temperature, through
from softmaxx.ops.losses import LossOps, Terms, check_reduction, loss_ops, scaled


def _entropy_terms(rows: Rows, x: Any, where: Any = None, temperature: Any = 1.0) -> Terms:
    found = distribution(rows, read_logits(rows, x, where=where), temperature)
    entropy = rows.sum(found.p * -found.log_p)
    return Terms(entropy, lambda: -found.p * (found.log_p + entropy) / temperature)


def _divergence_terms(rows: Rows, x: Any, where: Any = None, temperature: Any = 1.0, **other: Any) -> Terms:
    """The other input's name says which way round the divergence goes, and whether it is a distillation loss."""
    xp, ((name, logits),) = rows.xp, other.items()
    x_is_q, factor = name in ("p_logits", "teacher"), temperature**2 if name in ("teacher", "student") else 1.0
    pair = (logits, x) if x_is_q else (x, logits)
    p, q = (distribution(rows, read_logits(rows, each, where=where), temperature) for each in pair)
    u = xp.where(p.is_impossible | q.is_impossible, 0.0, q.log_p - p.log_p)
    is_near = (abs(u) < 1) & ~p.is_impossible
    near = xp.where(is_near, u, 0.0)
    terms = xp.where(is_near, p.p * (xp.expm1(near) - near), q.p - p.p - p.p * u)  # none is negative
    divergence = rows.sum(terms)
    is_infinite = (rows.sum(q.is_impossible & ~p.is_impossible) > 0) & (divergence == divergence)
    is_empty = (rows.sum(~p.is_impossible) == 0) & (divergence == divergence)

    def gradient() -> Any:
        slopes = q.p - p.p if x_is_q else p.p * (-u - divergence)
        return xp.where(is_infinite | is_empty, 0.0, slopes * factor / temperature)

    return Terms(xp.where(is_infinite, math.inf, xp.where(is_empty, 0.0, divergence * factor)), gradient)


def _other_derivative(x_name: str, other: str, reduction: str, run: Any, saved: dict[str, Any], upstream: Any) -> Any:
    """The two inputs change places, since a kernel gives the gradient with respect to x."""
    others = saved | {"grad_scale": upstream}
    x, first = others.pop(other), {x_name: others.pop("x")}
    return run(_DIVERGENCES[other][reduction].grad, x, first | others)


def _temperature_derivative(other: str, run: Any, saved: dict[str, Any], upstream: Any) -> Any:
    """Through both sets of logits. Distillation also has a factor of temperature**2, and is left to the formula."""
    return sum(through(run, saved, name) for name in ("x", other))


def _divergence_ops(x_name: str, other: str) -> dict[str, LossOps]:
    def derivatives(reduction: str) -> dict[str, Any]:
        found = {other: functools.partial(_other_derivative, x_name, other, reduction)}
        is_plain = x_name.endswith("logits")
        return found | ({"temperature": functools.partial(_temperature_derivative, other)} if is_plain else {})

    roles = {other: Role.MATCHING}
    return loss_ops(f"divergence_by_{x_name}", "divergence", _divergence_terms, x_name, roles, derivatives)


ENTROPY = loss_ops("entropy", "entropy", _entropy_terms, "logits", {}, lambda _: {"temperature": by_temperature})[
    "none"
]
_DIVERGENCES = {  # by the input that is x
    x_name: _divergence_ops(x_name, other)
    for pair in (("p_logits", "q_logits"), ("student", "teacher"))
    for x_name, other in (pair, pair[::-1])
}


def _run(op: Any, x: Any, others: dict[str, Any], axis: Axis) -> Any:
    return framework_of(type(x)).apply(op, x, others, checks.axis(axis, x), None, None, False)


def _options(x: Any, temperature: Any, **inputs: Any) -> dict[str, Any]:
    return checks.present(**inputs) | checks.positive("temperature", temperature, x)


def entropy_from_logits(logits: Any, axis: Axis = -1, *, temperature: Any = 1.0, where: Any = None) -> Any:
    """-sum(p * log p) of each row in nats, for p = softmax(logits / temperature). It is never negative.

    A row that is all -inf or dropped gives 0. Half-type logits give float32. The arguments are those of `softmax`.
    """
    return _run(ENTROPY.value, logits, _options(logits, temperature, where=where), axis)


def entropy_from_logits_and_grad(
    logits: Any, axis: Axis = -1, *, temperature: Any = 1.0, where: Any = None, grad_scale: Any = 1.0
) -> tuple[Any, Any]:
    """Each row's entropy, and its gradient times `grad_scale`, which is a scalar or one per row."""
    others = scaled(_options(logits, temperature, where=where), grad_scale)
    grad, entropy = _run(ENTROPY.grad_and_value, logits, others, axis)
    return entropy, grad


def kl_from_logits(p_logits: Any, q_logits: Any, axis: Axis = -1, *, temperature: Any = 1.0, where: Any = None) -> Any:
    """KL(p || q) = sum(p * log(p / q)) of each row in nats, for the softmaxes of two arrays of one shape.

    It is never negative, and stays accurate when the rows are close. It is +inf if q drops a class that p keeps,
    and the gradient is then 0. `temperature` and `where` apply to both. Half-type logits give float32.
    """
    others = {"q_logits": q_logits} | _options(p_logits, temperature, where=where)
    return _run(_DIVERGENCES["p_logits"]["none"].value, p_logits, others, axis)


def kl_from_logits_and_grad(
    p_logits: Any, q_logits: Any, axis: Axis = -1, *, temperature: Any = 1.0, where: Any = None, grad_scale: Any = 1.0
) -> tuple[Any, Any, Any]:
    """Each row's divergence, then its gradients with respect to `p_logits` and `q_logits`, times `grad_scale`."""
    options = scaled(_options(p_logits, temperature, where=where), grad_scale)
    by_p, by_q = _DIVERGENCES["p_logits"]["none"].grad_and_value, _DIVERGENCES["q_logits"]["none"].grad
    grad_p, divergence = _run(by_p, p_logits, {"q_logits": q_logits} | options, axis)
    q_logits = framework_of(type(p_logits)).beside(p_logits, "q_logits", q_logits)  # only now: it drops extra labels
    return divergence, grad_p, _run(by_q, q_logits, {"p_logits": p_logits} | options, axis)


def distillation_loss(
    student: Any, teacher: Any, *, temperature: Any = 1.0, sample_weight: Any = None, reduction: str = "mean"
) -> Any:
    """temperature**2 * KL(teacher || student) over the last axis of two arrays of logits.

    The mean is over rows, as with PyTorch's "batchmean" on two dimensions. `sample_weight` and `reduction` are
    those of `cross_entropy`. A teacher that requires a gradient gets one.
    """
    others = {"teacher": teacher} | _options(student, temperature, sample_weight=sample_weight)
    return _run(_DIVERGENCES["student"][check_reduction(reduction)].value, student, others, -1)


def distillation_loss_and_grad(
    student: Any,
    teacher: Any,
    *,
    temperature: Any = 1.0,
    sample_weight: Any = None,
    reduction: str = "mean",
    grad_scale: Any = 1.0,
) -> tuple[Any, Any]:
    """`distillation_loss`, and its gradient with respect to `student` times `grad_scale`."""
    others = scaled({"teacher": teacher} | _options(student, temperature, sample_weight=sample_weight), grad_scale)
    grad, loss = _run(_DIVERGENCES["student"][check_reduction(reduction)].grad_and_value, student, others, -1)
    return loss, grad
