"""A kernel's view of its data: a tile of rows, vectors of its operands, and tables with an entry per row."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from softmaxx.core.kernels import Softmax
from softmaxx.cpu.codegen import elements, loops, memory, simd, trees
from softmaxx.cpu.codegen.bridge import traced
from softmaxx.cpu.codegen.memory import Record, load, store
from softmaxx.cpu.codegen.simd import Flag, Int, Value, emit, minimum
from softmaxx.cpu.kernels.runtime import Call
from softmaxx.cpu.records import HEADER_BYTES, TABLE_ROW_BYTES, WORD, Plan, Pool
from softmaxx.cpu.tiling.variants import Operand, Variant

K = TypeVar("K")
_CURRENT_OFFSET, _PENDING_OFFSET = 128, 320  # of the tiles' records in the header


class Header(NamedTuple):
    plan: int
    pool: int
    call: int
    avoids_guessing: int


class TileRecord(NamedTuple):
    """The address of the tile's first element in each operand follows."""

    rows: int
    is_extreme: int


@dataclasses.dataclass(frozen=True)
class Spot:
    """Where one vector lies. Its lanes run along the row or across rows, and `count` of them exist (None: all).

    Across rows, `column` may be a vector that gives each row its own.
    """

    row: Int
    column: Int
    count: Int
    across: bool


@dataclasses.dataclass(frozen=True)
class View:
    """One operand, from some element on."""

    operand: Operand
    lanes: int
    address: Int
    row_stride: Int
    column_stride: Int
    across: bool  # the direction that operand.access describes

    def _locate(self, spot: Spot) -> tuple[str, Int, Int]:
        access = self.operand.access if spot.across == self.across else "strided"
        strides = [self.column_stride, self.row_stride]
        if self.operand.access != "strided":
            adjacent = self.operand.access == "adjacent"
            strides[self.across] = elements.storage(self.operand.dtype).itemsize if adjacent else 0
        return access, self.address + spot.row * strides[1] + spot.column * strides[0], strides[spot.across]

    def load(self, spot: Spot) -> Value:
        storage = elements.storage(self.operand.dtype)
        if getattr(spot.column, "lanes", 0):
            rows = spot.row + minimum(simd.vector(range(self.lanes), simd.I64), spot.count - 1)
            offsets = rows * self.row_stride + spot.column * self.column_stride
            return elements.decode(memory.gather_at(self.address, offsets, storage), self.operand.dtype)
        access, address, stride = self._locate(spot)
        if access == "adjacent":
            stored = load(address, storage, self.lanes, spot.count)
        elif access == "repeated":
            stored = load(address, storage).broadcast(self.lanes)
        else:
            stored = memory.gather(address, stride, storage, self.lanes, spot.count)
        return elements.decode(stored, self.operand.dtype)

    def address_of(self, spot: Spot) -> Int:
        return self._locate(spot)[1]

    def store(self, spot: Spot, value: Value) -> None:
        (access, address, stride), stored = self._locate(spot), elements.encode(value, self.operand.dtype)
        if access == "adjacent":
            store(address, stored, spot.count)
        else:
            memory.scatter(address, stride, stored, spot.count)


@dataclasses.dataclass(frozen=True)
class Views:
    """Operands by name."""

    members: tuple[View, ...]

    def __contains__(self, name: str) -> bool:
        return any(view.operand.name == name for view in self.members)

    def __getitem__(self, name: str) -> View:
        return next(view for view in self.members if view.operand.name == name)

    def index(self, name: str) -> int:
        return [view.operand.name for view in self.members].index(name)

    def moved(self, steps: Int, dimension: Dimension) -> Views:
        return Views(
            tuple(
                dataclasses.replace(view, address=view.address + steps * dimension.stride(position))
                for position, view in enumerate(self.members)
            )
        )


@dataclasses.dataclass(frozen=True)
class Dimension:
    address: Int

    @property
    def size(self) -> Int:
        return load(self.address)

    def stride(self, operand: int) -> Int:
        return load(self.address + WORD * (1 + operand))


