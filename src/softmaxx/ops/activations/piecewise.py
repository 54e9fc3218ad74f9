"""Activations that join two or three simple pieces."""

import math

from softmaxx.core.types import Array, ArrayLike, ArrayT, Input, Operand, Operands
from softmaxx.ops import checks
from softmaxx.ops.elementwise import Activation, Maths, run

_SELU_SCALE, _SELU_DEPTH = 1.0507009873554804934, 1.7580993408473768599  # the second is the scale times alpha


def _finite(name: str, value: object, x: object) -> Operands:
    if type(value) is float and -math.inf < value < math.inf:
        return {name: value}
    return {name: checks.in_range(name, value, x, lambda each: abs(each) < math.inf, "it must be finite")}


def _leaky_relu(m: Maths, x: Array, negative_slope: Operand) -> Array:
    below = x * negative_slope
    return m.where((x > 0) | (x != x), x, m.where(below == below, below, 0.0))  # -inf times a slope of 0 is 0


def _leaky_relu_derivative(m: Maths, x: Array, negative_slope: Operand) -> Array:
    return m.where(x > 0, m.indicator(x > 0), negative_slope)


_LEAKY_RELU = Activation(_leaky_relu, _leaky_relu_derivative)


def leaky_relu(x: Input[ArrayT], negative_slope: ArrayLike = 0.01, *, out: ArrayT | None = None) -> ArrayT:
    """x above 0, and else x * negative_slope, which broadcasts. The rest is as in `relu`.

    >>> act.leaky_relu([-1.0, 1.0]).round(3)
    array([-0.01,  1.  ])
    """
    return run(_LEAKY_RELU.value, x, _finite("negative_slope", negative_slope, x), out)


def leaky_relu_grad(
    x: Input[ArrayT], grad_output: ArrayLike = 1.0, negative_slope: ArrayLike = 0.01, *, out: ArrayT | None = None
) -> ArrayT:
    """grad_output times the derivative of `leaky_relu`. The rest is as in `relu_grad`.

    >>> act.leaky_relu_grad([-1.0, 1.0]).round(3)
    array([0.01, 1.  ])
    """
    return run(_LEAKY_RELU.grad, x, {"grad_output": grad_output, **_finite("negative_slope", negative_slope, x)}, out)


def _elu(m: Maths, x: Array, alpha: Operand) -> Array:
    return m.where(x > 0, x, m.expm1_of_negative(-m.magnitude(x)) * alpha)


def _elu_derivative(m: Maths, x: Array, alpha: Operand) -> Array:
    return m.where(x > 0, 1.0, m.exp_neg_abs(x) * alpha)


_ELU = Activation(_elu, _elu_derivative)


def elu(x: Input[ArrayT], alpha: ArrayLike = 1.0, *, out: ArrayT | None = None) -> ArrayT:
    """x above 0, and else alpha * (exp(x) - 1). `alpha` broadcasts; the rest is as in `relu`.

    >>> act.elu([-1.0, 1.0]).round(3)
    array([-0.632,  1.   ])
    """
    return run(_ELU.value, x, _finite("alpha", alpha, x), out)


def elu_grad(
    x: Input[ArrayT], grad_output: ArrayLike = 1.0, alpha: ArrayLike = 1.0, *, out: ArrayT | None = None
) -> ArrayT:
    """grad_output times the derivative of `elu`. The rest is as in `relu_grad`.

    >>> act.elu_grad([-1.0, 1.0]).round(3)
    array([0.368, 1.   ])
    """
    return run(_ELU.grad, x, {"grad_output": grad_output, **_finite("alpha", alpha, x)}, out)


def _selu(m: Maths, x: Array) -> Array:
    return m.where(x > 0, x * _SELU_SCALE, _elu(m, x, _SELU_DEPTH))


def _selu_derivative(m: Maths, x: Array) -> Array:
    return m.where(x > 0, _SELU_SCALE, _elu_derivative(m, x, _SELU_DEPTH))


_SELU = Activation(_selu, _selu_derivative)


def selu(x: Input[ArrayT], *, out: ArrayT | None = None) -> ArrayT:
    """`elu`, scaled so that it keeps a mean of 0 and a variance of 1. The arguments are those of `relu`.

    >>> act.selu([-1.0, 1.0]).round(3)
    array([-1.111,  1.051])
    """
    return run(_SELU.value, x, {}, out)


