"""KL(p || q) from two rows of logits, the distillation loss built on it, and the gradient with respect to x.

With u = log q - log p, the sum of p * (exp(u) - 1 - u) is the divergence. Unlike the usual terms, these are never
negative, so nothing cancels when the rows are close.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable

import numpy as np

from softmaxx.core.kernels import Divergence
from softmaxx.cpu.compiler.control import Exports, Variable, choose
from softmaxx.cpu.compiler.isa import fma
from softmaxx.cpu.compiler.values import Value, join, where
from softmaxx.cpu.kernels.losses.distributions import Distribution, GradientFactors, find_distributions
from softmaxx.cpu.kernels.losses.reduction import gradient_scale, reduction_exports, sample_weights
from softmaxx.cpu.kernels.softmax.logits import read_logits
from softmaxx.cpu.math.functions import multiply_no_nan, polynomial
from softmaxx.cpu.math.sums import Total, two_sum
from softmaxx.cpu.tiling.context import Context, tile_function
from softmaxx.cpu.tiling.packing import pack
from softmaxx.cpu.tiling.pieces import Piece, Run
from softmaxx.cpu.tiling.sweeps import PlainSum, reduce_rows, write_rows
from softmaxx.cpu.tiling.variants import Variant
from softmaxx.cpu.tiling.views import Position, Views

_NEAR = 0.5  # below this |u|, a series stands in for the difference of probabilities


def _read(views: Views, at: Position, dtype: np.dtype) -> tuple[Value, ...]:
    return tuple(read_logits(views, at, dtype, name)[0] for name in list(views)[:2])


def _x_is_q(ctx: Context) -> bool:
    return ctx.kernel(Divergence).x_is_q


def _saves_differences(ctx: Context) -> bool:
    return ctx.variant.has_buffers and ctx.has("out") and _x_is_q(ctx)


def _sources(ctx: Context) -> tuple[int, int]:
    """Which input is p, and which is q."""
    return (1, 0) if _x_is_q(ctx) else (0, 1)


def _series(u: Value, tolerance: float) -> Value:
    """exp(u) - 1 - u for |u| < _NEAR."""
    terms = next(k for k in itertools.count(1) if 2 * _NEAR**k / math.factorial(k + 2) < tolerance)
    return u * u * polynomial(u, [1 / math.factorial(k + 2) for k in range(terms)])


@dataclasses.dataclass(frozen=True)
class Pair:
    p: Distribution
    q: Distribution

    @staticmethod
    def of(ctx: Context, row: Value, across: bool) -> Pair:
        return Pair(*(Distribution.table(ctx.with_source(each)).load(row, across) for each in _sources(ctx)))

    def _gap_differences(self, p_logits: list[Value], q_logits: list[Value]) -> list[Value]:
        """Subtracts the rows from each other before their tops, and exactly, since they may be very close."""
        top_high, top_low = two_sum(self.q.top, -self.p.top)
        parts = (two_sum(q, -p) for p, q in zip(p_logits, q_logits, strict=True))
        return [self.p.over_temperature((high - top_high) + (low - top_low)) for high, low in parts]

    def entries(self, piece: Piece, run: Run) -> _PairValues:
        ctx, is_extreme = piece.ctx, piece.is_extreme
        p_logits, q_logits = (piece.logits(run, each) for each in _sources(ctx))

        def ordinary() -> list[Value]:
            return [join(self._gap_differences(p_logits, q_logits)), join(p_logits), join(q_logits)]

        def extreme() -> list[Value]:
            p_gaps, q_gaps = join(self.p.gaps(p_logits, is_extreme)), join(self.q.gaps(q_logits, is_extreme))
            return [p_gaps - q_gaps, -p_gaps, -q_gaps]

        difference, p_level, q_level = choose(~is_extreme, ordinary, extreme)
        u = difference + (self.p.log_sum - self.q.log_sum).to(ctx.dtype)
        p = join(self.p.probabilities(ctx, p_logits, is_extreme))
        q = join(self.q.probabilities(ctx, q_logits, is_extreme))
        return _PairValues(p, q, u, _series(u, ctx.tolerance()), (q_level == -math.inf) & (p_level != -math.inf))


@dataclasses.dataclass(frozen=True)
class _PairValues:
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


def _accumulate(piece: Piece, row: Value, summary: Variable[PlainSum]) -> None:
    pair = Pair.of(piece.ctx, row, piece.ctx.sweeps_across)
    for run in piece.for_runs(row):
        entries = pair.entries(piece, run)
        if _saves_differences(piece.ctx):
            for at, difference in zip(run, entries.q_minus_p().split(len(run)), strict=True):
                piece.saved.store(at, difference)
        summary.value = summary.value.plus(entries.terms().split(len(run)))


def _gradients(piece: Piece, row: Value) -> Callable[[Run], list[Value]]:
    ctx = piece.ctx
    pair, factors = Pair.of(ctx, row, ctx.sweeps_across), piece.per_row(GradientFactors.table(ctx), row)

    def results(run: Run) -> list[Value]:
        if _saves_differences(ctx):
            return [multiply_no_nan(factors.scale, piece.saved.load(at)) for at in run]
        entries = pair.entries(piece, run)
        gradients = entries.q_minus_p() if _x_is_q(ctx) else multiply_no_nan(entries.p, -entries.u - factors.centre)
        return multiply_no_nan(factors.scale, gradients).split(len(run))

    return results


def _finish(ctx: Context, row: Value, total: Total) -> None:
    pair, weights = Pair.of(ctx, row, True), sample_weights(ctx, row)
    divergence = where(pair.p.total == 0.0, 0.0, total.value())
    divergence = where((pair.p.total >= 0.0) & (pair.q.total >= 0.0), divergence, math.nan)
    if ctx.kernel(Divergence).is_distillation:
        temperature = ctx.per_row("temperature", row, 1.0)
        weights = weights * temperature * temperature
    ctx.store_per_row("losses", row, multiply_no_nan(weights, divergence))
    if ctx.has("out"):
        is_flat = (divergence == math.inf) | ((pair.p.total == 0.0) & (divergence == 0.0))
        GradientFactors.store(ctx, row, gradient_scale(ctx, row, where(is_flat, 0.0, weights)), divergence)


def _run(ctx: Context) -> None:
    pack(ctx)
    for source in range(2):
        find_distributions(ctx.with_source(source))
    sums = reduce_rows(ctx, PlainSum, _accumulate)
    for row in ctx.for_rows():
        _finish(ctx, row, sums(row).total)
    if ctx.has("out"):
        write_rows(ctx, _gradients)


def exports(variant: Variant) -> Exports:
    return {"run_task": tile_function(variant, _read, _run)} | reduction_exports(variant, _read)
