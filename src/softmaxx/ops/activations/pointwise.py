"""The elementwise activations. Each has its function, its derivative, and a public name for both."""

import builtins
import math

import numpy as np

from softmaxx.backends.dispatch import backend_of, peek
from softmaxx.core.types import Array, ArrayLike, ArrayT, Input, Operand, Operands, Rng
from softmaxx.ops import checks
from softmaxx.ops.elementwise import Activation, Maths, run


def _step(m: Maths, x: Array, threshold: Operand) -> Array:
    return m.where(x == x, m.indicator(x >= threshold), x + threshold)


def _step_derivative(m: Maths, x: Array) -> Array:
    return m.indicator(x != x)


_STEP = Activation(_step, _step_derivative)


def step(x: Input[ArrayT], threshold: ArrayLike = 0.0, *, out: ArrayT | None = None) -> ArrayT:
    """1 where x >= threshold, else 0. The threshold broadcasts; the rest is as in `relu`.

    >>> act.step([-1.0, 0.0])
    array([0., 1.])
    """
    return run(_STEP.value, x, {"threshold": _setting("threshold", threshold, x)}, out)


def step_grad(x: Input[ArrayT], grad_output: ArrayLike = 1.0, *, out: ArrayT | None = None) -> ArrayT:
    """0, at the threshold too. The arguments are those of `relu_grad`.

    >>> act.step_grad([0.0])
    array([0.])
    """
    return run(_STEP.grad, x, {"grad_output": grad_output}, out)


def _relu(m: Maths, x: Array) -> Array:
    return m.maximum(x, 0.0)


def _relu_derivative(m: Maths, x: Array) -> Array:
    return m.indicator(x > 0)


_RELU = Activation(_relu, _relu_derivative, reads_result=True)


def relu(x: Input[ArrayT], *, out: ArrayT | None = None) -> ArrayT:
    """max(x, 0), in x's shape and float type. `out` is where to write it, and may be x.

    >>> act.relu([-1.0, 2.0])
    array([0., 2.])
    """
    return run(_RELU.value, x, {}, out)


def relu_grad(x: Input[ArrayT], grad_output: ArrayLike = 1.0, *, out: ArrayT | None = None) -> ArrayT:
    """grad_output where x > 0, else 0. x is the activation's input, and `grad_output` broadcasts to its shape.

    >>> act.relu_grad([-1.0, 2.0], 3.0)
    array([0., 3.])
    """
    return run(_RELU.grad, x, {"grad_output": grad_output}, out)


def _abs(m: Maths, x: Array) -> Array:
    return builtins.abs(x)


def _abs_derivative(m: Maths, x: Array) -> Array:
    return m.indicator(x > 0) - m.indicator(x < 0)


_ABS = Activation(_abs, _abs_derivative)


def abs(x: Input[ArrayT], *, out: ArrayT | None = None) -> ArrayT:
    """|x|. The arguments are those of `relu`.

    >>> act.abs([-1.0, 2.0])
    array([1., 2.])
    """
    return run(_ABS.value, x, {}, out)


def abs_grad(x: Input[ArrayT], grad_output: ArrayLike = 1.0, *, out: ArrayT | None = None) -> ArrayT:
    """grad_output * sign(x), which is 0 at 0. The arguments are those of `relu_grad`.

    >>> act.abs_grad([-1.0, 0.0])
    array([-1.,  0.])
    """
    return run(_ABS.grad, x, {"grad_output": grad_output}, out)


def _hard_tanh(m: Maths, x: Array, low: Operand, high: Operand) -> Array:
    return m.minimum(m.maximum(x, low), high)


def _hard_tanh_derivative(m: Maths, x: Array, low: Operand, high: Operand) -> Array:
    return m.indicator((x > low) & (x < high))


_HARD_TANH = Activation(_hard_tanh, _hard_tanh_derivative)


