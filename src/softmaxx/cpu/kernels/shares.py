"""What the kernels on whole matrices have in common. Their operands are those that cpu/matrices.py passes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from softmaxx.cpu import splitmix
from softmaxx.cpu.codegen import elements, loops, memory, simd
from softmaxx.cpu.codegen.memory import Record, load
from softmaxx.cpu.codegen.simd import F64, Int, Value, emit, fma, where
from softmaxx.cpu.kernels.runtime import Call
from softmaxx.cpu.kernels.tiles import Spot, View
from softmaxx.cpu.records import MatrixVariant, Plan

ROW_OPERANDS = "matrix row_stride column_stride width vectors count picks"
_CACHE_LINE = 64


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
        return self.operands.vectors + (number * self.operands.width + column) * self.dtype.itemsize

    def row(self, number: Int) -> View:
        """Of the operand "matrix"."""
        given = self.operands
        assert self.variant.matrix is not None
        return View(
            self.variant.matrix, self.lanes, given.matrix + number * given.row_stride, 0, given.column_stride, False
        )

    def along_row(self, state: Any, advance: Callable[[Any, Spot], Any]) -> Any:
        def step(now: Any, column: Int, count: Int) -> Any:
            return advance(now, Spot(0, column, count, False))

        return loops.fold_vectors(0, self.operands.width, self.lanes, state, step)

    def load_vector(self, number: Int, spot: Spot) -> Value:
        return load(self.vector(number, spot.column), self.dtype, self.lanes, spot.count)

    def dot(self, row_number: Int, vector_number: Int) -> Value:
        row = self.row(row_number)

        def add(total: Value, spot: Spot) -> Value:
            more = fma(row.load(spot).to(self.dtype), self.load_vector(vector_number, spot), total)
            return more if spot.count is None else where(memory.first_lanes(spot.count, self.lanes), more, total)

        total = self.along_row(simd.constant(0, self.dtype, self.lanes), add)
        while total.lanes > 1:
            total = Value.__add__(*total.split(2))
        return total.lane(0)

    def prefetch_row(self, number: Int) -> None:
        row = self.row(number)
        if row.operand.access == "adjacent":
            stop = row.address + self.operands.width * elements.storage(row.operand.dtype).itemsize
            loops.fold(row.address & -_CACHE_LINE, stop, _CACHE_LINE, None, lambda _, line: memory.prefetch(line))


def exports(variant: MatrixVariant, operands: Any, run: Callable[[Share], None]) -> dict[str, Any]:
    """`operands` is a named tuple's class."""

    def run_share(call_address: Int, number: Int, workspace: Int) -> None:
        call = Record(Call, call_address)
        values = operands(*(load(call.after(i)) for i in range(len(operands._fields))))
        run(Share(variant, call, values, number, workspace))

    return {"run_share": run_share}
