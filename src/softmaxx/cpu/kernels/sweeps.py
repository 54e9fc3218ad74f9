"""Walks a tile in any layout, so that a kernel only says what to do with a few vectors.

A long row is cut into blocks, which threads may share, and a block into pieces, which are evenly spaced in
memory. Cuts and order depend on the row alone, so its bits do too.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, ClassVar

from softmaxx.cpu.codegen import elements, loops, memory, simd, trees
from softmaxx.cpu.codegen.bridge import address_of
from softmaxx.cpu.codegen.memory import Record, call_c
from softmaxx.cpu.codegen.simd import Int, Value, minimum, where
from softmaxx.cpu.kernels.pool import Loop, parallel_for
from softmaxx.cpu.kernels.tiles import Buffer, Spot, Table, View, Views, Work, for_rows, moved_through
from softmaxx.cpu.kernels.vmath import Total, pairwise_sum
from softmaxx.cpu.records import BAND_ACROSS, HEADER_BYTES, KERNEL_TABLES, RUN

STASH, FIRST_PACKED = 0, 1  # buffer numbers
ROWS_AHEAD, COLUMNS_AHEAD = 128, {"along": 2048, "across": BAND_ACROSS}  # how far to prefetch


@dataclasses.dataclass(frozen=True)
class Piece:
    """The same stretch of each row of a tile."""

    work: Work
    views: Views
    stash: Buffer
    packed: tuple[Buffer, ...]
    rows: Int
    start: Int
    length: Int

    @staticmethod
    def of(work: Work, tile: Record, index: Int) -> Piece:
        views, plan, columns = work.views(tile), work.plan, work.dimension(1)
        if work.is_packed:
            inputs = len(work.read(views, work.rows_from(0), work.dtype))
            packed = tuple(work.buffer(FIRST_PACKED + i) for i in range(inputs))
            return Piece(work, views, work.buffer(STASH), packed, tile.rows, simd.constant(0), columns.size)
        start = index % plan.pieces_per_segment * plan.piece_length
        segment, first_reduced = index // plan.pieces_per_segment, 2 + plan.kept_dimensions
        views = moved_through(views.moved(start, columns), segment, work, first_reduced, plan.reduced_dimensions)
        stash = work.buffer(STASH, index * plan.piece_length)
        return Piece(work, views, stash, (), tile.rows, start, minimum(plan.piece_length, columns.size - start))

    def read(self, spot: Spot, *paddings: float) -> tuple[Value, ...]:
        """The kernel's inputs. Past the end of a row, the first of them hold the `paddings`."""
        if self.packed:
            return tuple(buffer.load(spot) for buffer in self.packed)
        inputs = list(self.work.read(self.views, spot, self.work.dtype))
        for i, padding in enumerate(paddings):
            self.prefetch(self.views.members[i], spot)
            if spot.count is not None and not spot.across:
                inputs[i] = where(memory.first_lanes(spot.count, self.work.lanes), inputs[i], padding)
        return tuple(inputs)

    def logits(self, spots: tuple[Spot, ...]) -> list[Value]:
        source = self.work.source
        return [self.read(spot, *[-math.inf] * (source + 1))[source] for spot in spots]

    def prefetch(self, view: View, spot: Spot) -> None:
        traffic, direction = self.work.variant.traffic, self.work.variant.direction
        if traffic != "cached" and view.operand.access == "adjacent" and spot.across == view.across:
            rows, columns = (ROWS_AHEAD, 0) if traffic == "rows ahead" else (0, COLUMNS_AHEAD[direction])
            memory.prefetch(view.address_of(Spot(spot.row + rows, spot.column + columns, None, spot.across)))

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

    def single(self, row: Int, column: Int, stop: Int) -> tuple[Spot, ...]:
        across = self.work.sweeps_across
        return (Spot(row, column, minimum(self.work.lanes, self.rows - row if across else stop - column), across),)

    def bounds(self, row: Int, start: Int, band: Int) -> tuple[Int, Int]:
        """The columns at which a band starts and stops in a row. A ragged row has only one band."""
        if not self.work.is_ragged:
            return start, minimum(start + band, self.length)
        view = self.views["bounds"]
        storage = elements.storage(view.operand.dtype)
        stride = self.work.dimension(2 if self.work.sweeps_across else 0).stride(self.views.index("bounds"))
        stride = where(stride == 0, storage.itemsize, stride)  # a lone group may be described as broadcast
        address = view.address if self.work.sweeps_across else view.address + row * stride  # across, a tile has one
        first, stop = (
            elements.decode(memory.load(at, storage), view.operand.dtype) for at in (address, address + stride)
        )
        first = simd.maximum(first.to(simd.I64), 0)
        return first, simd.maximum(first, minimum(stop.to(simd.I64), self.length))


