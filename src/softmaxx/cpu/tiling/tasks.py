"""A matrix kernel's view of its data: strided arrays, and which part of the work is this task's."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np

from softmaxx.cpu.codegen import elements, memory
from softmaxx.cpu.codegen.memory import Record, load
from softmaxx.cpu.codegen.simd import Int, Value, as_value, emit
from softmaxx.cpu.kernels.runtime import Call
from softmaxx.cpu.records import Plan
from softmaxx.cpu.tiling.variants import MatrixVariant, Operand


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
        return elements.storage(self.operand.dtype)

    def address_of(self, *index: Int) -> Value:
        return sum((each * stride for each, stride in zip(index, self.strides, strict=False)), self.address)

    def __getitem__(self, index: tuple[Int, ...] | Int) -> Value:
        address = self.address_of(*index) if isinstance(index, tuple) else self.address_of(index)
        return elements.decode(load(address, self.storage), self.operand.dtype)

    def __setitem__(self, index: tuple[Int, ...], value: Value) -> None:
        memory.store(self.address_of(*index), elements.encode(value, self.operand.dtype))

    def load(self, *index: Int, count: Value | None = None) -> Value:
        """Along the last axis. With a `count`, the lanes from there on touch no memory and hold anything."""
        if self.operand.access == "adjacent":
            stored = load(self.address_of(*index), self.storage, self.lanes, count)
        else:
            stored = memory.gather(self.address_of(*index), self.strides[-1], self.storage, self.lanes, count)
        return elements.decode(stored, self.operand.dtype)

    def store(self, *index: Int, value: Value, count: Value | None = None) -> None:
        stored = elements.encode(value, self.operand.dtype)
        if self.operand.access == "adjacent":
            memory.store(self.address_of(*index), stored, count)
        else:
            memory.scatter(self.address_of(*index), self.strides[-1], stored, count)

    def take(self, indices: Value, *index: Int) -> Value:
        """The elements at a vector of indices on the first axis, and at `index` on the others."""
        stored = memory.gather_at(self.address_of(0, *index), indices * self.strides[0], self.storage)
        return elements.decode(stored, self.operand.dtype)


class Task:
    """One of the equal parts of a call. There is one for each thread."""

    def __init__(self, variant: MatrixVariant, arguments: Value, number: Int, workspace: Value) -> None:
        self.variant, self.number, self.workspace = variant, as_value(number), workspace
        self.call = Record(Call, arguments)
        self.dtype = np.dtype(variant.compute)
        self.lanes = emit.isa.vector_bytes // self.dtype.itemsize
        plan = Record(Plan, self.call.plan)
        self.tasks = plan.tiles
        words = (load(plan.after(i)) for i in itertools.count())
        self.arrays: dict[str, Array] = {}
        for operand, position, axes in variant.operands:
            shape = tuple(itertools.islice(words, axes))
            strides: list[Int] = list(itertools.islice(words, axes))
            if axes and operand.access == "adjacent":
                strides[-1] = elements.storage(operand.dtype).itemsize
            address = load(self.call.after(position))
            self.arrays[operand.name] = Array(operand, self.lanes, address, shape, tuple(strides))

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]

    def has(self, name: str) -> bool:
        return name in self.arrays

    def span(self, count: Value) -> tuple[Value, Value]:
        """The start and stop of this task's part of range(count)."""
        return count * self.number // self.tasks, count * (self.number + 1) // self.tasks


def task_function(variant: MatrixVariant, run: Callable[[Task], None]) -> Callable[[Value, Value, Value], None]:
    """Makes a kernel's "run_task"."""
    return lambda arguments, number, workspace: run(Task(variant, arguments, number, workspace))
