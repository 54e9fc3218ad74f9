"""Entropy, Kullback-Leibler divergence and distillation, straight from logits."""

import functools
import math
from typing import Any

from softmaxx.backends.dispatch import apply, backend_of
from softmaxx.backends.formulas import Rows
from softmaxx.backends.vjp import Backward
from softmaxx.core import kernels
from softmaxx.core.op import Op, Role
from softmaxx.core.types import Array, ArrayLike, ArrayT, AxisLike, Input, Operand, Operands, Reduction
from softmaxx.ops import checks
from softmaxx.ops.losses.reductions import LossOps, Terms, Vjps, check_reduction, loss_ops, scaled
from softmaxx.ops.softmax.formula import distribution, read_logits
from softmaxx.ops.softmax.gradients import temperature_vjp


def _run(op: Op, x: object, axis: object, temperature: object, operands: Operands) -> Any:
    return apply(op, x, operands | checks.positive("temperature", temperature, x), axis=checks.axis(axis, x))


def _entropy_terms(rows: Rows, x: Array, where: Array | None = None, temperature: Operand = 1.0) -> Terms:
    found = distribution(rows, read_logits(rows, x, where=where), temperature)
    entropy = rows.sum(found.p * -found.log_p)
    return Terms(entropy, lambda: -found.p * (found.log_p + entropy) / temperature)


ENTROPY = loss_ops(
    "entropy",
    {},
    terms_of=_entropy_terms,
    kernel_for=lambda reduction: kernels.Entropy(),
    vjps_for=lambda reduction: {"temperature": temperature_vjp},
    x_name="logits",
    reductions=("none",),
)["none"]


def entropy_from_logits(
    logits: Input[ArrayT], axis: AxisLike = -1, *, temperature: ArrayLike = 1.0, where: ArrayLike | None = None
) -> ArrayT:
    """-sum(p * log(p)) along `axis`, for p = softmax(logits / temperature). The arguments are those of `softmax`.

    Returns:
        Nats for each row, never negative, and 0 if it is all -inf or dropped. Half-type logits give float32.

    >>> smx.entropy_from_logits([[0.0, 0.0], [0.0, -np.inf]]).round(3)
    array([0.693, 0.   ])
    """
    return _run(ENTROPY.value, logits, axis, temperature, checks.present(where=where))


def entropy_from_logits_and_grad(
    logits: Input[ArrayT],
    axis: AxisLike = -1,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    grad_scale: ArrayLike = 1.0,
) -> tuple[ArrayT, ArrayT]:
    """`entropy_from_logits`, and its gradient times `grad_scale`, which is a scalar or one per row.

    >>> smx.entropy_from_logits_and_grad([0.0, 1.0])[1].round(3)
    array([ 0.197, -0.197])
    """
    operands = scaled(checks.present(where=where), grad_scale)
    return _run(ENTROPY.grad_and_value, logits, axis, temperature, operands)[::-1]


def _divergence_terms(
    x_is_q: bool,
    is_distillation: bool,
    rows: Rows,
    x: Array,
    where: Array | None = None,
    temperature: Operand = 1.0,
    **other: Array,
) -> Terms:
    xp, (logits,), factor = rows.xp, other.values(), temperature * temperature if is_distillation else 1.0
    pair = (logits, x) if x_is_q else (x, logits)
    p, q = (distribution(rows, read_logits(rows, each, where=where), temperature) for each in pair)
    u = xp.where(p.is_impossible | q.is_impossible, 0.0, q.log_p - p.log_p)
    is_near = (abs(u) < 1) & ~p.is_impossible
    near = xp.where(is_near, u, 0.0)
    terms = xp.where(is_near, p.p * (xp.expm1(near) - near), q.p - p.p - p.p * u)  # none is negative
    divergence = rows.sum(terms)
    is_infinite = (rows.sum(q.is_impossible & ~p.is_impossible) > 0) & (divergence == divergence)
    is_empty = (rows.sum(~p.is_impossible) == 0) & (divergence == divergence)

    def gradient() -> Array:
        slopes = q.p - p.p if x_is_q else p.p * (-u - divergence)
        return xp.where(is_infinite | is_empty, 0.0, slopes * factor / temperature)

    return Terms(xp.where(is_infinite, math.inf, xp.where(is_empty, 0.0, divergence * factor)), gradient)


