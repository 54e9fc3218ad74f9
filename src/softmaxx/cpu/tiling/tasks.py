"""A matrix kernel's view of its data: strided arrays, and which part of the work is this task's."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np

from softmaxx.cpu.compiler import dtypes
from softmaxx.cpu.compiler.control import Body
from softmaxx.cpu.compiler.isa import lanes_of
from softmaxx.cpu.compiler.memory import Struct, gather_at, load, store
from softmaxx.cpu.compiler.values import Int, Value, as_value
from softmaxx.cpu.runtime.structs import Arguments, Schedule
from softmaxx.cpu.tiling.variants import MatrixVariant, Operand
from softmaxx.cpu.tiling.views import load_vector, store_vector


@dataclasses.dataclass(frozen=True)
class Array:
    """An operand of any type and strides. Indexing takes one element; `load` and `store` take a vector of them."""

    operand: Operand
    lanes: int
    address: Value
    shape: tuple[Value, ...]
    strides: tuple[Int, ...]  # in bytes

    @property
    def storage(self) -> np.dtype:
        return dtypes.storage(self.operand.dtype)

    def address_of(self, *index: Int) -> Value:
        address = self.address  # from the left, so that a loop over the last index can hoist the rest
        for each, stride in zip(index, self.strides, strict=False):
            address += each * stride
        return address

    def row(self, index: Int) -> Array:
        """The view at an index of the first axis. Take it before a hot loop: LLVM may not hoist the product."""
        return Array(self.operand, self.lanes, self.address_of(index), self.shape[1:], self.strides[1:])

    def rows_from(self, index: Int) -> Array:
        """The view that starts at an index of the first axis. Its shape is not updated."""
        return dataclasses.replace(self, address=self.address_of(index))

    def __getitem__(self, index: tuple[Int, ...] | Int) -> Value:
        address = self.address_of(*index) if isinstance(index, tuple) else self.address_of(index)
        return dtypes.decode(load(address, self.storage), self.operand.dtype)

    def __setitem__(self, index: tuple[Int, ...], value: Value) -> None:
        store(self.address_of(*index), dtypes.encode(value, self.operand.dtype))

    def load(self, *index: Int, count: Value | None = None) -> Value:
        """Along the last axis. With a `count`, the lanes from there on touch no memory and hold anything."""
        _, dtype, access, _ = self.operand
        return load_vector(dtype, access, self.address_of(*index), self.strides[-1], self.lanes, count)

    def store(self, *index: Int, value: Value, count: Value | None = None) -> None:
        _, dtype, access, _ = self.operand
        store_vector(dtype, access, self.address_of(*index), self.strides[-1], value, count)

    def take(self, indices: Value, *index: Int) -> Value:
        """The elements at a vector of indices on the first axis, and at `index` on the others."""
        stored = gather_at(self.address_of(0, *index), indices * self.strides[0], self.storage)
        return dtypes.decode(stored, self.operand.dtype)


class Task:
    """One of the parts of a call. Unless the kernel says otherwise, there is one for each thread."""

    def __init__(self, variant: MatrixVariant, arguments: Value, number: Int, workspace: Value) -> None:
        self.variant, self.number, self.workspace = variant, as_value(number), workspace
        self.arguments = Struct(Arguments, arguments)
        self.dtype = np.dtype(variant.compute)
        self.lanes = lanes_of(self.dtype)
        schedule = Struct(Schedule, self.arguments.plan)
        self.tasks = schedule.tasks
        words = (load(schedule.after(i)) for i in itertools.count())
        self.arrays: dict[str, Array] = {}
        for operand, position, axes in variant.operands:
            shape = tuple(itertools.islice(words, axes))
            strides: list[Int] = list(itertools.islice(words, axes))
            if axes and operand.access == "adjacent":
                strides[-1] = dtypes.storage(operand.dtype).itemsize
            address = load(self.arguments.after(position))
            self.arrays[operand.name] = Array(operand, self.lanes, address, shape, tuple(strides))

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]

    def has(self, name: str) -> bool:
        return name in self.arrays

    def span(self, count: Value) -> tuple[Value, Value]:
        """The start and stop of this task's part of range(count)."""
        return count * self.number // self.tasks, count * (self.number + 1) // self.tasks


def task_function(variant: MatrixVariant, run: Callable[[Task], None]) -> Body:
    """Makes a kernel's "run_task"."""
    return lambda arguments, number, workspace: run(Task(variant, arguments, number, workspace))
