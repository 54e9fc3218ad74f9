"""Squared distances, summed from differences. |x|**2 + |c|**2 - 2 * x @ c would cancel for near points."""

import collections
from typing import Any

from softmaxx.cpu.codegen import loops, simd
from softmaxx.cpu.codegen.memory import load, store
from softmaxx.cpu.codegen.simd import Int, Value, emit, fma, maximum, minimum
from softmaxx.cpu.kernels import shares
from softmaxx.cpu.kernels.shares import Share
from softmaxx.cpu.records import PANEL_VECTORS, MatrixVariant

Operands = collections.namedtuple("Operands", "points count panels centers depth distances")
BLOCK_POINTS = 64  # these stay cached while the panels pass


def _square(share: Share, points: list[Int], first_center: Int) -> None:
    """A few points against one panel, with the sums in registers."""
    given, size, width = share.operands, share.dtype.itemsize, PANEL_VECTORS * share.lanes
    panel = given.panels + first_center * given.depth * size
    starts = [given.points + point * given.depth * size for point in points]

    def add(totals: tuple[Value, ...], offset: Int) -> tuple[Value, ...]:
        centers = load(panel + offset * width, share.dtype, width)
        gaps = (centers - load(start + offset, share.dtype) for start in starts)
        return tuple(fma(gap, gap, total) for gap, total in zip(gaps, totals, strict=True))

    totals = loops.fold(0, given.depth * size, size, (simd.constant(0, share.dtype, width),) * len(points), add)
    for point, total in zip(points, totals, strict=True):
        for i, part in enumerate(total.split(PANEL_VECTORS)):
            center = first_center + i * share.lanes
            count = maximum(0, minimum(share.lanes, given.centers - center))
            store(given.distances + (point * given.centers + center) * size, part, count)


def _distances(share: Share) -> None:
    (start, stop), height = share.span(share.operands.count), 8 if emit.isa.name in ("avx512", "neon") else 4

    def block(_: None, first: Int) -> None:
        def panel(_: None, center: Int) -> None:
            def square(_: None, point: Int) -> None:
                _square(share, [minimum(point + i, stop - 1) for i in range(height)], center)

            loops.fold(first, minimum(stop, first + BLOCK_POINTS), height, None, square)

        loops.fold(0, share.operands.centers, PANEL_VECTORS * share.lanes, None, panel)

    loops.fold(start, stop, BLOCK_POINTS, None, block)


def exports(variant: MatrixVariant) -> dict[str, Any]:
    return shares.exports(variant, Operands, _distances)
