"""Moves tiles of short rows into the workspace and out again, transposed in registers so that each row has a lane."""

from collections.abc import Iterator
from typing import NamedTuple

from softmaxx.cpu.compiler.control import for_range, for_vectors
from softmaxx.cpu.compiler.values import Value, as_value, constant, minimum, transpose
from softmaxx.cpu.tiling.context import Context
from softmaxx.cpu.tiling.pieces import Piece, Writer
from softmaxx.cpu.tiling.plans import ROWS, RUN
from softmaxx.cpu.tiling.views import Position, Views


class _Square(NamedTuple):
    """The same entries as rows of the operands and as columns of the workspace."""

    views: Views  # start at the square's first row, which leaves no multiplications in the loop
    rows: list[Position]
    columns: list[Position]
    repeats_last_row: bool


def _for_squares(piece: Piece) -> Iterator[_Square]:
    """The body is traced for whole squares, for the last of each row, and for those of the last few rows."""
    ctx, length, lanes = piece.ctx, piece.length, piece.ctx.lanes
    last = (length - 1) & -lanes

    def square(row: Value, rows: Value | None, column: Value, count: Value | None, width: int) -> _Square:
        offsets = [i if rows is None else minimum(i, rows - 1) for i in range(lanes)]
        return _Square(
            ctx.moved(piece.views, row, ROWS),
            [Position(offset, column, count, False) for offset in offsets],
            [Position(row, column + i, None, True) for i in range(width)],
            rows is not None,
        )

    for row, rows in for_vectors(0, piece.rows, lanes):
        if rows is None:
            for column in for_range(0, last, lanes):
                yield square(row, None, column, None, lanes)
            yield square(row, None, last, length - last, ctx.variant.last_columns)  # spends nothing on absent columns
        else:
            for column in for_range(0, length, lanes):
                yield square(row, rows, column, minimum(lanes, length - column), lanes)


def pack(ctx: Context) -> None:
    """A kernel calls this before its first sweep. It does nothing unless the rows are short."""
    if not ctx.is_packed:
        return
    piece = Piece(ctx, ctx.current, constant(0))
    for square in _for_squares(piece):
        for at in square.rows:
            piece.prefetch(square.views["x"], at)
        inputs = zip(*(ctx.read(square.views, at, ctx.dtype) for at in square.rows), strict=True)
        for buffer, vectors in zip(piece.packed, inputs, strict=True):
            for at, column in zip(square.columns, transpose(vectors), strict=False):
                buffer.store(at, column)


def unpack(piece: Piece, writer: Writer) -> None:
    for views, rows, columns, repeats_last_row in _for_squares(piece):
        results = writer(piece, as_value(columns[0].row))
        vectors = [each for start in range(0, len(columns), RUN) for each in results(columns[start : start + RUN])]
        stores = list(zip(rows, transpose(vectors * (len(rows) // len(vectors))), strict=True))
        for at, row in reversed(stores) if repeats_last_row else stores:  # the last row's own vector must land last
            piece.prefetch(views["out"], at)
            views["out"].store(at, row)
