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
from softmaxx.cpu.codegen.simd import F64, Flag, Int, Value, fma, maximum, minimum, where
from softmaxx.cpu.kernels import vmath
from softmaxx.cpu.kernels.logits import FindTop, Top, read_logits
from softmaxx.cpu.kernels.packing import pack, write
from softmaxx.cpu.kernels.scaling import FAR, Scaling, Tempering, distance
from softmaxx.cpu.kernels.sweeps import Piece, Reduction, Writing, partials, summarise, sweep
from softmaxx.cpu.kernels.tiles import Spot, Table, Work, for_all_rows
from softmaxx.cpu.kernels.vmath import Total
from softmaxx.cpu.records import Variant

SCALINGS, WRITERS = range(2)  # table numbers


def _takes_logs(work: Work) -> bool:
    return work.variant.options == "log" or work.has("logsumexp")


def _stashes(work: Work) -> bool:
    """Whether the sum leaves the write its exponentials, or for logs, logits that were dear to read."""
    x = work.variant.operands[0]
    is_dear = not work.is_packed and (x.access == "strided" or any(map(work.has, ("bias", "where", "mask"))))
    return work.variant.stashes and work.has("out") and (work.variant.options != "log" or is_dear)


def _defers_writing(work: Work) -> bool:
    return work.has("out") and not work.is_packed and not work.is_ragged


def _headroom(work: Work) -> int:
    """Terms are scaled up by this power of two, so that those lost to underflow cannot matter.

    The log of a dominant class can be as small as any float, and up to 2**32 lost terms add up in it.
    """
    return int(np.finfo(work.dtype).nmant) + (34 if _takes_logs(work) else 4)


def _ceiling(work: Work) -> int:
    """log2 of the largest sum that a guess may lead to."""
    return int(np.finfo(work.dtype).maxexp) - 8


def _scaling(work: Work, reference: Value, row: Int) -> Scaling:
    return Scaling.around(reference, work.temperature(row), _headroom(work))


def _scalings(work: Work) -> Table:
    return work.table(SCALINGS, _example_scaling(work))


def _example_scaling(work: Work) -> Scaling:
    blank = work.full(0)
    return Scaling(blank, blank, Tempering(*[blank] * 5) if work.has("temperature") else None)


def _distances(logits: list[Value], origin: Value, scaling: Scaling, is_extreme: Flag, usual: list[Value]) -> Any:
    return simd.choose(
        ~is_extreme, lambda: usual, lambda: [distance(each, origin, scaling.tempering) for each in logits]
    )


def _exps(work: Work, logits: list[Value], scaling: Scaling, is_extreme: Flag, saturates: bool = False) -> list[Value]:
    distances = _distances(logits, scaling.offset, scaling, is_extreme, logits)
    return scaling.exp(simd.join(distances), work.tolerance(), saturates).split(len(logits))


@dataclasses.dataclass(frozen=True)
class Sums:
    """A row's exponentials. For logs the largest is kept apart, or it would round the others away."""

    rest: Total
    largest: Value | None
    top: Value | None  # the logit of the largest

    @staticmethod
    def empty(work: Work) -> Sums:
        total = Total.zero(work.dtype, work.lanes)
        return Sums(total, work.full(0), work.full(-math.inf)) if _takes_logs(work) else Sums(total, None, None)

    def plus(self, logits: list[Any], exps: list[Any]) -> Sums:
        largest, top, terms = self.largest, self.top, list(exps)
        if largest is not None and top is not None:
            for i, (logit, exp) in enumerate(zip(logits, exps, strict=True)):
                terms[i], largest, top = minimum(largest, exp), maximum(exp, largest), maximum(logit, top)
        return Sums(self.rest.plus(vmath.pairwise_sum(terms)), largest, top)

    def merge(self, other: Sums) -> Sums:
        both = Sums(self.rest.merge(other.rest), self.largest, self.top)
        return both if self.largest is None else both.plus([other.top], [other.largest])

    def total(self) -> Value:
        return (self.rest if self.largest is None else self.rest.plus(self.largest)).value()

    def log_over_largest(self, tolerance: float) -> Value:
        assert self.largest is not None
        ratio = self.rest.value() / maximum(self.largest, 1.0).to(F64)  # an empty row gives 0 / 1
        return vmath.log(*vmath.two_sum(ratio.full(1.0), ratio), tolerance / 8)


@dataclasses.dataclass(frozen=True)
class RoughSums:
    """For approx: a band's terms in their own precision, which is a tenth faster than widening each run."""

    earlier: Sums
    recent: Value

    def plus(self, logits: list[Value], exps: list[Value]) -> RoughSums:
        return RoughSums(self.earlier, self.recent + vmath.pairwise_sum(exps))


