"""The gradients of softmax and log_softmax, for those who do their own backpropagation."""

import numpy as np
from numpy.typing import ArrayLike

from softmaxx.cpu.calls import Kernel
from softmaxx.frameworks import Axis, Op
from softmaxx.frameworks.numpy import apply
from softmaxx.frameworks.numpy_inputs import real_array
from softmaxx.ops import checks

SOFTMAX_GRAD, LOG_SOFTMAX_GRAD = (
    Op(
        Kernel("gradients", options, flushes_subnormals=True),
        row_inputs=("temperature",),
        matching_inputs=("grad_output",),
    )
    for options in (None, "log")
)


def softmax_grad(
    probs: ArrayLike, grad_output: ArrayLike, axis: Axis = -1, *, temperature: ArrayLike = 1.0
) -> np.ndarray:
    """The gradient with respect to the logits: probs * (grad_output - sum(probs * grad_output)) / temperature.

    `probs` is what `softmax` returned for this `axis` and `temperature`, and `grad_output` is the gradient with
    respect to that. Where a probability is 0, the result is 0 and `grad_output` is ignored.
    """
    return _backward(SOFTMAX_GRAD, real_array("probs", probs), grad_output, axis, temperature)


def log_softmax_grad(
    log_probs: ArrayLike, grad_output: ArrayLike, axis: Axis = -1, *, temperature: ArrayLike = 1.0
) -> np.ndarray:
    """The gradient with respect to the logits: (grad_output - exp(log_probs) * sum(grad_output)) / temperature.

    `log_probs` is what `log_softmax` returned for this `axis` and `temperature`. Where it is -inf, the result is 0
    and `grad_output` is ignored.
    """
    return _backward(LOG_SOFTMAX_GRAD, real_array("log_probs", log_probs), grad_output, axis, temperature)


def _backward(op: Op, outputs: np.ndarray, grad_output: ArrayLike, axis: Axis, temperature: ArrayLike) -> np.ndarray:
    others = {"grad_output": grad_output, **checks.temperature(temperature)}
    return apply(op, outputs, others, checks.axis(axis), None, None, False)
