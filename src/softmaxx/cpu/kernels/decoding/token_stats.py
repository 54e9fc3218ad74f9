"""A row's entropy and logsumexp, its target's log-probability and its best entries, while the tile is cached."""

import math

from softmaxx.cpu.compiler.control import Exports, for_range
from softmaxx.cpu.compiler.values import F64, I64, Value, where
from softmaxx.cpu.kernels.decoding.candidates import Row, for_rows_with_lists, top_entries
from softmaxx.cpu.kernels.decoding.selection import Entries, best_first
from softmaxx.cpu.kernels.losses.distributions import Distribution
from softmaxx.cpu.kernels.losses.entropy import find_entropies
from softmaxx.cpu.kernels.losses.targets import Labels
from softmaxx.cpu.kernels.softmax.logits import read_logits
from softmaxx.cpu.tiling.context import Context, tile_function
from softmaxx.cpu.tiling.variants import Variant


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


def _run(ctx: Context) -> None:
    find_entropies(ctx)
    for first in ctx.for_rows():
        _finish(ctx, first)
    if ctx.has("top_ids"):
        for row, room, spare in for_rows_with_lists(ctx):
            _store_top_k(row, room, spare)


def exports(variant: Variant) -> Exports:
    return {"run_task": tile_function(variant, read_logits, _run)}
