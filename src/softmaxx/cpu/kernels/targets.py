"""What a cross-entropy's rows aim at: a label or probabilities, with class weights and smoothing.

Each class has a mass, weight * ((1 - smoothing) * target + smoothing / live classes), and the loss is the sum of
mass * -log p. A lone label is looked up. Probabilities and smoothing take a sweep over the cached tile.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from softmaxx.cpu.codegen.simd import F64, I64, Int, Value, where
from softmaxx.cpu.kernels.distributions import Distribution, times
from softmaxx.cpu.kernels.logits import read_logits
from softmaxx.cpu.kernels.sweeps import Reduction
from softmaxx.cpu.kernels.tiles import Spot, Views, Work
from softmaxx.cpu.kernels.vmath import Total, pairwise_sum


def has_labels(work: Work) -> bool:
    return work.variant.operands[1].per_row


def read(views: Views, spot: Spot, dtype: np.dtype) -> tuple[Value, ...]:
    """The logits; then any target probabilities, weighted; then any class weights."""
    weights = [views["weight"].load(spot).to(dtype)] if "weight" in views else []
    if views["target"].operand.per_row:
        return *read_logits(views, spot, dtype), *weights
    targets = views["target"].load(spot).to(dtype)
    return *read_logits(views, spot, dtype), targets * weights[0] if weights else targets, *weights


def live_weights(work: Work, inputs: tuple[Value, ...]) -> Value:
    """The class weights among which smoothing spreads."""
    return where(inputs[0] == -math.inf, 0.0, inputs[-1] if work.has("weight") else work.full(1))


@dataclasses.dataclass(frozen=True)
class Labels:
    """Those of a vector's worth of rows."""

    spot: Spot  # column 0 stands in for a label that is no class
    is_ignored: Value
    is_bad: Value

    @staticmethod
    def of(work: Work, row: Int) -> Labels:
        labels, spot = work.per_row("target", row, 0), work.rows_from(row)  # as floats, so they compare by value
        is_ignored = labels == work.per_row("ignore_index", row, 0)
        is_class = (labels >= 0.0) & (labels < work.dimension(1).size.to(F64))
        columns = where(is_class, work.views(work.current)["target"].load(spot).to(I64), 0)
        return Labels(dataclasses.replace(spot, column=columns), is_ignored, ~is_class & ~is_ignored)

    def class_weights(self, work: Work) -> Value:
        if not work.has("weight"):
            return work.full(1).to(F64)
        return work.views(work.current)["weight"].load(self.spot).to(F64)


@dataclasses.dataclass(frozen=True)
class Mass:
    """Some mass in a row, and the sum of each class's part of it times its gap."""

    amount: Total
    moment: Total

    def plus(self, masses: list[Value], gaps: list[Value]) -> Mass:
        moments = list(map(times, masses, gaps))
        return Mass(self.amount.plus(pairwise_sum(masses)), self.moment.plus(pairwise_sum(moments)))

    def merge(self, other: Mass) -> Mass:
        return Mass(self.amount.merge(other.amount), self.moment.merge(other.moment))


@dataclasses.dataclass(frozen=True)
class Masses:
    """Each is None where it is not needed."""

    targets: Mass | None
    smoothing: Mass | None
    live_classes: Total | None  # without class weights, it is the smoothing's amount

    @staticmethod
    def empty(work: Work) -> Masses:
        zero, smooths = Total.zero(work.dtype, work.lanes), work.has("label_smoothing")
        return Masses(
            None if has_labels(work) else Mass(zero, zero),
            Mass(zero, zero) if smooths else None,
            zero if smooths and work.has("weight") else None,
        )

    def merge(self, other: Masses) -> Masses:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Masses(*(mine and mine.merge(theirs) for mine, theirs in pairs))


class SumMasses(Reduction):
    summary = Masses

    def settings(self, row: Int) -> Distribution:
        work = self.piece.work
        return Distribution.table(work).load(row, work.sweeps_across)

    def absorb(self, masses: Masses, distribution: Distribution, spots: tuple[Spot, ...]) -> Masses:
        work = self.piece.work
        inputs = [self.piece.read(spot, -math.inf, *[0.0] * (not has_labels(work))) for spot in spots]
        logits = [each[0] for each in inputs]
        gaps = distribution.gaps(logits, work.current.is_extreme != 0)
        live = pairwise_sum([where(each == -math.inf, 0.0, work.full(1)) for each in logits])
        return Masses(
            masses.targets and masses.targets.plus([each[1] for each in inputs], gaps),
            masses.smoothing and masses.smoothing.plus([live_weights(work, each) for each in inputs], gaps),
            masses.live_classes and masses.live_classes.plus(live),
        )
