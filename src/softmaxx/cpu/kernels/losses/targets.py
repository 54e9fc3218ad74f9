"""What a cross-entropy's rows aim at: a label or probabilities, with class weights and smoothing.

Each class has a mass, weight * ((1 - smoothing) * target + smoothing / live classes), and the loss is the sum of
mass * -log p. A class is live unless its logit is -inf.
A lone label is looked up. Probabilities and smoothing take a sweep over the cached tile.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from softmaxx.cpu.compiler.control import Variable
from softmaxx.cpu.compiler.values import F64, I64, Value, where
from softmaxx.cpu.kernels.losses.distributions import Distribution
from softmaxx.cpu.kernels.softmax.logits import read_logits
from softmaxx.cpu.math.functions import multiply_no_nan
from softmaxx.cpu.math.sums import Total, pairwise_sum
from softmaxx.cpu.tiling.context import Context
from softmaxx.cpu.tiling.pieces import Piece
from softmaxx.cpu.tiling.plans import COLUMNS
from softmaxx.cpu.tiling.views import Position, Views


def has_labels(ctx: Context) -> bool:
    return ctx.variant.operands[1].per_row


def read_with_targets(views: Views, at: Position, dtype: np.dtype) -> tuple[Value, ...]:
    """The logits; then any target probabilities, weighted; then any class weights."""
    weights = [views["weight"].load(at).to(dtype)] if "weight" in views else []
    if views["target"].operand.per_row:
        return *read_logits(views, at, dtype), *weights
    targets = views["target"].load(at).to(dtype)
    return *read_logits(views, at, dtype), targets * weights[0] if weights else targets, *weights


def live_weights(ctx: Context, inputs: tuple[Value, ...]) -> Value:
    """The class weights among which smoothing spreads."""
    return where(inputs[0] == -math.inf, 0.0, inputs[-1] if ctx.has("weight") else ctx.full(1))


@dataclasses.dataclass(frozen=True)
class Labels:
    """Those of a vector's worth of rows."""

    position: Position  # column 0 stands in for a label that is no class
    is_ignored: Value
    is_bad: Value

    @staticmethod
    def of(ctx: Context, row: Value) -> Labels:
        labels, at = ctx.per_row("target", row, 0), ctx.rows_from(row)  # as floats, so they compare by value
        is_ignored = labels == ctx.per_row("ignore_index", row, 0)
        is_class = (labels >= 0.0) & (labels < ctx.size(COLUMNS).to(F64))
        columns = where(is_class, ctx.views()["target"].load(at).to(I64), 0)
        return Labels(dataclasses.replace(at, column=columns), is_ignored, ~is_class & ~is_ignored)

    def class_weights(self, ctx: Context) -> Value:
        if not ctx.has("weight"):
            return ctx.full(1).to(F64)
        return ctx.views()["weight"].load(self.position).to(F64)


@dataclasses.dataclass(frozen=True)
class Mass:
    """Some mass in a row, and the sum of each class's part of it times its gap."""

    amount: Total
    moment: Total

    def plus(self, masses: list[Value], gaps: list[Value]) -> Mass:
        moments = list(map(multiply_no_nan, masses, gaps))
        return Mass(self.amount.plus(pairwise_sum(masses)), self.moment.plus(pairwise_sum(moments)))

    def merge(self, other: Mass) -> Mass:
        return Mass(self.amount.merge(other.amount), self.moment.merge(other.moment))


@dataclasses.dataclass(frozen=True)
class Masses:
    """Each is None where it is not needed."""

    targets: Mass | None
    smoothing: Mass | None
    live_classes: Total | None  # without class weights, it is the smoothing's amount

    @classmethod
    def empty(cls, ctx: Context) -> Masses:
        zero, smooths = Total.zero(ctx.dtype, ctx.lanes), ctx.has("label_smoothing")
        return Masses(
            None if has_labels(ctx) else Mass(zero, zero),
            Mass(zero, zero) if smooths else None,
            zero if smooths and ctx.has("weight") else None,
        )

    def merge(self, other: Masses) -> Masses:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Masses(*(mine and mine.merge(theirs) for mine, theirs in pairs))


def accumulate_masses(piece: Piece, row: Value, summary: Variable[Masses]) -> None:
    ctx = piece.ctx
    distribution = piece.per_row(Distribution.table(ctx), row)
    for run in piece.for_runs(row):
        inputs = [piece.read(at, -math.inf, *[0.0] * (not has_labels(ctx))) for at in run]
        logits, masses = [each[0] for each in inputs], summary.value
        gaps = distribution.gaps(logits, piece.is_extreme)
        live = pairwise_sum([where(each == -math.inf, 0.0, ctx.full(1)) for each in logits])
        summary.value = Masses(
            masses.targets and masses.targets.plus([each[1] for each in inputs], gaps),
            masses.smoothing and masses.smoothing.plus([live_weights(ctx, each) for each in inputs], gaps),
            masses.live_classes and masses.live_classes.plus(live),
        )
