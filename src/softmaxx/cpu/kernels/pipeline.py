"""Writes each tile during the sweep that sums the next, which overlaps arithmetic with memory traffic."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

from softmaxx.cpu.codegen import simd
from softmaxx.cpu.codegen.bridge import address_of
from softmaxx.cpu.codegen.memory import call_c
from softmaxx.cpu.codegen.simd import Flag, Int, Value
from softmaxx.cpu.kernels.exponentials import Sums, writes_logs
from softmaxx.cpu.kernels.packing import pack, write
from softmaxx.cpu.kernels.statistics import Sum
from softmaxx.cpu.kernels.sweeps import Piece, Writing
from softmaxx.cpu.kernels.tiles import Spot, Table, Work
from softmaxx.cpu.kernels.writers import stashes
from softmaxx.cpu.tiling.variants import Variant


def _defers_writing(work: Work) -> bool:
    return work.has("out") and not work.is_packed and not work.is_ragged


@dataclasses.dataclass(frozen=True)
class WritePending(Writing):
    """Writes the pending tile. Each row has a writer, with a method `results(piece, spots, is_extreme)`."""

    writers: Table
    is_extreme: Flag

    @staticmethod
    def table(work: Work) -> Table:
        raise NotImplementedError

    @classmethod
    def on(cls, work: Work, block: Int, index: Int) -> WritePending:
        return cls(Piece.of(work, work.pending, index), cls.table(work), work.pending.is_extreme != 0)

    def begin(self, row: Int) -> Any:
        return self.writers.load(row, self.piece.work.sweeps_across)

    def results(self, writer: Any, spots: tuple[Spot, ...]) -> list[Value]:
        return writer.results(self.piece, spots, self.is_extreme)


@dataclasses.dataclass(frozen=True)
class SumAndWrite(Sum):
    """Sums the current tile's exponentials, and meanwhile writes the pending tile if there is one."""

    writing: ClassVar[type[WritePending]]
    pending: WritePending | None

    @classmethod
    def on(cls, work: Work, block: Int, index: Int) -> SumAndWrite:
        pending = cls.writing.on(work, block, index) if _defers_writing(work) else None
        return cls(**vars(Sum.on(work, block, index)), pending=pending)

    @classmethod
    def run(cls, work: Work) -> None:
        super().run(work)
        work.clear_pending()

    def settings(self, row: Int) -> Any:
        return super().settings(row), self.pending and self.pending.begin(row)

    def absorb(self, sums: Sums, settings: Any, spots: tuple[Spot, ...]) -> Sums:
        (scaling, writer), work = settings, self.piece.work
        logits = self.piece.logits(spots)
        if self.pending:
            with simd.when(self.pending.piece.rows != 0):
                self.pending.advance(writer, spots)
        exps = self.exponentials(logits, scaling)
        if stashes(work):
            for spot, kept in zip(spots, logits if writes_logs(work) else exps, strict=True):
                self.piece.stash.store(spot, kept)
        return sums.plus(logits, exps)


def _close(variant: Variant, read: Any, writing: type[WritePending], workspace: Int) -> None:
    work = Work(variant, read, workspace)
    with simd.when(work.pending.rows != 0):
        write(work, writing)
        work.clear_pending()


def exports(variant: Variant, read: Any, writing: type[WritePending], analyse: Callable[[Work], None]) -> Any:
    """A kernel whose `analyse` sums the current tile with a SumAndWrite, and leaves a writer for each row."""

    def write_pending(workspace: Int) -> None:
        if Work(variant, read, workspace).has("out"):
            call_c(address_of(_close, variant, read, writing, words=1), workspace)

    def run_tile(call: Int, index: Int, workspace: Int) -> None:
        work = Work(variant, read, workspace)
        work.open_tile(call, index)
        with simd.when(work.pending.rows != work.current.rows):  # only tiles of one size can share a sweep
            write_pending(workspace)
        pack(work)
        analyse(work)
        if work.has("out"):
            work.defer_tile()
        if not _defers_writing(work):
            write_pending(workspace)

    return {"run_tile": run_tile, "close": write_pending}
