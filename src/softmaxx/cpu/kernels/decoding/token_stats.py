"""A row's entropy and logsumexp, its target's log-probability and its best entries, while the tile is cached."""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np

from softmaxx.cpu.compiler import trees
from softmaxx.cpu.compiler.control import Exports, Variable, for_range, when
from softmaxx.cpu.compiler.values import F64, I64, Value, constant, minimum, vector, where
from softmaxx.cpu.kernels.decoding.candidates import Row, for_rows_with_lists, top_entries
from softmaxx.cpu.kernels.decoding.selection import Entries, best_first
from softmaxx.cpu.kernels.losses.distributions import Distribution
from softmaxx.cpu.kernels.losses.entropy import find_entropies
from softmaxx.cpu.kernels.losses.targets import Labels
from softmaxx.cpu.kernels.softmax.exponentials import WRITERS
from softmaxx.cpu.kernels.softmax.logits import read_logits
from softmaxx.cpu.tiling.context import Context, Table, tile_function
from softmaxx.cpu.tiling.pieces import Piece
from softmaxx.cpu.tiling.plans import COLUMNS
from softmaxx.cpu.tiling.sweeps import reduce_rows
from softmaxx.cpu.tiling.variants import Variant

_SWEEP_OVERHEAD, _SEARCH_COST = 200, 2800  # for one row, in the time that a sweep takes for an entry


def _log_probs(ctx: Context, distribution: Distribution, logits: Value) -> Value:
    (gaps,) = distribution.gaps([logits], ctx.is_extreme)
    return 0.0 - (gaps.to(F64) + distribution.log_sum)


def _finish(ctx: Context, row: Value) -> None:
    distribution = Distribution.table(ctx).load(row)
    result = distribution.top.to(F64) / ctx.per_row("temperature", row, 1.0) + distribution.log_sum
    has_no_limit = (distribution.top == math.inf) & (distribution.rest == distribution.rest)
    result = where(distribution.total == 0.0, -math.inf, where(has_no_limit, math.inf, result))
    ctx.store_per_row("logsumexp", row, result)
    if ctx.has("target"):
        labels = Labels.of(ctx, row)
        log_probs = _log_probs(ctx, distribution, read_logits(ctx.views(), labels.position, ctx.dtype)[0])
        ctx.store_per_row("log_prob", row, where(labels.is_ignored, 0.0, where(labels.is_bad, math.nan, log_probs)))


def _store_top_k(row: Row, room: Entries, spare: Entries) -> None:
    ctx, ids, log_probs = row.ctx, row.array("top_ids"), row.array("top_log_probs")
    entries = best_first(top_entries(row, room, spare, row.option("top_k", 0).to(I64))[0], spare)
    distribution = Distribution.table(ctx).load(row.number, across=False)
    for rank in for_range(0, entries.count):
        entry = entries.load(rank)
        assert entry.index is not None
        ids[rank] = entry.index.to(ids.dtype)
        log_probs[rank] = _log_probs(ctx, distribution, entry.logit.broadcast(ctx.lanes)).lane(0).to(log_probs.dtype)


@dataclasses.dataclass(frozen=True)
class _Best:
    logit: Value
    index: Value

    @classmethod
    def empty(cls, ctx: Context) -> _Best:
        kind = ctx.full(0).bits
        return _Best(ctx.full(-math.inf), kind.full(np.iinfo(kind.dtype).max))

    def precedes(self, other: _Best) -> Value:
        return (self.logit > other.logit) | ((self.logit == other.logit) & (self.index < other.index))

    def merge(self, other: _Best) -> _Best:
        return trees.select(other.precedes(self), other, self)

    @staticmethod
    def table(ctx: Context) -> Table[_Best]:
        return ctx.table(WRITERS, _Best.empty(ctx))


def _accumulate_next_best(piece: Piece, row: Value, best: Variable[_Best]) -> None:
    ctx, empty = piece.ctx, _Best.empty(piece.ctx)
    last, kind = piece.per_row(_Best.table(ctx), row), empty.index.dtype
    steps = empty.index.full(0) if ctx.sweeps_across else vector(range(ctx.lanes), kind)
    for run in piece.for_runs(row):
        pairs = zip(run, piece.logits(run), strict=True)
        entries = [_Best(minimum(logit, math.inf), steps + (piece.start + at.column).to(kind)) for at, logit in pairs]
        left = [trees.select(last.precedes(each), each, empty) for each in entries]
        best.value = best.value.merge(functools.reduce(_Best.merge, left))


def _sweep_for_top_k(ctx: Context, count: Value) -> None:
    """One sweep for each rank. On short rows, as a router's are, that beats a search of each row."""
    table, views = _Best.table(ctx), ctx.views()
    for row in ctx.for_rows():
        table.store(row, _Best(ctx.full(math.inf), ctx.full(0).bits.full(-1)))
    for rank in for_range(0, count):
        found = reduce_rows(ctx, _Best, _accumulate_next_best)
        for row in ctx.for_rows():
            table.store(row, best := found(row))
            at = dataclasses.replace(ctx.rows_from(row), column=rank)
            views["top_ids"].store(at, best.index)
            views["top_log_probs"].store(at, _log_probs(ctx, Distribution.table(ctx).load(row), best.logit))


def _run(ctx: Context) -> None:
    find_entropies(ctx)
    for first in ctx.for_rows():
        _finish(ctx, first)
    if ctx.has("top_ids"):
        count = Row(ctx, constant(0)).option("top_k", 0).to(I64)
        is_short = (count * (ctx.size(COLUMNS) + _SWEEP_OVERHEAD) <= _SEARCH_COST) | ctx.is_packed
        with when(is_short):
            _sweep_for_top_k(ctx, count)
        with when(~is_short):
            for row, room, spare in for_rows_with_lists(ctx):
                _store_top_k(row, room, spare)


def exports(variant: Variant) -> Exports:
    return {"run_task": tile_function(variant, read_logits, _run)}
