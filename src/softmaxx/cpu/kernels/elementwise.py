"""Applies any curve, entry by entry. The variant's options hold it: see ops/curves.py."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from softmaxx.core import splitmix
from softmaxx.core.kernels import Elementwise
from softmaxx.core.polynomials import LOG2_E, high_and_low
from softmaxx.cpu.codegen import memory, simd
from softmaxx.cpu.codegen.simd import F64, I64, Int, Value, join, minimum, residual, where
from softmaxx.cpu.kernels import vmath
from softmaxx.cpu.kernels.packing import tile_runner
from softmaxx.cpu.kernels.sweeps import Writing, sweep
from softmaxx.cpu.kernels.tiles import Spot
from softmaxx.cpu.records import WORD
from softmaxx.cpu.tiling.variants import Variant


@dataclasses.dataclass(frozen=True)
class VectorMaths:
    """The functions of ops.curves.Maths, on vectors."""

    dtype: np.dtype
    tolerance: float
    where = staticmethod(where)

    def indicator(self, condition: Value) -> Value:
        return where(condition, simd.constant(1, self.dtype), 0.0)

    def maximum(self, x: Value, floor: Any) -> Value:
        return simd.maximum(floor, x)

    def minimum(self, x: Value, ceiling: Any) -> Value:
        return minimum(ceiling, x)

    def exp_neg_abs(self, x: Value, rate: Value | None = None) -> Value:
        if rate is None:
            return vmath.decay(abs(x), self.tolerance)
        exponent = abs(x) * rate
        lost = where(exponent < math.inf, residual(abs(x), rate, exponent), 0.0)
        rough = vmath.decay(exponent, self.tolerance)
        return rough - rough * lost

    def exp(self, x: Value) -> Value:
        anchor = x.full(vmath.rounder(x.dtype))
        return vmath.exp2(minimum(1e3, x), high_and_low(LOG2_E, x.dtype), anchor, self.tolerance, saturates=True)

    def log1p(self, x: Value) -> Value:
        return vmath.log1p_up_to_one(x, self.tolerance)

    def tanh(self, x: Value) -> Value:
        growth = vmath.expm1_of_twice(minimum(20.0, abs(x)), self.tolerance)
        return simd.intrinsic("copysign", growth / (growth + 2.0), x)

    def bernoulli(self, chance: Value, uniforms: Value) -> Value:
        """The driver has already turned the seed into a number for each entry."""
        return where(uniforms < chance.to(F64), chance.full(1), chance * 0.0)


class Write(Writing):
    """Its settings are the inputs that are the same all along a row, so that they are converted only once."""

    def begin(self, row: Int) -> tuple[Value | None, ...]:
        spot, views = Spot(row, 0, None, False), self.piece.views.members
        return tuple(view.load(spot) if view.operand.access == "repeated" else None for view in views)

    def _uniforms(self, spot: Spot) -> Value:
        """A function of the seed and the entry's place in C order, so neither strides nor threads have a say."""
        work, view = self.piece.work, self.piece.views["seed"]
        start = work.views(work.call)["seed"]
        steps = simd.vector(range(work.lanes), I64) * (view.column_stride // WORD)
        places = (view.address_of(spot) - start.address) // WORD + steps
        return splitmix.uniforms(memory.load(start.address, F64), places, I64, F64)

    def results(self, settings: tuple[Value | None, ...], spots: tuple[Spot, ...]) -> list[Value]:
        piece, work, inputs = self.piece, self.piece.work, {}
        for view, setting in zip(piece.views.members[:-1], settings, strict=False):
            name = view.operand.name
            if name == "seed":
                inputs[name] = join([self._uniforms(spot) for spot in spots])
            elif name != "mask":
                for spot in spots:
                    piece.prefetch(view, spot)
                inputs[name] = join([(view.load(at) if setting is None else setting).to(work.dtype) for at in spots])
        results = work.kernel(Elementwise).function(VectorMaths(work.dtype, work.tolerance()), **inputs)
        if work.has("mask"):
            results = where(join([piece.views["mask"].load(spot) for spot in spots]), 0.0, results)
        return results.split(len(spots))


def exports(variant: Variant) -> dict[str, Any]:
    return {"run_tile": tile_runner(variant, NotImplemented, lambda work: sweep(work, Write))}
