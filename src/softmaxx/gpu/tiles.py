"""A program's view of its data: a tile of rows, read a chunk of columns at a time. All offsets have 64 bits."""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

# Triton evaluates annotations, and accepts only its own types and named tuples.
Block: TypeAlias = tl.tensor  # has a line for each row of the tile, and one column or a chunk of them
Scalar: TypeAlias = tl.tensor
Group: TypeAlias = tl.tuple


class Operands(NamedTuple):
    """Each is (pointer, strides of the kept dimensions, strides of the reduced ones), or (the bits of a float,)."""

    x: Group
    bias: Group | None = None
    where: Group | None = None
    temperature: Group | None = None
    grad_output: Group | None = None
    grad_scale: Group | None = None
    target: Group | None = None
    weight: Group | None = None
    sample_weight: Group | None = None
    ignore_index: Group | None = None
    label_smoothing: Group | None = None
    out: Group | None = None
    logsumexp: Group | None = None
    sign: Group | None = None
    losses: Group | None = None


class Setup(NamedTuple):
    """What is fixed when a kernel is compiled."""

    dtype: tl.constexpr  # to compute in
    wide: tl.constexpr  # the type of summaries: float64, unless rows are so short that it would cost more than they do
    height: tl.constexpr  # rows in a tile
    width: tl.constexpr  # columns in a chunk
    widens_sums: tl.constexpr  # a thread holds so much of a row that float32 would drift
    is_rough: tl.constexpr  # every result is of a half type, or may be approximate
    writes_logs: tl.constexpr
    is_logsumexp_grad: tl.constexpr


class Tile(NamedTuple):
    """Only ever pass one on: assigning or returning it would make run-time values of its constants."""

    operands: Operands
    setup: Setup
    kept: Group  # sizes; the first numbers the rows of a tile, and the others its slab
    reduced: Group
    length: Scalar
    slab: Scalar
    rows: Block
    divisors: Scalar  # parts of a mean's total weight, or None


@triton.jit
def locate(setup: Setup, kept: Group, index: Scalar) -> Group:
    """A tile's slab and rows."""
    tiles_per_slab = (tl.cast(kept[0], tl.int64) + setup.height - 1) // setup.height
    return index // tiles_per_slab, index % tiles_per_slab * setup.height + tl.arange(0, setup.height)[:, None]


@triton.jit
def _offset(index: Scalar, sizes: Group, strides: Group, first: tl.constexpr) -> Block:
    """Of a flat index into the dimensions from `first` on."""
    offset = 0
    for i in tl.static_range(first, len(sizes)):
        offset += (index if i == len(sizes) - 1 else index % sizes[i]) * strides[i]
        index //= sizes[i]
    return offset


@triton.jit
def _row_addresses(tile: Tile, operand: Group) -> Block:
    return operand[0] + _offset(tile.slab, tile.kept, operand[1], 1) + tile.rows * operand[1][0]


@triton.jit
def _addresses(tile: Tile, operand: Group, columns: Block) -> Block:
    return _row_addresses(tile, operand) + _offset(columns.to(tl.int64), tile.reduced, operand[2], 0)


@triton.jit
def has_row(tile: Tile) -> Block:
    return tile.rows < tile.kept[0]


@triton.jit
def load(tile: Tile, operand: Group, columns: Block, absent: tl.constexpr = 0) -> Block:
    return tl.load(_addresses(tile, operand, columns), has_row(tile) & (columns < tile.length), other=absent)


@triton.jit
def store(tile: Tile, columns: Block, results: Block) -> None:
    tl.store(_addresses(tile, tile.operands.out, columns), results, has_row(tile) & (columns < tile.length))


@triton.jit
def per_row(tile: Tile, operand: Group, default: tl.constexpr) -> Block:
    """An input's number for each row, in float64."""
    if operand is None:
        numbers = tl.full(tile.rows.shape, default, tl.float64)
    elif len(operand) == 1:
        numbers = tl.full(tile.rows.shape, operand[0], tl.int64).to(tl.float64, bitcast=True)
    else:
        numbers = tl.load(_row_addresses(tile, operand), has_row(tile), other=1).to(tl.float64)
    return numbers


@triton.jit
def store_per_row(tile: Tile, operand: Group, results: Block, is_wanted: Scalar) -> None:
    if operand[0].dtype.element_ty != tl.float64:
        results = results.to(tl.float32)
    tl.store(_row_addresses(tile, operand), results, has_row(tile) & is_wanted)


@triton.jit
def row_sums(tile: Tile, terms: Block) -> Block:
    """Four terms a quarter of a chunk apart, which one thread holds, are added before they are widened."""
    if tile.setup.widens_sums:
        terms = tl.sum(tl.reshape(terms, (tile.setup.height, 4, tile.setup.width // 4)), 1).to(tl.float64)
    return tl.sum(terms, 1, keep_dims=True).to(tile.setup.wide)
