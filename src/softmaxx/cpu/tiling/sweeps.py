"""Passes over a tile in any layout, so that a kernel only says what to do with one row.

A long row is cut into blocks, which may go to different threads, and a block into pieces. The cuts and their order
depend on the row alone, so its bits do too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Protocol, Self, TypeVar

from softmaxx.cpu.compiler import trees
from softmaxx.cpu.compiler.control import Variable, choose, for_range, function_address, when
from softmaxx.cpu.compiler.memory import Struct, call_c, prefetch
from softmaxx.cpu.compiler.values import Int, Value, constant, first_lanes, minimum
from softmaxx.cpu.math.sums import Total, pairwise_sum
from softmaxx.cpu.runtime.pool import parallel_for
from softmaxx.cpu.runtime.structs import HEADER_BYTES
from softmaxx.cpu.tiling.context import Context, Table
from softmaxx.cpu.tiling.packing import unpack
from softmaxx.cpu.tiling.pieces import Piece, Writer
from softmaxx.cpu.tiling.plans import KERNEL_TABLES


class Summary(Protocol):
    """What a reduction knows about part of a row, in each lane. It is a tree of Values."""

    @classmethod
    def empty(cls, ctx: Context) -> Self: ...

    def merge(self, other: Self) -> Self: ...


S = TypeVar("S", bound=Summary)


@dataclasses.dataclass(frozen=True)
class PlainSum:
    """The summary of a reduction that only adds up terms."""

    total: Total

    @classmethod
    def empty(cls, ctx: Context) -> PlainSum:
        return PlainSum(Total.zero(ctx.dtype, ctx.lanes))

    def plus(self, terms: list[Value]) -> PlainSum:
        return PlainSum(self.total.plus(pairwise_sum(terms)))

    def merge(self, other: PlainSum) -> PlainSum:
        return PlainSum(self.total.merge(other.total))


def _for_blocks(ctx: Context, run_block: Callable[[Context, Value], None]) -> None:
    """`run_block` becomes a function of its own, which other threads may call on this thread's workspace."""

    def body(owner: Value, block: Value, own: Value) -> None:
        with when(owner != own):  # another core has just written these; fetch them all at once
            for offset in range(0, HEADER_BYTES + 256, 64):
                prefetch(owner + offset)
        run_block(Context(ctx.variant, ctx.read, owner).with_source(ctx.source), block)

    plan, address, own = ctx.plan, function_address(body), ctx.workspace

    def in_turn() -> None:
        for block in for_range(0, plan.blocks):
            call_c(address, own, block, own)

    def in_parallel() -> None:
        job = {"body": address, "context": own, "indices": plan.blocks, "threads": plan.block_threads}
        parallel_for(ctx.schedule, ctx.arguments.pool, workspace=own, drain=0, **job)

    if ctx.is_packed or ctx.is_ragged:  # their rows are never cut
        call_c(address, own, 0, own)
    else:
        choose(plan.block_threads == 1, in_turn, in_parallel)


def _for_rows(ctx: Context, tile: Struct, block: Value, with_pending: bool = False) -> Iterator[tuple[Piece, Value]]:
    """Loops over each row of each band of a block. Bands of columns make a wide tile read as a few long streams."""
    plan = ctx.plan
    first, band = block * plan.pieces_per_block, plan.band
    for index in for_range(first, minimum(first + plan.pieces_per_block, plan.pieces)):
        piece = Piece(ctx, tile, index)
        if with_pending:
            piece.pending = Piece(ctx, ctx.pending, index)
        for start in for_range(0, piece.length, band):
            piece.band = start, band
            for row in for_range(0, piece.rows, ctx.lanes if ctx.sweeps_across else 1):
                yield piece, row


def merge_lanes(summary: S) -> S:
    """To one lane."""
    if trees.leaves(summary)[0].lanes == 1:
        return summary
    lower, upper = (trees.map_leaves(lambda leaf, i=i: leaf.split(2)[i], summary) for i in (0, 1))
    return merge_lanes(lower.merge(upper))


def reduce_rows(
    ctx: Context, kind: type[S], accumulate: Callable[[Piece, Value, Variable[S]], None], with_pending: bool = False
) -> Callable[[Value], S]:
    """Summarise each row of the current tile. `accumulate(piece, row, summary)` adds `piece.for_runs(row)` to one.

    Returns a function that gives the summaries of a vector's worth of rows. It is good until the next reduction.
    """

    def partials(ctx: Context, block: Int) -> Table[S]:
        return ctx.table(KERNEL_TABLES + block, kind.empty(ctx))

    def run_block(ctx: Context, block: Value) -> None:
        table, empty = partials(ctx, block), kind.empty(ctx)
        for row in ctx.for_rows():
            table.store(row, empty)
        for piece, row in _for_rows(ctx, ctx.current, block, with_pending):
            earlier = piece.per_row(table, row)  # along a row, this must count in only one lane
            summary = Variable(
                earlier if ctx.sweeps_across else trees.select(first_lanes(1, ctx.lanes), earlier, empty)
            )
            accumulate(piece, row, summary)
            table.store(row, summary.value if ctx.sweeps_across else merge_lanes(summary.value))

    def merge_blocks(row: Value) -> S:
        merged = Variable(partials(ctx, 0).load(row))
        if not (ctx.is_packed or ctx.is_ragged):
            for block in for_range(1, ctx.plan.blocks):
                merged.value = merged.value.merge(partials(ctx, block).load(row))
        return merged.value

    _for_blocks(ctx, run_block)
    return merge_blocks


def write_rows(ctx: Context, writer: Writer, is_pending: bool = False) -> None:
    """Fill the current or the pending tile of "out"."""

    def run_block(ctx: Context, block: Value) -> None:
        for piece, row in _for_rows(ctx, ctx.pending if is_pending else ctx.current, block):
            results = writer(piece, row)
            for run in piece.for_runs(row):
                piece.write(run, results)

    if ctx.is_packed:
        unpack(Piece(ctx, ctx.pending if is_pending else ctx.current, constant(0)), writer)
    else:
        _for_blocks(ctx, run_block)
