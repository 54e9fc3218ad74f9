"""logsumexp with weights of any sign and size, always in float64."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from softmaxx.core.polynomials import LN2
from softmaxx.cpu.codegen.simd import F64, I32, Int, Value, clip, where
from softmaxx.cpu.kernels import vmath
from softmaxx.cpu.kernels.logits import FindTop, Top, read_logits
from softmaxx.cpu.kernels.packing import tile_runner
from softmaxx.cpu.kernels.scaling import Scaling, distance
from softmaxx.cpu.kernels.sweeps import Reduction, Tally, summarise, sweep
from softmaxx.cpu.kernels.tiles import Spot, Table, Views, Work, for_rows
from softmaxx.cpu.tiling.variants import Variant

_TOLERANCE = 2.0**-55


def _excess(weights: Value) -> Value:
    """How many powers of two a weight lies outside the range in which sums are safe. It is 0 for any usual one."""
    exponent = (abs(weights).bits >> 52) - 1023
    return exponent - clip(exponent, 256)


def _read(views: Views, spot: Spot, dtype: np.dtype) -> tuple[Value, Value, Value]:
    """The logits with any excess of their weights, among which the top is sought; the logits; the weights."""
    weights = views["b"].load(spot).to(dtype)
    logits = where(weights == 0.0, -math.inf, read_logits(views, spot, dtype)[0])
    return logits + _excess(weights).to(I32).to(F64) * math.log(2), logits, weights


def _tops(work: Work) -> Table:
    return work.table(0, Top.empty(work))


class Sum(Reduction):
    summary = Tally

    def settings(self, row: Int) -> Value:
        return _tops(self.piece.work).load(row, self.piece.work.sweeps_across).logit

    def absorb(self, gathered: Tally, top: Value, spots: tuple[Spot, ...]) -> Tally:
        total = gathered.total
        for spot in spots:
            ranked, logits, weights = self.piece.read(spot, -math.inf)
            excess = _excess(weights)
            scaling = Scaling(top, excess.to(I32).to(F64) + vmath.rounder(F64), None)  # the top's own exp is exact
            exps = where(logits == math.inf, math.inf, scaling.exp(distance(logits, top, None), _TOLERANCE))
            total = total.plus(where(ranked == -math.inf, 0.0, weights * vmath.power_of_two(-excess) * exps))
        return Tally(total)


def _keep_tops(work: Work, row: Int) -> None:
    _tops(work).store(row, summarise(work, Top, row))


def _finish(work: Work, row: Int) -> None:
    total, top = summarise(work, Tally, row).total, _tops(work).load(row).logit
    rounded, remainder = total.parts()
    size, sign = abs(rounded), where(rounded > 0.0, 1.0, where(rounded < 0.0, -1.0, abs(rounded)))
    is_tiny = size < 2.0**-1000
    boost = where(is_tiny, 2.0**100, size.full(1.0))
    log_size = vmath.log(size * boost, remainder * sign * boost, _TOLERANCE)
    result = top + (log_size - where(is_tiny, float(100 * LN2), size.full(0.0)))
    result = where(size == 0.0, -math.inf, where(size < math.inf, result, size))

    if work.has("sign"):
        work.store_per_row("sign", row, sign)
    work.store_per_row("logsumexp", row, result if work.has("sign") else where(sign < 0.0, math.nan, result))


def _run(work: Work) -> None:
    sweep(work, FindTop)
    for_rows(_keep_tops, work)
    sweep(work, Sum)
    for_rows(_finish, work)


def exports(variant: Variant) -> dict[str, Any]:
    return {"run_tile": tile_runner(variant, _read, _run)}
