"""The gradient of all of token_stats' results at once.

Every entry gets p * (level + slope * (gap - mean gap)). The target and the top k are then written again.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator

from softmaxx.cpu.compiler.control import Exports, Variable, for_range, when
from softmaxx.cpu.compiler.values import F64, I64, Value, as_value, constant, where
from softmaxx.cpu.kernels.losses.distributions import Distribution, find_distributions
from softmaxx.cpu.kernels.losses.entropy import find_mean_gaps
from softmaxx.cpu.kernels.losses.targets import Labels
from softmaxx.cpu.kernels.softmax.exponentials import WRITERS
from softmaxx.cpu.kernels.softmax.logits import read_logits
from softmaxx.cpu.kernels.softmax.writers import saturated
from softmaxx.cpu.math.functions import multiply_no_nan
from softmaxx.cpu.tiling.context import Context, Table, tile_function
from softmaxx.cpu.tiling.packing import pack
from softmaxx.cpu.tiling.pieces import Piece, Run
from softmaxx.cpu.tiling.plans import COLUMNS
from softmaxx.cpu.tiling.sweeps import write_rows
from softmaxx.cpu.tiling.variants import Variant
from softmaxx.cpu.tiling.views import Position


@dataclasses.dataclass(frozen=True)
class _Factors:
    """All but the mean gap are over the temperature."""

    level: Value  # the logsumexp's upstream gradient, less the sum of the log-probabilities'
    slope: Value  # the entropy's
    mean_gap: Value
    exact_level: Value  # in float64

    @staticmethod
    def table(ctx: Context) -> Table[_Factors]:
        return ctx.table(WRITERS, _Factors(ctx.full(0), ctx.full(0), ctx.full(0), ctx.full(0).to(F64)))

    def of_entropy(self, p: Value, gap: Value) -> Value:
        return multiply_no_nan(self.slope, multiply_no_nan(p, gap - self.mean_gap))


def _for_listed(ctx: Context, row: Value) -> Iterator[tuple[Position, Value, Value, Value]]:
    """The target and then each top entry: its place, logit and upstream gradient, and its gradient as the target."""
    views, rows, zero = ctx.views(), ctx.rows_from(row), ctx.full(0).to(F64)
    target, of_target = constant(-1, I64, ctx.lanes), zero

    def listed(at: Position, upstream: Value) -> tuple[Position, Value, Value]:
        (logits,) = read_logits(views, at, ctx.dtype)
        return at, logits, where(logits == -math.inf, 0.0, upstream / ctx.per_row("temperature", row, 1.0))

    if ctx.has("target"):
        labels = Labels.of(ctx, row)
        upstream = where(labels.is_ignored, 0.0, where(labels.is_bad, math.nan, ctx.per_row("of_log_prob", row, 0.0)))
        at, logits, of_target = listed(labels.position, upstream)
        yield at, logits, of_target, zero
        target = as_value(at.column)
    for rank in for_range(0, ctx.per_row("top_k", row, 0.0).lane(0).to(I64)) if ctx.has("top_ids") else ():
        place = dataclasses.replace(rows, column=rank)
        ids = where(ctx.row_exists(row), views["top_ids"].load(place).to(I64), 0)
        ids = where((ids >= 0) & (ids < ctx.size(COLUMNS)), ids, 0)  # the caller may have changed them since
        upstream = views["of_top_log_probs"].load(place).to(F64)
        yield *listed(dataclasses.replace(rows, column=ids), upstream), where(ids == target, of_target, 0.0)


def _gradients(piece: Piece, row: Value) -> Callable[[Run], list[Value]]:
    distribution = piece.per_row(Distribution.table(piece.ctx), row)
    factors = piece.per_row(_Factors.table(piece.ctx), row)

    def results(run: Run) -> list[Value]:
        logits = piece.logits(run)
        found = distribution.probabilities(piece.ctx, logits, piece.is_extreme)
        pairs = zip(found, distribution.gaps(logits, piece.is_extreme), strict=True)
        return [multiply_no_nan(factors.level, p) + factors.of_entropy(p, gap) for p, gap in pairs]

    return results


def _write_listed(ctx: Context, row: Value) -> None:
    distribution, factors = Distribution.table(ctx).load(row), _Factors.table(ctx).load(row)
    for at, logits, upstream, as_target in _for_listed(ctx, row):
        (p,), (gap,) = (
            distribution.probabilities(ctx, [logits], ctx.is_extreme),
            distribution.gaps([logits], ctx.is_extreme),
        )
        own, wide = upstream + as_target, p.to(F64)
        others = where(wide > 0.5, distribution.rest / distribution.total, 1.0 - wide)  # 1 - p would cancel
        gradient = wide * (factors.exact_level + own) + own * others + factors.of_entropy(p, gap).to(F64)
        ctx.views()["out"].store_where(at, gradient, ctx.row_exists(row) & (own != 0.0))


def _run(ctx: Context) -> None:
    pack(ctx)
    find_distributions(ctx)
    table, has_entropy = _Factors.table(ctx), Variable(as_value(False))
    for row in ctx.for_rows():
        temperature = ctx.per_row("temperature", row, 1.0)
        level, slope = (
            Variable(ctx.per_row("of_logsumexp", row, 0.0) / temperature),
            ctx.per_row("of_entropy", row, 0.0),
        )
        for _, _, upstream, _ in _for_listed(ctx, row):
            level.value -= upstream
        table.store(
            row, _Factors(saturated(ctx, level.value), saturated(ctx, slope / temperature), ctx.full(0), level.value)
        )
        has_entropy.value |= ~ctx.holds_for_rows(slope == 0.0, row)
    with when(has_entropy.value):
        mean_gaps = find_mean_gaps(ctx)
        for row in ctx.for_rows():
            table.store(row, dataclasses.replace(table.load(row), mean_gap=mean_gaps(row).to(ctx.dtype)))
    write_rows(ctx, _gradients)
    for row in ctx.for_rows():
        _write_listed(ctx, row)


def exports(variant: Variant) -> Exports:
    return {"run_task": tile_function(variant, read_logits, _run)}
