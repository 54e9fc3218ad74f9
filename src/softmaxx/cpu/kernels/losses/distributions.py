"""Each row's softmax as a handful of numbers, from which later sweeps get any entry's probability or its log."""

from __future__ import annotations

import dataclasses
import math

from softmaxx.cpu.compiler.values import F64, Value, maximum, where
from softmaxx.cpu.kernels.softmax.exponentials import (
    DISTRIBUTIONS,
    WRITERS,
    Sums,
    distances_from,
    example_scaling,
    exponentials,
)
from softmaxx.cpu.kernels.softmax.scaling import Scaling
from softmaxx.cpu.kernels.softmax.statistics import sum_rows, total_of
from softmaxx.cpu.kernels.softmax.writers import saturated
from softmaxx.cpu.tiling.context import Context, Table
from softmaxx.cpu.tiling.pieces import Writer


@dataclasses.dataclass(frozen=True)
class Distribution:
    """An entry's gap is (top - logit) / temperature, and its log-probability is -(gap + log_sum)."""

    scaling: Scaling
    top: Value
    factor: Value  # 1 / total
    log_sum: Value  # these three are float64, and NaN for a row that has no softmax
    total: Value  # of the exponentials; 0 for a row that is all dropped
    rest: Value  # the same without the largest

    @staticmethod
    def table(ctx: Context) -> Table[Distribution]:
        blank, wide = ctx.full(0), ctx.full(0).to(F64)
        example = Distribution(example_scaling(ctx), blank, blank, wide, wide, wide)
        return ctx.table(DISTRIBUTIONS + ctx.source, example)

    def over_temperature(self, difference: Value) -> Value:
        return (
            difference
            if self.scaling.inverse_temperature is None
            else difference * self.scaling.inverse_temperature.inverse
        )

    def gaps(self, logits: list[Value], is_extreme: Value) -> list[Value]:
        distances = distances_from(logits, self.top, self.scaling, is_extreme)
        return [-self.over_temperature(each) for each in distances]

    def probabilities(self, ctx: Context, logits: list[Value], is_extreme: Value) -> list[Value]:
        return [exp * self.factor for exp in exponentials(ctx, logits, self.scaling, is_extreme)]


def _store(ctx: Context, row: Value, sums: Sums, scaling: Scaling) -> None:
    assert sums.top is not None
    total, top = total_of(ctx, sums, scaling), where(sums.top == -math.inf, 0.0, sums.top)
    log_sum = where(total != total, total, sums.log_over_largest(ctx.tolerance()))
    factor = (1.0 / maximum(1.0, total)).to(ctx.dtype)
    Distribution.table(ctx).store(row, Distribution(scaling, top, factor, log_sum, total, sums.rest.value()))


def find_distributions(ctx: Context, writer: Writer | None = None) -> None:
    """Fill Distribution.table for the current tile."""
    sum_rows(ctx, _store, writer)


@dataclasses.dataclass(frozen=True)
class GradientFactors:
    """For the gradient of a mean under a softmax, which is scale * p * (each entry's value - centre)."""

    scale: Value
    centre: Value

    @staticmethod
    def table(ctx: Context) -> Table[GradientFactors]:
        return ctx.table(WRITERS, GradientFactors(ctx.full(0), ctx.full(0)))

    @staticmethod
    def store(ctx: Context, row: Value, scale: Value, centre: Value) -> None:
        """A centre that is NaN makes the whole row so, unless its scale is 0."""
        scale = where((centre != centre) & (scale != 0.0), centre, scale)
        GradientFactors.table(ctx).store(row, GradientFactors(saturated(ctx, scale), centre.to(ctx.dtype)))
