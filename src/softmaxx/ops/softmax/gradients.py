"""The gradients of softmax and log_softmax, for autograd and for those who do their own backpropagation."""

import math

from softmaxx.backends.dispatch import apply
from softmaxx.backends.formulas import Rows
from softmaxx.backends.vjp import Backward
from softmaxx.core import kernels
from softmaxx.core.op import Op, Result, Role
from softmaxx.core.types import Array, ArrayLike, ArrayT, AxisLike, Input, Operand
from softmaxx.ops import checks
from softmaxx.ops.softmax.formula import times

_OPERANDS = {"grad_output": Role.MATCHING, "temperature": Role.PER_ROW}


def _softmax_grad(rows: Rows, p: Array, grad_output: Array, temperature: Operand = 1.0) -> list[Array]:
    weighted = p * rows.xp.where(p == 0, 0.0, grad_output)
    return [(weighted - p * rows.broadcast(rows.sum(weighted))) / temperature]


SOFTMAX_GRAD = Op("softmax_grad", _OPERANDS, formula=_softmax_grad, kernel=kernels.SoftmaxGrad(), x_name="probs")


def softmax_grad(
    probs: Input[ArrayT], grad_output: ArrayLike, axis: AxisLike = -1, *, temperature: ArrayLike = 1.0
) -> ArrayT:
    """probs * (grad_output - sum(probs * grad_output)) / temperature.

    Args:
        probs: What `softmax` returned for this `axis` and `temperature`.
        grad_output: The gradient with respect to that. It is ignored where a probability is 0.

    Returns:
        The gradient with respect to the logits.

    >>> smx.softmax_grad([0.5, 0.5], [1.0, 0.0])
    array([ 0.25, -0.25])
    """
    operands = {"grad_output": grad_output, **checks.positive("temperature", temperature, probs)}
    return apply(SOFTMAX_GRAD, probs, operands, axis=checks.axis(axis, probs))


def _log_softmax_grad(rows: Rows, log_p: Array, grad_output: Array, temperature: Operand = 1.0) -> list[Array]:
    counted = rows.xp.where(log_p == -math.inf, 0.0, grad_output)
    return [(counted - rows.xp.exp(log_p) * rows.broadcast(rows.sum(counted))) / temperature]


LOG_SOFTMAX_GRAD = Op(
    "log_softmax_grad",
    _OPERANDS,
    formula=_log_softmax_grad,
    kernel=kernels.SoftmaxGrad(is_log=True),
    x_name="log_probs",
)


def log_softmax_grad(
    log_probs: Input[ArrayT], grad_output: ArrayLike, axis: AxisLike = -1, *, temperature: ArrayLike = 1.0
) -> ArrayT:
    """(grad_output - exp(log_probs) * sum(grad_output)) / temperature: as `softmax_grad`, for `log_softmax`.

    >>> smx.log_softmax_grad(smx.log_softmax([0.0, 0.0]), [1.0, 0.0])
    array([ 0.5, -0.5])
    """
    operands = {"grad_output": grad_output, **checks.positive("temperature", temperature, log_probs)}
    return apply(LOG_SOFTMAX_GRAD, log_probs, operands, axis=checks.axis(axis, log_probs))


def _temperature_grad(
    rows: Rows, gradient: Array, logits: Array, temperature: Operand, bias: Operand = 0.0
) -> list[Array]:
    return [-rows.sum(times(rows, gradient, logits + bias)) / temperature]


_TEMPERATURE_GRAD = Op(
    "temperature_grad",
    {"logits": Role.MATCHING, "bias": Role.BROADCAST, "temperature": Role.PER_ROW},
    (Result("gradient", "rows", "loss", empty=0.0),),
    formula=_temperature_grad,
    kernel=kernels.TemperatureGrad(),
)


def temperature_vjp(backward: Backward, *upstream: Array, logits: str = "x") -> Array:
    """For any op that depends on the temperature only through (logits + bias) / temperature."""
    saved = backward.saved
    operands = checks.present(logits=saved[logits], bias=saved.get("bias"), temperature=saved["temperature"])
    return backward.apply(_TEMPERATURE_GRAD, backward.gradient(logits), operands)
