"""How far each row's sum is from 1. An entry that is negative makes it NaN."""

import math

import numpy as np

from softmaxx.cpu.compiler.control import Exports, Variable
from softmaxx.cpu.compiler.values import Value, where
from softmaxx.cpu.tiling.context import Context, tile_function
from softmaxx.cpu.tiling.packing import pack
from softmaxx.cpu.tiling.pieces import Piece
from softmaxx.cpu.tiling.sweeps import PlainSum, reduce_rows
from softmaxx.cpu.tiling.variants import Variant
from softmaxx.cpu.tiling.views import Position, Views


def _read(views: Views, at: Position, dtype: np.dtype) -> tuple[Value]:
    p = views["x"].load(at).to(dtype)
    p = where(p < 0.0, math.nan, p)
    return (where(views["mask"].load(at), 0.0, p) if "mask" in views else p,)


def _accumulate(piece: Piece, row: Value, summary: Variable[PlainSum]) -> None:
    for run in piece.for_runs(row):
        summary.value = PlainSum(summary.value.total.plus_exactly([piece.read(at, 0.0)[0] for at in run]))


def _run(ctx: Context) -> None:
    pack(ctx)
    sums = reduce_rows(ctx, PlainSum, _accumulate)
    for row in ctx.for_rows():
        ctx.store_per_row("deviation", row, abs(sums(row).total.value() - 1.0))


def exports(variant: Variant) -> Exports:
    return {"run_task": tile_function(variant, _read, _run)}
