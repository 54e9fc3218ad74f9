"""Finds the scale and the sum of each row of a tile.

A tile's first entries serve as a guess at its rows' scale, so one sweep usually gives the sums. If a guess proves
too low, the tile is summed again around its true maxima. Both ways give the same bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from softmaxx.cpu.compiler.control import Variable, loop, when
from softmaxx.cpu.compiler.values import Value, as_value, constant, where
from softmaxx.cpu.kernels.softmax.exponentials import (
    Sums,
    exponentials,
    headroom,
    scaling_table,
    takes_logs,
    writes_logs,
)
from softmaxx.cpu.kernels.softmax.logits import find_tops
from softmaxx.cpu.kernels.softmax.scaling import FAR, Scaling
from softmaxx.cpu.kernels.softmax.writers import saves_terms
from softmaxx.cpu.math.sums import pairwise_sum
from softmaxx.cpu.tiling.context import Context
from softmaxx.cpu.tiling.pieces import Piece, Writer
from softmaxx.cpu.tiling.sweeps import reduce_rows
from softmaxx.cpu.tiling.variants import Variant

Accept: TypeAlias = Callable[[Context, Value, Sums, Scaling], None]


def defers_writing(variant: Variant) -> bool:
    """Whether a tile is written during the next one's sum: see pipeline.py."""
    return variant.has("out") and variant.direction != "packed" and not variant.is_ragged


def _accumulate(writer: Writer | None, piece: Piece, row: Value, sums: Variable[Sums]) -> None:
    ctx = piece.ctx
    scaling = piece.per_row(scaling_table(ctx), row)
    pending_results = writer(piece.pending, row) if writer and defers_writing(ctx.variant) else None
    # Adding a band's terms in their own precision is a tenth faster. Other layouts' bands are long or vary by batch.
    is_rough = ctx.is_approximate and not (ctx.sweeps_across or ctx.is_ragged or takes_logs(ctx))
    rough_sum = Variable(ctx.full(0))
    for run in piece.for_runs(row):
        logits = piece.logits(run)
        if pending_results:
            with when(piece.pending.rows != 0):
                piece.pending.write(run, pending_results)
        # Logs need no saturation, since their top shows any overflow.
        exps = exponentials(ctx, logits, scaling, piece.is_extreme, saturates=not takes_logs(ctx))
        if writer and saves_terms(ctx):
            for at, term in zip(run, logits if writes_logs(ctx) else exps, strict=True):
                piece.saved.store(at, term)
        if is_rough:
            rough_sum.value += pairwise_sum(exps)
        else:
            sums.value = sums.value.plus(logits, exps)
    if is_rough:
        sums.value = sums.value.plus([], [rough_sum.value])


def total_of(ctx: Context, sums: Sums, scaling: Scaling) -> Value:
    """NaN for a row with several +inf, which has no limit."""
    total = sums.total()
    return where((scaling.offset == math.inf) & (total > 1.5 * 2.0 ** headroom(ctx)), math.nan, total)


def _ceiling(ctx: Context) -> int:
    """log2 of the largest sum that a guess may lead to."""
    return int(np.finfo(ctx.dtype).maxexp) - 8


def _scaling(ctx: Context, reference: Value, row: Value) -> Scaling:
    return Scaling.around(reference, ctx.temperature(row), headroom(ctx))


def _guess(ctx: Context, row: Value) -> tuple[Value, Scaling, Value]:
    """The rows' first logits, the scaling around them, and whether it can stand in for the maximum's."""
    (first,) = Piece(ctx, ctx.current, constant(0)).logits([ctx.rows_from(row)])
    scaling = _scaling(ctx, first, row)
    return first, scaling, scaling.is_ordinary & (abs(scaling.binary_orders(first)) < FAR - 1024)


def _scale_by_guess(ctx: Context) -> Value:
    """Returns whether that works for every row."""
    works = Variable(as_value(True))
    for row in ctx.for_rows():
        _, scaling, is_usable = _guess(ctx, row)
        scaling_table(ctx).store(row, scaling)
        works.value &= ctx.holds_for_rows(is_usable, row)
    return works.value


def _scale_by_top(ctx: Context) -> None:
    """It also notes, for the next tile, whether a guess would have done, with room for a sum of 256 such terms."""
    tops, would_work = find_tops(ctx), Variable(as_value(True))
    for row in ctx.for_rows():
        top = tops(row)
        scaling = _scaling(ctx, top, row)
        scaling_table(ctx).store(row, scaling)
        with when(~ctx.holds_for_rows(scaling.is_ordinary, row)):
            ctx.current.set(is_extreme=1)
        if not ctx.is_ragged:
            first, guessed, is_usable = _guess(ctx, row)
            is_close = guessed.binary_orders(top - first) < _ceiling(ctx) - headroom(ctx) - 8
            would_work.value &= ctx.holds_for_rows(is_usable & is_close, row)
    ctx.header.set(avoids_guessing=~would_work.value)


def _is_in_range(ctx: Context, sums: Sums, scaling: Scaling) -> Value:
    is_in_range = sums.total() < 2.0 ** _ceiling(ctx)
    if sums.top is not None:
        is_in_range &= scaling.binary_orders(sums.top) + scaling.shift < _ceiling(ctx)
    return is_in_range


def sum_rows(ctx: Context, accept: Accept, writer: Writer | None = None) -> None:
    """Hand the sums of each vector's worth of rows to `accept`. That runs again if they prove to be out of range.

    A kernel that uses pipeline.py passes its `writer`.
    """
    is_guessing = Variable(as_value(False))
    if not ctx.is_ragged:  # such a row may have no first entry
        with when(ctx.header.avoids_guessing == 0):
            is_guessing.value = _scale_by_guess(ctx)
    with loop() as break_if:
        with when(~is_guessing.value):
            _scale_by_top(ctx)
        with_pending = writer is not None and defers_writing(ctx.variant)
        sums_of = reduce_rows(ctx, Sums, functools.partial(_accumulate, writer), with_pending)
        ctx.pending.set(rows=0)
        is_in_range = Variable(as_value(True))
        for row in ctx.for_rows():
            sums, scaling = sums_of(row), scaling_table(ctx).load(row)
            accept(ctx, row, sums, scaling)
            is_in_range.value &= ctx.holds_for_rows(_is_in_range(ctx, sums, scaling), row)
        break_if(is_in_range.value | ~is_guessing.value)
        is_guessing.value = as_value(False)
