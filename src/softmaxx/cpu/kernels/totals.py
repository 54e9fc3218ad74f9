"""Sums and means of a loss over all rows. One thread adds them in a fixed order, so the thread count has no say.

A loss kernel stores each row's loss in "losses", and the total goes to "loss".
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from softmaxx.core.kernels import CrossEntropy, Divergence
from softmaxx.cpu.codegen import loops, memory, simd
from softmaxx.cpu.codegen.simd import F64, Int, Value, where
from softmaxx.cpu.kernels.sweeps import sum_of
from softmaxx.cpu.kernels.tiles import Spot, Work
from softmaxx.cpu.kernels.vmath import Total
from softmaxx.cpu.tiling.variants import Variant

RowTerm = Callable[[Work, Int], Value]


def _sum_over_rows(term: RowTerm, work: Work, call: Int) -> Value:
    def add_rows(total: Total, row: Int) -> Total:
        exists = memory.first_lanes(work.rows_from(row).count, work.lanes)
        return total.plus(where(exists, term(work, row), 0.0))

    def add_slab(total: Total, first_tile: Int) -> Total:
        work.open_tile(call, first_tile)
        work.current.set(rows=work.dimension(0).size)
        return loops.fold(0, work.current.rows, work.lanes, total, add_rows)

    work.open_tile(call, simd.constant(0))
    zero = Total.zero(work.dtype, work.lanes)
    return sum_of(loops.fold(0, work.plan.tiles, work.plan.tiles_per_slab, zero, add_slab))


def _is_mean(variant: Variant) -> bool:
    return isinstance(variant.kernel, CrossEntropy | Divergence) and variant.kernel.reduction == "mean"


def _averaged(work: Work, amount: Value) -> Value:
    if not _is_mean(work.variant):
        return amount
    weight = work.call.shared.view(F64)
    return where(weight == 0.0, 0.0 * amount, amount / weight)


def sample_weights(work: Work, row: Int) -> Value:
    return work.per_row("sample_weight", row, 1.0)


def gradient_scale(work: Work, row: Int, weights: Value) -> Value:
    """What multiplies the gradient of a row's unweighted loss with respect to logits / temperature."""
    scale = _averaged(work, weights) * work.per_row("grad_scale", row, 1.0) / work.per_row("temperature", row, 1.0)
    return where(weights == 0.0, 0.0, scale)


def _losses(work: Work, row: Int) -> Value:
    return work.per_row("losses", row, 0.0)


def exports(variant: Variant, read: Any, weights: RowTerm = sample_weights) -> dict[str, Any]:
    """`weights` gives what each row adds to a mean's divisor."""

    def prologue(call: Int, workspace: Int) -> None:
        work = Work(variant, read, workspace)
        weight = _sum_over_rows(weights, work, call)
        work.call.set(shared=weight.bits)

    def epilogue(call: Int, workspace: Int) -> None:
        work = Work(variant, read, workspace)
        loss = _averaged(work, _sum_over_rows(_losses, work, call))
        work.views(work.current)["loss"].store(Spot(0, 0, simd.constant(1), True), loss.broadcast(work.lanes))

    exported: dict[str, Any] = {"prologue": prologue} if _is_mean(variant) else {}
    return exported | ({"epilogue": epilogue} if any(each.name == "loss" for each in variant.operands) else {})
