"""The elementwise activations. Each has its curve, its slope, and a public function for both."""

import builtins
import math
from typing import Any

import numpy as np

from softmaxx.frameworks.dispatch import framework_of
from softmaxx.ops import checks
from softmaxx.ops.curves import Activation, Maths, run


def _step(m: Maths, x: Any, threshold: Any) -> Any:
    return m.where(x == x, m.indicator(x >= threshold), x + threshold)


def _step_slope(m: Maths, x: Any) -> Any:
    return m.indicator(x != x)


_STEP = Activation(_step, _step_slope)


def step(x: Any, threshold: Any = 0.0, *, out: Any = None) -> Any:
    """1 where x >= threshold, else 0."""
    return run(_STEP.value, x, {"threshold": _setting("threshold", threshold, x)}, out)


def step_grad(x: Any, grad_output: Any = 1.0, *, out: Any = None) -> Any:
    """0, at the threshold too."""
    return run(_STEP.grad, x, {"grad_output": grad_output}, out)


def _relu(m: Maths, x: Any) -> Any:
    return m.maximum(x, 0.0)


def _relu_slope(m: Maths, x: Any) -> Any:
    return m.indicator(x > 0)


_RELU = Activation(_relu, _relu_slope, slope_reads="out")


def relu(x: Any, *, out: Any = None) -> Any:
    """max(x, 0)."""
    return run(_RELU.value, x, {}, out)


def relu_grad(x: Any, grad_output: Any = 1.0, *, out: Any = None) -> Any:
    """grad_output where x > 0, else 0."""
    return run(_RELU.grad, x, {"grad_output": grad_output}, out)


def _abs(m: Maths, x: Any) -> Any:
    return builtins.abs(x)


def _abs_slope(m: Maths, x: Any) -> Any:
    return m.indicator(x > 0) - m.indicator(x < 0)


_ABS = Activation(_abs, _abs_slope)


def abs(x: Any, *, out: Any = None) -> Any:
    """|x|."""
    return run(_ABS.value, x, {}, out)


def abs_grad(x: Any, grad_output: Any = 1.0, *, out: Any = None) -> Any:
    """grad_output * sign(x), which is 0 at 0."""
    return run(_ABS.grad, x, {"grad_output": grad_output}, out)


def _hard_tanh(m: Maths, x: Any, low: Any, high: Any) -> Any:
    return m.minimum(m.maximum(x, low), high)


def _hard_tanh_slope(m: Maths, x: Any, low: Any, high: Any) -> Any:
    return m.indicator((x > low) & (x < high))


_HARD_TANH = Activation(_hard_tanh, _hard_tanh_slope)


def hard_tanh(x: Any, low: Any = -1.0, high: Any = 1.0, *, out: Any = None) -> Any:
    """x, clipped to the range from `low` to `high`."""
    return run(_HARD_TANH.value, x, _bounds(x, low, high), out)


def hard_tanh_grad(x: Any, grad_output: Any = 1.0, low: Any = -1.0, high: Any = 1.0, *, out: Any = None) -> Any:
    """grad_output where low < x < high, else 0."""
    return run(_HARD_TANH.grad, x, {"grad_output": grad_output, **_bounds(x, low, high)}, out)


def _sigmoid(m: Maths, x: Any, beta: Any = None) -> Any:
    small = m.exp_neg_abs(x, beta)
    return m.where(x > 0, 1.0, small) / (1 + small)


def _sigmoid_slope(m: Maths, x: Any) -> Any:
    small = m.exp_neg_abs(x)
    return small / (1 + small * (2 + small))


_SIGMOID = Activation(_sigmoid, _sigmoid_slope)


def sigmoid(x: Any, *, out: Any = None) -> Any:
    """1 / (1 + exp(-x)). It never exceeds 1, and is accurate in the lower tail."""
    return run(_SIGMOID.value, x, {}, out)


def sigmoid_grad(x: Any, grad_output: Any = 1.0, *, out: Any = None) -> Any:
    """grad_output * sigmoid(x) * sigmoid(-x)."""
    return run(_SIGMOID.grad, x, {"grad_output": grad_output}, out)


def _tanh(m: Maths, x: Any) -> Any:
    return m.tanh(x)


def _tanh_slope(m: Maths, x: Any) -> Any:
    return 4 * _sigmoid_slope(m, x + x)


_TANH = Activation(_tanh, _tanh_slope)


