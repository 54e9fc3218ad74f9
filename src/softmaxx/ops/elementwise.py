"""Turns a function of one entry into an Op. The same few lines are compiled into the kernel, and run as the formula.

Such a function is `function(m, x, **parameters)`. It may use `+ - * /`, comparisons, `abs` and the methods of `m`,
a Maths. Its values are arrays in the formula and vectors in the kernel, which is why it cannot use `if` on them.
"""

import dataclasses
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from numpy import ndarray

from softmaxx.backends.base import Backend
from softmaxx.backends.dispatch import NUMPY, backend_of
from softmaxx.backends.formulas import Rows
from softmaxx.backends.vjp import Backward
from softmaxx.core import kernels, splitmix
from softmaxx.core.op import OUT, Op, Result, Role
from softmaxx.core.types import Array, Operand, Operands

Pointwise = Callable[..., Array | tuple[Array, Array]]


def gumbel_noise(backend: Backend[Any], seed: Array, places: Array) -> Array:
    xp = backend.xp
    return -xp.log(-xp.log(xp.clip(backend.hashed_uniforms(seed, places), splitmix.SMALLEST, None)))


class Maths:
    """On arrays. The kernel has its own, VectorMaths. All of these pass NaN on."""

    def __init__(self, rows: Rows, x: Array) -> None:
        self.backend, self.xp, self.x = rows.backend, rows.xp, x

    def where(self, condition: Array, chosen: Operand, otherwise: Operand) -> Array:
        return self.xp.where(condition, chosen, otherwise)

    def indicator(self, condition: Array) -> Array:
        return self.where(condition, self.xp.ones_like(self.x), 0.0)

    def ones_like(self, x: Array) -> Array:
        return self.xp.ones_like(x)

    def maximum(self, x: Array, floor: Operand) -> Array:
        return self.where(x <= floor, floor, x)

    def minimum(self, x: Array, ceiling: Operand) -> Array:
        return self.where(x >= ceiling, ceiling, x)

    def magnitude(self, x: Array) -> Array:
        """|x|. At 0, its derivative is that of the left side, as with `maximum`."""
        return self.where(x > 0, x, -x)

    def exp_neg_abs(self, x: Array, rate: Operand | None = None, times: Array | None = None) -> Array:
        """times * exp(-rate * |x|). `times` is moderate, and comes in before a subnormal result is rounded."""
        found = self.xp.exp(self.where(x > 0, -x, x) * (1.0 if rate is None else rate))
        return found if times is None else found * times

    def exp_neg_cubic(self, x: Array, linear: Decimal, cubic: Decimal, times: Array | None = None) -> Array:
        """times * exp(-linear * x - cubic * x**3) for x from 0 to 40, with no error from rounding the exponent."""
        found = self.xp.exp(-x * (float(linear) + float(cubic) * x * x))
        return found if times is None else found * times

    def bell(self, x: Array, times: Array) -> Array:
        """times * exp(-x**2 / 2), likewise."""
        return self.xp.exp(x * x / -2) * times

    def scaled_normal_tail(self, x: Array, times_x: bool = False) -> Array:
        """P(Z > x) * exp(x**2 / 2) for a standard normal Z and x from 0 to 40, and optionally times x."""
        near = self.minimum(x, 12.0 if self.x.dtype.itemsize == 4 else 37.0)  # beyond, either factor leaves the range
        found = self.backend.erfc(near * 0.5**0.5) / 2 * self.xp.exp(near * near / 2) * (near + 1) / (x + 1)
        return found * x if times_x else found

    def expm1_of_negative(self, x: Array) -> Array:
        return self.xp.expm1(x)

    def log(self, x: Array) -> Array:
        """For a finite, normal x above 0. The error is absolute, not relative."""
        return self.xp.log(x)

    def gumbel(self, seed: Array) -> Array:
        """Standard Gumbel noise for each entry."""
        return self.backend.cast(gumbel_noise(self.backend, seed, self._places()), self.backend.dtype_of(self.x))

    def _places(self) -> Array:
        return self.backend.arange(math.prod(self.x.shape), self.x).reshape(self.x.shape)

    def exp(self, x: Array) -> Array:
        """A result near the top of the range, or above it, is only known to be huge."""
        return self.xp.exp(x)

    def log1p_up_to_one(self, x: Array) -> Array:
        """For x from 0 to 1."""
        return self.xp.log1p(x)

    def tanh(self, x: Array) -> Array:
        return self.xp.tanh(x)

    def bernoulli(self, chance: Array, seed: Array) -> Array:
        """1 with this chance, else 0. Its derivative is that of its mean."""
        zero = chance - self.backend.stop_gradient(chance)
        return self.where(self.backend.hashed_uniforms(seed, self._places()) < chance, zero + 1, zero)


