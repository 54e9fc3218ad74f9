"""A row's entropy and logsumexp, its target's log-probability and its best entries, while the tile is cached."""

import math
from typing import Any

import numpy as np

from softmaxx.cpu.codegen import loops
from softmaxx.cpu.codegen.simd import F64, I64, Int, Value, where
from softmaxx.cpu.kernels import entropy
from softmaxx.cpu.kernels.candidates import Row, best, room_for_a_row
from softmaxx.cpu.kernels.distributions import Distribution
from softmaxx.cpu.kernels.logits import read_logits
from softmaxx.cpu.kernels.selection import Entries, best_first
from softmaxx.cpu.kernels.targets import Labels
from softmaxx.cpu.kernels.tiles import Work, for_rows
from softmaxx.cpu.tiling.variants import Variant


def _log_probs(work: Work, distribution: Distribution, logits: Value) -> Value:
    (gaps,) = distribution.gaps([logits], work.current.is_extreme != 0)
    return 0.0 - (gaps.to(F64) + distribution.log_sum)


def _finish(work: Work, row: Int) -> None:
    distribution = Distribution.table(work).load(row)
    result = distribution.top.to(F64) / work.per_row("temperature", row, 1.0) + distribution.log_sum
    has_no_limit = (distribution.top == math.inf) & (distribution.rest == distribution.rest)
    result = where(distribution.total == 0.0, -math.inf, where(has_no_limit, math.inf, result))
    work.store_per_row("logsumexp", row, result)
    if work.has("target"):
        labels = Labels.of(work, row)
        log_probs = _log_probs(work, distribution, read_logits(work.views(work.current), labels.spot, work.dtype)[0])
        work.store_per_row("log_prob", row, where(labels.is_ignored, 0.0, where(labels.is_bad, math.nan, log_probs)))


def _list_best(row: Row, room: Entries, spare: Entries) -> None:
    work, kind = row.work, np.dtype(row.views["top_log_probs"].operand.dtype)
    entries = best_first(best(row, room, spare, row.option("top_k", 0).to(I64))[0], spare)
    distribution = Distribution.table(work).load(row.number, across=False)

    def store(rank: Value) -> None:
        entry = entries.load(rank)
        assert entry.index is not None
        row.list("top_ids", I64)[rank] = entry.index.to(I64)
        log_prob = _log_probs(work, distribution, entry.logit.broadcast(work.lanes)).lane(0)
        row.list("top_log_probs", kind)[rank] = log_prob.to(kind)

    loops.for_each(entries.count, store)


def exports(variant: Variant) -> dict[str, Any]:
    def run_tile(call: Int, index: Int, workspace: Int) -> None:
        work = Work(variant, read_logits, workspace)
        work.open_tile(call, index)
        entropy.find_entropies(work)
        for_rows(_finish, work)
        if work.has("top_ids"):
            with room_for_a_row(work) as (room, spare):
                loops.for_each(work.current.rows, lambda number: _list_best(Row.of(work, number), room, spare))

    return {"run_tile": run_tile}
