"""The gradient for a row's temperature from that for its logits, x: -sum(x * logits) / temperature."""

from typing import Any

import numpy as np

from softmaxx.cpu.codegen.simd import Int, Value, where
from softmaxx.cpu.kernels.logits import read_logits
from softmaxx.cpu.kernels.packing import tile_runner
from softmaxx.cpu.kernels.sweeps import Reduction, Tally, summarise, sweep
from softmaxx.cpu.kernels.tiles import Spot, Views, Work, for_rows
from softmaxx.cpu.tiling.variants import Variant


def _read(views: Views, spot: Spot, dtype: np.dtype) -> tuple[Value, ...]:
    """A logit whose gradient is 0 may hold anything."""
    gradients = views["x"].load(spot).to(dtype)
    return gradients, where(gradients == 0.0, 0.0, read_logits(views, spot, dtype, "logits")[0])


class Sum(Reduction):
    summary = Tally

    def absorb(self, tally: Tally, settings: None, spots: tuple[Spot, ...]) -> Tally:
        gradients, logits = zip(*(self.piece.read(spot, 0.0, 0.0) for spot in spots), strict=True)
        return Tally(tally.total.plus_products(gradients, logits))


def _finish(work: Work, row: Int) -> None:
    total = summarise(work, Tally, row).total.value()
    work.store_per_row("gradient", row, -total / work.per_row("temperature", row, 1.0))


def _run(work: Work) -> None:
    sweep(work, Sum)
    for_rows(_finish, work)


def exports(variant: Variant) -> dict[str, Any]:
    return {"run_tile": tile_runner(variant, _read, _run)}
