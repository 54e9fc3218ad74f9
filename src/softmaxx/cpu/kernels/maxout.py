"""Each row's largest entry, and its gradient, which ties share evenly."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

from softmaxx.cpu.codegen import loops
from softmaxx.cpu.codegen.simd import Int, Value, choose, join, maximum, minimum, where
from softmaxx.cpu.kernels.logits import read_logits
from softmaxx.cpu.kernels.packing import pack, write
from softmaxx.cpu.kernels.sweeps import Reduction, Writing, summarise, sweep
from softmaxx.cpu.kernels.tiles import Spot, Table, Work, for_rows
from softmaxx.cpu.tiling.variants import Variant


def _larger(first: Value, second: Value) -> Value:
    return where(second != second, second, maximum(second, first))


@dataclasses.dataclass(frozen=True)
class Peak:
    """The largest entry, or NaN; and how many reach it."""

    top: Value
    ties: Value

    @staticmethod
    def empty(work: Work) -> Peak:
        return Peak(work.full(-math.inf), work.full(0))

    def merge(self, other: Peak) -> Peak:
        top = _larger(self.top, other.top)
        return Peak(top, where(self.top == top, self.ties, 0.0) + where(other.top == top, other.ties, 0.0))


class FindPeak(Reduction):
    summary = Peak

    def absorb(self, peak: Peak, settings: None, spots: tuple[Spot, ...]) -> Peak:
        one = self.piece.work.full(1)
        return functools.reduce(Peak.merge, (Peak(entry, one) for entry in self.piece.logits(spots)), peak)


def _shares(work: Work) -> Table:
    return work.table(0, (work.full(0), work.full(0)))


def _finish(work: Work, row: Int) -> None:
    peak = summarise(work, Peak, row)
    if work.has("largest"):
        work.store_per_row("largest", row, peak.top)
        return
    upstream = work.views(work.current)["grad_output"].load(work.rows_from(row)).to(work.dtype)
    _shares(work).store(row, (peak.top, where(peak.top == -math.inf, 0.0, upstream / peak.ties)))


class Write(Writing):
    def begin(self, row: Int) -> tuple[Value, Value]:
        return _shares(self.piece.work).load(row, self.piece.work.sweeps_across)

    def results(self, settings: tuple[Value, Value], spots: tuple[Spot, ...]) -> list[Value]:
        top, share = settings
        return [where(entry == top, share, where(top == top, 0.0, top)) for entry in self.piece.logits(spots)]


def _halve_runs(work: Work) -> None:
    """For short rows that lie end to end, and whose length is a power of two: compare neighbours until one is left."""
    views, length = work.views(work.current), work.variant.last_columns

    def reduce(_: None, row: Int, count: Int) -> None:
        starts = [i * work.lanes for i in range(length)]
        counts = [count if count is None else maximum(0, minimum(work.lanes, count * length - at)) for at in starts]
        spots = (Spot(row, at, each, False) for at, each in zip(starts, counts, strict=True))
        entries = join([views["x"].load(spot).to(work.dtype) for spot in spots])
        while entries.lanes > work.lanes:
            entries = _larger(*(entries.shuffle(range(first, entries.lanes, 2)) for first in (0, 1)))
        views["largest"].store(Spot(row, 0, count, True), entries)

    loops.fold_vectors(0, work.current.rows, work.lanes, None, reduce)


def _sweep_rows(work: Work) -> None:
    pack(work)
    sweep(work, FindPeak)
    for_rows(_finish, work)
    if work.has("out"):
        write(work, Write)


def exports(variant: Variant) -> dict[str, Any]:
    def run_tile(call: Int, index: Int, workspace: Int) -> None:
        work = Work(variant, read_logits, workspace)
        work.open_tile(call, index)
        x, length = work.views(work.current)["x"], variant.last_columns
        if work.is_packed and work.has("largest") and x.operand.access == "adjacent" and not work.has("mask"):
            is_dense = (work.dimension(1).size == length) & (x.row_stride == length * x.column_stride)
            choose(is_dense, lambda: _halve_runs(work), lambda: _sweep_rows(work))
        else:
            _sweep_rows(work)

    return {"run_tile": run_tile}