def selu_grad(x: Input[ArrayT], grad_output: ArrayLike = 1.0, *, out: ArrayT | None = None) -> ArrayT:
    """grad_output times the derivative of `selu`. The arguments are as in `relu_grad`.

    >>> act.selu_grad([-1.0, 1.0]).round(3)
    array([0.647, 1.051])
    """
    return run(_SELU.grad, x, {"grad_output": grad_output}, out)


def _softsign(m: Maths, x: Array) -> Array:
    finite = m.minimum(m.maximum(x, -1e30), 1e30)
    return finite / (1 + abs(finite))


def _softsign_derivative(m: Maths, x: Array) -> Array:
    root = 1 / (1 + abs(x))
    return root * root


_SOFTSIGN = Activation(_softsign, _softsign_derivative)


def softsign(x: Input[ArrayT], *, out: ArrayT | None = None) -> ArrayT:
    """x / (1 + |x|). The arguments are those of `relu`.

    >>> act.softsign([-np.inf, 1.0]).round(3)
    array([-1. ,  0.5])
    """
    return run(_SOFTSIGN.value, x, {}, out)


def softsign_grad(x: Input[ArrayT], grad_output: ArrayLike = 1.0, *, out: ArrayT | None = None) -> ArrayT:
    """grad_output times the derivative of `softsign`. The arguments are as in `relu_grad`.

    >>> act.softsign_grad([-np.inf, 1.0]).round(3)
    array([0.  , 0.25])
    """
    return run(_SOFTSIGN.grad, x, {"grad_output": grad_output}, out)


def _hard_sigmoid(m: Maths, x: Array) -> Array:
    return m.minimum(m.maximum(x + 3, 0.0), 6.0) * (1 / 6)


def _hard_sigmoid_derivative(m: Maths, x: Array) -> Array:
    return m.indicator(abs(x) < 3) * (1 / 6)


_HARD_SIGMOID = Activation(_hard_sigmoid, _hard_sigmoid_derivative)


def hard_sigmoid(x: Input[ArrayT], *, out: ArrayT | None = None) -> ArrayT:
    """x / 6 + 1 / 2, clipped to the range from 0 to 1. The arguments are those of `relu`.

    >>> act.hard_sigmoid([0.0, 4.0]).round(3)
    array([0.5, 1. ])
    """
    return run(_HARD_SIGMOID.value, x, {}, out)


def hard_sigmoid_grad(x: Input[ArrayT], grad_output: ArrayLike = 1.0, *, out: ArrayT | None = None) -> ArrayT:
    """grad_output times the derivative of `hard_sigmoid`. The arguments are as in `relu_grad`.

    >>> act.hard_sigmoid_grad([0.0, 4.0]).round(3)
    array([0.167, 0.   ])
    """
    return run(_HARD_SIGMOID.grad, x, {"grad_output": grad_output}, out)


def _hard_silu(m: Maths, x: Array) -> Array:
    middle = m.minimum(m.maximum(x, -3.0), 3.0)
    return m.where(x >= 3, x, middle * _hard_sigmoid(m, middle))


def _hard_silu_derivative(m: Maths, x: Array) -> Array:
    return m.where(abs(x) < 3, (x + 1.5) * (1 / 3), m.indicator(x > 0))


_HARD_SILU = Activation(_hard_silu, _hard_silu_derivative)


def hard_silu(x: Input[ArrayT], *, out: ArrayT | None = None) -> ArrayT:
    """x * hard_sigmoid(x), also called hard swish. The arguments are those of `relu`.

    >>> act.hard_silu([1.0, 4.0]).round(3)
    array([0.667, 4.   ])
    """
    return run(_HARD_SILU.value, x, {}, out)


def hard_silu_grad(x: Input[ArrayT], grad_output: ArrayLike = 1.0, *, out: ArrayT | None = None) -> ArrayT:
    """grad_output times the derivative of `hard_silu`. The arguments are as in `relu_grad`.

    >>> act.hard_silu_grad([1.0, 4.0]).round(3)
    array([0.833, 1.   ])
    """
    return run(_HARD_SILU.grad, x, {"grad_output": grad_output}, out)
