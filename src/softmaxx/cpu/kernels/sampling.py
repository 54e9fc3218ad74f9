"""Applies top-k, top-p and min-p to each row, then draws from what is left or writes it out."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from typing import Any

import numpy as np

from softmaxx.core.kernels import TOP_P_SLACK
from softmaxx.cpu.codegen import elements, loops, simd
from softmaxx.cpu.codegen.simd import F64, I64, Int, Value, maximum, minimum, where
from softmaxx.cpu.kernels import vmath
from softmaxx.cpu.kernels.candidates import Row, best, room_for_a_row
from softmaxx.cpu.kernels.exponentials import Sums, headroom
from softmaxx.cpu.kernels.logits import read_logits
from softmaxx.cpu.kernels.scaling import Scaling, distance
from softmaxx.cpu.kernels.selection import Array, Cut, Entries, Entry, cut_at
from softmaxx.cpu.kernels.sweeps import merge_lanes
from softmaxx.cpu.kernels.tiles import Spot, Work
from softmaxx.cpu.tiling.variants import Variant

BLOCK = 64  # entries to a step of the cumulative sum


def _tolerance(work: Work) -> float:
    return float(np.finfo(work.dtype).eps) / 3


def _weighed(row: Row, entries: Entries, weights: Array, top: Value, temperature: Value) -> tuple[Entries, Value]:
    """With their exponentials, and the sum of those."""
    work, lanes = row.work, row.work.lanes
    tempered = temperature.broadcast(lanes) if work.has("temperature") else None
    scaling = Scaling.around(top.broadcast(lanes), tempered, headroom(work))

    def weigh(position: Value) -> None:
        logits = entries.load(position * lanes, lanes).logit
        weights[position * lanes] = scaling.exp(distance(logits, scaling.offset, scaling.tempering), _tolerance(work))

    loops.for_each((entries.count + (lanes - 1)) // lanes, weigh)
    entries = dataclasses.replace(entries, weights=weights)
    return entries, entries.weight()


def _min_p_cut(row: Row, top: Value, temperature: Value) -> Cut:
    min_p = row.option("min_p", 0.0)
    log = vmath.log(maximum(min_p, 2.0**-1022), min_p.full(0), 2.0**-55)
    floor = (top.to(F64) * 0.5 + temperature * (log * 0.5)) * 2.0  # in halves, which do not overflow on the way
    floor = where(min_p > 0.0, minimum(floor, top.to(F64)), -math.inf)
    rounded, kind = floor.to(top.dtype), top.bits.dtype
    return Cut(rounded, where(rounded.to(F64) >= floor, row.length, -1).to(kind))


def _cumulative_weights(entries: Entries, sums: Array) -> Value:
    """Fills in the weight before each block, and returns the whole."""

    def add(total: Value, start: Value) -> Value:
        sums[start // BLOCK] = total
        return total + entries.weight(None, start, minimum(start + BLOCK, entries.count))

    return loops.fold(0, entries.count, BLOCK, simd.constant(0, F64), add)


def _position_at(entries: Entries, sums: Array, target: Value) -> Value:
    """Of the entry in which the cumulative weight passes a target below the whole. Its own weight is never 0."""

    def halve(bounds: Any) -> Any:
        middle = (bounds[0] + bounds[1]) >> 1
        is_past = sums[middle] > target
        return where(is_past, bounds[0], middle), where(is_past, middle, bounds[1])

    def step(state: Any) -> Any:
        position, left, chosen = state
        weight = entries.load(position).weight
        assert weight is not None
        return position + 1, left - weight.to(F64), where(weight > 0.0, position, chosen)

    blocks = simd.constant(0), (entries.count + (BLOCK - 1)) // BLOCK
    block = loops.repeat(blocks, lambda bounds: bounds[1] - bounds[0] > 1, halve)[0]
    start, stop = block * BLOCK, minimum((block + 1) * BLOCK, entries.count)
    return loops.repeat((start, target - sums[block], start), lambda now: (now[0] < stop) & (now[1] >= 0.0), step)[2]


def _log_sum(work: Work, entries: Entries) -> Value:
    def add(sums: Sums, entry: Entry, exists: Value) -> Sums:
        assert entry.weight is not None
        return sums.plus([entry.logit], [where(exists, entry.weight, 0.0)])

    return merge_lanes(entries.fold(Sums.empty(work), add), work.lanes).log_over_largest(_tolerance(work)).lane(0)


def _draw(row: Row, entries: Entries, sums: Array, top: Value, temperature: Value, is_faulty: Value) -> None:
    work, total = row.work, _cumulative_weights(entries, sums)
    log_sum = _log_sum(work, entries) if work.has("log_probs") else None

    def draw(number: Value) -> None:
        entry = entries.load(_position_at(entries, sums, row.list("uniforms", F64)[number] * total))
        assert entry.index is not None
        row.list("ids", I64)[number] = where(is_faulty, -1, entry.index.to(I64))
        if log_sum is not None:
            half = where(abs(top) > 1.0, 0.5, temperature.full(1.0))  # or a difference could overflow
            log_prob = distance(entry.logit.to(F64) * half, top.to(F64) * half, None) / temperature / half - log_sum
            kind = np.dtype(row.views["log_probs"].operand.dtype)
            row.list("log_probs", kind)[number] = where(is_faulty, math.nan, log_prob).to(kind)

    loops.for_each(row.option("draws", 1).to(I64), draw)


def _write(row: Row, cuts: list[Cut], top: Value, temperature: Value, is_faulty: Value) -> None:
    work, out = row.work, row.views["out"]
    largest = elements.largest(out.operand.dtype)
    overflows = (abs(top.to(F64)) > largest * temperature) & (abs(top) < math.inf)  # a shift keeps the distribution
    origin, dropped = where(overflows, top, 0.0).to(F64), where(is_faulty, math.nan, top.full(-math.inf))

    inverse = minimum(1.0 / temperature, 1e300)

    def write(_: None, column: Int, count: Int) -> None:
        entry = row.entry(column, count)
        is_kept = functools.reduce(operator.and_, (cut.admits(entry) for cut in cuts)) & ~is_faulty
        logits = entry.logit
        if work.has("temperature"):
            shifted = logits.to(F64) - origin
            logits = (shifted / temperature if work.dtype == F64 else shifted * inverse).to(work.dtype)
        out.store(row.spot(column, count), where(is_kept, logits, dropped))

    row.fold(None, write)


def _report(work: Work, fault: float) -> None:
    work.views(work.current)["fault"].store(Spot(0, 0, simd.constant(1), True), work.full(fault))


def _run_row(row: Row, room: Entries, spare: Entries) -> None:
    work, temperature, top_k = row.work, row.option("temperature", 1.0), row.option("top_k", 0.0)
    min_keep, length = row.option("min_keep", 1.0), row.length.to(F64)
    wanted = where(top_k >= 1.0, minimum(maximum(min_keep, top_k), length), length).to(I64)
    is_greedy = temperature == 0.0
    entries, cut, top = best(row, room, spare, where(is_greedy, 1, wanted))
    temperature = where(is_greedy, 1.0, temperature)
    assert room.weights is not None
    entries, total = _weighed(row, entries, room.weights, top, temperature)
    has_several_tops = total > 1.5 * 2.0 ** headroom(work)  # a +inf weighs 2**headroom, and any other entry 0
    has_no_limit = loops.only_if(top == math.inf, simd.as_value(False), lambda _: has_several_tops | row.has_nan())
    options = top_k + min_keep + row.option("top_p", 1.0) + row.option("min_p", 0.0)  # a bad one comes as NaN
    is_faulty = has_no_limit | ~(total > 0.0) | (options != options)
    with simd.when(is_faulty):
        _report(work, 1)

    cuts = []
    if work.has("top_p"):
        top_p = row.option("top_p", 1.0)
        goal = maximum(top_p * total * TOP_P_SLACK, 2.0**-1022)
        cuts.append(loops.only_if((top_p < 1.0) & ~is_faulty, cut, lambda _: cut_at(entries, spare, goal)))
    if work.has("min_p"):
        cuts.append(_min_p_cut(row, top, temperature))
    if cuts and work.has("min_keep"):
        fewest = maximum(minimum(min_keep, entries.count.to(F64)), 1.0)
        floor = cut_at(dataclasses.replace(entries, weights=None), spare, fewest)
        cuts = [each.or_looser(floor) for each in cuts]
    if work.has("out"):
        _write(row, [cut, *cuts], top, temperature, is_faulty)
    else:
        sums = Array(spare.logits.address, F64)  # the searches are done with that memory
        _draw(row, functools.reduce(Entries.within, cuts, entries), sums, top, temperature, is_faulty)


def exports(variant: Variant) -> dict[str, Any]:
    def prologue(call: Int, workspace: Int) -> None:
        work = Work(variant, read_logits, workspace)
        work.open_tile(call, simd.constant(0))
        _report(work, 0)

    def run_tile(call: Int, index: Int, workspace: Int) -> None:
        work = Work(variant, read_logits, workspace)
        work.open_tile(call, index)
        with room_for_a_row(work) as (room, spare):
            loops.for_each(work.current.rows, lambda number: _run_row(Row.of(work, number), room, spare))

    return {"prologue": prologue, "run_tile": run_tile}
