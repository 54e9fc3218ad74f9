"""Applies top-k, top-p and min-p to each row, then draws from what is left or writes it out."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator

import numpy as np

from softmaxx.core.kernels import TOP_P_SLACK
from softmaxx.cpu.compiler import dtypes
from softmaxx.cpu.compiler.control import Exports, Variable, choose, for_range, for_vectors, loop, when
from softmaxx.cpu.compiler.values import F64, I64, Value, as_value, constant, maximum, minimum, where
from softmaxx.cpu.kernels.decoding.candidates import Row, for_rows_with_lists, top_entries
from softmaxx.cpu.kernels.decoding.selection import Cutoff, DenseArray, Entries, find_cutoff
from softmaxx.cpu.kernels.softmax.exponentials import Sums, headroom
from softmaxx.cpu.kernels.softmax.logits import read_logits
from softmaxx.cpu.kernels.softmax.scaling import Scaling, distance
from softmaxx.cpu.math.functions import log
from softmaxx.cpu.tiling.context import Context, tile_function
from softmaxx.cpu.tiling.sweeps import merge_lanes
from softmaxx.cpu.tiling.variants import Variant

_BLOCK = 64  # entries to a step of the cumulative sum


def _tolerance(ctx: Context) -> float:
    return float(np.finfo(ctx.dtype).eps) / 3


def _with_weights(
    row: Row, entries: Entries, weights: DenseArray, top: Value, temperature: Value
) -> tuple[Entries, Value]:
    """With their exponentials, and the sum of those."""
    ctx, lanes = row.ctx, row.ctx.lanes
    tempered = temperature.broadcast(lanes) if ctx.has("temperature") else None
    scaling = Scaling.around(top.broadcast(lanes), tempered, headroom(ctx))
    for position in for_range(0, entries.count, lanes):
        distances = distance(entries.load(position, lanes).logit, scaling.offset, scaling.inverse_temperature)
        weights[position] = scaling.exp(distances, _tolerance(ctx))
    entries = dataclasses.replace(entries, weights=weights)
    return entries, entries.weight()


def _min_p_cutoff(row: Row, top: Value, temperature: Value) -> Cutoff:
    min_p = row.option("min_p", 0.0)
    log_p = log(maximum(min_p, 2.0**-1022), min_p.full(0), 2.0**-55)
    floor = (top.to(F64) * 0.5 + temperature * (log_p * 0.5)) * 2.0  # in halves, which do not overflow on the way
    floor = where(min_p > 0.0, minimum(floor, top.to(F64)), -math.inf)
    rounded, kind = floor.to(top.dtype), top.bits.dtype
    return Cutoff(rounded, where(rounded.to(F64) >= floor, row.length, -1).to(kind))


def _cumulative_weights(entries: Entries, sums: DenseArray) -> Value:
    """Fills in the weight before each block, and returns the whole."""
    total = Variable(constant(0, F64))
    for start in for_range(0, entries.count, _BLOCK):
        sums[start // _BLOCK] = total.value
        total.value += entries.weight(start, minimum(start + _BLOCK, entries.count))
    return total.value


def _position_at(entries: Entries, sums: DenseArray, target: Value) -> Value:
    """Of the entry in which the cumulative weight passes a target below the whole. Its own weight is never 0."""
    low, high = Variable(constant(0)), Variable((entries.count + (_BLOCK - 1)) // _BLOCK)
    with loop() as break_if:
        break_if(high.value - low.value <= 1)
        middle = (low.value + high.value) >> 1
        is_past = sums[middle] > target
        low.value, high.value = where(is_past, low.value, middle), where(is_past, middle, high.value)

    assert entries.weights is not None
    start, stop = low.value * _BLOCK, minimum((low.value + 1) * _BLOCK, entries.count)
    position, chosen, left = Variable(start), Variable(start), Variable(target - sums[low.value])
    with loop() as break_if:
        break_if((position.value >= stop) | ~(left.value >= 0.0))
        weight = entries.weights[position.value]
        chosen.value = where(weight > 0.0, position.value, chosen.value)
        left.value -= weight.to(F64)
        position.value += 1
    return chosen.value


def _log_sum(ctx: Context, entries: Entries) -> Value:
    sums = Variable(Sums.empty(ctx))
    for entry, exists in entries.for_vectors():
        assert entry.weight is not None
        sums.value = sums.value.plus([entry.logit], [where(exists, entry.weight, 0.0)])
    return merge_lanes(sums.value).log_over_largest(_tolerance(ctx)).lane(0)


def _draw(row: Row, entries: Entries, sums: DenseArray, top: Value, temperature: Value, is_faulty: Value) -> None:
    total, ids = _cumulative_weights(entries, sums), row.array("ids")
    log_sum = _log_sum(row.ctx, entries) if row.ctx.has("log_probs") else None
    for draw in for_range(0, row.option("draws", 1).to(I64)):
        entry = entries.load(_position_at(entries, sums, row.array("uniforms")[draw].to(F64) * total))
        assert entry.index is not None
        ids[draw] = where(is_faulty, -1, entry.index.to(ids.dtype))
        if log_sum is not None:
            half = where(abs(top) > 1.0, 0.5, temperature.full(1.0))  # or a difference could overflow
            log_prob = distance(entry.logit.to(F64) * half, top.to(F64) * half, None) / temperature / half - log_sum
            log_probs = row.array("log_probs")
            log_probs[draw] = where(is_faulty, math.nan, log_prob).to(log_probs.dtype)


def _write(row: Row, cutoffs: list[Cutoff], top: Value, temperature: Value, is_faulty: Value) -> None:
    ctx, out = row.ctx, row.views["out"]
    largest = dtypes.largest(out.operand.dtype)
    overflows = (abs(top.to(F64)) > largest * temperature) & (abs(top) < math.inf)  # a shift keeps the distribution
    origin, dropped = where(overflows, top, 0.0).to(F64), where(is_faulty, math.nan, top.full(-math.inf))
    cutoffs = [Cutoff(where(is_faulty, math.nan, each.logit), each.index) for each in cutoffs]  # NaN admits nothing
    inverse = minimum(1.0 / temperature, 1e300)
    for column, count in for_vectors(0, row.length, ctx.lanes):
        entry = row.entry(column, count)
        is_kept = functools.reduce(operator.and_, (cutoff.admits(entry) for cutoff in cutoffs))
        logits = entry.logit
        if ctx.has("temperature"):
            shifted = logits.to(F64) - origin
            logits = (shifted / temperature if ctx.dtype == F64 else shifted * inverse).to(ctx.dtype)
        out.store(row.position(column, count), where(is_kept, logits, dropped))


def _run_row(row: Row, room: Entries, spare: Entries) -> None:
    ctx, temperature, top_k = row.ctx, row.option("temperature", 1.0), row.option("top_k", 0.0)
    min_keep, length = row.option("min_keep", 1.0), row.length.to(F64)
    wanted = where(top_k >= 1.0, minimum(maximum(min_keep, top_k), length), length).to(I64)
    is_greedy = temperature == 0.0
    entries, cutoff, top = top_entries(row, room, spare, where(is_greedy, 1, wanted))
    temperature = where(is_greedy, 1.0, temperature)
    assert room.weights is not None
    entries, total = _with_weights(row, entries, room.weights, top, temperature)
    has_several_tops = total > 1.5 * 2.0 ** headroom(ctx)  # a +inf weighs 2**headroom, and any other entry 0
    has_no_limit = choose(top != math.inf, lambda: as_value(False), lambda: has_several_tops | row.has_nan())
    options = top_k + min_keep + row.option("top_p", 1.0) + row.option("min_p", 0.0)  # a bad one comes as NaN
    is_faulty = has_no_limit | ~(total > 0.0) | (options != options)
    with when(is_faulty):
        ctx.store_scalar("fault", constant(1, ctx.dtype))

    cutoffs = []
    if ctx.has("top_p"):
        top_p = row.option("top_p", 1.0)
        goal = maximum(top_p * total * TOP_P_SLACK, 2.0**-1022)
        cutoffs.append(choose((top_p < 1.0) & ~is_faulty, lambda: find_cutoff(entries, spare, goal), lambda: cutoff))
    if ctx.has("min_p"):
        cutoffs.append(_min_p_cutoff(row, top, temperature))
    if cutoffs and ctx.has("min_keep"):
        fewest = maximum(minimum(min_keep, entries.count.to(F64)), 1.0)
        floor = find_cutoff(dataclasses.replace(entries, weights=None), spare, fewest)
        cutoffs = [each.or_looser(floor) for each in cutoffs]
    if ctx.has("out"):
        _write(row, [cutoff, *cutoffs], top, temperature, is_faulty)
    else:
        sums = DenseArray(spare.logits.address, F64)  # the searches are done with that memory
        _draw(row, functools.reduce(Entries.within, cutoffs, entries), sums, top, temperature, is_faulty)


def _run(ctx: Context) -> None:
    for row, room, spare in for_rows_with_lists(ctx):
        _run_row(row, room, spare)


def exports(variant: Variant) -> Exports:
    def prologue(arguments: Value, workspace: Value) -> None:
        ctx = Context(variant, read_logits, workspace, arguments)
        ctx.store_scalar("fault", constant(0, ctx.dtype))

    return {"prologue": prologue, "run_task": tile_function(variant, read_logits, _run)}
