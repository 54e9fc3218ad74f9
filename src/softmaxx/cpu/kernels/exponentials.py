"""A row's exponentials and their sum, which every function of the softmax family starts from."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from softmaxx.core.kernels import Softmax
from softmaxx.cpu.codegen import simd
from softmaxx.cpu.codegen.simd import F64, Flag, Value, maximum, minimum
from softmaxx.cpu.kernels import vmath
from softmaxx.cpu.kernels.scaling import Scaling, Tempering, distance
from softmaxx.cpu.kernels.tiles import Table, Work
from softmaxx.cpu.kernels.vmath import Total

SCALINGS, WRITERS, DISTRIBUTIONS = range(3)  # table numbers; the last has one for each source


def takes_logs(work: Work) -> bool:
    return work.variant.kernel.takes_logs or work.has("logsumexp") or work.has("log_probs")


def writes_logs(work: Work) -> bool:
    return isinstance(work.variant.kernel, Softmax) and work.variant.kernel.output == "logs"


def headroom(work: Work) -> int:
    """Terms are scaled up by this power of two, so that those lost to underflow cannot matter.

    The log of a dominant class can be as small as any float, and up to 2**32 lost terms add up in it.
    """
    return int(np.finfo(work.dtype).nmant) + (34 if takes_logs(work) else 4)


def scaling_table(work: Work) -> Table:
    return work.table(SCALINGS, example_scaling(work))


def example_scaling(work: Work) -> Scaling:
    blank = work.full(0)
    return Scaling(blank, blank, Tempering(*[blank] * 5) if work.has("temperature") else None)


def distances_from(logits: list[Value], origin: Value, scaling: Scaling, is_extreme: Flag, usual: list[Value]) -> Any:
    return simd.choose(
        ~is_extreme, lambda: usual, lambda: [distance(each, origin, scaling.tempering) for each in logits]
    )


def exponentials(
    work: Work, logits: list[Value], scaling: Scaling, is_extreme: Flag, saturates: bool = False
) -> list[Value]:
    distances = distances_from(logits, scaling.offset, scaling, is_extreme, logits)
    return scaling.exp(simd.join(distances), work.tolerance(), saturates).split(len(logits))


@dataclasses.dataclass(frozen=True)
class Sums:
    """A row's exponentials. For logs the largest is kept apart, or it would round the others away."""

    rest: Total
    largest: Value | None
    top: Value | None  # the logit of the largest

    @staticmethod
    def empty(work: Work) -> Sums:
        total = Total.zero(work.dtype, work.lanes)
        return Sums(total, work.full(0), work.full(-math.inf)) if takes_logs(work) else Sums(total, None, None)

    def plus(self, logits: list[Any], exps: list[Any]) -> Sums:
        largest, top, terms = self.largest, self.top, list(exps)
        if largest is not None and top is not None:
            for i, (logit, exp) in enumerate(zip(logits, exps, strict=True)):
                terms[i], largest, top = minimum(largest, exp), maximum(exp, largest), maximum(logit, top)
        return Sums(self.rest.plus(vmath.pairwise_sum(terms)), largest, top)

    def merge(self, other: Sums) -> Sums:
        both = Sums(self.rest.merge(other.rest), self.largest, self.top)
        return both if self.largest is None else both.plus([other.top], [other.largest])

    def total(self) -> Value:
        return (self.rest if self.largest is None else self.rest.plus(self.largest)).value()

    def rest_over_largest(self) -> Value:
        assert self.largest is not None
        return self.rest.value() / maximum(self.largest, 1.0).to(F64)  # an empty row gives 0 / 1

    def log_over_largest(self, tolerance: float) -> Value:
        ratio = self.rest_over_largest()
        return vmath.log(*vmath.two_sum(ratio.full(1.0), ratio), tolerance / 8)


@dataclasses.dataclass(frozen=True)
class RoughSums:
    """For approx: a band's terms in their own precision, which is a tenth faster than widening each run."""

    earlier: Sums
    recent: Value

    def plus(self, logits: list[Value], exps: list[Value]) -> RoughSums:
        return RoughSums(self.earlier, self.recent + vmath.pairwise_sum(exps))
