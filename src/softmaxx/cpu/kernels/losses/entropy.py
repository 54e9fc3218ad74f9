"""Entropy, as log_sum plus the mean gap under the row's own softmax, and its gradient. No term is negative."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from softmaxx.core.kernels import Entropy
from softmaxx.cpu.compiler.control import Exports, Variable
from softmaxx.cpu.compiler.values import Value
from softmaxx.cpu.kernels.losses.distributions import Distribution, GradientFactors, find_distributions
from softmaxx.cpu.kernels.losses.reduction import gradient_scale
from softmaxx.cpu.kernels.softmax.logits import read_logits
from softmaxx.cpu.math.functions import multiply_no_nan
from softmaxx.cpu.tiling.context import Context, tile_function
from softmaxx.cpu.tiling.packing import pack
from softmaxx.cpu.tiling.pieces import Piece, Run
from softmaxx.cpu.tiling.sweeps import PlainSum, reduce_rows, write_rows
from softmaxx.cpu.tiling.variants import Variant

_BOOST = 2.0**32  # a probability too small for its type can still make up most of an entropy


def _distribution(piece: Piece, row: Value) -> Distribution:
    distribution = piece.per_row(Distribution.table(piece.ctx), row)
    return dataclasses.replace(distribution, factor=distribution.factor * _BOOST)


def _moments(piece: Piece, distribution: Distribution, run: Run, centre: Value | None = None) -> list[Value]:
    """_BOOST * p * (gap - centre)."""
    logits = piece.logits(run)
    gaps = [gap if centre is None else gap - centre for gap in distribution.gaps(logits, piece.is_extreme)]
    return list(map(multiply_no_nan, distribution.probabilities(piece.ctx, logits, piece.is_extreme), gaps))


def _accumulate(piece: Piece, row: Value, summary: Variable[PlainSum]) -> None:
    distribution = _distribution(piece, row)
    for run in piece.for_runs(row):
        summary.value = summary.value.plus(_moments(piece, distribution, run))


def _gradients(piece: Piece, row: Value) -> Callable[[Run], list[Value]]:
    distribution, factors = _distribution(piece, row), piece.per_row(GradientFactors.table(piece.ctx), row)

    def results(run: Run) -> list[Value]:
        moments = _moments(piece, distribution, run, factors.centre)
        return [multiply_no_nan(factors.scale, each * (1 / _BOOST)) for each in moments]

    return results


def find_mean_gaps(ctx: Context) -> Callable[[Value], Value]:
    sums = reduce_rows(ctx, PlainSum, _accumulate)
    return lambda row: sums(row).total.value() / _BOOST


def find_entropies(ctx: Context) -> None:
    pack(ctx)
    find_distributions(ctx)
    mean_gaps = find_mean_gaps(ctx)
    for row in ctx.for_rows():
        mean_gap, log_sum = mean_gaps(row), Distribution.table(ctx).load(row).log_sum
        is_mean_gap = ctx.variant.kernel == Entropy(is_mean_gap=True)
        ctx.store_per_row("losses", row, mean_gap if is_mean_gap else mean_gap + log_sum)
        if ctx.has("out"):
            GradientFactors.store(ctx, row, gradient_scale(ctx, row, mean_gap.full(1)), mean_gap)
    if ctx.has("out"):
        write_rows(ctx, _gradients)


def exports(variant: Variant) -> Exports:
    return {"run_task": tile_function(variant, read_logits, find_entropies)}
