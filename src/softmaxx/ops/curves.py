"""Turns a function of one entry into an Op. The same few lines are compiled into the kernel, and run as the formula.

A curve is `function(maths, x, **parameters)`. It may use arithmetic, comparisons, `abs` and the methods of `Maths`.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from numpy import ndarray

from softmaxx.core import kernels as ks
from softmaxx.frameworks import Op, Role
from softmaxx.frameworks.dispatch import framework_of
from softmaxx.frameworks.formulas import Rows
from softmaxx.frameworks.numpy import apply as apply_to_numpy

Curve = Callable[..., Any]


class Maths:
    """On arrays. The kernel has its own, cpu.kernels.elementwise.VectorMaths. All of these pass NaN on."""

    def __init__(self, rows: Rows, x: Any) -> None:
        self.rows, self.xp, self.x = rows, rows.xp, x

    def where(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        return self.xp.where(condition, chosen, otherwise)

    def indicator(self, condition: Any) -> Any:
        """1 or 0."""
        return self.where(condition, self.xp.ones_like(self.x), 0.0)

    def maximum(self, x: Any, floor: Any) -> Any:
        return self.where(x <= floor, floor, x)

    def minimum(self, x: Any, ceiling: Any) -> Any:
        return self.where(x >= ceiling, ceiling, x)

    def exp_neg_abs(self, x: Any, rate: Any = None) -> Any:
        """exp(-rate * |x|). At 0, its derivative is that of the left side, which `at_least` takes too."""
        return self.xp.exp(self.where(x > 0, -x, x) * (1.0 if rate is None else rate))

    def exp(self, x: Any) -> Any:
        """A result near the top of the range, or above it, is only known to be huge."""
        return self.xp.exp(x)

    def log1p(self, x: Any) -> Any:
        """For x from 0 to 1."""
        return self.xp.log1p(x)

    def tanh(self, x: Any) -> Any:
        return self.xp.tanh(x)

    def bernoulli(self, chance: Any, seed: Any) -> Any:
        """1 with this chance, else 0. Its derivative is that of its mean."""
        through = chance - self.rows.frozen(chance)
        return self.where(self.rows.uniforms(seed, chance) < chance, through + 1, through)


@dataclasses.dataclass(frozen=True)
class _Inlined:
    """A curve, or the product of a slope with `grad_output`."""

    curve: Curve
    is_slope: bool

    def __call__(self, maths: Maths, x: Any, grad_output: Any = None, **parameters: Any) -> Any:
        value = self.curve(maths, x, **parameters)
        if not self.is_slope:
            return value
        return maths.where(x != x, x, maths.where(value == 0, 0.0, grad_output) * value)

    def formula(self, rows: Rows, x: Any, **others: Any) -> list[Any]:
        return [self(Maths(rows, x), x, **others)]

    def __repr__(self) -> str:
        """Part of the kernel cache's key, so it must be the same in every process."""
        return f"{self.curve.__module__}.{self.curve.__qualname__} {self.is_slope}"


class Activation:
    """The ops of a curve and of its slope. The slope may read "out" if that will do, which lets autograd free x."""

    def __init__(self, curve: Curve, slope: Curve, slope_reads: str = "x", **fields: Any) -> None:
        parameters = list(inspect.signature(slope).parameters)[2:]
        name = curve.__name__.strip("_") + ("_in_float64" if fields.get("computes_in_float64") else "")

        def op(name: str, inlined: _Inlined, **more: Any) -> Op:
            kernel = ks.Elementwise(inlined)
            return Op(name, kernel, inlined.formula, roles={"seed": Role.SEED}, **fields, **more)

        def derivative(run: Any, saved: dict[str, Any], upstream: Any) -> Any:
            settings = {name: saved[name] for name in parameters if name in saved}
            return run(self.grad, saved[slope_reads], {"grad_output": upstream, **settings})

        saves = {"x": (slope_reads, *parameters)}
        self.value = op(name, _Inlined(curve, False), derivatives={"x": derivative}, saves=saves)
        self.grad = op(f"{name}_grad", _Inlined(slope, True))


def entry_by_entry(curve: Curve) -> Callable[..., Any]:
    """A function of arrays that takes one pass over them, for a step of some derivative. The rest broadcast to x."""
    inlined = _Inlined(curve, False)
    op = Op(curve.__name__.strip("_"), ks.Elementwise(inlined), inlined.formula)
    return lambda x, **others: run(op, x, others, None)


def run(op: Op, x: Any, others: dict[str, Any], out: Any) -> Any:
    apply = apply_to_numpy if type(x) is ndarray else framework_of(type(x)).apply
    return apply(op, x, others, (), None, out, False)


def _copy(m: Maths, x: Any) -> Any:
    return x


def _copy_slope(m: Maths, x: Any) -> Any:
    return m.indicator(x == x)


_COPY = Activation(_copy, _copy_slope)


def copied(result: Any, dtype: str | None, out: Any) -> Any:
    """For a function that cannot write to `out` itself. It gets the usual checks."""
    return framework_of(type(result)).apply(_COPY.value, result, {}, (), dtype, out, False)
