"""Walks a tile in any layout, so that a kernel only says what to do with a few vectors.

A long row is cut into blocks, which threads may share, and a block into pieces, which are evenly spaced in
memory. Cuts and order depend on the row alone, so its bits do too.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from softmaxx.cpu.codegen import memory, simd, trees
from softmaxx.cpu.codegen.bridge import address_of, compiled, traced
from softmaxx.cpu.codegen.memory import Record, call_c
from softmaxx.cpu.codegen.simd import Int, Value, minimum, where
from softmaxx.cpu.kernels.pool import Loop, parallel_for
from softmaxx.cpu.kernels.tiles import Buffer, Spot, Table, Views, Work, for_rows, moved_through
from softmaxx.cpu.records import HEADER_BYTES, KERNEL_TABLES, RUN

STASH, FIRST_PACKED = 0, 1  # buffer numbers


@dataclasses.dataclass(frozen=True)
class Piece:
    """The same stretch of each row of a tile."""

    work: Work
    views: Views
    stash: Buffer
    packed: tuple[Buffer, ...]
    rows: Int
    length: Int

    @staticmethod
    def of(work: Work, tile: Record, index: Int) -> Piece:
        views, plan, columns = work.views(tile), work.plan, work.dimension(1)
        if work.is_packed:
            inputs = len(work.read(views, work.rows_from(0), work.dtype))
            packed = tuple(work.buffer(FIRST_PACKED + i) for i in range(inputs))
            return Piece(work, views, work.buffer(STASH), packed, tile.rows, columns.size)
        start = index % plan.pieces_per_segment * plan.piece_length
        segment, first_reduced = index // plan.pieces_per_segment, 2 + plan.kept_dimensions
        views = moved_through(views.moved(start, columns), segment, work, first_reduced, plan.reduced_dimensions)
        stash = work.buffer(STASH, index * plan.piece_length)
        return Piece(work, views, stash, (), tile.rows, minimum(plan.piece_length, columns.size - start))

    def read(self, spot: Spot, padding: float) -> tuple[Value, ...]:
        """The kernel's inputs. Past the end of a row, the first of them is `padding`."""
        if self.packed:
            return tuple(buffer.load(spot) for buffer in self.packed)
        first, *others = self.work.read(self.views, spot, self.work.dtype)
        if spot.count is not None and not spot.across:
            first = where(memory.first_lanes(spot.count, first.lanes), first, padding)
        return first, *others

    def write(self, spot: Spot, value: Value) -> None:
        (self.packed[0] if self.packed else self.views["out"]).store(spot, value)

    @property
    def row_step(self) -> int:
        return self.work.lanes if self.work.sweeps_across else 1

    @property
    def column_step(self) -> int:
        return 1 if self.work.sweeps_across else self.work.lanes

    def run(self, row: Int, column: Int) -> tuple[Spot, ...]:
        across = self.work.sweeps_across
        count = minimum(self.work.lanes, self.rows - row) if across else None
        return tuple(Spot(row, column + i * self.column_step, count, across) for i in range(RUN))

    def single(self, row: Int, column: Int) -> tuple[Spot, ...]:
        across = self.work.sweeps_across
        return (
            Spot(row, column, minimum(self.work.lanes, self.rows - row if across else self.length - column), across),
        )


@dataclasses.dataclass(frozen=True)
class Step:
    """What a sweep does. `advance` takes a state from `begin` through a row, a few vectors at a time."""

    piece: Piece

    @classmethod
    def on(cls, work: Work, block: Int, index: Int) -> Any:
        raise NotImplementedError

    @classmethod
    def prepare(cls, work: Work, block: Int) -> None:
        """Runs before each block."""

    def begin(self, row: Int) -> Any:
        raise NotImplementedError

    def advance(self, state: Any, spots: tuple[Spot, ...]) -> Any:
        raise NotImplementedError

    def end(self, state: Any, row: Int) -> None:
        """Runs after each row."""


@dataclasses.dataclass(frozen=True)
class Partials:
    """What one block has gathered about each row: some summary class with `empty(work)` and `merge`."""

    work: Work
    summary: Any
    table: Table

    @staticmethod
    def of(work: Work, summary: Any, block: Int) -> Partials:
        return Partials(work, summary, work.table(KERNEL_TABLES + block, summary.empty(work)))

    def __call__(self, work: Work, row: Int) -> None:
        self.table.store(row, self.summary.empty(work))

    def clear(self) -> None:
        for_rows(self, self.work)

    def resume(self, row: Int) -> Any:
        if self.work.sweeps_across:
            return self.table.load(row)
        first = memory.first_lanes(1, self.work.lanes)
        return trees.each(functools.partial(where, first), self.table.load(row, False), self.summary.empty(self.work))

    def suspend(self, row: Int, gathered: Any) -> None:
        lanes = 1 if self.work.sweeps_across else self.work.lanes
        while lanes > 1:
            lower, upper = (trees.each(lambda value, half=half: value.split(2)[half], gathered) for half in (0, 1))
            gathered, lanes = lower.merge(upper), lanes // 2
        self.table.store(row, gathered)