def _divergence_ops(x_name: str, other: str, x_is_q: bool, is_distillation: bool) -> dict[Reduction, LossOps]:
    def vjps_for(reduction: Reduction) -> Vjps:
        def of_other(backward: Backward, upstream: Array) -> Array:
            """The two change places, since a kernel gives the gradient with respect to x."""
            operands = backward.saved | {"grad_scale": upstream}
            x, first = operands.pop(other), {x_name: operands.pop("x")}
            return backward.apply(_DIVERGENCES[other][reduction].grad, x, first | operands)

        def of_temperature(backward: Backward, upstream: Array) -> Array:
            return temperature_vjp(backward) + temperature_vjp(backward, logits=other)

        # Distillation also has a factor of temperature**2, and is left to the formula.
        return {other: of_other} if is_distillation else {other: of_other, "temperature": of_temperature}

    return loss_ops(
        f"divergence_by_{x_name}",
        {other: Role.MATCHING},
        terms_of=functools.partial(_divergence_terms, x_is_q, is_distillation),
        kernel_for=lambda reduction: kernels.Divergence(reduction, x_is_q, is_distillation),
        vjps_for=vjps_for,
        x_name=x_name,
        reductions=("none", "sum", "mean") if is_distillation else ("none",),
    )


_DIVERGENCES = {  # by the operand that is x
    "p_logits": _divergence_ops("p_logits", "q_logits", x_is_q=False, is_distillation=False),
    "q_logits": _divergence_ops("q_logits", "p_logits", x_is_q=True, is_distillation=False),
    "teacher": _divergence_ops("teacher", "student", x_is_q=False, is_distillation=True),
    "student": _divergence_ops("student", "teacher", x_is_q=True, is_distillation=True),
}


def kl_from_logits(
    p_logits: Input[ArrayT],
    q_logits: ArrayLike,
    axis: AxisLike = -1,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> ArrayT:
    """sum(p * log(p / q)) along `axis`, for the softmaxes of two arrays of one shape. The options apply to both.

    Returns:
        Nats for each row, never negative, and accurate when the rows are close. If q drops a class that p keeps, it is
        +inf, with a gradient of 0. Half-type logits give float32.

    >>> print(smx.kl_from_logits([0.0, -np.inf], [0.0, 0.0]).round(3))
    0.693
    """
    operands = {"q_logits": q_logits} | checks.present(where=where)
    return _run(_DIVERGENCES["p_logits"]["none"].value, p_logits, axis, temperature, operands)


def kl_from_logits_and_grad(
    p_logits: Input[ArrayT],
    q_logits: ArrayLike,
    axis: AxisLike = -1,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    grad_scale: ArrayLike = 1.0,
) -> tuple[ArrayT, ArrayT, ArrayT]:
    """`kl_from_logits`, then its gradients with respect to `p_logits` and `q_logits`, times `grad_scale`.

    >>> smx.kl_from_logits_and_grad([0.0, -np.inf], [0.0, 0.0])[2]
    array([-0.5,  0.5])
    """
    operands = scaled(checks.present(where=where), grad_scale)
    by_p, by_q = _DIVERGENCES["p_logits"]["none"].grad_and_value, _DIVERGENCES["q_logits"]["none"].grad
    grad_p, divergence = _run(by_p, p_logits, axis, temperature, {"q_logits": q_logits} | operands)
    q = backend_of(p_logits).asarray_like("q_logits", q_logits, p_logits)  # only now, as it drops extra labels
    return divergence, grad_p, _run(by_q, q, axis, temperature, {"p_logits": p_logits} | operands)


def distillation_loss(
    student: Input[ArrayT],
    teacher: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
) -> ArrayT:
    """temperature**2 * KL(teacher || student) over the last axis of two arrays of logits.

    `sample_weight`, `reduction` and the result are as in `cross_entropy`. So the mean is over rows, as with PyTorch's
    "batchmean" on two dimensions. A teacher that requires a gradient gets one.

    >>> print(smx.distillation_loss([[0.0, 0.0]], [[0.0, -np.inf]], temperature=2.0).round(3))
    2.773
    """
    operands = {"teacher": teacher} | checks.present(sample_weight=sample_weight)
    return _run(_DIVERGENCES["student"][check_reduction(reduction)].value, student, -1, temperature, operands)


def distillation_loss_and_grad(
    student: Input[ArrayT],
    teacher: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
    grad_scale: ArrayLike = 1.0,
) -> tuple[ArrayT, ArrayT]:
    """`distillation_loss`, and its gradient with respect to `student` times `grad_scale`.

    >>> smx.distillation_loss_and_grad([[0.0, 0.0]], [[0.0, -np.inf]])[1]
    array([[-0.5,  0.5]])
    """
    operands = scaled({"teacher": teacher} | checks.present(sample_weight=sample_weight), grad_scale)
    return _run(_DIVERGENCES["student"][check_reduction(reduction)].grad_and_value, student, -1, temperature, operands)[
        ::-1
    ]
