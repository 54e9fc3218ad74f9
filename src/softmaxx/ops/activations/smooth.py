"""The smooth relatives of ReLU: x times a gate that rises from 0 to 1.

Each is written with exp(-|x|) or its like, so nothing overflows and the lower tail is accurate.
"""

import math
from decimal import Decimal
from typing import Literal

from softmaxx.core.polynomials import ROOT_TWO_OVER_PI
from softmaxx.core.types import Array, ArrayLike, ArrayT, Input
from softmaxx.ops.elementwise import Activation, Maths, run

Approximation = Literal["none", "tanh"]

_LINEAR, _CUBIC = 2 * ROOT_TWO_OVER_PI, 2 * ROOT_TWO_OVER_PI * Decimal("0.044715")  # of the tanh form's logit


def _magnitude(m: Maths, x: Array, limit: float) -> Array:
    """|x|, up to where the exponential is 0: an infinity times that would be NaN."""
    return m.minimum(m.magnitude(x), limit)


def silu_of(m: Maths, x: Array) -> Array:
    size = _magnitude(m, x, 800.0)
    return m.where(x > 0, x, m.exp_neg_abs(x, times=-size)) / (1 + m.exp_neg_abs(x))


def silu_derivative(m: Maths, x: Array) -> Array:
    size, small = _magnitude(m, x, 800.0), m.exp_neg_abs(x)
    numerator = m.where(x > 0, 1 + small + size * small, m.exp_neg_abs(x, times=1 - size + small))
    return numerator / (1 + small * (2 + small))


_SILU = Activation(silu_of, silu_derivative)


def silu(x: Input[ArrayT], *, out: ArrayT | None = None) -> ArrayT:
    """x * sigmoid(x), also called swish. The arguments are those of `relu`.

    >>> act.silu([-np.inf, 1.0]).round(3)
    array([-0.   ,  0.731])
    """
    return run(_SILU.value, x, {}, out)


def silu_grad(x: Input[ArrayT], grad_output: ArrayLike = 1.0, *, out: ArrayT | None = None) -> ArrayT:
    """grad_output times the derivative of `silu`. The arguments are as in `relu_grad`.

    >>> act.silu_grad([-np.inf, 1.0]).round(3)
    array([-0.   ,  0.928])
    """
    return run(_SILU.grad, x, {"grad_output": grad_output}, out)


def gelu_of(m: Maths, x: Array) -> Array:
    size = _magnitude(m, x, 40.0)
    return m.maximum(x, 0.0) - m.bell(size, times=m.scaled_normal_tail(size, times_x=True))


def gelu_derivative(m: Maths, x: Array) -> Array:
    size = _magnitude(m, x, 40.0)
    below = m.bell(size, times=m.scaled_normal_tail(size) - size * (2 * math.pi) ** -0.5)
    return m.where(x > 0, 1 - below, below)


def gelu_tanh_of(m: Maths, x: Array) -> Array:
    size = _magnitude(m, x, 40.0)
    numerator = m.where(x > 0, x, m.exp_neg_cubic(size, _LINEAR, _CUBIC, times=-size))
    return numerator / (1 + m.exp_neg_cubic(size, _LINEAR, _CUBIC))


def gelu_tanh_derivative(m: Maths, x: Array) -> Array:
    size = _magnitude(m, x, 40.0)
    small, slope = m.exp_neg_cubic(size, _LINEAR, _CUBIC), size * (float(_LINEAR) + float(3 * _CUBIC) * (size * size))
    numerator = m.where(x > 0, 1 + small + slope * small, m.exp_neg_cubic(size, _LINEAR, _CUBIC, 1 - slope + small))
    return numerator / (1 + small * (2 + small))


_GELU = {"none": Activation(gelu_of, gelu_derivative), "tanh": Activation(gelu_tanh_of, gelu_tanh_derivative)}


def checked_approximation(approximate: Approximation) -> Approximation:
    if not isinstance(approximate, str) or approximate not in _GELU:
        raise ValueError(f'approximate is {approximate!r}; pass "none" or "tanh"')
    return approximate


def gelu(x: Input[ArrayT], approximate: Approximation = "none", *, out: ArrayT | None = None) -> ArrayT:
    """x * P(Z < x) for a standard normal Z, or with "tanh" the usual approximation. The rest is as in `relu`.

    >>> act.gelu([-1.0, 1.0]).round(3)
    array([-0.159,  0.841])
    """
    return run(_GELU[checked_approximation(approximate)].value, x, {}, out)


def gelu_grad(
    x: Input[ArrayT], grad_output: ArrayLike = 1.0, approximate: Approximation = "none", *, out: ArrayT | None = None
) -> ArrayT:
    """grad_output times the derivative of `gelu`. The rest is as in `relu_grad`.

    >>> act.gelu_grad([-1.0, 1.0]).round(3)
    array([-0.083,  1.083])
    """
    return run(_GELU[checked_approximation(approximate)].grad, x, {"grad_output": grad_output}, out)


def _mish(m: Maths, x: Array) -> Array:
    size, small = _magnitude(m, x, 800.0), m.exp_neg_abs(x)
    numerator = m.where(x > 0, x, m.exp_neg_abs(x, times=-size))
    excess = m.where(x > 0, small * small, small + small * small) / m.where(x > 0, 0.5 + small, 2 + small)
    return numerator / (1 + excess)


def _mish_derivative(m: Maths, x: Array) -> Array:
    size, small = _magnitude(m, x, 800.0), m.exp_neg_abs(x)
    above = 1 + small * (4 + small * (6 + 4 * size + small * (4 + 4 * size)))
    below = m.exp_neg_abs(x, times=4 * (1 - size) + small * (6 - 4 * size + small * (4 + small)))
    divisor = m.where(x > 0, 1 + 2 * small * (1 + small), 2 + small * (2 + small))
    return m.where(x > 0, above, below) / (divisor * divisor)


_MISH = Activation(_mish, _mish_derivative)


def mish(x: Input[ArrayT], *, out: ArrayT | None = None) -> ArrayT:
    """x * tanh(softplus(x)). The arguments are those of `relu`.

    >>> act.mish([-1.0, 1.0]).round(3)
    array([-0.303,  0.865])
    """
    return run(_MISH.value, x, {}, out)


def mish_grad(x: Input[ArrayT], grad_output: ArrayLike = 1.0, *, out: ArrayT | None = None) -> ArrayT:
    """grad_output times the derivative of `mish`. The arguments are as in `relu_grad`.

    >>> act.mish_grad([-1.0, 1.0]).round(3)
    array([0.059, 1.049])
    """
    return run(_MISH.grad, x, {"grad_output": grad_output}, out)