def tanh(x: Any, *, out: Any = None) -> Any:
    """The hyperbolic tangent."""
    return run(_TANH.value, x, {}, out)


def tanh_grad(x: Any, grad_output: Any = 1.0, *, out: Any = None) -> Any:
    """grad_output / cosh(x)**2, which stays accurate where 1 - tanh(x)**2 is 0."""
    return run(_TANH.grad, x, {"grad_output": grad_output}, out)


def _softplus(m: Maths, x: Any, beta: Any = None) -> Any:
    excess = m.log1p(m.exp_neg_abs(x, beta))
    return m.maximum(x, 0.0) + (excess if beta is None else excess / beta)


_SOFTPLUS = Activation(_softplus, _sigmoid)
_SCALED_SOFTPLUS = Activation(_softplus, _sigmoid, computes_in_float64=True)  # exp magnifies the error of beta * x


def softplus(x: Any, beta: Any = 1.0, *, out: Any = None) -> Any:
    """log(1 + exp(beta * x)) / beta, with no switch to x above a threshold."""
    others = checks.positive("beta", beta, x)
    return run((_SCALED_SOFTPLUS if others else _SOFTPLUS).value, x, others, out)


def softplus_grad(x: Any, grad_output: Any = 1.0, beta: Any = 1.0, *, out: Any = None) -> Any:
    """grad_output * sigmoid(beta * x)."""
    others = checks.positive("beta", beta, x)
    return run((_SCALED_SOFTPLUS if others else _SOFTPLUS).grad, x, {"grad_output": grad_output, **others}, out)


def _log_sigmoid(m: Maths, x: Any) -> Any:
    return -_softplus(m, -x)


def _log_sigmoid_slope(m: Maths, x: Any) -> Any:
    return _sigmoid(m, -x)


_LOG_SIGMOID = Activation(_log_sigmoid, _log_sigmoid_slope)


def log_sigmoid(x: Any, *, out: Any = None) -> Any:
    """log(sigmoid(x)), accurate in both tails."""
    return run(_LOG_SIGMOID.value, x, {}, out)


def log_sigmoid_grad(x: Any, grad_output: Any = 1.0, *, out: Any = None) -> Any:
    """grad_output * sigmoid(-x)."""
    return run(_LOG_SIGMOID.grad, x, {"grad_output": grad_output}, out)


def _stochastic_binary(m: Maths, x: Any, seed: Any) -> Any:
    return m.bernoulli(_sigmoid(m, x), seed)


_STOCHASTIC_BINARY = Activation(_stochastic_binary, _sigmoid_slope)


def stochastic_binary(x: Any, rng: Any = None, *, out: Any = None) -> Any:
    """1 with probability sigmoid(x), else 0. `rng` is as in `softmaxx.sample`."""
    return run(_STOCHASTIC_BINARY.value, x, {"seed": framework_of(type(x)).uniforms(x, (), rng)}, out)


def stochastic_binary_grad(x: Any, grad_output: Any = 1.0, *, out: Any = None) -> Any:
    """The straight-through estimate, which autograd uses too: the gradient of the mean, sigmoid(x)."""
    return sigmoid_grad(x, grad_output, out=out)


def _setting(name: str, value: Any, x: Any) -> Any:
    if type(value) is float and value == value:
        return value
    return checks.in_range(name, value, x, lambda each: each >= -math.inf, "pass a number")


def _bounds(x: Any, low: Any, high: Any) -> dict[str, Any]:
    bounds = {"low": _setting("low", low, x), "high": _setting("high", high, x)}
    low, high = bounds.values()
    if type(low) is type(high) is float:
        is_crossed = low > high
    else:
        known = [framework_of(type(each)).peek(each) for each in (low, high)]
        if known[0] is None or known[1] is None:
            return _checked_bounds(x, low, high)
        is_crossed = bool(np.any(np.greater(*known)))
    if is_crossed:
        raise ValueError(f"low is {low} and high is {high}; low must not be above high")
    return bounds


def _checked_bounds(x: Any, low: Any, high: Any) -> dict[str, Any]:
    """For bounds that cannot be looked at yet."""
    framework = framework_of(type(x))
    low, high = (each if type(each) is float else framework.beside(x, "a bound", each) for each in (low, high))
    flags = checks.checked((low > high) * 1.0, lambda each: each == 0, "low is above high at index {index}")
    return {"low": low + flags, "high": high}
