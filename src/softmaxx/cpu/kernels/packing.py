"""Moves tiles of short rows into the workspace and back, transposed in registers so that each row gets a lane."""

from typing import Any

from softmaxx.cpu.codegen import simd
from softmaxx.cpu.codegen.bridge import compiled, traced
from softmaxx.cpu.codegen.memory import Record
from softmaxx.cpu.codegen.simd import Int, minimum
from softmaxx.cpu.kernels.sweeps import Piece
from softmaxx.cpu.kernels.tiles import Spot, Work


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
    if work.is_packed:
        _for_squares(_pack_square, Piece.of(work, work.current, 0))


def unpack(work: Work, tile: Record) -> None:
    if work.is_packed:
        _for_squares(_unpack_square, Piece.of(work, tile, 0))
