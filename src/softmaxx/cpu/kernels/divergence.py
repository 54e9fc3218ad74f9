"""KL(p || q) from two rows of logits, the distillation loss built on it, and the gradient with respect to x.

With u = log q - log p, the sum of p * (exp(u) - 1 - u) is the divergence. Unlike the usual terms, these are never
negative, so nothing cancels when the rows are close.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from softmaxx.core.kernels import Divergence
from softmaxx.cpu.codegen import simd
from softmaxx.cpu.codegen.simd import Int, Value, fma, join, where
from softmaxx.cpu.kernels import totals, vmath
from softmaxx.cpu.kernels.distributions import Distribution, Slope, find_distributions, times
from softmaxx.cpu.kernels.logits import read_logits
from softmaxx.cpu.kernels.packing import tile_runner, write
from softmaxx.cpu.kernels.sweeps import Piece, Reduction, Tally, Writing, summarise, sweep
from softmaxx.cpu.kernels.tiles import Spot, Views, Work, for_rows
from softmaxx.cpu.tiling.variants import Variant

_NEAR = 0.5  # below this |u|, a series stands in for the difference of probabilities


def _read(views: Views, spot: Spot, dtype: np.dtype) -> tuple[Value, ...]:
    return tuple(read_logits(views, spot, dtype, view.operand.name)[0] for view in views.members[:2])


def _x_is_q(work: Work) -> bool:
    return work.kernel(Divergence).x_is_q


def _stashes(work: Work) -> bool:
    return work.variant.stashes and work.has("out") and _x_is_q(work)


def _sources(work: Work) -> tuple[Work, Work]:
    """The work on p, and on q."""
    p_source = int(_x_is_q(work))
    return dataclasses.replace(work, source=p_source), dataclasses.replace(work, source=1 - p_source)


def _series(u: Value, tolerance: float) -> Value:
    """exp(u) - 1 - u for |u| < _NEAR."""
    terms = next(k for k in itertools.count(1) if 2 * _NEAR**k / math.factorial(k + 2) < tolerance)
    return u * u * vmath.polynomial(u, [1 / math.factorial(k + 2) for k in range(terms)])


@dataclasses.dataclass(frozen=True)
class Pair:
    p: Distribution
    q: Distribution

    @staticmethod
    def of(work: Work, row: Int, across: bool) -> Pair:
        return Pair(*(Distribution.table(each).load(row, across) for each in _sources(work)))

    def _gap_differences(self, p_logits: list[Value], q_logits: list[Value]) -> list[Value]:
        """Subtracts the rows from each other before their tops, and exactly, since they may be very close."""
        top_high, top_low = vmath.two_sum(self.q.top, -self.p.top)
        parts = (vmath.two_sum(q, -p) for p, q in zip(p_logits, q_logits, strict=True))
        return [self.p.tempered((high - top_high) + (low - top_low)) for high, low in parts]

    def entries(self, piece: Piece, spots: tuple[Spot, ...]) -> Entries:
        work, is_extreme = piece.work, piece.work.current.is_extreme != 0
        p_logits, q_logits = (dataclasses.replace(piece, work=each).logits(spots) for each in _sources(work))

        def ordinary() -> list[Value]:
            return [join(self._gap_differences(p_logits, q_logits)), join(p_logits), join(q_logits)]

        def extreme() -> list[Value]:
            p_gaps, q_gaps = join(self.p.gaps(p_logits, is_extreme)), join(self.q.gaps(q_logits, is_extreme))
            return [p_gaps - q_gaps, -p_gaps, -q_gaps]

        difference, p_level, q_level = simd.choose(~is_extreme, ordinary, extreme)
        u = difference + (self.p.log_sum - self.q.log_sum).to(work.dtype)
        p = join(self.p.probabilities(work, p_logits, is_extreme))
        q = join(self.q.probabilities(work, q_logits, is_extreme))
        return Entries(p, q, u, _series(u, work.tolerance()), (q_level == -math.inf) & (p_level != -math.inf))


@dataclasses.dataclass(frozen=True)
class Entries:
    p: Value
    q: Value
    u: Value
    series: Value
    only_q_is_dropped: Value

    def terms(self) -> Value:
        apart = where(self.p == 0.0, self.q, fma(-self.p, self.u, self.q - self.p))
        return where(self.only_q_is_dropped, math.inf, where(abs(self.u) < _NEAR, self.p * self.series, apart))

    def q_minus_p(self) -> Value:
        return where(abs(self.u) < _NEAR, self.p * (self.u + self.series), self.q - self.p)


class SumTerms(Reduction):
    summary = Tally

    def settings(self, row: Int) -> Pair:
        return Pair.of(self.piece.work, row, self.piece.work.sweeps_across)

    def absorb(self, tally: Tally, pair: Pair, spots: tuple[Spot, ...]) -> Tally:
        entries = pair.entries(self.piece, spots)
        if _stashes(self.piece.work):
            for spot, difference in zip(spots, entries.q_minus_p().split(len(spots)), strict=True):
                self.piece.stash.store(spot, difference)
        return tally.plus(entries.terms().split(len(spots)))


class Write(Writing):
    def begin(self, row: Int) -> tuple[Pair, Slope]:
        work = self.piece.work
        return Pair.of(work, row, work.sweeps_across), Slope.table(work).load(row, work.sweeps_across)

    def results(self, settings: tuple[Pair, Slope], spots: tuple[Spot, ...]) -> list[Value]:
        (pair, slope), work = settings, self.piece.work
        if _stashes(work):
            return [times(slope.scale, self.piece.stash.load(spot)) for spot in spots]
        entries = pair.entries(self.piece, spots)
        gradients = entries.q_minus_p() if _x_is_q(work) else times(entries.p, -entries.u - slope.centre)
        return times(slope.scale, gradients).split(len(spots))


def _finish(work: Work, row: Int) -> None:
    pair, weights = Pair.of(work, row, True), totals.sample_weights(work, row)
    divergence = where(pair.p.total == 0.0, 0.0, summarise(work, Tally, row).total.value())
    divergence = where((pair.p.total >= 0.0) & (pair.q.total >= 0.0), divergence, math.nan)
    if work.kernel(Divergence).is_distillation:
        temperature = work.per_row("temperature", row, 1.0)
        weights = weights * temperature * temperature
    work.store_per_row("losses", row, times(weights, divergence))
    if work.has("out"):
        is_flat = (divergence == math.inf) | ((pair.p.total == 0.0) & (divergence == 0.0))
        Slope.keep(work, row, totals.gradient_scale(work, row, where(is_flat, 0.0, weights)), divergence)


def _run(work: Work) -> None:
    for source in range(2):
        find_distributions(dataclasses.replace(work, source=source))
    sweep(work, SumTerms)
    for_rows(_finish, work)
    if work.has("out"):
        write(work, Write)


def exports(variant: Variant) -> dict[str, Any]:
    return {"run_tile": tile_runner(variant, _read, _run)} | totals.exports(variant, _read)
