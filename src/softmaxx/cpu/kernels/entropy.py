"""Entropy, as log_sum plus the mean gap under the row's own softmax, and its gradient. No term is negative."""

from __future__ import annotations

import dataclasses
from typing import Any

from softmaxx.core.kernels import Entropy
from softmaxx.cpu.codegen.simd import Int, Value
from softmaxx.cpu.kernels import totals
from softmaxx.cpu.kernels.distributions import Distribution, Slope, find_distributions, times
from softmaxx.cpu.kernels.logits import read_logits
from softmaxx.cpu.kernels.packing import pack, write
from softmaxx.cpu.kernels.sweeps import Piece, Reduction, Tally, Writing, summarise, sweep
from softmaxx.cpu.kernels.tiles import Spot, Work, for_rows
from softmaxx.cpu.tiling.variants import Variant

_LIFT = 2.0**32  # a probability too small for its type can still make up most of an entropy


def _distribution(work: Work, row: Int) -> Distribution:
    distribution = Distribution.table(work).load(row, work.sweeps_across)
    return dataclasses.replace(distribution, factor=distribution.factor * _LIFT)


def _moments(piece: Piece, distribution: Distribution, spots: tuple[Spot, ...], centre: Any = None) -> list[Value]:
    """_LIFT * p * (gap - centre)."""
    logits, is_extreme = piece.logits(spots), piece.work.current.is_extreme != 0
    gaps = [gap if centre is None else gap - centre for gap in distribution.gaps(logits, is_extreme)]
    return list(map(times, distribution.probabilities(piece.work, logits, is_extreme), gaps))


class SumGaps(Reduction):
    summary = Tally

    def settings(self, row: Int) -> Distribution:
        return _distribution(self.piece.work, row)

    def absorb(self, tally: Tally, distribution: Distribution, spots: tuple[Spot, ...]) -> Tally:
        return tally.plus(_moments(self.piece, distribution, spots))


class Write(Writing):
    def begin(self, row: Int) -> tuple[Distribution, Slope]:
        work = self.piece.work
        return _distribution(work, row), Slope.table(work).load(row, work.sweeps_across)

    def results(self, settings: tuple[Distribution, Slope], spots: tuple[Spot, ...]) -> list[Value]:
        distribution, slope = settings
        return [
            times(slope.scale, each * (1 / _LIFT)) for each in _moments(self.piece, distribution, spots, slope.centre)
        ]


def _finish(work: Work, row: Int) -> None:
    mean_gap = summarise(work, Tally, row).total.value() / _LIFT
    log_sum = Distribution.table(work).load(row).log_sum
    work.store_per_row(
        "losses", row, mean_gap if work.variant.kernel == Entropy(is_mean_gap=True) else mean_gap + log_sum
    )
    if work.has("out"):
        Slope.keep(work, row, totals.gradient_scale(work, row, mean_gap.full(1)), mean_gap)


def find_entropies(work: Work) -> None:
    pack(work)
    find_distributions(work)
    sweep(work, SumGaps)
    for_rows(_finish, work)


def exports(variant: Variant) -> dict[str, Any]:
    def run_tile(call: Int, index: Int, workspace: Int) -> None:
        work = Work(variant, read_logits, workspace)
        work.open_tile(call, index)
        find_entropies(work)
        if work.has("out"):
            write(work, Write)

    return {"run_tile": run_tile}