@dataclasses.dataclass(frozen=True)
class Body:
    """A function, or the product of one or two derivatives with `grad_output`."""

    function: Pointwise
    is_derivative: bool = False

    def __call__(self, m: Maths, x: Array, grad_output: Operand = 1.0, **parameters: Operand) -> Any:
        found = self.function(m, x, **parameters)
        if not self.is_derivative:
            return found
        values = found if isinstance(found, tuple) else (found,)
        return tuple([m.where(x != x, x, m.where(each == 0, 0.0, grad_output) * each) for each in values])

    def formula(self, rows: Rows, x: Array, **operands: Operand) -> list[Array]:
        found = self(Maths(rows, x), x, **operands)
        return list(found) if isinstance(found, tuple) else [found]

    def __repr__(self) -> str:
        """Part of the kernel cache's key, so it must be the same in every process."""
        return f"{self.function.__module__}.{self.function.__qualname__} {self.is_derivative}"

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.function.__code__.co_varnames[2 : self.function.__code__.co_argcount]

    @property
    def roles(self) -> dict[str, Role]:
        return {each: Role.SEED if each == "seed" else Role.BROADCAST for each in (*self.parameters, "grad_output")}

    def op(self, name: str, results: tuple[Result, ...] = (OUT,), **fields: Any) -> Op:
        return Op(name, self.roles, results, kernel=kernels.Elementwise(self), formula=self.formula, **fields)

    def sum_op(self, name: str, **fields: Any) -> Op:
        """Of the function over all axes, with nothing allocated. Apply it with axis=None."""

        def formula(rows: Rows, x: Array, **operands: Operand) -> list[Array]:
            return [rows.sum(self.formula(rows, x, **operands)[0])]

        results = (Result("sum", "rows", "loss", empty=0.0),)
        return Op(name, self.roles, results, kernel=kernels.ElementwiseSum(self), formula=formula, **fields)


class Activation:
    """The ops of a function and of its derivative. If that can read the result in place of x, autograd can free x."""

    def __init__(
        self, function: Pointwise, derivative: Pointwise, reads_result: bool = False, computes_in_float64: bool = False
    ) -> None:
        name = function.__name__.strip("_").removesuffix("_of") + "_in_float64" * computes_in_float64
        body, source = Body(derivative, is_derivative=True), "out" if reads_result else "x"
        parameters = body.parameters

        def vjp(backward: Backward, upstream: Array) -> Array:
            settings = {name: backward.saved[name] for name in parameters if name in backward.saved}
            return backward.apply(self.grad, backward.saved[source], {"grad_output": upstream, **settings})

        self.grad = body.op(f"{name}_grad", computes_in_float64=computes_in_float64)
        self.value = Body(function).op(
            name, vjps={"x": vjp}, saves={"x": (source, *parameters)}, computes_in_float64=computes_in_float64
        )


def fused(function: Pointwise) -> Callable[..., Array]:
    """A function of arrays that takes one pass over them, for a step of some VJP. The rest broadcast to x."""
    op = Body(function).op(function.__name__.strip("_"))
    return lambda x, **operands: run(op, x, operands, None)


def run(op: Op, x: object, operands: Operands, out: object) -> Any:
    return (NUMPY if type(x) is ndarray else backend_of(x)).apply(
        op, x, operands, (), None, out, False, None
    )  # a hot path


def _copy(m: Maths, x: Array) -> Array:
    return x


def _copy_derivative(m: Maths, x: Array) -> Array:
    return m.indicator(x == x)


_COPY = Activation(_copy, _copy_derivative)


def copied(result: object, dtype: str | None, out: object) -> Any:
    """For a function that cannot write to `out` itself. It gets the usual checks."""
    return backend_of(result).apply(_COPY.value, result, {}, dtype=dtype, out=out)
