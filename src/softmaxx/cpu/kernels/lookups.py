"""Reads and updates chosen rows of a large matrix. They are rarely cached, so each is fetched well before its use."""

import collections
from collections.abc import Callable
from typing import Any

from softmaxx.cpu.codegen import loops, simd
from softmaxx.cpu.codegen.memory import load, store
from softmaxx.cpu.codegen.simd import F64, I64, Int, Value, fma, minimum
from softmaxx.cpu.kernels import shares
from softmaxx.cpu.kernels.shares import Share
from softmaxx.cpu.kernels.tiles import Spot
from softmaxx.cpu.records import HEADER_BYTES, WORD, MatrixVariant

Operands = collections.namedtuple("Operands", f"{shares.ROW_OPERANDS} ids scales factor")  # type: ignore[misc]
AHEAD = 8  # rows on their way from memory
LISTED = 2048  # entries
_ENTRY_BYTES = 3 * WORD


def _for_entries(share: Share, span: tuple[Int, Int], is_own: Callable[[Int], Value], act: Callable[..., None]) -> None:
    """act(row, vector, address of the scale) for some of the ids, vector by vector.

    They are listed first, which takes no branch, and shows which rows come next.
    """
    given, entries = share.operands, share.workspace + HEADER_BYTES
    stop = span[1]

    def list_entry(state: tuple[Int, Int, Int]) -> tuple[Int, Int, Int]:
        end, vector, pick = state
        place = pick * given.count + vector
        row = load(given.ids + WORD * place)
        for i, word in enumerate((row, vector, given.scales + place * share.dtype.itemsize)):
            store(end + WORD * i, word)
        is_last = pick + 1 == given.picks
        end += ((row >= 0) & is_own(row)).to(I64) * _ENTRY_BYTES
        return end, vector + is_last.to(I64), simd.where(is_last, 0, pick + 1)

    def run_list(start: tuple[Int, Int]) -> tuple[Int, Int]:
        limit = entries + LISTED * _ENTRY_BYTES
        end, *following = loops.repeat((entries, *start), lambda now: (now[0] < limit) & (now[1] < stop), list_entry)

        def visit(_: None, entry: Int) -> None:
            share.prefetch_row(load(minimum(entry + AHEAD * _ENTRY_BYTES, end - _ENTRY_BYTES)))
            act(*(load(entry + WORD * i) for i in range(3)))

        loops.fold(entries, end, _ENTRY_BYTES, None, visit)
        return following[0], following[1]

    loops.repeat((span[0], simd.constant(0)), lambda now: (now[0] < stop) & (given.picks > 0), run_list)


def _always(row: Int) -> Value:
    return simd.as_value(True)


def _fill(share: Share, address: Int, span: tuple[Int, Int], number: float) -> None:
    filler = simd.constant(number, share.dtype, share.lanes)
    size = share.dtype.itemsize
    loops.fold_vectors(*span, share.lanes, None, lambda _, index, count: store(address + index * size, filler, count))


def _dots(share: Share) -> None:
    given, span = share.operands, share.span(share.operands.count)
    line = given.count * share.dtype.itemsize
    loops.for_each(given.picks, lambda pick: _fill(share, given.scales + pick * line, span, float("-inf")))
    _for_entries(share, span, _always, lambda row, vector, result: store(result, share.dot(row, vector)))


def _mixtures(share: Share) -> None:
    def add(row: Int, vector: Int, scale_address: Int) -> None:
        source, scale = share.row(row), load(scale_address, share.dtype)

        def step(_: None, spot: Spot) -> None:
            total = fma(source.load(spot).to(share.dtype), scale, share.load_vector(vector, spot))
            store(share.vector(vector, spot.column), total, spot.count)

        share.along_row(None, step)

    given, (start, stop) = share.operands, share.span(share.operands.count)
    _fill(share, given.vectors, (start * given.width, stop * given.width), 0.0)
    _for_entries(share, (start, stop), _always, add)


def _additions(share: Share) -> None:
    """Each row has one owner, so no update is lost and none changes its turn."""
    factor, owners = load(share.operands.factor, F64).to(share.dtype), share.shares

    def is_own(row: Int) -> Value:
        """Neighbours share a cache line, so they mostly stay together."""
        return ((row >> 3) * 0x9E3779B1 & 0xFFFFFFFF) * owners >> 32 == share.number

    def add(row: Int, vector: Int, scale_address: Int) -> None:
        target, scale = share.row(row), load(scale_address, share.dtype) * factor

        def step(_: None, spot: Spot) -> None:
            target.store(spot, fma(share.load_vector(vector, spot), scale, target.load(spot).to(share.dtype)))

        share.along_row(None, step)

    _for_entries(share, (simd.constant(0), share.operands.count), is_own, add)


def exports(variant: MatrixVariant) -> dict[str, Any]:
    jobs = {"dots": _dots, "mixtures": _mixtures, "additions": _additions}
    return shares.exports(variant, Operands, jobs[variant.job])
