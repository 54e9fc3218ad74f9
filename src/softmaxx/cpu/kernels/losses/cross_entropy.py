"""Cross-entropy and its gradient, which is p * (the row's whole mass) - (each class's mass).

Where p is nearly 1 that cancels, so such an entry is worked out from the sum of the other exponentials instead.
"""

from __future__ import annotations

import dataclasses
import math

from softmaxx.cpu.compiler.control import Exports
from softmaxx.cpu.compiler.isa import fma
from softmaxx.cpu.compiler.values import F64, I32, Value, as_value, maximum, vector, where
from softmaxx.cpu.kernels.losses.distributions import Distribution, find_distributions
from softmaxx.cpu.kernels.losses.reduction import gradient_scale, reduction_exports, sample_weights
from softmaxx.cpu.kernels.losses.targets import (
    Labels,
    Masses,
    accumulate_masses,
    has_labels,
    live_weights,
    read_with_targets,
)
from softmaxx.cpu.kernels.softmax.exponentials import WRITERS, exponentials
from softmaxx.cpu.kernels.softmax.pipeline import pipelined
from softmaxx.cpu.kernels.softmax.writers import ProbabilityWriter, RowWriter, ScaledWriter, saturated
from softmaxx.cpu.math.functions import multiply_no_nan
from softmaxx.cpu.tiling.context import Context, Table
from softmaxx.cpu.tiling.pieces import Piece, Run, Writer
from softmaxx.cpu.tiling.sweeps import reduce_rows
from softmaxx.cpu.tiling.variants import Variant


@dataclasses.dataclass(frozen=True)
class LabelWriter:
    scaled: ScaledWriter
    uniform: Value | None  # smoothing's part of each entry's gradient, before class weights
    label: Value
    at_label: Value
    is_live: Value  # 0 for a row whose gradient is 0, whatever it holds

    @staticmethod
    def example(ctx: Context) -> LabelWriter:
        blank = ctx.full(0)
        uniform = blank if ctx.has("label_smoothing") else None
        return LabelWriter(ScaledWriter.example(ctx), uniform, blank.bits.to(I32), blank, blank)

    def results(self, piece: Piece, run: Run) -> list[Value]:
        gradients = []
        for at, gradient in zip(run, self.scaled.results(piece, run), strict=True):
            if self.uniform is not None:
                gradient = fma(live_weights(piece.ctx, piece.read(at, -math.inf)), -self.uniform, gradient)
            offsets = vector([0] * self.label.lanes if at.across else range(self.label.lanes), I32)
            is_label = self.label - piece.start.to(I32) - offsets == as_value(at.column).to(I32)
            gradients.append(where(is_label, self.at_label, where(self.is_live == 0.0, 0.0, gradient)))
        return gradients


@dataclasses.dataclass(frozen=True)
class TargetWriter:
    probabilities: ProbabilityWriter
    scale: Value
    kept: Value  # 1 - smoothing
    uniform: Value  # smoothing / live classes
    mass: Value
    shortfall: Value  # mass * (1 - the largest probability)

    @staticmethod
    def example(ctx: Context) -> TargetWriter:
        return TargetWriter(ProbabilityWriter.example(ctx), *[ctx.full(0)] * 5)

    def results(self, piece: Piece, run: Run) -> list[Value]:
        gradients = []
        for at, p in zip(run, self.probabilities.uncapped(piece, run), strict=True):
            inputs = piece.read(at, -math.inf)
            own = inputs[1]
            if piece.ctx.has("label_smoothing"):
                own = fma(own, self.kept, live_weights(piece.ctx, inputs) * self.uniform)
            gradient = where(p > 0.75, (self.mass - own) - self.shortfall, fma(p, self.mass, -own))
            gradients.append(multiply_no_nan(self.scale, gradient))
        return gradients


def _writers(ctx: Context) -> Table[RowWriter]:
    return ctx.table(WRITERS, LabelWriter.example(ctx) if has_labels(ctx) else TargetWriter.example(ctx))


