"""Applies any function entry by entry. It is traced into the kernel, with VectorMaths as its first argument."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from softmaxx.core import splitmix
from softmaxx.core.kernels import Elementwise
from softmaxx.core.polynomials import LOG2_E, high_and_low
from softmaxx.cpu.compiler.control import Exports
from softmaxx.cpu.compiler.isa import residual
from softmaxx.cpu.compiler.memory import WORD, load
from softmaxx.cpu.compiler.values import F64, I64, Value, constant, join, maximum, minimum, vector, where
from softmaxx.cpu.math.functions import exp2, exp_neg, log1p_up_to_one, rounder, tanh
from softmaxx.cpu.tiling.context import tile_function
from softmaxx.cpu.tiling.pieces import Piece, Run
from softmaxx.cpu.tiling.sweeps import write_rows
from softmaxx.cpu.tiling.variants import Variant
from softmaxx.cpu.tiling.views import Position


@dataclasses.dataclass(frozen=True)
class VectorMaths:
    """What such a function may use besides operators. All of these pass NaN on."""

    dtype: np.dtype
    tolerance: float
    where = staticmethod(where)

    def indicator(self, condition: Value) -> Value:
        return where(condition, constant(1, self.dtype), 0.0)

    def maximum(self, x: Value, floor: Value | float) -> Value:
        return maximum(floor, x)

    def minimum(self, x: Value, ceiling: Value | float) -> Value:
        return minimum(ceiling, x)

    def exp_neg_abs(self, x: Value, rate: Value | None = None) -> Value:
        if rate is None:
            return exp_neg(abs(x), self.tolerance)
        exponent = abs(x) * rate
        lost = where(exponent < math.inf, residual(abs(x), rate, exponent), 0.0)
        rough = exp_neg(exponent, self.tolerance)
        return rough - rough * lost

    def exp(self, x: Value) -> Value:
        anchor = x.full(rounder(x.dtype))
        return exp2(minimum(1e3, x), high_and_low(LOG2_E, x.dtype), anchor, self.tolerance, saturates=True)

    def log1p_up_to_one(self, x: Value) -> Value:
        return log1p_up_to_one(x, self.tolerance)

    def tanh(self, x: Value) -> Value:
        return tanh(x, self.tolerance)

    def bernoulli(self, chance: Value, uniforms: Value) -> Value:
        """The kernel has already turned the seed into a number for each entry."""
        return where(uniforms < chance.to(F64), chance.full(1), chance * 0.0)


def _uniforms(piece: Piece, at: Position) -> Value:
    """A function of the seed and the entry's place in C order, so it depends on neither strides nor threads.

    The seed's strides are those of a C-contiguous array. They are never followed: they only give that place.
    """
    ctx, view = piece.ctx, piece.views["seed"]
    seed_address = ctx.views(ctx.arguments)["seed"].address
    steps = vector(range(ctx.lanes), I64) * (view.column_stride // WORD)
    return splitmix.uniforms(load(seed_address, F64), (view.address_of(at) - seed_address) // WORD + steps, I64, F64)


def _apply(piece: Piece, row: Value) -> Callable[[Run], list[Value]]:
    ctx = piece.ctx
    views = {name: view for name, view in piece.views.items() if name not in ("seed", "mask", "out")}
    start = Position(row, 0, None, False)
    constants = {
        name: view.load(start).to(ctx.dtype) for name, view in views.items() if view.operand.access == "repeated"
    }

    def read(name: str, at: Position) -> Value:
        piece.prefetch(views[name], at)
        return constants[name] if name in constants else views[name].load(at).to(ctx.dtype)

    def results(run: Run) -> list[Value]:
        inputs = {name: join([read(name, at) for at in run]) for name in views}
        if ctx.has("seed"):
            inputs["seed"] = join([_uniforms(piece, at) for at in run])
        outputs = ctx.kernel(Elementwise).function(VectorMaths(ctx.dtype, ctx.tolerance()), **inputs)
        if ctx.has("mask"):
            outputs = where(join([piece.views["mask"].load(at) for at in run]), 0.0, outputs)
        return outputs.split(len(run))

    return results


def exports(variant: Variant) -> Exports:
    return {"run_task": tile_function(variant, lambda views, at, dtype: (), lambda ctx: write_rows(ctx, _apply))}
