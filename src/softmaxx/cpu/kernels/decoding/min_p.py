"""Min-p, which needs only each row's largest logit. On its own it takes two sweeps, in any layout."""

import math
from collections.abc import Callable

from softmaxx.cpu.compiler.control import Exports, when
from softmaxx.cpu.compiler.values import F64, Value, constant, maximum, minimum, where
from softmaxx.cpu.kernels.decoding.selection import ordered
from softmaxx.cpu.kernels.softmax.logits import find_valid_tops, read_logits
from softmaxx.cpu.math.functions import log
from softmaxx.cpu.tiling.context import Context, Table, tile_function
from softmaxx.cpu.tiling.packing import pack
from softmaxx.cpu.tiling.pieces import Piece, Run
from softmaxx.cpu.tiling.sweeps import write_rows
from softmaxx.cpu.tiling.variants import Variant


def min_p_floor(min_p: Value, temperature: Value | float, top: Value) -> Value:
    """The lowest logit that it keeps."""
    log_p = log(maximum(min_p, 2.0**-1022), min_p.full(0), 2.0**-55)
    floor = (top.to(F64) * 0.5 + temperature * (log_p * 0.5)) * 2.0  # in halves, which do not overflow on the way
    floor = where(min_p > 0.0, minimum(floor, top.to(F64)), -math.inf)
    rounded = floor.to(top.dtype)
    return where(rounded.to(F64) >= floor, rounded, ordered(ordered(rounded.bits) + 1).view(top.dtype))


def _floors(ctx: Context) -> Table[Value]:
    """NaN for a faulty row."""
    return ctx.table(0, ctx.full(0))


def _kept(piece: Piece, row: Value) -> Callable[[Run], list[Value]]:
    floor = piece.per_row(_floors(piece.ctx), row)
    dropped = where(floor == floor, -math.inf, floor)
    return lambda run: [where(each >= floor, each, dropped) for each in piece.logits(run)]


def _run(ctx: Context) -> None:
    pack(ctx)
    find_valid_tops(ctx, table := _floors(ctx))
    for row in ctx.for_rows():
        top, min_p = table.load(row), ctx.per_row("min_p", row, 0.0)
        is_valid = (top > -math.inf) & (min_p == min_p)
        table.store(row, where(is_valid, min_p_floor(min_p, 1.0, top), math.nan))
        with when(~ctx.holds_for_rows(is_valid, row)):
            ctx.store_scalar("fault", constant(1, ctx.dtype))
    write_rows(ctx, _kept)


def exports_with_fault(variant: Variant, run: Callable[[Context], None]) -> Exports:
    """For a kernel that sets "fault" if any row has nothing to draw."""

    def prologue(arguments: Value, workspace: Value) -> None:
        ctx = Context(variant, read_logits, workspace, arguments)
        ctx.store_scalar("fault", constant(0, ctx.dtype))

    return {"prologue": prologue, "run_task": tile_function(variant, read_logits, run)}


def exports(variant: Variant) -> Exports:
    return exports_with_fault(variant, _run)
