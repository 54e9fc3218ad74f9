"""Finds the scale and the sum of each row of a tile.

A tile's first entries serve as a guess at its rows' scale, so one sweep usually gives the sums. If a guess proves
too low, the tile is summed again around its true maxima. Both ways give the same bits.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from softmaxx.cpu.codegen import simd
from softmaxx.cpu.codegen.bridge import compiled, traced
from softmaxx.cpu.codegen.simd import Flag, Int, Value
from softmaxx.cpu.kernels.exponentials import RoughSums, Sums, exponentials, headroom, scaling_table, takes_logs
from softmaxx.cpu.kernels.logits import FindTop, Top
from softmaxx.cpu.kernels.scaling import FAR, Scaling
from softmaxx.cpu.kernels.sweeps import Piece, Reduction, partials, summarise, sweep
from softmaxx.cpu.kernels.tiles import Spot, Table, Work, for_all_rows

Accept = Callable[[Work, Int, Sums, Scaling], None]


@dataclasses.dataclass(frozen=True)
class Sum(Reduction):
    """Sums the current tile's exponentials."""

    summary = Sums
    scalings: Table
    is_extreme: Flag

    @classmethod
    def on(cls, work: Work, block: Int, index: Int) -> Any:
        piece, table = Piece.of(work, work.current, index), partials(work, Sums, block)
        return Sum(piece, table, scaling_table(work), work.current.is_extreme != 0)

    @classmethod
    def run(cls, work: Work) -> None:
        sweep(work, cls)

    def settings(self, row: Int) -> Any:
        return self.scalings.load(row, self.piece.work.sweeps_across)

    def begin(self, row: Int) -> Any:
        (sums, settings), work = super().begin(row), self.piece.work
        # Only along whole rows are the bands short, and the same in any batch.
        is_rough = work.is_approximate and not work.sweeps_across and not work.is_ragged
        return RoughSums(sums, self.piece.work.full(0)) if is_rough else sums, settings

    def end(self, state: Any, row: Int) -> None:
        sums, settings = state
        super().end((sums.earlier.plus([], [sums.recent]) if isinstance(sums, RoughSums) else sums, settings), row)

    def exponentials(self, logits: list[Value], scaling: Scaling) -> list[Value]:
        work = self.piece.work  # logs need no saturation, since their top shows any overflow
        return exponentials(work, logits, scaling, self.is_extreme, saturates=not takes_logs(work))

    def absorb(self, sums: Sums, settings: Any, spots: tuple[Spot, ...]) -> Sums:
        logits = self.piece.logits(spots)
        return sums.plus(logits, self.exponentials(logits, settings))


def total_of(work: Work, sums: Sums, scaling: Scaling) -> Value:
    """NaN for a row with several +inf, which has no limit."""
    total = sums.total()
    return simd.where((scaling.offset == math.inf) & (total > 1.5 * 2.0 ** headroom(work)), math.nan, total)


def _ceiling(work: Work) -> int:
    """log2 of the largest sum that a guess may lead to."""
    return int(np.finfo(work.dtype).maxexp) - 8


def _scaling(work: Work, reference: Value, row: Int) -> Scaling:
    return Scaling.around(reference, work.temperature(row), headroom(work))


def _guess(work: Work, row: Int) -> tuple[Value, Scaling, Value]:
    """The rows' first logits, the scaling around them, and whether it can stand in for the maximum's."""
    if work.is_ragged:  # a row may be empty
        return work.full(0), _scaling(work, work.full(0), row), work.full(0) != 0.0
    (first,) = Piece.of(work, work.current, simd.constant(0)).logits((work.rows_from(row),))
    scaling = _scaling(work, first, row)
    is_usable = scaling.is_ordinary & (abs(scaling.binary_orders(first)) < FAR - 1024)
    return first, scaling, is_usable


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


@dataclasses.dataclass(frozen=True)
class _Finish:
    accept: Accept

    def __call__(self, work: Work, row: Int) -> Flag:
        """Returns whether the sums stayed in range."""
        sums, scaling = summarise(work, Sums, row), scaling_table(work).load(row)
        self.accept(work, row, sums, scaling)
        is_in_range = sums.total() < 2.0 ** _ceiling(work)
        if sums.top is not None:
            is_in_range &= scaling.binary_orders(sums.top) + scaling.shift < _ceiling(work)
        return work.holds_for_rows(is_in_range, row)


@traced
def _find_tops(work: Work) -> None:
    sweep(work, FindTop)


@traced
def _remember(work: Work, guess_would_do: Flag) -> None:
    work.header.set(avoids_guessing=~guess_would_do)


@compiled
def _guess_and_sum(work: Work, run_sum: Any, finish: _Finish) -> None:
    guessing = work.header.avoids_guessing == 0 and for_all_rows(_scale_by_guess, work)
    while True:
        if not guessing:
            _find_tops(work)
            _remember(work, for_all_rows(_scale_by_top, work))
        run_sum(work)
        if for_all_rows(finish, work) or not guessing:
            break
        guessing = False


def sum_rows(work: Work, step: type[Sum], accept: Accept) -> None:
    """Hand the sums of each vector's worth of rows to `accept`. It runs again if they prove to be out of range."""
    _guess_and_sum(work, step.run, _Finish(accept))
