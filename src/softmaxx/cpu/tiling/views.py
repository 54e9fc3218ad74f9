"""Vectors of an operand, whatever its type and strides."""

from __future__ import annotations

import dataclasses
from typing import TypeAlias

import numpy as np

from softmaxx.cpu.compiler import dtypes
from softmaxx.cpu.compiler.control import when
from softmaxx.cpu.compiler.isa import lanes_of
from softmaxx.cpu.compiler.memory import gather, gather_at, load, scatter, store
from softmaxx.cpu.compiler.values import I64, Int, Value, minimum, vector
from softmaxx.cpu.tiling.variants import Access, Operand


@dataclasses.dataclass(frozen=True)
class Position:
    """Where one vector lies. Its lanes run along the row or across rows, and `count` of them exist (None: all).

    Across rows, `column` may be a vector that gives each row its own.
    """

    row: Int
    column: Int
    count: Value | None
    across: bool


def load_vector(dtype: str, access: Access, address: Value, stride: Int, lanes: int, count: Value | None) -> Value:
    """Lanes from `count` on touch no other memory. They are 0 if access is adjacent, and else repeat the last."""
    storage = dtypes.storage(dtype)
    if access == "adjacent":
        return dtypes.decode(load(address, storage, lanes, count), dtype)
    if access == "repeated":
        return dtypes.decode(load(address, storage).broadcast(lanes), dtype)
    return dtypes.decode(gather(address, stride, storage, lanes, count), dtype)


def store_vector(dtype: str, access: Access, address: Value, stride: Int, value: Value, count: Value | None) -> None:
    if access == "adjacent":
        store(address, dtypes.encode(value, dtype), count)
    else:
        scatter(address, stride, dtypes.encode(value, dtype), count)


@dataclasses.dataclass(frozen=True)
class View:
    """One operand as rows and columns, from some element on."""

    operand: Operand
    lanes: int
    address: Value
    row_stride: Value
    column_stride: Value
    across: bool  # the direction that operand.access describes

    @property
    def storage(self) -> np.dtype:
        return dtypes.storage(self.operand.dtype)

    def _locate(self, at: Position) -> tuple[Access, Value, Int]:
        """How a vector's lanes lie, the address of the first, and their stride."""
        strides: list[Int] = [self.column_stride, self.row_stride]
        if self.operand.access != "strided":
            strides[self.across] = self.storage.itemsize if self.operand.access == "adjacent" else 0
        address = self.address + at.row * strides[1] + at.column * strides[0]
        return self.operand.access if at.across == self.across else "strided", address, strides[at.across]

    def address_of(self, at: Position) -> Value:
        return self._locate(at)[1]

    def load(self, at: Position) -> Value:
        if isinstance(at.column, Value) and at.column.lanes:
            assert at.count is not None
            rows = at.row + minimum(vector(range(self.lanes), I64), at.count - 1)
            offsets = rows * self.row_stride + at.column * self.column_stride
            return dtypes.decode(gather_at(self.address, offsets, self.storage), self.operand.dtype)
        return load_vector(self.operand.dtype, *self._locate(at), self.lanes, at.count)

    def store(self, at: Position, value: Value) -> None:
        store_vector(self.operand.dtype, *self._locate(at), value, at.count)

    def store_where(self, at: Position, value: Value, is_chosen: Value) -> None:
        """Across rows, at a vector of columns."""
        assert isinstance(at.column, Value)
        stored = dtypes.encode(value, self.operand.dtype)
        for lane in range(self.lanes):
            with when(is_chosen.lane(lane)):
                offset = (at.row + lane) * self.row_stride + at.column.lane(lane) * self.column_stride
                store(self.address + offset, stored.lane(lane))


Views: TypeAlias = dict[str, View]  # by name, in the order of the operands


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A tile-sized part of the workspace, padded so that whole vectors always fit."""

    dtype: np.dtype
    address: Value
    row_stride: Value
    column_stride: int

    def _address(self, at: Position) -> Value:
        return self.address + at.row * self.row_stride + at.column * self.column_stride

    def load(self, at: Position) -> Value:
        return load(self._address(at), self.dtype, lanes_of(self.dtype))

    def store(self, at: Position, value: Value) -> None:
        store(self._address(at), value)
