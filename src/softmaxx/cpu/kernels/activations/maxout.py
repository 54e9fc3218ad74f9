"""Each row's largest entry, and its gradient, which is divided evenly among ties."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from softmaxx.cpu.compiler.control import Exports, Variable, choose, for_vectors
from softmaxx.cpu.compiler.values import Value, join, maximum, minimum, where
from softmaxx.cpu.kernels.softmax.logits import read_logits
from softmaxx.cpu.tiling.context import Context, Table, tile_function
from softmaxx.cpu.tiling.packing import pack
from softmaxx.cpu.tiling.pieces import Piece, Run
from softmaxx.cpu.tiling.plans import COLUMNS
from softmaxx.cpu.tiling.sweeps import reduce_rows, write_rows
from softmaxx.cpu.tiling.variants import Variant
from softmaxx.cpu.tiling.views import Position


def _larger(first: Value, second: Value) -> Value:
    return where(second != second, second, maximum(second, first))


@dataclasses.dataclass(frozen=True)
class Peak:
    """The largest entry, or NaN; and how many reach it."""

    top: Value
    ties: Value

    @classmethod
    def empty(cls, ctx: Context) -> Peak:
        return Peak(ctx.full(-math.inf), ctx.full(0))

    def merge(self, other: Peak) -> Peak:
        top = _larger(self.top, other.top)
        return Peak(top, where(self.top == top, self.ties, 0.0) + where(other.top == top, other.ties, 0.0))


def _accumulate(piece: Piece, row: Value, peak: Variable[Peak]) -> None:
    for run in piece.for_runs(row):
        for entry in piece.logits(run):
            peak.value = peak.value.merge(Peak(entry, entry.full(1)))


def _tops_and_gradients(ctx: Context) -> Table[tuple[Value, Value]]:
    return ctx.table(0, (ctx.full(0), ctx.full(0)))


def _gradients(piece: Piece, row: Value) -> Callable[[Run], list[Value]]:
    top, gradient = piece.per_row(_tops_and_gradients(piece.ctx), row)
    return lambda run: [where(entry == top, gradient, where(top == top, 0.0, top)) for entry in piece.logits(run)]


def _sweep_rows(ctx: Context) -> None:
    pack(ctx)
    peaks = reduce_rows(ctx, Peak, _accumulate)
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
            entries = _larger(*(entries.shuffle(range(first, entries.lanes, 2)) for first in (0, 1)))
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
