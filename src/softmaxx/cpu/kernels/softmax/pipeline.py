"""Writes each tile during the sweep that sums the next, which overlaps arithmetic with memory traffic."""

from __future__ import annotations

import functools
from collections.abc import Callable

from softmaxx.cpu.compiler.control import Exports, function_address, when
from softmaxx.cpu.compiler.memory import call_c
from softmaxx.cpu.compiler.values import Value
from softmaxx.cpu.kernels.softmax.statistics import defers_writing
from softmaxx.cpu.kernels.softmax.writers import RowWriter
from softmaxx.cpu.tiling.context import Context, Reader, Table, tile_function
from softmaxx.cpu.tiling.packing import pack
from softmaxx.cpu.tiling.pieces import Piece, Run, Writer
from softmaxx.cpu.tiling.sweeps import write_rows
from softmaxx.cpu.tiling.variants import Variant


def pipelined(
    variant: Variant,
    read: Reader,
    writers: Callable[[Context], Table[RowWriter]],
    analyse: Callable[[Context, Writer], None],
) -> Exports:
    """A kernel whose `analyse` passes its second argument to `sum_rows`, and fills the table of `writers`."""

    def writer(piece: Piece, row: Value) -> Callable[[Run], list[Value]]:
        return functools.partial(piece.per_row(writers(piece.ctx), row).results, piece)

    def write_pending(workspace: Value) -> None:
        ctx = Context(variant, read, workspace)
        with when(ctx.pending.rows != 0):
            write_rows(ctx, writer, is_pending=True)
            ctx.pending.set(rows=0)

    def drain(workspace: Value) -> None:
        call_c(function_address(write_pending), workspace)

    def run(ctx: Context) -> None:
        if defers_writing(variant):
            with when(ctx.pending.rows != ctx.current.rows):  # one sweep can only serve tiles of one size
                drain(ctx.workspace)
        pack(ctx)
        analyse(ctx, writer)
        if defers_writing(variant):
            ctx.defer_tile()
        elif ctx.has("out"):
            write_rows(ctx, writer)

    return {"run_task": tile_function(variant, read, run)} | ({"drain": drain} if defers_writing(variant) else {})
