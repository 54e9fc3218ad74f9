"""How far each row's sum is from 1. An entry that is negative makes it NaN."""

import math
from typing import Any

import numpy as np

from softmaxx.cpu.codegen.simd import Int, Value, where
from softmaxx.cpu.kernels.packing import tile_runner
from softmaxx.cpu.kernels.sweeps import Reduction, Tally, summarise, sweep
from softmaxx.cpu.kernels.tiles import Spot, Views, Work, for_rows
from softmaxx.cpu.tiling.variants import Variant


def _read(views: Views, spot: Spot, dtype: np.dtype) -> tuple[Value]:
    p = views["x"].load(spot).to(dtype)
    p = where(p < 0.0, math.nan, p)
    return (where(views["mask"].load(spot), 0.0, p) if "mask" in views else p,)


class Sum(Reduction):
    summary = Tally

    def absorb(self, tally: Tally, settings: None, spots: tuple[Spot, ...]) -> Tally:
        return Tally(tally.total.plus_exactly([self.piece.read(spot, 0.0)[0] for spot in spots]))


def _finish(work: Work, row: Int) -> None:
    work.store_per_row("deviation", row, abs(summarise(work, Tally, row).total.value() - 1.0))


def _run(work: Work) -> None:
    sweep(work, Sum)
    for_rows(_finish, work)


def exports(variant: Variant) -> dict[str, Any]:
    return {"run_tile": tile_runner(variant, _read, _run)}
