"""Sums and means of a loss over all rows. One thread adds them in a fixed order, whatever the thread count.

A loss kernel stores each row's loss in "losses", and the total goes to "loss".
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from softmaxx.core.kernels import CrossEntropy, Divergence
from softmaxx.cpu.compiler.control import Exports, Variable, for_range
from softmaxx.cpu.compiler.values import F64, Value, where
from softmaxx.cpu.math.sums import Total
from softmaxx.cpu.tiling.context import Context, Reader
from softmaxx.cpu.tiling.plans import ROWS
from softmaxx.cpu.tiling.variants import Variant

RowTerm: TypeAlias = Callable[[Context, Value], Value]


def _sum_over_rows(ctx: Context, term: RowTerm) -> Value:
    total = Variable(Total.zero(ctx.dtype, ctx.lanes))
    for first_tile in for_range(0, ctx.schedule.tasks, ctx.plan.tiles_per_slab):
        ctx.open_tile(first_tile)
        ctx.current.set(rows=ctx.size(ROWS))  # the whole slab
        for row in ctx.for_rows():
            total.value = total.value.plus(where(ctx.row_exists(row), term(ctx, row), 0.0))
    return total.value.sum_of_lanes()


def _is_mean(variant: Variant) -> bool:
    return isinstance(variant.kernel, CrossEntropy | Divergence) and variant.kernel.reduction == "mean"


def _averaged(ctx: Context, amount: Value) -> Value:
    if not _is_mean(ctx.variant):
        return amount
    weight = ctx.arguments.from_prologue.view(F64)
    return where(weight == 0.0, 0.0 * amount, amount / weight)


def sample_weights(ctx: Context, row: Value) -> Value:
    return ctx.per_row("sample_weight", row, 1.0)


def gradient_scale(ctx: Context, row: Value, weights: Value) -> Value:
    """What multiplies the gradient of a row's unweighted loss with respect to logits / temperature."""
    scale = _averaged(ctx, weights) * ctx.per_row("grad_scale", row, 1.0) / ctx.per_row("temperature", row, 1.0)
    return where(weights == 0.0, 0.0, scale)


def reduction_exports(variant: Variant, read: Reader, weights: RowTerm = sample_weights) -> Exports:
    """`weights` gives what each row adds to a mean's divisor."""

    def prologue(arguments: Value, workspace: Value) -> None:
        ctx = Context(variant, read, workspace, arguments)
        ctx.arguments.set(from_prologue=_sum_over_rows(ctx, weights).bits)

    def epilogue(arguments: Value, workspace: Value) -> None:
        ctx = Context(variant, read, workspace, arguments)
        ctx.store_scalar("loss", _averaged(ctx, _sum_over_rows(ctx, lambda ctx, row: ctx.per_row("losses", row, 0.0))))

    exports: Exports = {"prologue": prologue} if _is_mean(variant) else {}
    return exports | ({"epilogue": epilogue} if variant.has("loss") else {})
