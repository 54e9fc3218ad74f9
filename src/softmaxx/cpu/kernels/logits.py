"""Reads logits from the operands, and finds each row's largest."""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np

from softmaxx.cpu.codegen.simd import F32, F64, Value, maximum, where
from softmaxx.cpu.kernels.sweeps import Reduction
from softmaxx.cpu.kernels.tiles import Spot, Views, Work


def read_logits(views: Views, spot: Spot, dtype: np.dtype, name: str = "x") -> tuple[Value]:
    """x + bias, rounded once, and -inf where an entry is dropped."""
    logits = views[name].load(spot).to(dtype)
    if "bias" in views:
        bias = views["bias"].load(spot)
        wide = dtype if np.can_cast(bias.dtype, F32) else F64
        logits = (logits.to(wide) + bias.to(wide)).to(dtype)
    if "where" in views:
        logits = where(views["where"].load(spot), logits, -math.inf)
    if "mask" in views:
        logits = where(views["mask"].load(spot), -math.inf, logits)
    return (logits,)


@dataclasses.dataclass(frozen=True)
class Top:
    """The largest logit that is not NaN."""

    logit: Value

    @staticmethod
    def empty(work: Work) -> Top:
        return Top(work.full(-math.inf))

    def merge(self, other: Top) -> Top:
        return Top(maximum(other.logit, self.logit))


class FindTop(Reduction):
    summary = Top

    def absorb(self, top: Top, settings: None, spots: tuple[Spot, ...]) -> Top:
        # A NaN may hide its neighbours in the run, which is harmless: it makes the whole row NaN anyway.
        return top.merge(Top(functools.reduce(maximum, self.piece.logits(spots))))
