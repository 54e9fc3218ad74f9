"""Makes probabilities or their logs, once a row's sum is known."""

from __future__ import annotations

import dataclasses
from typing import Protocol

import numpy as np

from softmaxx.cpu.compiler.isa import fma
from softmaxx.cpu.compiler.values import F64, Value, clip, maximum, minimum, where
from softmaxx.cpu.kernels.softmax.exponentials import distances_from, example_scaling, exponentials, writes_logs
from softmaxx.cpu.kernels.softmax.scaling import Scaling
from softmaxx.cpu.tiling.context import Context
from softmaxx.cpu.tiling.pieces import Piece, Run


class RowWriter(Protocol):
    """The numbers from which one row's results follow. It is a tree of Values."""

    def results(self, piece: Piece, run: Run) -> list[Value]: ...


def saves_terms(ctx: Context) -> bool:
    """Whether the sum saves its exponentials for the write; or for logs, its logits, if they are costly to read."""
    x = ctx.variant.operands[0]
    is_costly = not ctx.is_packed and (x.access == "strided" or any(map(ctx.has, ("bias", "where", "mask"))))
    return ctx.variant.has_buffers and ctx.has("out") and (not writes_logs(ctx) or is_costly)


def saturated(ctx: Context, scale: Value) -> Value:
    """In the type to compute in, and finite, so that 0 times it is 0."""
    return clip(scale, float(np.finfo(ctx.dtype).max)).to(ctx.dtype)


@dataclasses.dataclass(frozen=True)
class ProbabilityWriter:
    factor: Value
    scaling: Scaling | None  # None if the exponentials were saved

    @staticmethod
    def example(ctx: Context) -> ProbabilityWriter:
        return ProbabilityWriter(ctx.full(0), None if saves_terms(ctx) else example_scaling(ctx))

    @staticmethod
    def of(ctx: Context, total: Value, scaling: Scaling) -> ProbabilityWriter:
        factor = (1.0 / maximum(1.0, total)).to(ctx.dtype)
        # e * (1 / e) can fall just short of 1. Err upwards then, and let the write cap it.
        falls_short = (total.to(ctx.dtype) * factor < 1.0) & (total.to(ctx.dtype).to(F64) == total)
        factor = where(falls_short, (factor.bits + 1).view(ctx.dtype), factor)
        return ProbabilityWriter(factor, None if saves_terms(ctx) else scaling)

    def uncapped(self, piece: Piece, run: Run) -> list[Value]:
        if self.scaling is None:
            return [piece.saved.load(at) * self.factor for at in run]
        return [exp * self.factor for exp in exponentials(piece.ctx, piece.logits(run), self.scaling, piece.is_extreme)]

    def results(self, piece: Piece, run: Run) -> list[Value]:
        return [minimum(1.0, each) for each in self.uncapped(piece, run)]


@dataclasses.dataclass(frozen=True)
class ChunkWriter:
    """For a chunk of a longer row, whose probabilities add up to `weight`."""

    alone: ProbabilityWriter
    weight: Value

    def results(self, piece: Piece, run: Run) -> list[Value]:
        return [each * self.weight for each in self.alone.results(piece, run)]


@dataclasses.dataclass(frozen=True)
class ScaledWriter:
    """Probabilities times a number for each row. A large one applies first, so that nothing underflows on the way."""

    scaled_up: ProbabilityWriter
    rest: Value

    @staticmethod
    def example(ctx: Context) -> ScaledWriter:
        return ScaledWriter(ProbabilityWriter.example(ctx), ctx.full(0))

    @staticmethod
    def of(ctx: Context, total: Value, scaling: Scaling, scale: Value) -> ScaledWriter:
        boost, kept = minimum(2.0**100, maximum(abs(scale), 1.0)), None if saves_terms(ctx) else scaling
        scaled_up = ProbabilityWriter((boost / maximum(1.0, total)).to(ctx.dtype), kept)
        return ScaledWriter(scaled_up, saturated(ctx, scale / boost))

    def results(self, piece: Piece, run: Run) -> list[Value]:
        return [each * self.rest for each in self.scaled_up.uncapped(piece, run)]


@dataclasses.dataclass(frozen=True)
class LogWriter:
    top: Value
    log_sum: Value
    scaling: Scaling

    def results(self, piece: Piece, run: Run) -> list[Value]:
        logits = [piece.saved.load(at) for at in run] if saves_terms(piece.ctx) else piece.logits(run)
        inverse_temperature = self.scaling.inverse_temperature
        distances = distances_from(logits, self.top, self.scaling, piece.is_extreme)
        if inverse_temperature is None:
            return [each - self.log_sum for each in distances]
        return [fma(each, inverse_temperature.inverse, -self.log_sum) for each in distances]
