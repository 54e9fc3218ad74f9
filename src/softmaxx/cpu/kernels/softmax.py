"""softmax, log_softmax and logsumexp, and the gradient of logsumexp, which is a scaled softmax."""

import math
from typing import Any

from softmaxx.core.kernels import Softmax
from softmaxx.cpu.codegen.simd import F64, Int, Value, where
from softmaxx.cpu.kernels import pipeline
from softmaxx.cpu.kernels.exponentials import WRITERS, Sums, example_scaling, takes_logs
from softmaxx.cpu.kernels.logits import read_logits
from softmaxx.cpu.kernels.scaling import Scaling
from softmaxx.cpu.kernels.statistics import sum_rows, total_of
from softmaxx.cpu.kernels.tiles import Table, Work
from softmaxx.cpu.kernels.writers import LogWriter, PartWriter, ProbabilityWriter, ScaledWriter
from softmaxx.cpu.tiling.variants import Variant


class Write(pipeline.WritePending):
    @staticmethod
    def table(work: Work) -> Table:
        blank, kernel = work.full(0), work.kernel(Softmax)
        if kernel.output == "logs":
            return work.table(WRITERS, LogWriter(blank, blank, example_scaling(work)))
        if kernel.is_chunk and kernel.output == "probabilities":
            return work.table(WRITERS, PartWriter(ProbabilityWriter.example(work), blank))
        return work.table(
            WRITERS, (ScaledWriter if kernel.output == "logsumexp_grad" else ProbabilityWriter).example(work)
        )


class Sum(pipeline.SumAndWrite):
    writing = Write


def _store_logsumexp(work: Work, row: Int, top: Value, log_sum: Value) -> None:
    result = top.to(F64) / work.per_row("temperature", row, 1.0) + log_sum
    work.store_per_row("logsumexp", row, result)
    if work.has("sign"):
        work.store_per_row("sign", row, where(result != result, result, (top > -math.inf).to(F64)))


def _accept(work: Work, row: Int, sums: Sums, scaling: Scaling) -> None:
    """Turn sums into what the write needs."""
    total, kernel = total_of(work, sums, scaling), work.kernel(Softmax)
    if takes_logs(work):
        assert sums.top is not None
        top, log_sum = sums.top, sums.log_over_largest(work.tolerance())
        if work.has("logsumexp"):
            _store_logsumexp(work, row, top, log_sum)
        if kernel.output == "summary":
            work.store_per_row("top", row, top)
            work.store_per_row("rest", row, sums.rest_over_largest())
    if kernel.output == "logs":
        log_sum = where(total != total, math.nan, (log_sum - work.per_row("chunk_weight", row, 0.0)).to(work.dtype))
        Write.table(work).store(row, LogWriter(where(top == -math.inf, 0.0, top), log_sum, scaling))
    elif kernel.is_chunk and kernel.output == "probabilities":
        share = work.per_row("chunk_weight", row, 1.0).to(work.dtype)
        Write.table(work).store(row, PartWriter(ProbabilityWriter.of(work, total, scaling), share))
    elif kernel.output == "logsumexp_grad":
        scale = work.per_row("grad_scale", row, 1.0) / work.per_row("temperature", row, 1.0)
        Write.table(work).store(row, ScaledWriter.of(work, total, scaling, scale))
    elif kernel.output == "probabilities":
        Write.table(work).store(row, ProbabilityWriter.of(work, total, scaling))


def exports(variant: Variant) -> dict[str, Any]:
    return pipeline.exports(variant, read_logits, Write, lambda work: sum_rows(work, Sum, _accept))
