"""Gated linear units: an activation of one array times another, in one pass each way."""

from collections.abc import Callable
from typing import Any

import numpy as np

from softmaxx.backends.dispatch import apply
from softmaxx.backends.vjp import Backward
from softmaxx.core.op import OUT
from softmaxx.core.types import Array, ArrayLike, ArrayT, Input, Operands
from softmaxx.ops import checks
from softmaxx.ops.activations import smooth
from softmaxx.ops.activations.smooth import Approximation
from softmaxx.ops.elementwise import Body, Maths


class _Unit:
    """Its ops. Their x is the gate."""

    def __init__(
        self, name: str, activation: Callable[[Maths, Array], Array], slope: Callable[[Maths, Array], Array]
    ) -> None:
        def value(m: Maths, x: Array, gated: Array) -> Array:
            return activation(m, x) * gated

        def derivatives(m: Maths, x: Array, gated: Array) -> tuple[Array, Array]:
            return slope(m, x) * gated, activation(m, x)

        def vjp(backward: Backward, upstream: Array) -> Operands:
            operands = {"gated": backward.saved["gated"], "grad_output": upstream}
            return dict(zip(("x", "gated"), backward.apply(self.grad, backward.saved["x"], operands), strict=True))

        value.__qualname__, derivatives.__qualname__ = name, f"{name}_grad"  # they name the kernels on disk
        results = OUT, OUT._replace(name="second")
        self.grad = Body(derivatives, is_derivative=True).op(f"{name}_grad", results, x_name="gate")
        self.value = Body(value).op(name, vjps={"x": vjp, "gated": vjp}, x_name="gate")


_SWIGLU = _Unit("swiglu", smooth.silu_of, smooth.silu_derivative)
_GEGLU = {
    "none": _Unit("geglu", smooth.gelu_of, smooth.gelu_derivative),
    "tanh": _Unit("geglu_tanh", smooth.gelu_tanh_of, smooth.gelu_tanh_derivative),
}


def _pair(gate: object, x: object) -> tuple[Any, Operands]:
    gate, x = checks.array("gate", gate), checks.array("x", x, gate)
    if gate.shape != x.shape and not (hasattr(gate, "dims") or np.isnan(gate.shape).any()):
        raise ValueError(f"x has shape {tuple(x.shape)}; it needs that of gate, {tuple(gate.shape)}")
    return gate, {"gated": x}


def swiglu(gate: Input[ArrayT], x: ArrayLike, *, out: ArrayT | None = None) -> ArrayT:
    """silu(gate) * x, in the shape that they share and the gate's type. Autograd saves only the two inputs.

    >>> act.swiglu([1.0], [2.0]).round(3)
    array([1.462])
    """
    return apply(_SWIGLU.value, *_pair(gate, x), out=out)


def swiglu_grad(gate: Input[ArrayT], x: ArrayLike, grad_output: ArrayLike = 1.0) -> tuple[ArrayT, ArrayT]:
    """The gradients of `gate` and x, given that of `swiglu`'s result.

    >>> act.swiglu_grad([0.0], [2.0])
    (array([1.]), array([-0.]))
    """
    gate, operands = _pair(gate, x)
    return apply(_SWIGLU.grad, gate, operands | {"grad_output": grad_output})


def geglu(
    gate: Input[ArrayT], x: ArrayLike, approximate: Approximation = "none", *, out: ArrayT | None = None
) -> ArrayT:
    """gelu(gate, approximate) * x. The rest is as in `swiglu`.

    >>> act.geglu([1.0], [2.0]).round(3)
    array([1.683])
    """
    return apply(_GEGLU[smooth.checked_approximation(approximate)].value, *_pair(gate, x), out=out)


def geglu_grad(
    gate: Input[ArrayT], x: ArrayLike, grad_output: ArrayLike = 1.0, approximate: Approximation = "none"
) -> tuple[ArrayT, ArrayT]:
    """The gradients of `gate` and x, given that of `geglu`'s result.

    >>> act.geglu_grad([1.0], [2.0])[1].round(3)
    array([0.841])
    """
    gate, operands = _pair(gate, x)
    return apply(_GEGLU[smooth.checked_approximation(approximate)].grad, gate, operands | {"grad_output": grad_output})