def hard_tanh(x: Input[ArrayT], low: ArrayLike = -1.0, high: ArrayLike = 1.0, *, out: ArrayT | None = None) -> ArrayT:
    """x, clipped to the range from `low` to `high`, which broadcast. The rest is as in `relu`.

    >>> act.hard_tanh([0.5, 2.0])
    array([0.5, 1. ])
    """
    return run(_HARD_TANH.value, x, _bounds(x, low, high), out)


def hard_tanh_grad(
    x: Input[ArrayT],
    grad_output: ArrayLike = 1.0,
    low: ArrayLike = -1.0,
    high: ArrayLike = 1.0,
    *,
    out: ArrayT | None = None,
) -> ArrayT:
    """grad_output where low < x < high, else 0. The rest is as in `relu_grad`.

    >>> act.hard_tanh_grad([0.5, 1.0])
    array([1., 0.])
    """
    return run(_HARD_TANH.grad, x, {"grad_output": grad_output, **_bounds(x, low, high)}, out)


def sigmoid_of(m: Maths, x: Array, beta: Operand | None = None) -> Array:
    small = m.exp_neg_abs(x, beta)
    return m.where(x > 0, 1.0, small) / (1 + small)


def _sigmoid_derivative(m: Maths, x: Array) -> Array:
    small = m.exp_neg_abs(x)
    return small / (1 + small * (2 + small))


_SIGMOID = Activation(sigmoid_of, _sigmoid_derivative)


def sigmoid(x: Input[ArrayT], *, out: ArrayT | None = None) -> ArrayT:
    """1 / (1 + exp(-x)), never above 1, and accurate in the lower tail. The arguments are those of `relu`.

    >>> act.sigmoid([0.0, 50.0])
    array([0.5, 1. ])
    """
    return run(_SIGMOID.value, x, {}, out)


def sigmoid_grad(x: Input[ArrayT], grad_output: ArrayLike = 1.0, *, out: ArrayT | None = None) -> ArrayT:
    """grad_output * sigmoid(x) * sigmoid(-x). The arguments are those of `relu_grad`.

    >>> act.sigmoid_grad([0.0])
    array([0.25])
    """
    return run(_SIGMOID.grad, x, {"grad_output": grad_output}, out)


def _tanh(m: Maths, x: Array) -> Array:
    return m.tanh(x)


def _tanh_derivative(m: Maths, x: Array) -> Array:
    return 4 * _sigmoid_derivative(m, x + x)


_TANH = Activation(_tanh, _tanh_derivative)


def tanh(x: Input[ArrayT], *, out: ArrayT | None = None) -> ArrayT:
    """The hyperbolic tangent. The arguments are those of `relu`.

    >>> act.tanh([0.0, 50.0])
    array([0., 1.])
    """
    return run(_TANH.value, x, {}, out)


def tanh_grad(x: Input[ArrayT], grad_output: ArrayLike = 1.0, *, out: ArrayT | None = None) -> ArrayT:
    """grad_output / cosh(x)**2, accurate where 1 - tanh(x)**2 is 0. The arguments are those of `relu_grad`.

    >>> print(f"{act.tanh_grad(20.0):.2g}")
    1.7e-17
    """
    return run(_TANH.grad, x, {"grad_output": grad_output}, out)


def softplus_of(m: Maths, x: Array, beta: Operand | None = None) -> Array:
    excess = m.log1p_up_to_one(m.exp_neg_abs(x, beta))
    return m.maximum(x, 0.0) + (excess if beta is None else excess / beta)


_SOFTPLUS = Activation(softplus_of, sigmoid_of)
_SCALED_SOFTPLUS = Activation(softplus_of, sigmoid_of, computes_in_float64=True)  # exp magnifies the error of beta * x


def softplus(x: Input[ArrayT], beta: ArrayLike = 1.0, *, out: ArrayT | None = None) -> ArrayT:
    """log(1 + exp(beta * x)) / beta, with no threshold. `beta` is above 0, and broadcasts; the rest is as in `relu`.

    >>> act.softplus([0.0, 9.0]).round(4)
    array([0.6931, 9.0001])
    """
    operands = checks.positive("beta", beta, x)
    return run((_SCALED_SOFTPLUS if operands else _SOFTPLUS).value, x, operands, out)


