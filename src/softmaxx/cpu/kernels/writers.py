"""Makes probabilities or their logs, once a row's sum is known."""

from __future__ import annotations

import dataclasses

import numpy as np

from softmaxx.cpu.codegen.simd import F64, Flag, Value, clip, fma, maximum, minimum, where
from softmaxx.cpu.kernels.exponentials import distances_from, example_scaling, exponentials, writes_logs
from softmaxx.cpu.kernels.scaling import Scaling
from softmaxx.cpu.kernels.sweeps import Piece
from softmaxx.cpu.kernels.tiles import Spot, Work


def stashes(work: Work) -> bool:
    """Whether the sum leaves the write its exponentials, or for logs, logits that were dear to read."""
    x = work.variant.operands[0]
    is_dear = not work.is_packed and (x.access == "strided" or any(map(work.has, ("bias", "where", "mask"))))
    return work.variant.stashes and work.has("out") and (not writes_logs(work) or is_dear)


def saturated(work: Work, scale: Value) -> Value:
    """In the type of the work, and finite, so that 0 times it is 0."""
    return clip(scale, float(np.finfo(work.dtype).max)).to(work.dtype)


@dataclasses.dataclass(frozen=True)
class ProbabilityWriter:
    factor: Value
    scaling: Scaling | None  # None if the exponentials wait in the stash

    @staticmethod
    def example(work: Work) -> ProbabilityWriter:
        return ProbabilityWriter(work.full(0), None if stashes(work) else example_scaling(work))

    @staticmethod
    def of(work: Work, total: Value, scaling: Scaling) -> ProbabilityWriter:
        factor = (1.0 / maximum(1.0, total)).to(work.dtype)
        # e * (1 / e) can fall just short of 1. Err upwards then, and let the write cap it.
        falls_short = (total.to(work.dtype) * factor < 1.0) & (total.to(work.dtype).to(F64) == total)
        factor = where(falls_short, (factor.bits + 1).view(work.dtype), factor)
        return ProbabilityWriter(factor, None if stashes(work) else scaling)

    def uncapped(self, piece: Piece, spots: tuple[Spot, ...], is_extreme: Flag) -> list[Value]:
        if self.scaling is None:
            return [piece.stash.load(spot) * self.factor for spot in spots]
        return [exp * self.factor for exp in exponentials(piece.work, piece.logits(spots), self.scaling, is_extreme)]

    def results(self, piece: Piece, spots: tuple[Spot, ...], is_extreme: Flag) -> list[Value]:
        return [minimum(1.0, each) for each in self.uncapped(piece, spots, is_extreme)]


@dataclasses.dataclass(frozen=True)
class PartWriter:
    """For a part of a row, which has this share of its mass."""

    alone: ProbabilityWriter
    share: Value

    def results(self, piece: Piece, spots: tuple[Spot, ...], is_extreme: Flag) -> list[Value]:
        return [each * self.share for each in self.alone.results(piece, spots, is_extreme)]


@dataclasses.dataclass(frozen=True)
class ScaledWriter:
    """Probabilities times a number for each row. A large one applies first, so that nothing underflows on the way."""

    lifted: ProbabilityWriter
    rest: Value

    @staticmethod
    def example(work: Work) -> ScaledWriter:
        return ScaledWriter(ProbabilityWriter.example(work), work.full(0))

    @staticmethod
    def of(work: Work, total: Value, scaling: Scaling, scale: Value) -> ScaledWriter:
        lift = minimum(2.0**100, maximum(abs(scale), 1.0))
        lifted = ProbabilityWriter((lift / maximum(1.0, total)).to(work.dtype), None if stashes(work) else scaling)
        return ScaledWriter(lifted, saturated(work, scale / lift))

    def results(self, piece: Piece, spots: tuple[Spot, ...], is_extreme: Flag) -> list[Value]:
        return [each * self.rest for each in self.lifted.uncapped(piece, spots, is_extreme)]


@dataclasses.dataclass(frozen=True)
class LogWriter:
    top: Value
    log_sum: Value
    scaling: Scaling

    def results(self, piece: Piece, spots: tuple[Spot, ...], is_extreme: Flag) -> list[Value]:
        logits = [piece.stash.load(spot) for spot in spots] if stashes(piece.work) else piece.logits(spots)
        tempering = self.scaling.tempering
        distances = distances_from(logits, self.top, self.scaling, is_extreme, [each - self.top for each in logits])
        if tempering is None:
            return [each - self.log_sum for each in distances]
        return [fma(each, tempering.inverse, -self.log_sum) for each in distances]
