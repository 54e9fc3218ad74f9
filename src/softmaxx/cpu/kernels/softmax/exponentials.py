"""A row's exponentials and their sum, which every function of the softmax family starts from."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from softmaxx.core.kernels import Softmax
from softmaxx.cpu.compiler.control import choose
from softmaxx.cpu.compiler.values import F64, Value, join, maximum, minimum
from softmaxx.cpu.kernels.softmax.scaling import InverseTemperature, Scaling, distance
from softmaxx.cpu.math.functions import log
from softmaxx.cpu.math.sums import Total, pairwise_sum, two_sum
from softmaxx.cpu.tiling.context import Context, Table

SCALINGS, WRITERS, DISTRIBUTIONS = range(3)  # table numbers; the last has one for each source


def takes_logs(ctx: Context) -> bool:
    return ctx.variant.kernel.takes_logs or ctx.has("logsumexp") or ctx.has("log_probs")


def writes_logs(ctx: Context) -> bool:
    return isinstance(ctx.variant.kernel, Softmax) and ctx.variant.kernel.output == "logs"


def headroom(ctx: Context) -> int:
    """Terms are scaled up by this power of two, so that those lost to underflow cannot matter.

    The log of a dominant class can be as small as any float, and up to 2**32 lost terms add up in it.
    """
    return int(np.finfo(ctx.dtype).nmant) + (34 if takes_logs(ctx) else 4)


def scaling_table(ctx: Context) -> Table[Scaling]:
    return ctx.table(SCALINGS, example_scaling(ctx))


def example_scaling(ctx: Context) -> Scaling:
    blank = ctx.full(0)
    return Scaling(blank, blank, InverseTemperature(*[blank] * 5) if ctx.has("temperature") else None)


def distances_from(logits: list[Value], origin: Value, scaling: Scaling, is_extreme: Value) -> list[Value]:
    """`distance`, which for ordinary rows is a plain subtraction."""
    return choose(
        ~is_extreme,
        lambda: [each - origin for each in logits],
        lambda: [distance(each, origin, scaling.inverse_temperature) for each in logits],
    )


def exponentials(
    ctx: Context, logits: list[Value], scaling: Scaling, is_extreme: Value, saturates: bool = False
) -> list[Value]:
    distances = choose(
        ~is_extreme,
        lambda: logits,
        lambda: [distance(each, scaling.offset, scaling.inverse_temperature) for each in logits],
    )
    return scaling.exp(join(distances), ctx.tolerance(), saturates).split(len(logits))


@dataclasses.dataclass(frozen=True)
class Sums:
    """A row's exponentials. For logs the largest is kept apart, or it would round the others away."""

    rest: Total
    largest: Value | None
    top: Value | None  # the logit of the largest

    @classmethod
    def empty(cls, ctx: Context) -> Sums:
        total = Total.zero(ctx.dtype, ctx.lanes)
        return Sums(total, ctx.full(0), ctx.full(-math.inf)) if takes_logs(ctx) else Sums(total, None, None)

    def plus(self, logits: list[Value], exps: list[Value]) -> Sums:
        largest, top, terms = self.largest, self.top, list(exps)
        if largest is not None and top is not None:
            for i, (logit, exp) in enumerate(zip(logits, exps, strict=True)):
                terms[i], largest, top = minimum(largest, exp), maximum(exp, largest), maximum(logit, top)
        return Sums(self.rest.plus(pairwise_sum(terms)), largest, top)

    def merge(self, other: Sums) -> Sums:
        both = Sums(self.rest.merge(other.rest), self.largest, self.top)
        return both if other.top is None or other.largest is None else both.plus([other.top], [other.largest])

    def total(self) -> Value:
        return (self.rest if self.largest is None else self.rest.plus(self.largest)).value()

    def rest_over_largest(self) -> Value:
        assert self.largest is not None
        return self.rest.value() / maximum(self.largest, 1.0).to(F64)  # an empty row gives 0 / 1

    def log_over_largest(self, tolerance: float) -> Value:
        ratio = self.rest_over_largest()
        return log(*two_sum(ratio.full(1.0), ratio), tolerance / 8)