def moved_through(views: Views, index: Int, work: Work, first: Int, dimensions: Int) -> Views:
    """Step to a flat index of some of the plan's dimensions."""

    def step(state: tuple[Views, Int], number: Int) -> tuple[Views, Int]:
        (views, index), dimension = state, work.dimension(number)
        return views.moved(index % dimension.size, dimension), index // dimension.size

    return loops.fold(first, first + dimensions, 1, (views, simd.as_value(index)), step)[0]


@dataclasses.dataclass(frozen=True)
class Table:
    """A tree of numbers for each row of a tile, stored so that a vector's worth of rows loads at once."""

    address: Int
    shape: Any

    def _addresses(self, row: Int) -> list[Int]:
        leaves = list(trees.leaves_of(self.shape))
        lanes, sizes = leaves[0].lanes, [leaf.dtype.itemsize for leaf in leaves]
        group = self.address + row // lanes * (lanes * sum(sizes))
        return [group + lanes * sum(sizes[:i]) + row % lanes * size for i, size in enumerate(sizes)]

    def load(self, row: Int, across: bool = True) -> Any:
        """The entries from `row` on, or that row's own in every lane."""
        places = zip(self._addresses(row), trees.leaves_of(self.shape), strict=True)
        values = [load(at, dtype, lanes if across else 0).broadcast(lanes) for at, (dtype, lanes) in places]
        return trees.unflatten(self.shape, values)

    def store(self, row: Int, entries: Any) -> None:
        for address, value in zip(self._addresses(row), trees.flatten(entries)[1], strict=True):
            store(address, value)


