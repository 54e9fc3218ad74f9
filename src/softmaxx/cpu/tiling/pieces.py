"""A piece is the same range of evenly spaced columns in each row of a tile. Kernels read and write it in runs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

from softmaxx.cpu.compiler import dtypes
from softmaxx.cpu.compiler.control import choose, for_range, when
from softmaxx.cpu.compiler.memory import Struct, load, prefetch, stream
from softmaxx.cpu.compiler.values import I64, Value, as_value, constant, first_lanes, maximum, minimum, where
from softmaxx.cpu.tiling.context import Context, Table
from softmaxx.cpu.tiling.plans import BAND_ACROSS, COLUMNS, RUN, SLABS
from softmaxx.cpu.tiling.views import Buffer, Position, View

T = TypeVar("T")
Run: TypeAlias = Sequence[Position]  # up to RUN consecutive vectors

Writer: TypeAlias = Callable[["Piece", Value], Callable[[Run], list[Value]]]  # given a row, makes its runs' results

_SAVED, _FIRST_PACKED = 0, 1  # buffer numbers
_ROWS_AHEAD, _COLUMNS_AHEAD = 128, {"along": 2048, "across": BAND_ACROSS}  # how far to prefetch


class Piece:
    pending: Piece  # the same piece of the pending tile, in a sweep that asks for it
    band: tuple[Value, Value]  # the first column and the length of the part that the sweep is at

    def __init__(self, ctx: Context, tile: Struct, index: Value) -> None:
        self.ctx, self.views, self.rows, self.is_extreme = ctx, ctx.views(tile), tile.rows, tile.is_extreme != 0
        self.packed: list[Buffer] = []  # the kernel's inputs, transposed
        plan = ctx.plan
        if ctx.is_packed:
            inputs = len(ctx.read(self.views, ctx.rows_from(0), ctx.dtype))
            self.packed = [ctx.buffer(_FIRST_PACKED + i) for i in range(inputs)]
            self.saved, self.start, self.length = ctx.buffer(_SAVED), constant(0), ctx.size(COLUMNS)
            return
        self.saved = ctx.buffer(_SAVED, index * plan.piece_length)  # what one sweep leaves for a later one
        self.start = index % plan.pieces_per_segment * plan.piece_length
        self.length = minimum(plan.piece_length, ctx.size(COLUMNS) - self.start)
        views, segment = ctx.moved(self.views, self.start, COLUMNS), index // plan.pieces_per_segment
        self.views = ctx.moved_through(views, segment, SLABS + plan.slab_dimensions, plan.segment_dimensions)

    def read(self, at: Position, *paddings: float) -> tuple[Value, ...]:
        """The kernel's inputs. Past the end of a row, the first of them hold the `paddings`."""
        if self.packed:
            return tuple(buffer.load(at) for buffer in self.packed)
        inputs = list(self.ctx.read(self.views, at, self.ctx.dtype))
        for i, (padding, view) in enumerate(zip(paddings, self.views.values(), strict=False)):
            self.prefetch(view, at)
            if at.count is not None and not at.across:
                inputs[i] = where(first_lanes(at.count, self.ctx.lanes), inputs[i], padding)
        return tuple(inputs)

    def logits(self, run: Run, source: int | None = None) -> list[Value]:
        source = self.ctx.source if source is None else source
        return [self.read(at, *[-math.inf] * (source + 1))[source] for at in run]

    def per_row(self, table: Table[T], row: Value) -> T:
        """A table's entries, in the lanes that the row's vectors have."""
        return table.load(row, self.ctx.sweeps_across)

    def prefetch(self, view: View, at: Position) -> None:
        traffic, direction = self.ctx.variant.traffic, self.ctx.variant.direction
        if traffic != "cached" and view.operand.access == "adjacent" and at.across == view.across:
            rows, columns = (_ROWS_AHEAD, 0) if traffic == "rows ahead" else (0, _COLUMNS_AHEAD[direction])
            prefetch(view.address_of(Position(at.row + rows, at.column + columns, None, at.across)))

    def for_runs(self, row: Value) -> Iterator[Run]:
        """Loops over a row. The body is traced for runs of RUN vectors, and then for the single ones left over."""
        lanes, across = self.ctx.lanes, self.ctx.sweeps_across
        step, count = (1, minimum(lanes, self.rows - row)) if across else (lanes, None)
        first, stop = self._ragged_bounds(row) if self.ctx.is_ragged else self._band_bounds()
        rest = stop - (stop - first) % (RUN * step)
        for column in for_range(first, rest, RUN * step):
            yield [Position(row, column + i * step, count, across) for i in range(RUN)]
        for column in for_range(rest, stop, step):
            yield [Position(row, column, count if across else minimum(lanes, stop - column), across)]

    def _band_bounds(self) -> tuple[Value, Value]:
        start, length = self.band
        return start, minimum(start + length, self.length)

    def _ragged_bounds(self, row: Value) -> tuple[Value, Value]:
        """Across, a whole tile is of one group."""
        view, size = self.views["bounds"], self.views["bounds"].storage.itemsize
        address = view.address if self.ctx.sweeps_across else view.address + row * size
        first, stop = (dtypes.decode(load(at, view.storage), view.operand.dtype) for at in (address, address + size))
        return first.to(I64), stop.to(I64)

    def write(self, run: Run, results: Callable[[Run], list[Value]]) -> None:
        """Store a run of "out"."""
        if self.ctx.variant.traffic == "streamed":
            self._stream(run, results)
        else:
            for at in run:
                self.prefetch(self.views["out"], at)
            self._store(run, results)

    def _store(self, run: Run, results: Callable[[Run], list[Value]]) -> None:
        for at, result in zip(run, results(run), strict=True):
            self.views["out"].store(at, result)

    def _stream(self, run: Run, results: Callable[[Run], list[Value]]) -> None:
        """Non-temporal stores must be aligned, so write a few columns ahead of the run, and a row's ends plainly."""
        out, length, row, lanes = self.views["out"], self.length, run[0].row, self.ctx.lanes
        size = out.storage.itemsize
        gap = -out.address_of(Position(row, 0, None, False)) & (lanes * size - 1)
        ahead = [Position(row, at.column + gap // size, None, False) for at in run]
        with when(as_value(run[0].column) == 0):
            self._store([Position(row, 0, minimum(gap // size, length), False)], results)

        def stream_all() -> None:
            for at, result in zip(ahead, results(ahead), strict=True):
                stream(out.address_of(at), dtypes.encode(result, out.operand.dtype))

        def store_what_fits() -> None:
            counts = (maximum(0, minimum(lanes, length - at.column)) for at in ahead)
            self._store([dataclasses.replace(at, count=n) for at, n in zip(ahead, counts, strict=True)], results)

        choose((length >= ahead[-1].column + lanes) & (gap % size == 0), stream_all, store_what_fits)
