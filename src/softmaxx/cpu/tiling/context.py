"""What a kernel on rows has to hand: the current tile, its operands, and tables with an entry for each of its rows."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from softmaxx.core.kernels import Softmax
from softmaxx.cpu.compiler import dtypes, trees
from softmaxx.cpu.compiler.control import Body, Variable, for_range
from softmaxx.cpu.compiler.isa import lanes_of
from softmaxx.cpu.compiler.memory import WORD, Struct, load, load_constant, store
from softmaxx.cpu.compiler.values import F64, Int, Value, constant, first_lanes, minimum
from softmaxx.cpu.runtime.structs import HEADER_BYTES, Arguments, Schedule
from softmaxx.cpu.tiling.plans import COLUMNS, ROWS, SLABS, TABLE_ROW_BYTES, Tiling
from softmaxx.cpu.tiling.variants import Variant
from softmaxx.cpu.tiling.views import Buffer, Position, View, Views

T = TypeVar("T")
Reader: TypeAlias = Callable[[Views, Position, np.dtype], tuple[Value, ...]]

_CURRENT_OFFSET, _PENDING_OFFSET = 128, 320  # of the tiles in the workspace's header


class _Header(NamedTuple):
    plan: int
    arguments: int
    avoids_guessing: int  # see kernels/softmax/statistics.py


class Tile(NamedTuple):
    """The address of the tile's first element in each operand follows."""

    rows: int
    is_extreme: int  # some row's logits or temperature need the slower, fully general arithmetic


class Table(Generic[T]):
    """A tree of numbers for each row of a tile, stored so that a vector's worth of rows loads at once."""

    def __init__(self, address: Value, example: T) -> None:
        self.address, self.example, self.leaves = address, example, trees.leaves(example)
        assert sum(leaf.dtype.itemsize for leaf in self.leaves) <= TABLE_ROW_BYTES

    def _addresses(self, row: Value) -> Iterator[Value]:
        lanes, sizes = self.leaves[0].lanes, [leaf.dtype.itemsize for leaf in self.leaves]
        group = self.address + row // lanes * (lanes * sum(sizes))
        return (group + row % lanes * size + lanes * sum(sizes[:i]) for i, size in enumerate(sizes))

    def load(self, row: Value, across: bool = True) -> T:
        """The entries from `row` on, or that row's own in every lane."""
        addresses = self._addresses(row)

        def load_leaf(leaf: Value) -> Value:
            return load(next(addresses), leaf.dtype, leaf.lanes if across else 0).broadcast(leaf.lanes)

        return trees.map_leaves(load_leaf, self.example)

    def store(self, row: Value, entries: T) -> None:
        for address, value in zip(self._addresses(row), trees.leaves(entries), strict=True):
            store(address, value)


