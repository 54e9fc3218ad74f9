"""What the kernels on whole matrices have in common. Their operands are those that cpu/matrices.py passes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from softmaxx.core import splitmix
from softmaxx.cpu.codegen import elements, loops, memory, simd
from softmaxx.cpu.codegen.memory import Record, load
from softmaxx.cpu.codegen.simd import F64, Int, Value, emit, fma, where
from softmaxx.cpu.kernels.runtime import Call
from softmaxx.cpu.kernels.tiles import Spot, View
from softmaxx.cpu.records import MatrixVariant, Plan

ROW_OPERANDS = "matrix row_stride column_stride vectors count picks"
STRETCH = 8  # vectors
_CACHE_LINE, _PREFETCHED_BYTES = 64, 2048


@dataclasses.dataclass(frozen=True)
class Share:
    """One thread's part of a call."""

    variant: MatrixVariant
    call: Record
    operands: Any  # their values by name, as integers: an array or a float is its address
    number: Int
    workspace: Int

    @property
    def shares(self) -> Int:
        return Record(Plan, self.call.plan).tiles

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.variant.compute)

    @property
    def lanes(self) -> int:
        return emit.isa.vector_bytes // self.dtype.itemsize

    def span(self, count: Int) -> tuple[Int, Int]:
        return count * self.number // self.shares, count * (self.number + 1) // self.shares

    def uniform(self, place: Int) -> Value:
        return splitmix.uniforms(load(self.operands.seed, F64), place, simd.I64, F64)

    def vector(self, number: Int, column: Int) -> Int:
        """An address in the operand "vectors"."""
        return self.operands.vectors + (number * self.variant.width + column) * self.dtype.itemsize

    def row(self, number: Int) -> View:
        """Of the operand "matrix"."""
        given = self.operands
        assert self.variant.matrix is not None
        return View(
            self.variant.matrix, self.lanes, given.matrix + number * given.row_stride, 0, given.column_stride, False
        )

    def along_row(self, state: Any, advance: Callable[[Any, list[Spot]], Any]) -> Any:
        """state = advance(state, spots) for each stretch of a row that fits in registers"""
        lanes, width = self.lanes, self.variant.width
        whole = width - width % (STRETCH * lanes)

        def stretch(now: Any, start: Int) -> Any:
            return advance(now, [Spot(0, start + i * lanes, None, False) for i in range(STRETCH)])

        state = loops.fold(0, whole, STRETCH * lanes, state, stretch) if whole else state
        counts = {at: None if at + lanes <= width else simd.constant(width - at) for at in range(whole, width, lanes)}
        return advance(state, [Spot(0, at, count, False) for at, count in counts.items()]) if counts else state

    def load_vector(self, number: Int, spot: Spot) -> Value:
        return load(self.vector(number, spot.column), self.dtype, self.lanes, spot.count)

    def dot(self, row_number: Int, vector_number: Int) -> Value:
        row = self.row(row_number)

        def add(total: Value, spots: list[Spot]) -> Value:
            for spot in spots:
                entries = row.load(spot).to(self.dtype)
                if spot.count is not None:
                    entries = where(memory.first_lanes(spot.count, self.lanes), entries, 0.0)
                total = fma(entries, self.load_vector(vector_number, spot), total)
            return total

        total = self.along_row(simd.constant(0, self.dtype, self.lanes), add)
        while total.lanes > 1:
            total = Value.__add__(*total.split(2))
        return total.lane(0)

    def prefetch_row(self, number: Int, to_write: bool = False) -> None:
        """Past the start of a long row, the processor follows on by itself."""
        row = self.row(number)
        size = min(_PREFETCHED_BYTES, self.variant.width * elements.storage(row.operand.dtype).itemsize)
        if row.operand.access == "adjacent":
            for offset in *range(0, size - 1, _CACHE_LINE), size - 1:
                memory.prefetch(row.address + offset, to_write)


def exports(variant: MatrixVariant, operands: Any, run: Callable[[Share], None]) -> dict[str, Any]:
    """`operands` is a named tuple's class."""

    def run_share(call_address: Int, number: Int, workspace: Int) -> None:
        call = Record(Call, call_address)
        values = operands(*(load(call.after(i)) for i in range(len(operands._fields))))
        run(Share(variant, call, values, number, workspace))

    return {"run_share": run_share}
