"""Reads and updates chosen rows of a large matrix. They are rarely cached, so each is fetched well before its use."""

import collections
import math
from typing import Any

from softmaxx.cpu.codegen import loops, simd
from softmaxx.cpu.codegen.memory import load, store
from softmaxx.cpu.codegen.simd import F64, I64, Int, Value, fma, maximum, minimum
from softmaxx.cpu.kernels import shares
from softmaxx.cpu.kernels.shares import Share
from softmaxx.cpu.kernels.tiles import Spot
from softmaxx.cpu.records import HEADER_BYTES, WORD, MatrixVariant

Operands = collections.namedtuple("Operands", f"{shares.ROW_OPERANDS} ids scales factor")  # type: ignore[misc]
AHEAD = 12  # rows on their way from memory
LISTED = 2048  # entries
_ENTRY_BYTES = 3 * WORD


def _row(share: Share, vector: Int, pick: Int) -> Int:
    return load(share.operands.ids + WORD * (pick * share.operands.count + vector))


def _scale_address(share: Share, vector: Int, pick: Int) -> Int:
    return share.operands.scales + (pick * share.operands.count + vector) * share.dtype.itemsize


def _dots(share: Share) -> None:
    given, (start, stop) = share.operands, share.span(share.operands.count)
    ahead = 1 + simd.constant(AHEAD) // maximum(1, given.picks)

    def score(vector: Int, pick: Int) -> None:
        row, coming = _row(share, vector, pick), _row(share, minimum(vector + ahead, stop - 1), pick)
        with simd.when(coming >= 0):
            share.prefetch_row(coming)
        product = simd.choose(row >= 0, lambda: share.dot(row, vector), lambda: simd.constant(-math.inf, share.dtype))
        store(_scale_address(share, vector, pick), product)

    loops.fold(start, stop, 1, None, lambda _, vector: loops.for_each(given.picks, lambda pick: score(vector, pick)))


def _mixtures(share: Share) -> None:
    """These rows were scored a moment ago, so they need no prefetching."""

    def mix(vector: Int, spots: list[Spot]) -> None:
        def add(totals: tuple[Value, ...], pick: Int) -> tuple[Value, ...]:
            row, scale = _row(share, vector, pick), load(_scale_address(share, vector, pick), share.dtype)

            def with_row(now: tuple[Value, ...]) -> tuple[Value, ...]:
                entries = (share.row(row).load(spot).to(share.dtype) for spot in spots)
                return tuple(fma(each, scale, total) for each, total in zip(entries, now, strict=True))

            return loops.only_if(row >= 0, totals, with_row)

        zeros = (simd.constant(0, share.dtype, share.lanes),) * len(spots)
        for spot, total in zip(spots, loops.fold(0, share.operands.picks, 1, zeros, add), strict=True):
            store(share.vector(vector, spot.column), total, spot.count)

    span = share.span(share.operands.count)
    loops.fold(*span, 1, None, lambda _, vector: share.along_row(None, lambda _, spots: mix(vector, spots)))


def _additions(share: Share) -> None:
    """Each row has one owner, so no update is lost and none changes its turn.

    A thread first lists the entries that it owns, which takes no branch, and shows which rows come next.
    """
    given, entries = share.operands, share.workspace + HEADER_BYTES
    factor, owners = load(given.factor, F64).to(share.dtype), share.shares

    def list_entry(state: tuple[Int, Int, Int]) -> tuple[Int, Int, Int]:
        end, vector, pick = state
        row, is_last = _row(share, vector, pick), pick + 1 == given.picks
        for i, word in enumerate((row, vector, _scale_address(share, vector, pick))):
            store(end + WORD * i, word)
        owner = ((row >> 3) * 0x9E3779B1 & 0xFFFFFFFF) * owners >> 32  # neighbours share cache lines, so stay together
        end += ((row >= 0) & (owner == share.number)).to(I64) * _ENTRY_BYTES
        return end, vector + is_last.to(I64), simd.where(is_last, 0, pick + 1)

    def add(entry: Int, spots: list[Spot]) -> None:
        target, vector = share.row(load(entry)), load(entry + WORD)
        scale = load(load(entry + 2 * WORD), share.dtype) * factor
        sums = [fma(share.load_vector(vector, spot), scale, target.load(spot).to(share.dtype)) for spot in spots]
        for spot, total in zip(spots, sums, strict=True):
            target.store(spot, total)

    def run_list(start: tuple[Int, Int]) -> tuple[Int, Int]:
        limit = entries + LISTED * _ENTRY_BYTES
        end, vector, pick = loops.repeat(
            (entries, *start), lambda now: (now[0] < limit) & (now[1] < given.count), list_entry
        )

        def visit(_: None, entry: Int) -> None:
            share.prefetch_row(load(minimum(entry + AHEAD * _ENTRY_BYTES, end - _ENTRY_BYTES)), to_write=True)
            share.along_row(None, lambda _, spots: add(entry, spots))

        loops.fold(entries, end, _ENTRY_BYTES, None, visit)
        return vector, pick

    loops.repeat((simd.constant(0), simd.constant(0)), lambda now: (now[0] < given.count) & (given.picks > 0), run_list)


def exports(variant: MatrixVariant) -> dict[str, Any]:
    jobs = {"dots": _dots, "mixtures": _mixtures, "additions": _additions}
    return shares.exports(variant, Operands, jobs[variant.job])
