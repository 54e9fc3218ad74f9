"""The gradient for a row's temperature from that for its logits, x: -sum(x * logits) / temperature."""

import numpy as np

from softmaxx.cpu.compiler.control import Exports, Variable
from softmaxx.cpu.compiler.values import Value, where
from softmaxx.cpu.kernels.softmax.logits import read_logits
from softmaxx.cpu.tiling.context import Context, tile_function
from softmaxx.cpu.tiling.packing import pack
from softmaxx.cpu.tiling.pieces import Piece
from softmaxx.cpu.tiling.sweeps import PlainSum, reduce_rows
from softmaxx.cpu.tiling.variants import Variant
from softmaxx.cpu.tiling.views import Position, Views


def _read(views: Views, at: Position, dtype: np.dtype) -> tuple[Value, ...]:
    """A logit whose gradient is 0 may hold anything."""
    gradients = views["x"].load(at).to(dtype)
    return gradients, where(gradients == 0.0, 0.0, read_logits(views, at, dtype, "logits")[0])


def _accumulate(piece: Piece, row: Value, summary: Variable[PlainSum]) -> None:
    for run in piece.for_runs(row):
        gradients, logits = zip(*(piece.read(at, 0.0, 0.0) for at in run), strict=True)
        summary.value = PlainSum(summary.value.total.plus_products(gradients, logits))


def _run(ctx: Context) -> None:
    pack(ctx)
    sums = reduce_rows(ctx, PlainSum, _accumulate)
    for row in ctx.for_rows():
        ctx.store_per_row("gradient", row, -sums(row).total.value() / ctx.per_row("temperature", row, 1.0))


def exports(variant: Variant) -> Exports:
    return {"run_task": tile_function(variant, _read, _run)}
