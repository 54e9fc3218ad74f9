"""softmax, log_softmax and logsumexp.

A tile's first entries serve as a guess at its rows' scale, so one sweep usually gives the sums. That same sweep
writes the tile before, which overlaps arithmetic with memory traffic. If a guess proves too low, the tile is
summed again around its true maxima. Both ways give the same bits.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from softmaxx.cpu.codegen import simd
from softmaxx.cpu.codegen.bridge import address_of, compiled, traced
from softmaxx.cpu.codegen.memory import call_c
from softmaxx.cpu.codegen.simd import F64, Flag, Int, Value, where
from softmaxx.cpu.kernels.exponentials import (
    RoughSums,
    Sums,
    exponentials,
    headroom,
    scaling_table,
    takes_logs,
)
from softmaxx.cpu.kernels.logits import FindTop, Top, read_logits
from softmaxx.cpu.kernels.packing import pack, write
from softmaxx.cpu.kernels.scaling import FAR, Scaling
from softmaxx.cpu.kernels.sweeps import Piece, Reduction, partials, summarise, sweep
from softmaxx.cpu.kernels.tiles import Spot, Table, Work, for_all_rows
from softmaxx.cpu.kernels.writers import LogWriter, ProbabilityWriter, Write, stashes, writer_table
from softmaxx.cpu.records import Variant


def _defers_writing(work: Work) -> bool:
    return work.has("out") and not work.is_packed and not work.is_ragged


def _ceiling(work: Work) -> int:
    """log2 of the largest sum that a guess may lead to."""
    return int(np.finfo(work.dtype).maxexp) - 8


def _scaling(work: Work, reference: Value, row: Int) -> Scaling:
    return Scaling.around(reference, work.temperature(row), headroom(work))


@dataclasses.dataclass(frozen=True)
class Sum(Reduction):
    """Sums the current tile's exponentials, and meanwhile writes the pending tile if there is one."""

    summary = Sums
    scalings: Table
    is_extreme: Flag
    pending: Write | None

    @classmethod
    def on(cls, work: Work, block: Int, index: Int) -> Sum:
        piece, table = Piece.of(work, work.current, index), partials(work, Sums, block)
        pending = Write.on(work, block, index) if _defers_writing(work) else None
        return cls(piece, table, scaling_table(work), work.current.is_extreme != 0, pending)

    def settings(self, row: Int) -> Any:
        return self.scalings.load(row, self.piece.work.sweeps_across), self.pending and self.pending.begin(row)

    def begin(self, row: Int) -> Any:
        (sums, settings), variant = super().begin(row), self.piece.work.variant
        is_rough = variant.options == "approx" and variant.direction == "along"  # other bands vary with the batch
        return RoughSums(sums, self.piece.work.full(0)) if is_rough else sums, settings

    def end(self, state: Any, row: Int) -> None:
        sums, settings = state
        super().end((sums.earlier.plus([], [sums.recent]) if isinstance(sums, RoughSums) else sums, settings), row)

    def absorb(self, sums: Sums, settings: Any, spots: tuple[Spot, ...]) -> Sums:
        (scaling, writer), work = settings, self.piece.work
        logits = [self.piece.read(spot, -math.inf)[0] for spot in spots]
        if self.pending:
            with simd.when(self.pending.piece.rows != 0):
                self.pending.advance(writer, spots)
        # Logs need no saturation, since their top shows any overflow.
        exps = exponentials(work, logits, scaling, self.is_extreme, saturates=not takes_logs(work))
        if stashes(work):
            for spot, kept in zip(spots, logits if work.variant.options == "log" else exps, strict=True):
                self.piece.stash.store(spot, kept)
        return sums.plus(logits, exps)


def _guess(work: Work, row: Int) -> tuple[Value, Scaling, Value]:
    """The rows' first logits, the scaling around them, and whether it can stand in for the maximum's."""
    (first,) = Piece.of(work, work.current, simd.constant(0)).read(work.rows_from(row), -math.inf)
    scaling = _scaling(work, first, row)
    is_usable = scaling.is_ordinary & (abs(scaling.binary_orders(first)) < FAR - 1024)
    return first, scaling, is_usable & (not work.is_ragged)  # column 0 is no part of most ragged rows