@dataclasses.dataclass(frozen=True)
class ProbabilityWriter:
    factor: Value
    scaling: Scaling | None  # None if the exponentials wait in the stash

    @staticmethod
    def of(work: Work, total: Value, scaling: Scaling) -> ProbabilityWriter:
        factor = (1.0 / maximum(1.0, total)).to(work.dtype)
        # e * (1 / e) can fall just short of 1. Err upwards then, and let the write cap it.
        falls_short = (total.to(work.dtype) * factor < 1.0) & (total.to(work.dtype).to(F64) == total)
        factor = where(falls_short, (factor.bits + 1).view(work.dtype), factor)
        return ProbabilityWriter(factor, None if _stashes(work) else scaling)

    def results(self, piece: Piece, spots: tuple[Spot, ...], is_extreme: Flag) -> list[Value]:
        if self.scaling is None:
            exps = [piece.stash.load(spot) for spot in spots]
        else:
            exps = _exps(piece.work, [piece.read(spot, -math.inf)[0] for spot in spots], self.scaling, is_extreme)
        return [minimum(1.0, exp * self.factor) for exp in exps]


@dataclasses.dataclass(frozen=True)
class LogWriter:
    top: Value
    log_sum: Value
    scaling: Scaling

    def results(self, piece: Piece, spots: tuple[Spot, ...], is_extreme: Flag) -> list[Value]:
        logits = [piece.stash.load(spot) if _stashes(piece.work) else piece.read(spot, -math.inf)[0] for spot in spots]
        tempering = self.scaling.tempering
        distances = _distances(logits, self.top, self.scaling, is_extreme, [each - self.top for each in logits])
        if tempering is None:
            return [each - self.log_sum for each in distances]
        return [fma(each, tempering.inverse, -self.log_sum) for each in distances]


def _writers(work: Work) -> Table:
    blank, scaling = work.full(0), _example_scaling(work)
    if work.variant.options == "log":
        return work.table(WRITERS, LogWriter(blank, blank, scaling))
    return work.table(WRITERS, ProbabilityWriter(blank, None if _stashes(work) else scaling))


@dataclasses.dataclass(frozen=True)
class Write(Writing):
    """Writes the pending tile."""

    writers: Table
    is_extreme: Flag

    @classmethod
    def on(cls, work: Work, block: Int, index: Int) -> Write:
        return cls(Piece.of(work, work.pending, index), _writers(work), work.pending.is_extreme != 0)

    def begin(self, row: Int) -> Any:
        return self.writers.load(row, self.piece.work.sweeps_across)

    def results(self, writer: Any, spots: tuple[Spot, ...]) -> list[Value]:
        return writer.results(self.piece, spots, self.is_extreme)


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
        return cls(piece, table, _scalings(work), work.current.is_extreme != 0, pending)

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
        exps = _exps(work, logits, scaling, self.is_extreme, saturates=not _takes_logs(work))  # logs check their top
        if _stashes(work):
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
    _scalings(work).store(row, scaling)
    return work.holds_for_rows(is_usable, row)


@traced
def _scale_by_top(work: Work, row: Int) -> Flag:
    """Returns whether a guess would have done, with room for a sum of 256 such terms."""
    top = summarise(work, Top, row).logit
    scaling = _scaling(work, top, row)
    _scalings(work).store(row, scaling)
    with simd.when(~work.holds_for_rows(scaling.is_ordinary, row)):
        work.current.set(is_extreme=1)
    first, guessed, is_usable = _guess(work, row)
    is_close = guessed.binary_orders(top - first) < _ceiling(work) - _headroom(work) - 8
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
    sums, scaling = summarise(work, Sums, row), _scalings(work).load(row)
    total = sums.total()
    has_no_limit = (scaling.offset == math.inf) & (total > 1.5 * 2.0 ** _headroom(work))  # several +inf
    if _takes_logs(work):
        log_sum = sums.log_over_largest(work.tolerance())
        if work.has("logsumexp"):
            _store_logsumexp(work, row, sums.top, log_sum)
    if work.variant.options == "log":
        top = where(sums.top == -math.inf, 0.0, sums.top)
        _writers(work).store(row, LogWriter(top, where(has_no_limit, math.nan, log_sum.to(work.dtype)), scaling))
    elif work.has("out"):
        _writers(work).store(row, ProbabilityWriter.of(work, where(has_no_limit, math.nan, total), scaling))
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