class Context:
    """One thread's state, all of it in that thread's workspace.

    It holds the current tile and the pending one, whose results are known but not yet written.
    `read(views, position, dtype)` is the kernel's own way from operands to the vectors that it computes on, and
    `source` says which of those are the logits.
    """

    def __init__(self, variant: Variant, read: Reader, workspace: Value, arguments: Value | None = None) -> None:
        """Without `arguments`, it goes on with the call that last used the workspace."""
        self.variant, self.read, self.workspace, self.source = variant, read, workspace, 0
        self.dtype = np.dtype(variant.compute)
        self.lanes = lanes_of(self.dtype)
        self.is_packed, self.is_ragged = variant.direction == "packed", variant.is_ragged
        self.sweeps_across = variant.direction != "along"
        self.is_approximate = isinstance(variant.kernel, Softmax) and variant.kernel.is_approximate
        self.names = [operand.name for operand in variant.operands]

        self.header = Struct(_Header, workspace)
        self.current, self.pending = (
            Struct(Tile, workspace + _CURRENT_OFFSET),
            Struct(Tile, workspace + _PENDING_OFFSET),
        )
        self.arguments = Struct(Arguments, self.header.arguments if arguments is None else arguments)
        self.schedule = Struct(Schedule, self.header.plan if arguments is None else self.arguments.plan, True)
        self.plan = Struct(Tiling, self.schedule.after(), is_constant=True)
        if arguments is not None:
            self.header.set(plan=self.schedule.address, arguments=arguments)

    def with_source(self, source: int) -> Context:
        other = copy.copy(self)
        other.source = source
        return other

    def kernel(self, kind: type[T]) -> T:
        """The kernel being compiled, for its options."""
        assert isinstance(self.variant.kernel, kind)
        return self.variant.kernel

    def has(self, name: str) -> bool:
        return name in self.names

    def full(self, number: float) -> Value:
        return constant(number, self.dtype, self.lanes)

    def tolerance(self) -> float:
        """The relative error allowed to polynomials."""
        if self.is_approximate:
            return 3e-4
        results = [each for each in self.variant.operands if each.name in ("out", "logsumexp", "losses", "rest", "sum")]
        is_half = all(dtypes.storage(result.dtype).itemsize == 2 for result in results)
        return 2.0**-14 if is_half else float(np.finfo(self.dtype).eps) / 3

    # The plan's dimensions

    def size(self, dimension: Int) -> Value:
        return load_constant(self.plan.after(dimension * (1 + len(self.names))))

    def stride(self, dimension: Int, name: str) -> Value:
        return load_constant(self.plan.after(dimension * (1 + len(self.names)) + 1 + self.names.index(name)))

    def views(self, tile: Struct | None = None) -> Views:
        """From the start of a tile, by default the current one. Given the arguments, from the start of the call."""
        tile, across = tile or self.current, self.variant.direction == "across"
        return {
            each.name: View(
                each,
                self.lanes,
                load(tile.after(i)),
                self.stride(ROWS, each.name),
                self.stride(COLUMNS, each.name),
                across or each.per_row,
            )
            for i, each in enumerate(self.variant.operands)
        }

    def moved(self, views: Views, steps: Int, dimension: Int) -> Views:
        return {
            name: dataclasses.replace(view, address=view.address + steps * self.stride(dimension, name))
            for name, view in views.items()
        }

    def moved_through(self, views: Views, index: Value, first: Int, dimensions: Value) -> Views:
        """To a flat index into several dimensions."""
        addresses, rest = {name: Variable(view.address) for name, view in views.items()}, Variable(index)
        for dimension in for_range(first, first + dimensions):
            steps, rest.value = rest.value % self.size(dimension), rest.value // self.size(dimension)
            for name, address in addresses.items():
                address.value += steps * self.stride(dimension, name)
        return {name: dataclasses.replace(view, address=addresses[name].value) for name, view in views.items()}

    # Tiles

    def open_tile(self, index: Value) -> None:
        plan = self.plan
        slab, place = index // plan.tiles_per_slab, index % plan.tiles_per_slab
        if self.is_ragged and not self.sweeps_across:  # its slabs are interleaved in memory, so visit them in turn
            slab, place = index % self.size(SLABS), index // self.size(SLABS)
        first_row = place * plan.tile_rows
        views = self.moved(self.views(self.arguments), first_row, ROWS)
        for i, view in enumerate(self.moved_through(views, slab, SLABS, plan.slab_dimensions).values()):
            store(self.current.after(i), view.address)
        self.current.set(rows=minimum(plan.tile_rows, self.size(ROWS) - first_row), is_extreme=0)

    def defer_tile(self) -> None:
        for word in range(len(Tile._fields) + len(self.names)):
            store(self.pending.address + WORD * word, load(self.current.address + WORD * word))

    @property
    def is_extreme(self) -> Value:
        return self.current.is_extreme != 0

    def table(self, number: Int, example: T) -> Table[T]:
        return Table(self.workspace + HEADER_BYTES + number * self.plan.table_bytes, example)

    def buffer(self, number: int, first_column: Int = 0) -> Buffer:
        """Its entries lie in the order that sweeps visit them."""
        plan, size = self.plan, self.dtype.itemsize
        column_stride = size * self.lanes if self.sweeps_across else size
        address = self.workspace + plan.buffer_offset + number * plan.buffer_bytes + first_column * column_stride
        return Buffer(self.dtype, address, plan.buffer_columns * size, column_stride)

    # Numbers of which each row has one. `row` is the first of a vector's worth of the current tile's rows.

    def for_rows(self) -> Iterator[Value]:
        return for_range(0, self.current.rows, self.lanes)

    def rows_from(self, row: Int) -> Position:
        return Position(row, 0, minimum(self.lanes, self.current.rows - row), True)

    def row_exists(self, row: Value) -> Value:
        return first_lanes(self.rows_from(row).count, self.lanes)

    def holds_for_rows(self, condition: Value, row: Value) -> Value:
        return (condition | ~self.row_exists(row)).all()

    def per_row(self, name: str, row: Value, default: float) -> Value:
        """An input, in float64."""
        if not self.has(name):
            return constant(default, F64, self.lanes)
        return self.views()[name].load(self.rows_from(row)).to(F64)

    def temperature(self, row: Value) -> Value | None:
        return self.per_row("temperature", row, 1.0) if self.has("temperature") else None

    def store_per_row(self, name: str, row: Value, results: Value) -> None:
        self.views()[name].store(self.rows_from(row), results)

    def store_scalar(self, name: str, result: Value) -> None:
        """For a result of which the whole call has one."""
        view = self.views(self.arguments)[name]
        store(view.address, dtypes.encode(result, view.operand.dtype))


def tile_function(variant: Variant, read: Reader, run: Callable[[Context], None]) -> Body:
    """Makes a kernel's "run_task" from what it does with one tile."""

    def run_task(arguments: Value, index: Value, workspace: Value) -> None:
        ctx = Context(variant, read, workspace, arguments)
        ctx.open_tile(index)
        run(ctx)

    return run_task
