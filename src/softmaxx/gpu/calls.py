"""Binds a kernel to a layout: picks the tile, decides whether to split rows, and lists the launches."""

import dataclasses
import math
import struct
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from softmaxx.core.iteration import Argument, Dimension, Layout
from softmaxx.core.kernels import CrossEntropy, Kernel, Softmax, SoftmaxGrad
from softmaxx.gpu import cross_entropy, gradients, softmax, sweeps
from softmaxx.gpu.tiles import Operands, Setup

FAMILIES: dict[type[Kernel], ModuleType] = {Softmax: softmax, SoftmaxGrad: gradients, CrossEntropy: cross_entropy}

RESIDENT_BYTES = 128 << 10  # half of a multiprocessor's registers
CHUNK_BYTES = 32 << 10  # of a longer row
BYTES_PER_WARP = 4096  # several short rows go in one warp, if there are enough of them to fill the chip anyway
MOST_WARPS = 32
STRIP_ROWS = 32  # where rows lie side by side in memory, so many fill a cache line
PROGRAMS_PER_MULTIPROCESSOR = 4
MOST_PARTS = 512
MOST_FLOAT64_CHUNKS = 4  # each merge of a chunk rounds, and there is no wider type to hide that in
WEIGHT_TILE_ROWS = 512


class Chip(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the most that one program may have


class Tiling(NamedTuple):
    height: int
    width: int
    warps: int
    tiles: int
    parts: int
    chunks_per_part: int


def _tiles(layout: Layout, height: int) -> int:
    return triton.cdiv(layout.kept[0].size, height) * math.prod(size for size, _ in layout.kept[1:])


def divide(layout: Layout, entry_bytes: int, is_float64: bool, chip: Chip) -> Tiling:
    """`entry_bytes` is how much a thread must hold for each entry."""
    length = math.prod(size for size, _ in layout.reduced)
    enough, most_rows = chip.multiprocessors * PROGRAMS_PER_MULTIPROCESSOR, triton.next_power_of_2(layout.kept[0].size)
    height, width = min(STRIP_ROWS, most_rows) if layout.direction == "across" else 1, triton.next_power_of_2(length)
    # Where operands lie differently, Triton passes the whole tile through shared memory.
    if height * width * entry_bytes > min(RESIDENT_BYTES, chip.shared_bytes):
        width = CHUNK_BYTES // (height * entry_bytes)
    while height < most_rows and height * width * entry_bytes < BYTES_PER_WARP and _tiles(layout, height) > enough:
        height *= 2
    tiles, chunks = _tiles(layout, height), triton.cdiv(length, width)
    parts = max(enough // tiles, triton.cdiv(chunks, MOST_FLOAT64_CHUNKS) if is_float64 else 1)
    parts = min(MOST_PARTS, triton.next_power_of_2(min(parts, chunks)))
    warps = max(1, min(MOST_WARPS, height * width * entry_bytes // BYTES_PER_WARP))
    return Tiling(height, width, warps, tiles, parts, triton.cdiv(chunks, parts))


@dataclasses.dataclass(frozen=True)
class Launcher:
    """A function of the arguments, which are tensors or floats."""

    family: ModuleType
    tiling: Tiling
    setup: Setup
    sizes: tuple[tuple[int, ...], tuple[int, ...], int]  # the kept ones, the reduced ones, and a row's length
    strides: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]  # of each argument, in elements
    weight_tiles: int  # 0 unless a mean needs its divisor

    def __call__(self, *values: torch.Tensor | float) -> None:
        given, x = dict(zip(self.strides, values, strict=True)), values[0]
        assert isinstance(x, torch.Tensor)
        _, _, warps, tiles, parts, chunks = self.tiling
        total = given.pop("loss", None)
        operands = Operands(**{name: self._operand(name, value) for name, value in given.items()})
        divisors = self._add_up_weights(operands, x) if self.weight_tiles else None
        family, partials = self.family, None
        stages = [sweeps.LOOPED if chunks > 1 else sweeps.RESIDENT]
        if parts > 1:
            stages = [sweeps.GATHER, sweeps.SCATTER]
            partials = x.new_empty(tiles * self.tiling.height * family.FIELDS * parts, dtype=torch.float64)
        steps = family.read, family.summarise, family.merge, family.finish, family.write
        for stage in stages:
            grid = (tiles, parts if "out" in given or stage == sweeps.GATHER else 1)
            settings = *self.sizes, divisors, chunks, partials, stage.value, parts, family.FIELDS
            sweeps.sweep[grid](operands, self.setup, *settings, *steps, num_warps=warps)
        if total is not None:
            losses = given["losses"]
            assert isinstance(total, torch.Tensor) and isinstance(losses, torch.Tensor)
            total.copy_(losses.sum(dtype=torch.float64))

    def _operand(self, name: str, value: torch.Tensor | float) -> tuple[object, ...]:
        """Triton would round a float to float32, so it goes as its bits."""
        return struct.unpack("q", struct.pack("d", value)) if type(value) is float else (value, *self.strides[name])

    def _add_up_weights(self, operands: Operands, x: torch.Tensor) -> torch.Tensor:
        divisors = x.new_empty(cross_entropy.DIVISOR_PARTS.value, dtype=torch.float64)
        setup = self.setup._replace(height=tl.constexpr(WEIGHT_TILE_ROWS))
        cross_entropy.add_up_weights[(len(divisors),)](operands, setup, *self.sizes, divisors, self.weight_tiles)
        return divisors


def supports(kernel: Kernel) -> bool:
    if isinstance(kernel, Softmax):
        return not kernel.is_chunk and kernel.output != "summary"
    return type(kernel) in FAMILIES


def bind(kernel: Kernel, compute: np.dtype, layout: Layout, arguments: Sequence[Argument], chip: Chip) -> Launcher:
    by_name = {argument.name: argument for argument in arguments}
    per_entry = {name: argument.dtype.itemsize for name, argument in by_name.items() if not argument.per_row}
    holds_two = bool(per_entry.keys() & {"grad_output", "target"}) or {"losses", "out"} <= by_name.keys()
    entry_bytes = max(compute.itemsize * (1 + holds_two), *per_entry.values())
    tiling = divide(layout, entry_bytes, compute.itemsize == 8, chip)
    results = [
        each for each in arguments if each.name in ("out", "logsumexp", "losses", "loss") and not each.is_scratch
    ]
    output = kernel.output if isinstance(kernel, Softmax) else None
    is_approximate = isinstance(kernel, Softmax) and kernel.is_approximate
    is_rough = is_approximate or all(result.dtype.itemsize == 2 for result in results)
    has_many_chunks = tiling.chunks_per_part * tiling.parts > 1
    is_long = has_many_chunks or tiling.width > (8 if layout.direction == "across" else 256)
    setup = Setup(
        dtype=getattr(tl, compute.name),
        wide=tl.float64 if is_long else getattr(tl, compute.name),
        height=tiling.height,
        width=tiling.width,
        widens_sums=is_long and compute.itemsize == 4 and not is_rough,
        is_rough=is_rough and compute.itemsize == 4,
        writes_logs=output == "logs" or kernel == SoftmaxGrad(is_log=True),
        is_logsumexp_grad=output == "logsumexp_grad",
    )

    def in_elements(dimensions: list[Dimension], position: int) -> tuple[int, ...]:
        return tuple(strides[position] // arguments[position].dtype.itemsize for _, strides in dimensions)

    kept, reduced = (tuple(size for size, _ in dimensions) for dimensions in (layout.kept, layout.reduced))
    return Launcher(
        FAMILIES[type(kernel)],
        tiling,
        Setup(*map(tl.constexpr, setup)),
        (kept, reduced, math.prod(reduced)),
        {name: (in_elements(layout.kept, i), in_elements(layout.reduced, i)) for i, name in enumerate(by_name)},
        _tiles(layout, WEIGHT_TILE_ROWS) if kernel == CrossEntropy("mean") else 0,
    )