@traced
def _scale_by_guess(work: Work, row: Int) -> Flag:
    _, scaling, is_usable = _guess(work, row)
    scaling_table(work).store(row, scaling)
    return work.holds_for_rows(is_usable, row)


@traced
def _scale_by_top(work: Work, row: Int) -> Flag:
    """Returns whether a guess would have done, with room for a sum of 256 such terms."""
    top = summarise(work, Top, row).logit
    scaling = _scaling(work, top, row)
    scaling_table(work).store(row, scaling)
    with simd.when(~work.holds_for_rows(scaling.is_ordinary, row)):
        work.current.set(is_extreme=1)
    first, guessed, is_usable = _guess(work, row)
    is_close = guessed.binary_orders(top - first) < _ceiling(work) - headroom(work) - 8
    return work.holds_for_rows(is_usable & is_close, row)


def _store_logsumexp(work: Work, row: Int, top: Value, log_sum: Value) -> None:
    views, spot, temperature = work.views(work.current), work.rows_from(row), work.temperature(row)
    result = (top.to(F64) if temperature is None else top.to(F64) / temperature) + log_sum
    views["logsumexp"].store(spot, result)
    if work.has("sign"):
        views["sign"].store(spot, where(result != result, result, (top > -math.inf).to(F64)))


@traced
def _finish(work: Work, row: Int) -> Flag:
    """Turn sums into what the write needs. Returns whether they stayed in range."""
    sums, scaling = summarise(work, Sums, row), scaling_table(work).load(row)
    total = sums.total()
    has_no_limit = (scaling.offset == math.inf) & (total > 1.5 * 2.0 ** headroom(work))  # several +inf
    if takes_logs(work):
        log_sum = sums.log_over_largest(work.tolerance())
        if work.has("logsumexp"):
            _store_logsumexp(work, row, sums.top, log_sum)
    if work.variant.options == "log":
        top = where(sums.top == -math.inf, 0.0, sums.top)
        writer_table(work).store(row, LogWriter(top, where(has_no_limit, math.nan, log_sum.to(work.dtype)), scaling))
    elif work.has("out"):
        writer_table(work).store(row, ProbabilityWriter.of(work, where(has_no_limit, math.nan, total), scaling))
    is_in_range = total < 2.0 ** _ceiling(work)
    if sums.top is not None:
        is_in_range &= scaling.binary_orders(sums.top) + scaling.shift < _ceiling(work)
    return work.holds_for_rows(is_in_range, row)


@traced
def _sum(work: Work) -> None:
    sweep(work, Sum)
    work.clear_pending()


@traced
def _find_tops(work: Work) -> None:
    sweep(work, FindTop)


@traced
def _remember(work: Work, guess_would_do: Flag) -> None:
    work.header.set(avoids_guessing=~guess_would_do)


def _close(variant: Variant, workspace: Int) -> None:
    work = Work(variant, read_logits, workspace)
    if work.has("out"):
        with simd.when(work.pending.rows != 0):
            write(work, Write)
            work.clear_pending()


@traced
def _write_pending(work: Work) -> None:
    call_c(address_of(_close, work.variant, words=1), work.workspace)


@compiled
def _run_tile(work: Work, writes: Flag, defers_writing: Flag) -> None:
    if work.pending.rows != work.current.rows:  # only tiles of one size can share a sweep
        _write_pending(work)
    pack(work)
    guessing = work.header.avoids_guessing == 0 and for_all_rows(_scale_by_guess, work)
    while True:
        if not guessing:
            _find_tops(work)
            _remember(work, for_all_rows(_scale_by_top, work))
        _sum(work)
        if for_all_rows(_finish, work) or not guessing:
            break
        guessing = False
    if writes:
        work.defer_tile()
    if not defers_writing:
        _write_pending(work)


def exports(variant: Variant) -> dict[str, Any]:
    def run_tile(call: Int, index: Int, workspace: Int) -> None:
        work = Work(variant, read_logits, workspace)
        work.open_tile(call, index)
        _run_tile(work, work.has("out"), _defers_writing(work))

    return {"run_tile": run_tile, "close": lambda workspace: _write_pending(Work(variant, read_logits, workspace))}