def softplus_grad(
    x: Input[ArrayT], grad_output: ArrayLike = 1.0, beta: ArrayLike = 1.0, *, out: ArrayT | None = None
) -> ArrayT:
    """grad_output * sigmoid(beta * x). The rest is as in `relu_grad`.

    >>> act.softplus_grad([0.0])
    array([0.5])
    """
    operands = checks.positive("beta", beta, x)
    return run((_SCALED_SOFTPLUS if operands else _SOFTPLUS).grad, x, {"grad_output": grad_output, **operands}, out)


def _log_sigmoid(m: Maths, x: Array) -> Array:
    return -softplus_of(m, -x)


def _log_sigmoid_derivative(m: Maths, x: Array) -> Array:
    return sigmoid_of(m, -x)


_LOG_SIGMOID = Activation(_log_sigmoid, _log_sigmoid_derivative)


def log_sigmoid(x: Input[ArrayT], *, out: ArrayT | None = None) -> ArrayT:
    """log(sigmoid(x)), accurate in both tails. The arguments are those of `relu`.

    >>> act.log_sigmoid([-1000.0])
    array([-1000.])
    """
    return run(_LOG_SIGMOID.value, x, {}, out)


def log_sigmoid_grad(x: Input[ArrayT], grad_output: ArrayLike = 1.0, *, out: ArrayT | None = None) -> ArrayT:
    """grad_output * sigmoid(-x). The arguments are those of `relu_grad`.

    >>> act.log_sigmoid_grad([0.0])
    array([0.5])
    """
    return run(_LOG_SIGMOID.grad, x, {"grad_output": grad_output}, out)


def _stochastic_binary(m: Maths, x: Array, seed: Array) -> Array:
    return m.bernoulli(sigmoid_of(m, x), seed)


_STOCHASTIC_BINARY = Activation(_stochastic_binary, _sigmoid_derivative)


def stochastic_binary(x: Input[ArrayT], rng: Rng = None, *, out: ArrayT | None = None) -> ArrayT:
    """1 with probability sigmoid(x), else 0. `rng` is one seed or generator, as in `softmaxx.sample`.

    >>> act.stochastic_binary([-50.0, 50.0], rng=0)
    array([0., 1.])
    """
    return run(_STOCHASTIC_BINARY.value, x, {"seed": backend_of(x).uniforms((), rng, x)}, out)


def stochastic_binary_grad(x: Input[ArrayT], grad_output: ArrayLike = 1.0, *, out: ArrayT | None = None) -> ArrayT:
    """The straight-through estimate, which autograd uses too: `sigmoid_grad`, the gradient of the mean.

    >>> act.stochastic_binary_grad([0.0])
    array([0.25])
    """
    return run(_SIGMOID.grad, x, {"grad_output": grad_output}, out)


def _setting(name: str, value: object, x: object) -> Operand:
    if type(value) is float and value == value:
        return value
    return checks.in_range(name, value, x, lambda each: each >= -math.inf, "pass a number")


def _bounds(x: object, given_low: object, given_high: object) -> Operands:
    low, high = _setting("low", given_low, x), _setting("high", given_high, x)
    known = (low, high) if type(low) is type(high) is float else (peek(low), peek(high))
    if known[0] is None or known[1] is None:
        low, high = (
            each if type(each) is float else backend_of(x).asarray_like("a bound", each, x) for each in (low, high)
        )
        is_crossed: Array = low > high  # type: ignore[assignment]
        low = low + checks.checked(is_crossed * 1.0, lambda each: each == 0, "low is above high at index {index}")
    elif low > high if type(low) is type(high) is float else np.any(np.greater(*known)):
        raise ValueError(f"low is {known[0]} and high is {known[1]}; low must not be above high")
    return {"low": low, "high": high}