@dataclasses.dataclass(frozen=True)
class _Rows:
    """A vector's worth of rows, with the smoothing's part of their mass. All is in float64."""

    distribution: Distribution
    kept: Value
    uniform: Value  # smoothing / live classes
    mass: Value
    moment: Value

    @staticmethod
    def of(ctx: Context, row: Value, masses: Masses | None) -> _Rows:
        distribution, smoothing = Distribution.table(ctx).load(row), ctx.per_row("label_smoothing", row, 0.0)
        if masses is None or masses.smoothing is None:
            return _Rows(distribution, smoothing.full(1), smoothing, smoothing, smoothing)
        amount, moment = masses.smoothing.amount.value(), masses.smoothing.moment.value()
        uniform = smoothing / maximum(1.0, masses.live_classes.value() if masses.live_classes else amount)
        return _Rows(distribution, 1.0 - smoothing, uniform, uniform * amount, uniform * moment)

    def loss(self, target_mass: Value, target_moment: Value) -> Value:
        return (target_moment + self.moment) + (target_mass + self.mass) * self.distribution.log_sum

    def probability(self, part: Value) -> Value:
        """Of part of the sum of exponentials."""
        return part / maximum(1.0, self.distribution.total)


def _finish_labels(ctx: Context, row: Value, masses: Masses | None) -> None:
    rows, labels, is_extreme = _Rows.of(ctx, row, masses), Labels.of(ctx, row), ctx.is_extreme
    distribution, class_weights = rows.distribution, labels.class_weights(ctx)
    logit = ctx.read(ctx.views(), labels.position, ctx.dtype)[0]
    target_mass, (gap,) = rows.kept * class_weights, distribution.gaps([logit], is_extreme)
    weights = where(labels.is_ignored, 0.0, where(labels.is_bad, math.nan, sample_weights(ctx, row)))
    loss = rows.loss(target_mass, multiply_no_nan(target_mass, gap.to(F64)))
    ctx.store_per_row("losses", row, multiply_no_nan(weights, loss))
    if not ctx.has("out"):
        return

    is_dropped, total = logit == -math.inf, distribution.total
    is_impossible = is_dropped & (target_mass != 0.0) & (total == total) & ~labels.is_bad
    scale, mass = gradient_scale(ctx, row, where(is_impossible, 0.0, weights)), target_mass + rows.mass
    (exp,) = exponentials(ctx, [logit], distribution.scaling, is_extreme)
    others = where(gap == 0.0, distribution.rest, total - exp.to(F64))
    at_label = (rows.mass - rows.uniform * class_weights) - mass * rows.probability(others)
    writer = LabelWriter(
        ScaledWriter.of(ctx, total, distribution.scaling, scale * mass),
        saturated(ctx, scale * rows.uniform) if ctx.has("label_smoothing") else None,
        where(is_dropped, -1, as_value(labels.position.column).to(I32)),
        multiply_no_nan(scale, at_label).to(ctx.dtype),
        (scale != 0.0).to(ctx.dtype),
    )
    _writers(ctx).store(row, writer)


def _finish_probabilities(ctx: Context, row: Value, masses: Masses | None) -> None:
    assert masses is not None and masses.targets is not None
    rows, targets, weights = _Rows.of(ctx, row, masses), masses.targets, sample_weights(ctx, row)
    distribution, target_mass, moment = rows.distribution, rows.kept * targets.amount.value(), targets.moment.value()
    loss = rows.loss(target_mass, multiply_no_nan(rows.kept, moment))
    ctx.store_per_row("losses", row, multiply_no_nan(weights, loss))
    if not ctx.has("out"):
        return

    is_impossible, mass = (abs(loss) == math.inf) & (distribution.top < math.inf), target_mass + rows.mass
    numbers = rows.kept, rows.uniform, mass, mass * rows.probability(distribution.rest)
    scale = saturated(ctx, gradient_scale(ctx, row, where(is_impossible, 0.0, weights)))
    probabilities = ProbabilityWriter.of(ctx, distribution.total, distribution.scaling)
    writer = TargetWriter(probabilities, scale, *(each.to(ctx.dtype) for each in numbers))
    _writers(ctx).store(row, writer)


def _analyse(ctx: Context, writer: Writer) -> None:
    find_distributions(ctx, writer)
    needs_masses = ctx.has("label_smoothing") or not has_labels(ctx)
    masses = reduce_rows(ctx, Masses, accumulate_masses) if needs_masses else None
    finish = _finish_labels if has_labels(ctx) else _finish_probabilities
    for row in ctx.for_rows():
        finish(ctx, row, masses(row) if masses else None)


def _divisor_terms(ctx: Context, row: Value) -> Value:
    """As in PyTorch, class weights count for labels but not for probabilities."""
    weights = sample_weights(ctx, row)
    if not has_labels(ctx):
        return weights
    labels = Labels.of(ctx, row)
    return where(labels.is_ignored, 0.0, weights * labels.class_weights(ctx))


def exports(variant: Variant) -> Exports:
    kernel = pipelined(variant, read_with_targets, _writers, _analyse)
    return kernel | reduction_exports(variant, read_with_targets, _divisor_terms)
