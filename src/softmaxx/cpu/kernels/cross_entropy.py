"""Cross-entropy and its gradient, which is p * (the row's whole mass) - (each class's mass).

Where p is nearly 1 that cancels, so such an entry is worked out from the sum of the other exponentials instead.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from softmaxx.cpu.codegen import simd
from softmaxx.cpu.codegen.simd import F64, I32, Flag, Int, Value, fma, maximum, where
from softmaxx.cpu.kernels import pipeline, targets, totals
from softmaxx.cpu.kernels.distributions import Distribution, find_distributions, times
from softmaxx.cpu.kernels.exponentials import WRITERS, exponentials
from softmaxx.cpu.kernels.sweeps import Piece, summarise, sweep
from softmaxx.cpu.kernels.targets import Labels, Masses, SumMasses, has_labels, live_weights
from softmaxx.cpu.kernels.tiles import Spot, Table, Work, for_rows
from softmaxx.cpu.kernels.writers import ProbabilityWriter, ScaledWriter, saturated
from softmaxx.cpu.tiling.variants import Variant


@dataclasses.dataclass(frozen=True)
class LabelWriter:
    scaled: ScaledWriter
    share: Value | None  # the smoothing's part of the gradient, before class weights
    label: Value
    at_label: Value
    is_live: Value  # 0 for a row whose gradient is 0, whatever it holds

    @staticmethod
    def example(work: Work) -> LabelWriter:
        blank = work.full(0)
        share = blank if work.has("label_smoothing") else None
        return LabelWriter(ScaledWriter.example(work), share, blank.bits.to(I32), blank, blank)

    def results(self, piece: Piece, spots: tuple[Spot, ...], is_extreme: Flag) -> list[Value]:
        gradients = []
        for spot, gradient in zip(spots, self.scaled.results(piece, spots, is_extreme), strict=True):
            if self.share is not None:
                gradient = fma(live_weights(piece.work, piece.read(spot, -math.inf)), -self.share, gradient)
            offsets = simd.vector([0] * self.label.lanes if spot.across else range(self.label.lanes), I32)
            is_label = self.label - piece.start.to(I32) - offsets == simd.as_value(spot.column).to(I32)
            gradients.append(where(is_label, self.at_label, where(self.is_live == 0.0, 0.0, gradient)))
        return gradients


@dataclasses.dataclass(frozen=True)
class TargetWriter:
    probabilities: ProbabilityWriter
    scale: Value
    kept: Value  # 1 - smoothing
    share: Value
    mass: Value
    shortfall: Value  # mass * (1 - the largest probability)

    @staticmethod
    def example(work: Work) -> TargetWriter:
        return TargetWriter(ProbabilityWriter.example(work), *[work.full(0)] * 5)

    def results(self, piece: Piece, spots: tuple[Spot, ...], is_extreme: Flag) -> list[Value]:
        gradients = []
        for spot, p in zip(spots, self.probabilities.uncapped(piece, spots, is_extreme), strict=True):
            inputs = piece.read(spot, -math.inf)
            own = inputs[1]
            if piece.work.has("label_smoothing"):
                own = fma(own, self.kept, live_weights(piece.work, inputs) * self.share)
            gradient = where(p > 0.75, (self.mass - own) - self.shortfall, fma(p, self.mass, -own))
            gradients.append(times(self.scale, gradient))
        return gradients


class Write(pipeline.WritePending):
    @staticmethod
    def table(work: Work) -> Table:
        return work.table(WRITERS, (LabelWriter if has_labels(work) else TargetWriter).example(work))


class Sum(pipeline.SumAndWrite):
    writing = Write


@dataclasses.dataclass(frozen=True)
class _Rows:
    """A vector's worth of rows, with the smoothing's part of their mass. All is in float64."""

    distribution: Distribution
    kept: Value
    share: Value
    mass: Value
    moment: Value

    @staticmethod
    def of(work: Work, row: Int) -> _Rows:
        distribution, smoothing = Distribution.table(work).load(row), work.per_row("label_smoothing", row, 0.0)
        if not work.has("label_smoothing"):
            return _Rows(distribution, smoothing.full(1), smoothing, smoothing, smoothing)
        masses = summarise(work, Masses, row)
        amount, moment = masses.smoothing.amount.value(), masses.smoothing.moment.value()
        share = smoothing / maximum(1.0, masses.live_classes.value() if masses.live_classes else amount)
        return _Rows(distribution, 1.0 - smoothing, share, share * amount, share * moment)

    def loss(self, target_mass: Value, target_moment: Value) -> Value:
        return (target_moment + self.moment) + (target_mass + self.mass) * self.distribution.log_sum

    def shortfall(self, part: Value) -> Value:
        return part / maximum(1.0, self.distribution.total)


def _finish_labels(work: Work, row: Int) -> None:
    rows, labels, is_extreme = _Rows.of(work, row), Labels.of(work, row), work.current.is_extreme != 0
    distribution, class_weights = rows.distribution, labels.class_weights(work)
    logit = work.read(work.views(work.current), labels.spot, work.dtype)[0]
    hit, (gap,) = rows.kept * class_weights, distribution.gaps([logit], is_extreme)
    weights = where(labels.is_ignored, 0.0, where(labels.is_bad, math.nan, totals.sample_weights(work, row)))
    work.store_per_row("losses", row, times(weights, rows.loss(hit, times(hit, gap.to(F64)))))
    if not work.has("out"):
        return

    is_dropped, total = logit == -math.inf, distribution.total
    is_impossible = is_dropped & (hit != 0.0) & (total == total) & ~labels.is_bad
    scale, mass = totals.gradient_scale(work, row, where(is_impossible, 0.0, weights)), hit + rows.mass
    (exp,) = exponentials(work, [logit], distribution.scaling, is_extreme)
    others = where(gap == 0.0, distribution.rest, total - exp.to(F64))
    at_label = (rows.mass - rows.share * class_weights) - mass * rows.shortfall(others)
    writer = LabelWriter(
        ScaledWriter.of(work, total, distribution.scaling, scale * mass),
        saturated(work, scale * rows.share) if work.has("label_smoothing") else None,
        where(is_dropped, -1, labels.spot.column.to(I32)),
        times(scale, at_label).to(work.dtype),
        (scale != 0.0).to(work.dtype),
    )
    Write.table(work).store(row, writer)


def _finish_probabilities(work: Work, row: Int) -> None:
    rows, masses, weights = _Rows.of(work, row), summarise(work, Masses, row).targets, totals.sample_weights(work, row)
    distribution, hit, moment = rows.distribution, rows.kept * masses.amount.value(), masses.moment.value()
    loss = rows.loss(hit, times(rows.kept, moment))
    work.store_per_row("losses", row, times(weights, loss))
    if not work.has("out"):
        return

    is_impossible, mass = (abs(loss) == math.inf) & (distribution.top < math.inf), hit + rows.mass
    numbers = rows.kept, rows.share, mass, mass * rows.shortfall(distribution.rest)
    scale = saturated(work, totals.gradient_scale(work, row, where(is_impossible, 0.0, weights)))
    probabilities = ProbabilityWriter.of(work, distribution.total, distribution.scaling)
    writer = TargetWriter(probabilities, scale, *(each.to(work.dtype) for each in numbers))
    Write.table(work).store(row, writer)


def _analyse(work: Work) -> None:
    find_distributions(work, Sum)
    if work.has("label_smoothing") or not has_labels(work):
        sweep(work, SumMasses)
    for_rows(_finish_labels if has_labels(work) else _finish_probabilities, work)


def _divisor_terms(work: Work, row: Int) -> Value:
    """As in PyTorch, class weights count for labels but not for probabilities."""
    weights = totals.sample_weights(work, row)
    if not has_labels(work):
        return weights
    labels = Labels.of(work, row)
    return where(labels.is_ignored, 0.0, weights * labels.class_weights(work))


def exports(variant: Variant) -> dict[str, Any]:
    kernel = pipeline.exports(variant, targets.read, Write, _analyse)
    return kernel | totals.exports(variant, targets.read, _divisor_terms)
