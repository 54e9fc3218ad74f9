"""Moves tiles of short rows into the workspace and out again, transposed in registers so that each row has a lane."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from softmaxx.cpu.codegen import loops, simd
from softmaxx.cpu.codegen.simd import Int, minimum
from softmaxx.cpu.kernels.sweeps import Piece, Writing, sweep
from softmaxx.cpu.kernels.tiles import Spot, Views, Work
from softmaxx.cpu.records import RUN
from softmaxx.cpu.tiling.variants import Variant


def _for_squares(move: Callable[["_Square"], None], squares: "_Squares") -> None:
    rows, length, lanes = squares.piece.rows, squares.piece.length, squares.piece.work.lanes
    last = (length - 1) & -lanes

    def move_rows(_: None, row: Int, count: Int) -> None:
        if count is None:
            loops.fold(0, last, lanes, None, lambda _, column: move(squares.whole(row, column)))
            move(squares.last(row, last))
        else:
            loops.fold(0, length, lanes, None, lambda _, column: move(squares.partial(row, column)))

    loops.fold_vectors(0, rows, lanes, None, move_rows)


@dataclasses.dataclass(frozen=True)
class _Square:
    """The same entries as rows of the operands and as columns of the workspace."""

    views: Views  # start at the square's first row, which leaves no multiplications in the loop
    rows: tuple[Spot, ...]
    columns: tuple[Spot, ...]
    repeats_last_row: bool = False


@dataclasses.dataclass(frozen=True)
class _Squares:
    piece: Piece

    def _square(self, row: Int, column: Int, offsets: Iterable[Int], count: Int, width: int) -> _Square:
        views = self.piece.views.moved(row, self.piece.work.dimension(0))
        rows = tuple(Spot(offset, column, count, False) for offset in offsets)
        return _Square(views, rows, tuple(Spot(row, column + i, None, True) for i in range(width)))

    def whole(self, row: Int, column: Int) -> _Square:
        lanes = self.piece.work.lanes
        return self._square(row, column, range(lanes), None, lanes)

    def last(self, row: Int, column: Int) -> _Square:
        """Its width is known when compiling, so nothing is spent on absent columns."""
        work = self.piece.work
        return self._square(row, column, range(work.lanes), self.piece.length - column, work.variant.last_columns)

    def partial(self, row: Int, column: Int) -> _Square:
        lanes = self.piece.work.lanes
        offsets = (minimum(i, self.piece.rows - 1 - row) for i in range(lanes))
        square = self._square(row, column, offsets, minimum(lanes, self.piece.length - column), lanes)
        return dataclasses.replace(square, repeats_last_row=True)


@dataclasses.dataclass(frozen=True)
class _Pack:
    piece: Piece

    def __call__(self, square: _Square) -> None:
        rows, columns, work = square.rows, square.columns, self.piece.work
        for spot in rows:
            self.piece.prefetch(square.views["x"], spot)
        inputs = zip(*(work.read(square.views, spot, work.dtype) for spot in rows), strict=True)
        for buffer, vectors in zip(self.piece.packed, inputs, strict=True):
            for spot, vector in zip(columns, simd.transpose(vectors), strict=False):
                buffer.store(spot, vector)


@dataclasses.dataclass(frozen=True)
class _Unpack:
    step: Writing

    def __call__(self, square: _Square) -> None:
        rows, columns = square.rows, square.columns
        settings = self.step.begin(columns[0].row)
        runs = (columns[start : start + RUN] for start in range(0, len(columns), RUN))
        vectors = [vector for run in runs for vector in self.step.results(settings, run)]
        vectors = simd.transpose(vectors * (len(rows) // len(vectors)))
        stores = list(zip(rows, vectors, strict=True))
        for spot, vector in reversed(stores) if square.repeats_last_row else stores:  # its own vector must land last
            self.step.piece.prefetch(square.views["out"], spot)
            square.views["out"].store(spot, vector)


def pack(work: Work) -> None:
    if work.is_packed:
        piece = Piece.of(work, work.current, 0)
        _for_squares(_Pack(piece), _Squares(piece))


def write(work: Work, step: type[Writing]) -> None:
    """Store a step's results in "out", whether the tile is packed or not."""
    if work.is_packed:
        writing = step.on(work, 0, 0)
        _for_squares(_Unpack(writing), _Squares(writing.piece))
    else:
        sweep(work, step)


def tile_runner(variant: Variant, read: Any, run: Callable[[Work], None]) -> Callable[[Int, Int, Int], None]:
    """A kernel's "run_tile", given what to do once the tile is open, and packed if it is of short rows."""

    def run_tile(call: Int, index: Int, workspace: Int) -> None:
        work = Work(variant, read, workspace)
        work.open_tile(call, index)
        pack(work)
        run(work)

    return run_tile
