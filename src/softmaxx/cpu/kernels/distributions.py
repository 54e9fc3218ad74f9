"""Each row's softmax as a handful of numbers, from which later sweeps get any entry's probability or its log."""

from __future__ import annotations

import dataclasses
import math

from softmaxx.cpu.codegen.simd import F64, Flag, Int, Value, maximum, where
from softmaxx.cpu.kernels.exponentials import (
    DISTRIBUTIONS,
    WRITERS,
    Sums,
    distances_from,
    example_scaling,
    exponentials,
)
from softmaxx.cpu.kernels.scaling import Scaling
from softmaxx.cpu.kernels.statistics import Sum, sum_rows, total_of
from softmaxx.cpu.kernels.tiles import Table, Work
from softmaxx.cpu.kernels.writers import saturated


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
    def table(work: Work) -> Table:
        blank, wide = work.full(0), work.full(0).to(F64)
        example = Distribution(example_scaling(work), blank, blank, wide, wide, wide)
        return work.table(DISTRIBUTIONS + work.source, example)

    def tempered(self, difference: Value) -> Value:
        return difference if self.scaling.tempering is None else difference * self.scaling.tempering.inverse

    def gaps(self, logits: list[Value], is_extreme: Flag) -> list[Value]:
        distances = distances_from(logits, self.top, self.scaling, is_extreme, [each - self.top for each in logits])
        return [-self.tempered(each) for each in distances]

    def probabilities(self, work: Work, logits: list[Value], is_extreme: Flag) -> list[Value]:
        return [exp * self.factor for exp in exponentials(work, logits, self.scaling, is_extreme)]


def _keep(work: Work, row: Int, sums: Sums, scaling: Scaling) -> None:
    assert sums.top is not None
    total, top = total_of(work, sums, scaling), where(sums.top == -math.inf, 0.0, sums.top)
    log_sum = where(total != total, total, sums.log_over_largest(work.tolerance()))
    factor = (1.0 / maximum(1.0, total)).to(work.dtype)
    Distribution.table(work).store(row, Distribution(scaling, top, factor, log_sum, total, sums.rest.value()))


def find_distributions(work: Work, step: type[Sum] = Sum) -> None:
    """Fill Distribution.table for the current tile."""
    sum_rows(work, step, _keep)


@dataclasses.dataclass(frozen=True)
class Slope:
    """For the gradient of a mean under a softmax, which is scale * p * (each entry's value - centre)."""

    scale: Value
    centre: Value

    @staticmethod
    def table(work: Work) -> Table:
        return work.table(WRITERS, Slope(work.full(0), work.full(0)))

    @staticmethod
    def keep(work: Work, row: Int, scale: Value, centre: Value) -> None:
        """A centre that is NaN makes the whole row so, unless its scale is 0."""
        scale = where((centre != centre) & (scale != 0.0), centre, scale)
        Slope.table(work).store(row, Slope(saturated(work, scale), centre.to(work.dtype)))


def times(weight: Value, amount: Value) -> Value:
    """A product in which a weight of 0 wins over an infinity or NaN."""
    return where(weight == 0.0, 0.0, weight * amount)
