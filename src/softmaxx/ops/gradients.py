"""The gradients of softmax and log_softmax, for autograd and for those who do their own backpropagation."""

import math
from typing import Any

from softmaxx.core import kernels as ks
from softmaxx.frameworks import Axis, Op, Result, Role
from softmaxx.frameworks.dispatch import framework_of
from softmaxx.frameworks.formulas import Rows
from softmaxx.ops import checks
from softmaxx.ops.formulas import times


def _softmax_grad(rows: Rows, p: Any, grad_output: Any, temperature: Any = 1.0) -> list[Any]:
    weighted = p * rows.xp.where(p == 0, 0.0, grad_output)
    return [(weighted - p * rows.spread(rows.sum(weighted))) / temperature]


def _log_softmax_grad(rows: Rows, log_p: Any, grad_output: Any, temperature: Any = 1.0) -> list[Any]:
    counted = rows.xp.where(log_p == -math.inf, 0.0, grad_output)
    return [(counted - rows.xp.exp(log_p) * rows.spread(rows.sum(counted))) / temperature]


_KERNEL = ks.SoftmaxGrad()
_ROLES = {"grad_output": Role.MATCHING, "temperature": Role.PER_ROW}
SOFTMAX_GRAD = Op("softmax_grad", _KERNEL, _softmax_grad, roles=_ROLES, x_name="probs")
LOG_SOFTMAX_GRAD = Op("log_softmax_grad", ks.SoftmaxGrad(True), _log_softmax_grad, roles=_ROLES, x_name="log_probs")


def _temperature_grad(rows: Rows, gradient: Any, logits: Any, temperature: Any, bias: Any = 0.0) -> list[Any]:
    return [-rows.sum(times(rows, gradient, logits + bias)) / temperature]


_TEMPERATURE_GRAD = Op(
    "temperature_grad",
    ks.TemperatureGrad(),
    _temperature_grad,
    (Result("gradient", "rows", 0.0, is_loss=True),),
    {"logits": Role.MATCHING, "temperature": Role.PER_ROW},
)


def through(run: Any, saved: dict[str, Any], name: str) -> Any:
    """What the temperature's gradient gets from dividing the input of this name, plus any bias."""
    others = checks.present(logits=saved[name], bias=saved.get("bias"), temperature=saved["temperature"])
    return run(_TEMPERATURE_GRAD, run.gradient_of(name), others)


def by_temperature(run: Any, saved: dict[str, Any], *upstream: Any) -> Any:
    """The derivative for the temperature of any op that depends only on (x + bias) / temperature."""
    return through(run, saved, "x")


def softmax_grad(probs: Any, grad_output: Any, axis: Axis = -1, *, temperature: Any = 1.0) -> Any:
    """The gradient with respect to the logits: probs * (grad_output - sum(probs * grad_output)) / temperature.

    `probs` is what `softmax` returned for this `axis` and `temperature`, and `grad_output` is the gradient with
    respect to that. Where a probability is 0, the result is 0 and `grad_output` is ignored.
    """
    return _backward(SOFTMAX_GRAD, probs, grad_output, axis, temperature)


def log_softmax_grad(log_probs: Any, grad_output: Any, axis: Axis = -1, *, temperature: Any = 1.0) -> Any:
    """The gradient with respect to the logits: (grad_output - exp(log_probs) * sum(grad_output)) / temperature.

    `log_probs` is what `log_softmax` returned for this `axis` and `temperature`. Where it is -inf, the result is 0
    and `grad_output` is ignored.
    """
    return _backward(LOG_SOFTMAX_GRAD, log_probs, grad_output, axis, temperature)


def _backward(op: Op, outputs: Any, grad_output: Any, axis: Axis, temperature: Any) -> Any:
    others = {"grad_output": grad_output, **checks.positive("temperature", temperature, outputs)}
    return framework_of(type(outputs)).apply(op, outputs, others, checks.axis(axis, outputs), None, None, False)
