"""Each row's largest entry, and its gradient, which ties share evenly."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

from softmaxx.cpu.codegen.simd import Int, Value, where
from softmaxx.cpu.kernels.logits import read_logits
from softmaxx.cpu.kernels.packing import pack, write
from softmaxx.cpu.kernels.sweeps import Reduction, Writing, summarise, sweep
from softmaxx.cpu.kernels.tiles import Spot, Table, Work, for_rows
from softmaxx.cpu.records import Variant


@dataclasses.dataclass(frozen=True)
class Peak:
    """The largest entry, or NaN; and how many reach it."""

    top: Value
    ties: Value

    @staticmethod
    def empty(work: Work) -> Peak:
        return Peak(work.full(-math.inf), work.full(0))

    def merge(self, other: Peak) -> Peak:
        top = where((other.top > self.top) | (other.top != other.top), other.top, self.top)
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


def exports(variant: Variant) -> dict[str, Any]:
    def run_tile(call: Int, index: Int, workspace: Int) -> None:
        work = Work(variant, read_logits, workspace)
        work.open_tile(call, index)
        pack(work)
        sweep(work, FindPeak)
        for_rows(_finish, work)
        if work.has("out"):
            write(work, Write)

    return {"run_tile": run_tile}