@traced
def _partial(work: Work, summary: Any, block: Int, row: Int) -> Any:
    return Partials.of(work, summary, block).table.load(row)


@compiled
def summarise(work: Work, summary: Any, row: Int) -> Any:
    """Merge the blocks' partial summaries of a vector's worth of rows."""
    merged = _partial(work, summary, 0, row)
    for block in range(1, work.plan.blocks):
        merged = merged.merge(_partial(work, summary, block, row))
    return merged


@compiled
def _sweep_piece(step: Step, band: Int) -> None:
    """Bands of columns make a wide tile read as a few long streams."""
    piece = step.piece
    length, rows, stride, start = piece.length, piece.rows, piece.column_step, 0
    while start < length:
        stop, row = start + band if start + band < length else length, 0
        while row < rows:
            state, column = step.begin(row), start
            while column + RUN * stride <= stop:
                state = step.advance(state, piece.run(row, column))
                column += RUN * stride
            while column < stop:
                state = step.advance(state, piece.single(row, column))
                column += stride
            step.end(state, row)
            row += piece.row_step
        start = stop


@compiled
def _sweep_block(work: Work, block: Int, prepare: Any, make_step: Any) -> None:
    plan = work.plan
    prepare(work, block)
    index = block * plan.pieces_per_block
    stop = index + plan.pieces_per_block
    while index < stop and index < plan.pieces:
        _sweep_piece(make_step(work, block, index), plan.band)
        index += 1


def _block_body(variant: Any, read: Any, step: type[Step], owner: Int, block: Int, own_workspace: Int) -> None:
    work = Work(variant, read, owner)
    with simd.when(owner != own_workspace):  # another core has just written these; fetch them all at once
        for offset in range(0, HEADER_BYTES + 256, 64):
            memory.prefetch(owner + offset)
    _sweep_block(work, block, step.prepare, step.on)


@compiled
def _run_blocks(body: Int, workspace: Int, blocks: Int) -> None:
    for block in range(blocks):
        call_c(body, workspace, block, workspace)


def sweep(work: Work, step: type[Step]) -> None:
    plan, body = work.plan, address_of(_block_body, work.variant, work.read, step, words=3)
    loop = Loop(body, 0, work.workspace, plan.blocks, plan.block_threads, plan.reserved, plan.flushes_subnormals)
    simd.choose(
        plan.block_threads == 1,
        lambda: _run_blocks(body, work.workspace, plan.blocks),
        lambda: parallel_for(work.pool, work.workspace, loop),
    )


@compiled
def _for_squares(action: Any, piece: Piece) -> None:
    row, lanes = 0, piece.work.lanes
    while row < piece.rows:
        column = 0
        while column < piece.length:
            action(piece, row, column)
            column += lanes
        row += lanes


def _square(piece: Piece, row: Int, column: Int) -> tuple[list[Spot], list[Spot]]:
    """The same square of a tile as rows and as columns. Rows past the tile's end fall on its last one."""
    lanes = piece.work.lanes
    count = minimum(lanes, piece.length - column)
    rows = [Spot(minimum(row + i, piece.rows - 1), column, count, False) for i in range(lanes)]
    return rows, [Spot(row, column + i, None, True) for i in range(lanes)]


def _pack_square(piece: Piece, row: Int, column: Int) -> None:
    work, (rows, columns) = piece.work, _square(piece, row, column)
    inputs = zip(*(work.read(piece.views, spot, work.dtype) for spot in rows), strict=True)
    for buffer, vectors in zip(piece.packed, inputs, strict=True):
        for spot, vector in zip(columns, simd.transpose(vectors), strict=True):
            buffer.store(spot, vector)


def _unpack_square(piece: Piece, row: Int, column: Int) -> None:
    rows, columns = _square(piece, row, column)
    vectors = simd.transpose([piece.packed[0].load(spot) for spot in columns])
    for spot, vector in reversed(list(zip(rows, vectors, strict=True))):  # the last row's own vector must land last
        piece.views["out"].store(spot, vector)


@traced
def pack(work: Work) -> None:
    """Transpose a tile of short rows into the workspace, where each row gets a lane."""
    if work.is_packed:
        _for_squares(_pack_square, Piece.of(work, work.current, 0))


def unpack(work: Work, tile: Record) -> None:
    if work.is_packed:
        _for_squares(_unpack_square, Piece.of(work, tile, 0))
