"""softmax, log_softmax and logsumexp, and the gradient of logsumexp, which is a scaled softmax."""

import math
from typing import Any

from softmaxx.cpu.codegen.simd import F64, Int, Value, where
from softmaxx.cpu.kernels import pipeline, totals
from softmaxx.cpu.kernels.exponentials import WRITERS, Sums, example_scaling, takes_logs
from softmaxx.cpu.kernels.logits import read_logits
from softmaxx.cpu.kernels.scaling import Scaling
from softmaxx.cpu.kernels.statistics import sum_rows, total_of
from softmaxx.cpu.kernels.tiles import Table, Work
from softmaxx.cpu.kernels.writers import LogWriter, PartWriter, ProbabilityWriter, ScaledWriter
from softmaxx.cpu.records import Variant


class Write(pipeline.WritePending):
    @staticmethod
    def table(work: Work) -> Table:
        blank = work.full(0)
        if work.variant.options == "log":
            return work.table(WRITERS, LogWriter(blank, blank, example_scaling(work)))
        if work.has("share"):
            return work.table(WRITERS, PartWriter(ProbabilityWriter.example(work), blank))
        return work.table(WRITERS, (ScaledWriter if work.has("grad_scale") else ProbabilityWriter).example(work))


class Sum(pipeline.SumAndWrite):
    writing = Write


def _store_logsumexp(work: Work, row: Int, top: Value, log_sum: Value) -> None:
    result = top.to(F64) / work.per_row("temperature", row, 1.0) + log_sum
    work.store_per_row("logsumexp", row, result)
    if work.has("sign"):
        work.store_per_row("sign", row, where(result != result, result, (top > -math.inf).to(F64)))


def _accept(work: Work, row: Int, sums: Sums, scaling: Scaling) -> None:
    """Turn sums into what the write needs."""
    total = total_of(work, sums, scaling)
    if takes_logs(work):
        assert sums.top is not None
        top, log_sum = sums.top, sums.log_over_largest(work.tolerance())
        if work.has("logsumexp"):
            _store_logsumexp(work, row, top, log_sum)
        if work.has("top"):  # for a part of a row: see ops/parts.py
            work.store_per_row("top", row, top)
            work.store_per_row("rest", row, sums.rest_over_largest())
    if work.variant.options == "log":
        log_sum = where(total != total, math.nan, (log_sum - work.per_row("share", row, 0.0)).to(work.dtype))
        Write.table(work).store(row, LogWriter(where(top == -math.inf, 0.0, top), log_sum, scaling))
    elif work.has("share"):
        share = work.per_row("share", row, 1.0).to(work.dtype)
        Write.table(work).store(row, PartWriter(ProbabilityWriter.of(work, total, scaling), share))
    elif work.has("grad_scale"):
        scale = totals.gradient_scale(work, row, total.full(1))
        Write.table(work).store(row, ScaledWriter.of(work, total, scaling, scale))
    elif work.has("out"):
        Write.table(work).store(row, ProbabilityWriter.of(work, total, scaling))


def exports(variant: Variant) -> dict[str, Any]:
    return pipeline.exports(variant, read_logits, Write, lambda work: sum_rows(work, Sum, _accept))
