"""softmax, log_softmax and logsumexp, and the gradient of logsumexp, which is a scaled softmax."""

import math

from softmaxx.core.kernels import Softmax
from softmaxx.cpu.compiler.control import Exports
from softmaxx.cpu.compiler.values import F64, Value, where
from softmaxx.cpu.kernels.softmax.exponentials import WRITERS, Sums, example_scaling, takes_logs
from softmaxx.cpu.kernels.softmax.logits import read_logits
from softmaxx.cpu.kernels.softmax.pipeline import pipelined
from softmaxx.cpu.kernels.softmax.scaling import Scaling
from softmaxx.cpu.kernels.softmax.statistics import sum_rows, total_of
from softmaxx.cpu.kernels.softmax.writers import ChunkWriter, LogWriter, ProbabilityWriter, RowWriter, ScaledWriter
from softmaxx.cpu.tiling.context import Context, Table
from softmaxx.cpu.tiling.variants import Variant


def _writers(ctx: Context) -> Table[RowWriter]:
    blank, kernel = ctx.full(0), ctx.kernel(Softmax)
    if kernel.output == "logs":
        return ctx.table(WRITERS, LogWriter(blank, blank, example_scaling(ctx)))
    if kernel.output == "logsumexp_grad":
        return ctx.table(WRITERS, ScaledWriter.example(ctx))
    alone = ProbabilityWriter.example(ctx)
    return ctx.table(WRITERS, ChunkWriter(alone, blank) if kernel.is_chunk else alone)


def _store_logsumexp(ctx: Context, row: Value, top: Value, log_sum: Value) -> None:
    result = top.to(F64) / ctx.per_row("temperature", row, 1.0) + log_sum
    ctx.store_per_row("logsumexp", row, result)
    if ctx.has("sign"):
        ctx.store_per_row("sign", row, where(result != result, result, (top > -math.inf).to(F64)))


def _accept(ctx: Context, row: Value, sums: Sums, scaling: Scaling) -> None:
    """Turn sums into what the write needs."""
    total, kernel = total_of(ctx, sums, scaling), ctx.kernel(Softmax)
    if takes_logs(ctx):
        assert sums.top is not None
        top, log_sum = sums.top, sums.log_over_largest(ctx.tolerance())
        if ctx.has("logsumexp"):
            _store_logsumexp(ctx, row, top, log_sum)
        if kernel.output == "summary":
            ctx.store_per_row("top", row, top)
            ctx.store_per_row("rest", row, sums.rest_over_largest())
    if kernel.output == "logs":
        log_sum = where(total != total, math.nan, (log_sum - ctx.per_row("chunk_weight", row, 0.0)).to(ctx.dtype))
        _writers(ctx).store(row, LogWriter(where(top == -math.inf, 0.0, top), log_sum, scaling))
    elif kernel.output == "logsumexp_grad":
        scale = ctx.per_row("grad_scale", row, 1.0) / ctx.per_row("temperature", row, 1.0)
        _writers(ctx).store(row, ScaledWriter.of(ctx, total, scaling, scale))
    elif kernel.output == "probabilities":
        alone, weight = ProbabilityWriter.of(ctx, total, scaling), ctx.per_row("chunk_weight", row, 1.0).to(ctx.dtype)
        _writers(ctx).store(row, ChunkWriter(alone, weight) if kernel.is_chunk else alone)


def exports(variant: Variant) -> Exports:
    return pipelined(variant, read_logits, _writers, lambda ctx, writer: sum_rows(ctx, _accept, writer))
