"""Applies top-k, top-p and min-p to each row, then draws from what is left or writes it out."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from softmaxx.core import splitmix
from softmaxx.core.kernels import NOISE_SPAN, TOP_P_SLACK, Sampling
from softmaxx.cpu.compiler import dtypes
from softmaxx.cpu.compiler.control import Exports, Variable, choose, for_range, for_vectors, loop, when
from softmaxx.cpu.compiler.values import F64, I64, Value, as_value, constant, maximum, minimum, where
from softmaxx.cpu.kernels.decoding.candidates import Row, for_rows_with_lists, top_entries
from softmaxx.cpu.kernels.decoding.min_p import exports_with_fault, min_p_floor
from softmaxx.cpu.kernels.decoding.selection import Cutoff, DenseArray, Entries, Entry, best_first, find_cutoff
from softmaxx.cpu.kernels.softmax.exponentials import Sums, headroom
from softmaxx.cpu.kernels.softmax.scaling import Scaling, distance
from softmaxx.cpu.math.functions import gumbel
from softmaxx.cpu.tiling.context import Context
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


def _over_temperature(logits: Value, top: Value, temperature: Value) -> Value:
    """(logits - top) / temperature, in float64."""
    half = where(abs(top) > 1.0, 0.5, temperature.full(1.0))  # or a difference could overflow
    return distance(logits.to(F64) * half, top.to(F64) * half, None) / temperature / half


def _with_replacement(row: Row, entries: Entries, spare: Entries) -> Callable[[Value], Entry]:
    """Returns a function that gives the entry of a draw."""
    sums = DenseArray(spare.logits.address, F64)  # the searches are done with that memory
    total = _cumulative_weights(entries, sums)
    return lambda draw: entries.load(_position_at(entries, sums, row.array("uniforms")[draw].to(F64) * total))


def _without_replacement(
    row: Row, entries: Entries, spare: Entries, top: Value, temperature: Value
) -> tuple[Callable[[Value], Entry], Value]:
    """The same, and whether there are enough entries. Adding Gumbel noise ranks them in the order of such draws."""
    lanes, seed, draws = row.ctx.lanes, row.array("uniforms")[0].to(F64), row.option("draws", 1)
    for position in for_range(0, entries.count, lanes):
        entry = entries.load(position, lanes)
        assert entry.index is not None
        noise = gumbel(splitmix.uniforms(seed, entry.index.to(I64), I64, F64), _tolerance(row.ctx))
        gaps = maximum(_over_temperature(entry.logit, top, temperature), -1e300)
        keys = gaps + noise * maximum(gaps * (-1 / NOISE_SPAN), 1.0)
        is_possible = (entry.logit > -math.inf) & ((entry.logit == top) | (top < math.inf))
        # The logit moves into the place of the weight, so that it follows its entry through the sort.
        entries.store(position, Entry(where(is_possible, keys, -math.inf), entry.index, entry.logit))
    unweighted = dataclasses.replace(entries, weights=None)
    has_enough = unweighted.weight(above=top.full(-math.inf)) >= draws
    best = best_first(entries.within(find_cutoff(unweighted, spare, draws)), spare)

    def drawn(draw: Value) -> Entry:
        entry = best.load(where(has_enough, draw, 0))
        assert entry.weight is not None
        return Entry(entry.weight, entry.index, None)

    return drawn, has_enough


def _draw(row: Row, entries: Entries, spare: Entries, top: Value, temperature: Value, is_faulty: Value) -> Value:
    """Returns whether the row is faulty."""
    ids, log_sum = row.array("ids"), _log_sum(row.ctx, entries) if row.ctx.has("log_probs") else None
    if row.ctx.kernel(Sampling).replace:
        drawn = _with_replacement(row, entries, spare)
    else:
        drawn, has_enough = _without_replacement(row, entries, spare, top, temperature)
        is_faulty |= ~has_enough
    for draw in for_range(0, row.option("draws", 1).to(I64)):
        entry = drawn(draw)
        assert entry.index is not None
        ids[draw] = where(is_faulty, -1, entry.index.to(ids.dtype))
        if log_sum is not None:
            log_prob, log_probs = _over_temperature(entry.logit, top, temperature) - log_sum, row.array("log_probs")
            log_probs[draw] = where(is_faulty, math.nan, log_prob).to(log_probs.dtype)
    return is_faulty


def _score(row: Row, entries: Entries, top: Value, temperature: Value, is_faulty: Value) -> None:
    """The log-probability of the row's target."""
    target, found = row.option("target", 0), Variable(row.ctx.full(-math.inf))
    for entry, exists in entries.for_vectors():
        assert entry.index is not None
        found.value = where(exists & (entry.index == target.to(entry.index.dtype)), entry.logit, found.value)
    log_prob = _over_temperature(found.value.reduce(maximum), top, temperature) - _log_sum(row.ctx, entries)
    log_probs = row.array("log_probs")
    log_probs[0] = where(is_faulty, math.nan, log_prob).to(log_probs.dtype)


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
    temperature = where(is_greedy, 1.0, temperature)
    floor_below = functools.partial(min_p_floor, row.option("min_p", 0.0), temperature)
    skips_tail = ctx.has("min_p") and not (ctx.has("top_p") or ctx.has("min_keep"))  # those two look below the floor
    entries, cutoff, top = top_entries(
        row, room, spare, where(is_greedy, 1, wanted), floor_below if skips_tail else None
    )
    assert room.weights is not None
    entries, total = _with_weights(row, entries, room.weights, top, temperature)
    has_several_tops = total > 1.5 * 2.0 ** headroom(ctx)  # a +inf weighs 2**headroom, and any other entry 0
    has_no_limit = choose(top != math.inf, lambda: as_value(False), lambda: has_several_tops | row.has_nan())
    options = top_k + min_keep + row.option("top_p", 1.0) + row.option("min_p", 0.0)  # a bad one comes as NaN
    is_faulty = has_no_limit | ~(total > 0.0) | (options != options)
    is_faulty |= row.penalties.is_faulty if row.penalties else False

    cutoffs = []
    if ctx.has("top_p"):
        top_p = row.option("top_p", 1.0)
        goal = maximum(top_p * total * TOP_P_SLACK, 2.0**-1022)
        cutoffs.append(choose((top_p < 1.0) & ~is_faulty, lambda: find_cutoff(entries, spare, goal), lambda: cutoff))
    if ctx.has("min_p"):
        cutoffs.append(Cutoff(floor_below(top), row.length.to(top.bits.dtype)))
    if cutoffs and ctx.has("min_keep"):
        fewest = maximum(minimum(min_keep, entries.count.to(F64)), 1.0)
        floor = find_cutoff(dataclasses.replace(entries, weights=None), spare, fewest)
        cutoffs = [each.or_looser(floor) for each in cutoffs]
    if ctx.has("out"):
        _write(row, [cutoff, *cutoffs], top, temperature, is_faulty)
    elif ctx.has("target"):
        _score(row, functools.reduce(Entries.within, cutoffs, entries), top, temperature, is_faulty)
    else:
        is_faulty = _draw(row, functools.reduce(Entries.within, cutoffs, entries), spare, top, temperature, is_faulty)
    with when(is_faulty):
        ctx.store_scalar("fault", constant(1, ctx.dtype))


def _run(ctx: Context) -> None:
    for row, room, spare in for_rows_with_lists(ctx):
        _run_row(row, room, spare)


def exports(variant: Variant) -> Exports:
    return exports_with_fault(variant, _run)
