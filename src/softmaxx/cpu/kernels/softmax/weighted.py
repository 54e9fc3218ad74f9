"""logsumexp with weights of any sign and size, always in float64."""

from __future__ import annotations

import math

import numpy as np

from softmaxx.core.polynomials import LN2
from softmaxx.cpu.compiler.control import Exports, Variable
from softmaxx.cpu.compiler.values import F64, I32, Value, clip, where
from softmaxx.cpu.kernels.softmax.logits import find_tops, read_logits
from softmaxx.cpu.kernels.softmax.scaling import Scaling, distance
from softmaxx.cpu.math.functions import log, power_of_two, rounder
from softmaxx.cpu.math.sums import Total
from softmaxx.cpu.tiling.context import Context, Table, tile_function
from softmaxx.cpu.tiling.packing import pack
from softmaxx.cpu.tiling.pieces import Piece
from softmaxx.cpu.tiling.sweeps import PlainSum, reduce_rows
from softmaxx.cpu.tiling.variants import Variant
from softmaxx.cpu.tiling.views import Position, Views

_TOLERANCE = 2.0**-55


def _excess(weights: Value) -> Value:
    """How many powers of two a weight lies outside the range in which sums are safe. It is 0 for any usual one."""
    exponent = (abs(weights).bits >> 52) - 1023
    return exponent - clip(exponent, 256)


def _read(views: Views, at: Position, dtype: np.dtype) -> tuple[Value, Value, Value]:
    """The logits with any excess of their weights, among which the top is sought; the logits; the weights."""
    weights = views["b"].load(at).to(dtype)
    logits = where(weights == 0.0, -math.inf, read_logits(views, at, dtype)[0])
    return logits + _excess(weights).to(I32).to(F64) * math.log(2), logits, weights


def _tops(ctx: Context) -> Table[Value]:
    return ctx.table(0, ctx.full(0))


def _accumulate(piece: Piece, row: Value, summary: Variable[PlainSum]) -> None:
    top = piece.per_row(_tops(piece.ctx), row)
    for run in piece.for_runs(row):
        for at in run:
            ranked, logits, weights = piece.read(at, -math.inf)
            excess = _excess(weights)
            scaling = Scaling(top, excess.to(I32).to(F64) + rounder(F64), None)  # the top's own exp is exact
            exps = where(logits == math.inf, math.inf, scaling.exp(distance(logits, top, None), _TOLERANCE))
            term = where(ranked == -math.inf, 0.0, weights * power_of_two(-excess) * exps)
            summary.value = summary.value.plus([term])


def _finish(ctx: Context, row: Value, total: Total) -> None:
    top = _tops(ctx).load(row)
    rounded, remainder = total.parts()
    size, sign = abs(rounded), where(rounded > 0.0, 1.0, where(rounded < 0.0, -1.0, abs(rounded)))
    is_tiny = size < 2.0**-1000
    boost = where(is_tiny, 2.0**100, size.full(1.0))
    log_size = log(size * boost, remainder * sign * boost, _TOLERANCE)
    result = top + (log_size - where(is_tiny, float(100 * LN2), size.full(0.0)))
    result = where(size == 0.0, -math.inf, where(size < math.inf, result, size))

    if ctx.has("sign"):
        ctx.store_per_row("sign", row, sign)
    ctx.store_per_row("logsumexp", row, result if ctx.has("sign") else where(sign < 0.0, math.nan, result))


def _run(ctx: Context) -> None:
    pack(ctx)
    tops = find_tops(ctx)
    for row in ctx.for_rows():
        _tops(ctx).store(row, tops(row))
    sums = reduce_rows(ctx, PlainSum, _accumulate)
    for row in ctx.for_rows():
        _finish(ctx, row, sums(row).total)


def exports(variant: Variant) -> Exports:
    return {"run_task": tile_function(variant, _read, _run)}
