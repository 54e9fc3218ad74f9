"""Each row's largest entry, and its gradient, which is divided evenly among ties."""

from __future__ import annotations

import math
from collections.abc import Callable

from softmaxx.cpu.compiler.control import Exports, choose, for_vectors
from softmaxx.cpu.compiler.values import Value, join, maximum, minimum, where
from softmaxx.cpu.kernels.softmax.logits import find_peaks, larger, read_logits
from softmaxx.cpu.tiling.context import Context, Table, tile_function
from softmaxx.cpu.tiling.packing import pack
from softmaxx.cpu.tiling.pieces import Piece, Run
from softmaxx.cpu.tiling.plans import COLUMNS
from softmaxx.cpu.tiling.sweeps import write_rows
from softmaxx.cpu.tiling.variants import Variant
from softmaxx.cpu.tiling.views import Position


def _tops_and_gradients(ctx: Context) -> Table[tuple[Value, Value]]:
    return ctx.table(0, (ctx.full(0), ctx.full(0)))


def _gradients(piece: Piece, row: Value) -> Callable[[Run], list[Value]]:
    top, gradient = piece.per_row(_tops_and_gradients(piece.ctx), row)
    return lambda run: [where(entry == top, gradient, where(top == top, 0.0, top)) for entry in piece.logits(run)]


def _sweep_rows(ctx: Context) -> None:
    pack(ctx)
    peaks = find_peaks(ctx)
    for row in ctx.for_rows():
        peak = peaks(row)
        if ctx.has("largest"):
            ctx.store_per_row("largest", row, peak.top)
        else:
            upstream = ctx.views()["grad_output"].load(ctx.rows_from(row)).to(ctx.dtype)
            _tops_and_gradients(ctx).store(row, (peak.top, where(peak.top == -math.inf, 0.0, upstream / peak.ties)))
    if ctx.has("out"):
        write_rows(ctx, _gradients)


def _compare_neighbours(ctx: Context) -> None:
    """For short rows that lie end to end, and whose length is a power of two: halve them until one entry is left."""
    views, length, lanes = ctx.views(), ctx.variant.last_columns, ctx.lanes
    for row, count in for_vectors(0, ctx.current.rows, lanes):
        run = [
            Position(row, start, None if count is None else maximum(0, minimum(lanes, count * length - start)), False)
            for start in range(0, length * lanes, lanes)
        ]
        entries = join([views["x"].load(at).to(ctx.dtype) for at in run])
        while entries.lanes > lanes:
            entries = larger(*(entries.shuffle(range(first, entries.lanes, 2)) for first in (0, 1)))
        views["largest"].store(Position(row, 0, count, True), entries)


def _run(ctx: Context) -> None:
    x, length = ctx.views()["x"], ctx.variant.last_columns
    if ctx.is_packed and ctx.has("largest") and x.operand.access == "adjacent" and not ctx.has("mask"):
        is_dense = (ctx.size(COLUMNS) == length) & (x.row_stride == length * x.column_stride)
        choose(is_dense, lambda: _compare_neighbours(ctx), lambda: _sweep_rows(ctx))
    else:
        _sweep_rows(ctx)


def exports(variant: Variant) -> Exports:
    return {"run_task": tile_function(variant, read_logits, _run)}