@dataclasses.dataclass(frozen=True)
class Work:
    """One thread's state, all of it in that thread's workspace.

    It holds the current tile and the pending one, whose results are known but not yet written.
    `read(views, spot, dtype)` is the kernel's own way from operands to the vectors it computes on, and
    `source` says which of those are the logits in hand.
    """

    variant: Variant
    read: Callable[[Views, Spot, np.dtype], tuple[Value, ...]]
    workspace: Int
    source: int = 0

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.variant.compute)

    @property
    def lanes(self) -> int:
        return emit.isa.vector_bytes // self.dtype.itemsize

    @property
    def is_packed(self) -> bool:
        return self.variant.direction == "packed"

    @property
    def is_ragged(self) -> bool:
        return self.variant.is_ragged

    @property
    def is_approximate(self) -> bool:
        return isinstance(self.variant.kernel, Softmax) and self.variant.kernel.is_approximate

    @property
    def sweeps_across(self) -> bool:
        return self.variant.direction in ("across", "packed")

    @property
    def header(self) -> Record:
        return Record(Header, self.workspace)

    @property
    def plan(self) -> Record:
        return Record(Plan, self.header.plan)

    @property
    def pool(self) -> Record:
        return Record(Pool, self.header.pool)

    @property
    def call(self) -> Record:
        return Record(Call, self.header.call)

    @property
    def current(self) -> Record:
        return Record(TileRecord, self.workspace + _CURRENT_OFFSET)

    @property
    def pending(self) -> Record:
        return Record(TileRecord, self.workspace + _PENDING_OFFSET)

    def kernel(self, kind: type[K]) -> K:
        """The kernel being compiled, for its options."""
        assert isinstance(self.variant.kernel, kind)
        return self.variant.kernel

    def has(self, name: str) -> bool:
        return any(operand.name == name for operand in self.variant.operands)

    def full(self, number: float) -> Value:
        return simd.constant(number, self.dtype, self.lanes)

    def dimension(self, number: Int) -> Dimension:
        return Dimension(self.plan.after(number * (1 + len(self.variant.operands))))

    def views(self, tile: Record) -> Views:
        rows, columns, across = self.dimension(0), self.dimension(1), self.variant.direction == "across"
        return Views(
            tuple(
                View(
                    operand,
                    self.lanes,
                    load(tile.after(i)),
                    rows.stride(i),
                    columns.stride(i),
                    across or operand.per_row,
                )
                for i, operand in enumerate(self.variant.operands)
            )
        )

    def open_tile(self, call_address: Int, index: Int) -> None:
        call = Record(Call, call_address)
        self.header.set(plan=call.plan, pool=call.pool, call=call_address)
        plan, rows = self.plan, self.dimension(0)
        slab, position = index // plan.tiles_per_slab, index % plan.tiles_per_slab
        if self.is_ragged and not self.sweeps_across:  # its slabs are interleaved in memory, so visit them in turn
            slab, position = index % self.dimension(2).size, index // self.dimension(2).size
        first_row = position * plan.tile_rows
        views = moved_through(self.views(call).moved(first_row, rows), slab, self, 2, plan.kept_dimensions)
        self.current.set(rows=minimum(plan.tile_rows, rows.size - first_row), is_extreme=0)
        for operand, view in enumerate(views.members):
            store(self.current.after(operand), view.address)

    def defer_tile(self) -> None:
        for word in range(len(TileRecord._fields) + len(self.variant.operands)):
            store(self.pending.address + WORD * word, load(self.current.address + WORD * word))

    def clear_pending(self) -> None:
        self.pending.set(rows=0)

    def table(self, number: Int, example: Any) -> Table:
        shape, values = trees.flatten(example)
        assert sum(value.dtype.itemsize for value in values) <= TABLE_ROW_BYTES
        return Table(self.workspace + HEADER_BYTES + number * self.plan.table_bytes, shape)

    def buffer(self, number: int, first_column: Int = 0) -> Buffer:
        """Tile-sized scratch memory, in the order that sweeps visit it."""
        plan, size, across = self.plan, self.dtype.itemsize, self.sweeps_across
        column_stride = size * self.lanes if across else size
        address = self.workspace + plan.stash_offset + number * plan.stash_bytes + first_column * column_stride
        return Buffer(self.dtype, self.lanes, address, plan.stash_columns * size, column_stride)

    def rows_from(self, row: Int) -> Spot:
        """The first column of a vector's worth of the current tile's rows."""
        return Spot(row, 0, minimum(self.lanes, self.current.rows - row), True)

    def per_row(self, name: str, row: Int, default: float) -> Value:
        """An input's numbers for a vector's worth of rows, in float64."""
        if not self.has(name):
            return simd.constant(default, simd.F64, self.lanes)
        return self.views(self.current)[name].load(self.rows_from(row)).to(simd.F64)

    def store_per_row(self, name: str, row: Int, results: Value) -> None:
        self.views(self.current)[name].store(self.rows_from(row), results)

    def temperature(self, row: Int) -> Value | None:
        return self.per_row("temperature", row, 1.0) if self.has("temperature") else None

    def tolerance(self) -> float:
        """The relative error allowed to polynomials."""
        if self.is_approximate:
            return 3e-4
        results = [each for each in self.variant.operands if each.name in ("out", "logsumexp", "losses", "rest")]
        is_half = all(elements.storage(result.dtype).itemsize == 2 for result in results)
        return 2.0**-14 if is_half else float(np.finfo(self.dtype).eps) / 3

    def holds_for_rows(self, condition: Value, row: Int) -> Flag:
        return (condition | ~memory.first_lanes(self.rows_from(row).count, self.lanes)).all()


@dataclasses.dataclass(frozen=True)
class Buffer:
    """Scratch memory, padded so that whole vectors always fit."""

    dtype: Any
    lanes: int
    address: Int
    row_stride: Int
    column_stride: int

    def _address(self, spot: Spot) -> Int:
        return self.address + spot.row * self.row_stride + spot.column * self.column_stride

    def load(self, spot: Spot) -> Value:
        return load(self._address(spot), self.dtype, self.lanes)

    def store(self, spot: Spot, value: Value) -> None:
        store(self._address(spot), value)


def for_rows(action: Callable[[Work, Int], Any], work: Work) -> None:
    """Run an action on each vector's worth of the current tile's rows."""
    loops.fold(0, work.current.rows, work.lanes, None, lambda _, row: action(work, row))


@traced
def for_all_rows(test: Callable[[Work, Int], Flag], work: Work) -> Flag:
    """The same for an action that reports success: whether it always did."""

    def test_rows(passed: Value, row: Int) -> Flag:
        return passed & test(work, row)

    return loops.fold(0, work.current.rows, work.lanes, simd.as_value(True), test_rows)