@dataclasses.dataclass(frozen=True)
class Step:
    """What a sweep does. `advance` takes a state from `begin` through a row, a few vectors at a time."""

    piece: Piece

    @classmethod
    def on(cls, work: Work, block: Int, index: Int) -> Any:
        return cls(Piece.of(work, work.current, index))

    @classmethod
    def prepare(cls, work: Work, block: Int) -> None:
        """Runs before each block."""

    def begin(self, row: Int) -> Any:
        raise NotImplementedError

    def advance(self, state: Any, spots: tuple[Spot, ...]) -> Any:
        raise NotImplementedError

    def end(self, state: Any, row: Int) -> None:
        """Runs after each row."""


class Writing(Step):
    """A step that makes a result for each entry. Its state is whatever `begin` gives for the row."""

    def results(self, settings: Any, spots: tuple[Spot, ...]) -> list[Value]:
        raise NotImplementedError

    def advance(self, settings: Any, spots: tuple[Spot, ...]) -> Any:
        if self.piece.work.variant.traffic == "streamed":
            self._stream(settings, spots)
        else:
            for spot in spots:
                self.piece.prefetch(self.piece.views["out"], spot)
            self._store(settings, spots)
        return settings

    def _store(self, settings: Any, spots: tuple[Spot, ...]) -> None:
        for spot, result in zip(spots, self.results(settings, spots), strict=True):
            self.piece.views["out"].store(spot, result)

    def _stream(self, settings: Any, spots: tuple[Spot, ...]) -> None:
        """Streaming needs aligned vectors, so write a few columns ahead of the spots, and a row's ends plainly."""
        out, length, row, lanes = self.piece.views["out"], self.piece.length, spots[0].row, self.piece.work.lanes
        size = elements.storage(out.operand.dtype).itemsize
        gap = -out.address_of(Spot(row, 0, None, False)) & (lanes * size - 1)
        ahead = tuple(Spot(row, spot.column + gap // size, None, False) for spot in spots)
        with simd.when(spots[0].column == 0):
            self._store(settings, (Spot(row, 0, minimum(gap // size, length), False),))

        def stream() -> None:
            for spot, result in zip(ahead, self.results(settings, ahead), strict=True):
                memory.stream(out.address_of(spot), elements.encode(result, out.operand.dtype))

        def store_what_fits() -> None:
            cut = (Spot(row, at.column, simd.maximum(0, minimum(lanes, length - at.column)), False) for at in ahead)
            self._store(settings, tuple(cut))

        simd.choose((ahead[-1].column + lanes <= length) & (gap % size == 0), stream, store_what_fits)


def partials(work: Work, summary: Any, block: Int) -> Table:
    return work.table(KERNEL_TABLES + block, summary.empty(work))


@dataclasses.dataclass(frozen=True)
class Reduction(Step):
    """A step that gathers a summary of each row of the current tile, for `summarise` to hand out afterwards.

    Its state is the summary so far, and whatever `settings` gives for the row.
    """

    summary: ClassVar[Any]  # a class with `empty(work)` and `merge(other)`
    partials: Table

    @classmethod
    def on(cls, work: Work, block: Int, index: Int) -> Any:
        return cls(Piece.of(work, work.current, index), partials(work, cls.summary, block))

    @classmethod
    def prepare(cls, work: Work, block: Int) -> None:
        table = partials(work, cls.summary, block)
        for_rows(lambda work, row: table.store(row, cls.summary.empty(work)), work)

    def settings(self, row: Int) -> Any:
        return None

    def absorb(self, gathered: Any, settings: Any, spots: tuple[Spot, ...]) -> Any:
        raise NotImplementedError

    def begin(self, row: Int) -> Any:
        work = self.piece.work
        gathered = self.partials.load(row, work.sweeps_across)
        if not work.sweeps_across:  # what earlier pieces gathered goes in one lane
            in_first_lane = functools.partial(where, memory.first_lanes(1, work.lanes))
            gathered = trees.each(in_first_lane, gathered, self.summary.empty(work))
        return gathered, self.settings(row)

    def advance(self, state: Any, spots: tuple[Spot, ...]) -> Any:
        gathered, settings = state
        return self.absorb(gathered, settings, spots), settings

    def end(self, state: Any, row: Int) -> None:
        work, gathered = self.piece.work, state[0]
        self.partials.store(row, gathered if work.sweeps_across else merge_lanes(gathered, work.lanes))


def merge_lanes(summary: Any, lanes: int) -> Any:
    for _ in range(lanes.bit_length() - 1):
        lower, upper = (trees.each(lambda value, half=half: value.split(2)[half], summary) for half in (0, 1))
        summary = lower.merge(upper)
    return summary


def sum_of(total: Total) -> Value:
    return merge_lanes(total, total.high.lanes).value().lane(0)


@dataclasses.dataclass(frozen=True)
class Tally:
    """The summary of a sweep that only adds up terms."""

    total: Total

    @staticmethod
    def empty(work: Work) -> Tally:
        return Tally(Total.zero(work.dtype, work.lanes))

    def plus(self, terms: list[Value]) -> Tally:
        return Tally(self.total.plus(pairwise_sum(terms)))

    def merge(self, other: Tally) -> Tally:
        return Tally(self.total.merge(other.total))


def summarise(work: Work, summary: Any, row: Int) -> Any:
    """Merge the blocks' partial summaries of a vector's worth of rows."""

    def load(block: Int) -> Any:
        return partials(work, summary, block).load(row)

    return loops.fold(1, work.plan.blocks, 1, load(0), lambda merged, block: merged.merge(load(block)))


def _sweep_piece(step: Step, band: Int) -> None:
    """Bands of columns make a wide tile read as a few long streams."""
    piece, stride = step.piece, step.piece.column_step

    def sweep_row(row: Int, start: Int) -> None:
        first, stop = piece.bounds(row, start, band)
        rest = stop - (stop - first) % (RUN * stride)
        state = loops.fold(
            first, rest, RUN * stride, step.begin(row), lambda now, at: step.advance(now, piece.run(row, at))
        )
        state = loops.fold(rest, stop, stride, state, lambda now, at: step.advance(now, piece.single(row, at, stop)))
        step.end(state, row)

    def sweep_band(_: None, start: Int) -> None:
        loops.fold(0, piece.rows, piece.row_step, None, lambda _, row: sweep_row(row, start))

    loops.fold(0, piece.length, band, None, sweep_band)


def _block_body(variant: Any, read: Any, source: int, step: type[Step], owner: Int, block: Int, own: Int) -> None:
    work = Work(variant, read, owner, source)
    with simd.when(owner != own):  # another core has just written these; fetch them all at once
        for offset in range(0, HEADER_BYTES + 256, 64):
            memory.prefetch(owner + offset)
    step.prepare(work, block)
    plan = work.plan
    first = block * plan.pieces_per_block
    stop = minimum(first + plan.pieces_per_block, plan.pieces)
    loops.fold(first, stop, 1, None, lambda _, index: _sweep_piece(step.on(work, block, index), plan.band))


def sweep(work: Work, step: type[Step]) -> None:
    plan, body = work.plan, address_of(_block_body, work.variant, work.read, work.source, step, words=3)
    loop = Loop(
        body, 0, work.workspace, plan.blocks, plan.block_threads, plan.batch, plan.flushes_subnormals, plan.team
    )

    def run_block(block: Int) -> None:
        call_c(body, work.workspace, block, work.workspace)

    simd.choose(
        plan.block_threads == 1,
        lambda: loops.for_each(plan.blocks, run_block),
        lambda: parallel_for(work.pool, work.workspace, loop),
    )
