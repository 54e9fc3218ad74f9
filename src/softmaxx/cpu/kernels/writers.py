"""Makes probabilities or their logs, once a row's sum is known."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from softmaxx.cpu.codegen.simd import F64, Flag, Int, Value, fma, maximum, minimum, where
from softmaxx.cpu.kernels.exponentials import (
    WRITERS,
    distances_from,
    example_scaling,
    exponentials,
)
from softmaxx.cpu.kernels.scaling import Scaling
from softmaxx.cpu.kernels.sweeps import Piece, Writing
from softmaxx.cpu.kernels.tiles import Spot, Table, Work


def stashes(work: Work) -> bool:
    """Whether the sum leaves the write its exponentials, or for logs, logits that were dear to read."""
    x = work.variant.operands[0]
    is_dear = not work.is_packed and (x.access == "strided" or any(map(work.has, ("bias", "where", "mask"))))
    return work.variant.stashes and work.has("out") and (work.variant.options != "log" or is_dear)


@dataclasses.dataclass(frozen=True)
class ProbabilityWriter:
    factor: Value
    scaling: Scaling | None  # None if the exponentials wait in the stash

    @staticmethod
    def of(work: Work, total: Value, scaling: Scaling) -> ProbabilityWriter:
        factor = (1.0 / maximum(1.0, total)).to(work.dtype)
        # e * (1 / e) can fall just short of 1. Err upwards then, and let the write cap it.
        falls_short = (total.to(work.dtype) * factor < 1.0) & (total.to(work.dtype).to(F64) == total)
        factor = where(falls_short, (factor.bits + 1).view(work.dtype), factor)
        return ProbabilityWriter(factor, None if stashes(work) else scaling)

    def results(self, piece: Piece, spots: tuple[Spot, ...], is_extreme: Flag) -> list[Value]:
        if self.scaling is None:
            exps = [piece.stash.load(spot) for spot in spots]
        else:
            exps = exponentials(
                piece.work, [piece.read(spot, -math.inf)[0] for spot in spots], self.scaling, is_extreme
            )
        return [minimum(1.0, exp * self.factor) for exp in exps]


@dataclasses.dataclass(frozen=True)
class LogWriter:
    top: Value
    log_sum: Value
    scaling: Scaling

    def results(self, piece: Piece, spots: tuple[Spot, ...], is_extreme: Flag) -> list[Value]:
        logits = [piece.stash.load(spot) if stashes(piece.work) else piece.read(spot, -math.inf)[0] for spot in spots]
        tempering = self.scaling.tempering
        distances = distances_from(logits, self.top, self.scaling, is_extreme, [each - self.top for each in logits])
        if tempering is None:
            return [each - self.log_sum for each in distances]
        return [fma(each, tempering.inverse, -self.log_sum) for each in distances]


def writer_table(work: Work) -> Table:
    blank, scaling = work.full(0), example_scaling(work)
    if work.variant.options == "log":
        return work.table(WRITERS, LogWriter(blank, blank, scaling))
    return work.table(WRITERS, ProbabilityWriter(blank, None if stashes(work) else scaling))


@dataclasses.dataclass(frozen=True)
class Write(Writing):
    """Writes the pending tile."""

    writers: Table
    is_extreme: Flag

    @classmethod
    def on(cls, work: Work, block: Int, index: Int) -> Write:
        return cls(Piece.of(work, work.pending, index), writer_table(work), work.pending.is_extreme != 0)

    def begin(self, row: Int) -> Any:
        return self.writers.load(row, self.piece.work.sweeps_across)

    def results(self, writer: Any, spots: tuple[Spot, ...]) -> list[Value]:
        return writer.results(self.piece, spots, self.is_extreme)
