"""Moves tiles of short rows into the workspace and back, transposed in registers so that each row gets a lane."""

import dataclasses
from typing import Any

from softmaxx.cpu.codegen import memory, simd
from softmaxx.cpu.codegen.bridge import compiled, traced
from softmaxx.cpu.codegen.memory import Record
from softmaxx.cpu.codegen.simd import Int, Value, minimum
from softmaxx.cpu.kernels.sweeps import Piece
from softmaxx.cpu.kernels.tiles import Spot, Work


@compiled
def _move_tile(mover: Any) -> None:
    piece = mover.piece
    row, rows, length, lanes = 0, piece.rows, piece.length, piece.work.lanes
    while row + lanes <= rows:
        column = 0
        while column + lanes < length:
            mover.square(row, column)
            column += lanes
        mover.last_square(row, column)
        row += lanes
    for leftover in range(row, rows):
        column = 0
        while column < length:
            mover.strip(leftover, column)
            column += lanes


@dataclasses.dataclass(frozen=True)
class _Mover:
    piece: Piece

    def square(self, row: Int, column: Int) -> None:
        self._transpose(row, column, None, self.piece.work.lanes)

    def last_square(self, row: Int, column: Int) -> None:
        """Its width is known when compiling, so the shuffles of absent columns are never made."""
        self._transpose(row, column, self.piece.length - column, self.piece.work.variant.last_columns)

    def strip(self, row: Int, column: Int) -> None:
        """Part of a single row, an element at a time."""
        spot = Spot(row, column, minimum(self.piece.work.lanes, self.piece.length - column), False)
        lane = row % self.piece.work.lanes
        corner = Spot(row - lane, column, None, True)
        self.move_strip(
            spot, [buffer.address_of(corner) + lane * buffer.dtype.itemsize for buffer in self.piece.packed]
        )

    def _transpose(self, row: Int, column: Int, count: Int, width: int) -> None:
        rows = [Spot(row + i, column, count, False) for i in range(self.piece.work.lanes)]
        self.move_square(rows, [Spot(row, column + i, None, True) for i in range(width)])

    def move_square(self, rows: list[Spot], columns: list[Spot]) -> None:
        raise NotImplementedError

    def move_strip(self, spot: Spot, addresses: list[Int]) -> None:
        raise NotImplementedError


class _Packer(_Mover):
    def _read(self, spot: Spot) -> tuple[Value, ...]:
        return self.piece.work.read(self.piece.views, spot, self.piece.work.dtype)

    def move_square(self, rows: list[Spot], columns: list[Spot]) -> None:
        for buffer, vectors in zip(self.piece.packed, zip(*map(self._read, rows), strict=True), strict=True):
            for spot, vector in zip(columns, simd.transpose(vectors), strict=False):
                buffer.store(spot, vector)

    def move_strip(self, spot: Spot, addresses: list[Int]) -> None:
        for buffer, address, vector in zip(self.piece.packed, addresses, self._read(spot), strict=True):
            memory.scatter(address, buffer.column_stride, vector)


class _Unpacker(_Mover):
    def move_square(self, rows: list[Spot], columns: list[Spot]) -> None:
        vectors = [self.piece.packed[0].load(spot) for spot in columns]
        for spot, vector in zip(rows, simd.transpose(vectors * (len(rows) // len(vectors))), strict=True):
            self.piece.views["out"].store(spot, vector)

    def move_strip(self, spot: Spot, addresses: list[Int]) -> None:
        buffer = self.piece.packed[0]
        self.piece.views["out"].store(
            spot, memory.gather(addresses[0], buffer.column_stride, buffer.dtype, buffer.lanes)
        )


@traced
def pack(work: Work) -> None:
    if work.is_packed:
        _move_tile(_Packer(Piece.of(work, work.current, 0)))


def unpack(work: Work, tile: Record) -> None:
    if work.is_packed:
        _move_tile(_Unpacker(Piece.of(work, tile, 0)))
