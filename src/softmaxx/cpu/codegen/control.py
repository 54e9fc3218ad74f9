"""Loops and variables in traced code."""

import contextlib
from collections.abc import Callable

from softmaxx.cpu.codegen import trees
from softmaxx.cpu.codegen.simd import as_value, emit, when

Exports = dict[str, Callable[..., object]]


class Variable:
    __class_getitem__ = classmethod(lambda cls, _: cls)

    def __init__(self, initial):
        self.shape, self.leaves = trees.flatten(initial)
        with emit.builder.goto_entry_block():
            self.slots = [emit.builder.alloca(leaf.ir.type) for leaf in self.leaves]
        self.value = initial

    @property
    def value(self):
        return trees.unflatten(self.shape, [a.holding(emit.builder.load(b)) for a, b in zip(self.leaves, self.slots)])

    @value.setter
    def value(self, tree):
        for leaf, slot in zip(trees.flatten(tree)[1], self.slots, strict=True):
            emit.builder.store(leaf.ir, slot)


@contextlib.contextmanager
def loop():
    builder = emit.builder
    head, done = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(head)
    builder.position_at_end(head)

    def break_if(condition):
        builder.cbranch(condition.ir, done, rest := builder.append_basic_block())
        builder.position_at_end(rest)

    yield break_if
    builder.branch(head)
    builder.position_at_end(done)


def for_range(start, stop, step=1):
    counter = Variable(as_value(start))
    with loop() as break_if:
        break_if((index := counter.value) >= stop)
        yield index
        counter.value = index + step


def for_vectors(start, stop, lanes):
    whole = stop - (as_value(stop) - start) % lanes
    for index in for_range(start, whole, lanes):
        yield index, None
    with when(whole < stop):
        yield whole, stop - whole
