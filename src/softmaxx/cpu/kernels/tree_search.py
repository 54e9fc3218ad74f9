"""Walks down the tree of a hierarchical softmax, to its most likely leaves or to random ones.

A node is a leaf's class, or the complement (~) of an inner node's row. Its cost is minus its log-probability.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from typing import Any

from softmaxx.cpu.codegen import loops, simd, trees
from softmaxx.cpu.codegen.memory import Record, call_c, load, store
from softmaxx.cpu.codegen.simd import F64, I64, Flag, Int, Value, maximum, where
from softmaxx.cpu.kernels import shares, vmath
from softmaxx.cpu.kernels.shares import Share
from softmaxx.cpu.records import WORD, MatrixVariant, Pool

Operands = collections.namedtuple("Operands", f"{shares.ROW_OPERANDS} children inner seed leaves logs")  # type: ignore[misc]
_TOLERANCE = 2.0**-54


@dataclasses.dataclass(frozen=True)
class Node:
    cost: Value
    number: Int

    @staticmethod
    def root() -> Node:
        return Node(simd.constant(0, F64), simd.constant(~0))

    def precedes(self, other: Node) -> Flag:
        """Among equals, inner nodes come first, so that leaves come in the order of their classes."""
        return (self.cost < other.cost) | ((self.cost == other.cost) & (self.number < other.number))

    def unless(self, condition: Flag, other: Node) -> Node:
        return trees.each(lambda own, others: where(condition, others, own), self, other)


def _branches(share: Share, node: Node, vector: Int) -> tuple[Node, Node, Value]:
    """An inner node's likelier child, its other, and the chance of that. Side 1 has sigmoid(score)."""
    score = share.dot(~node.number, vector).to(F64)
    small = vmath.decay(abs(score).broadcast(simd.emit.isa.vector_bytes // WORD), _TOLERANCE).lane(0)
    cost, pair = node.cost + vmath.log1p_up_to_one(small, _TOLERANCE), share.operands.children + ~node.number * 2 * WORD
    first, second = Node(cost + maximum(0.0, score), load(pair)), Node(cost + maximum(0.0, -score), load(pair + WORD))
    return first.unless(score > 0.0, second), second.unless(score > 0.0, first), small / (1.0 + small)


def _report(share: Share, place: Int, leaf: Node) -> None:
    store(share.operands.leaves + WORD * place, where(leaf.cost == leaf.cost, leaf.number, -1))
    store(share.operands.logs + WORD * place, 0.0 - leaf.cost)


def _draws(share: Share) -> None:
    given = share.operands

    def draw(_: None, place: Int) -> None:
        def descend(node: Node) -> Node:
            likely, unlikely, chance = _branches(share, node, place // given.picks)
            return likely.unless(share.uniform(place * given.inner + ~node.number) < chance, unlikely)

        _report(share, place, loops.repeat(Node.root(), lambda node: node.number < 0, descend))

    loops.fold(*share.span(given.count * given.picks), 1, None, draw)


@dataclasses.dataclass(frozen=True)
class Heap:
    """Nodes from index 1 on, with the cheapest first."""

    address: Int
    size: Int

    def __getitem__(self, index: Int) -> Node:
        return Node(load(self.address + 2 * WORD * index, F64), load(self.address + 2 * WORD * index + WORD))

    def __setitem__(self, index: Int, node: Node) -> None:
        store(self.address + 2 * WORD * index, node.cost)
        store(self.address + 2 * WORD * index + WORD, node.number)

    def _raise_from(self, hole: Int, node: Node) -> None:
        def lower_parent(index: Int) -> Int:
            self[index] = self[index >> 1]
            return index >> 1

        self[loops.repeat(hole, lambda index: (index > 1) & node.precedes(self[index >> 1]), lower_parent)] = node

    def plus(self, node: Node) -> Heap:
        self._raise_from(self.size + 1, node)
        return Heap(self.address, self.size + 1)

    def without_first(self) -> Heap:
        def lift_child(index: Int) -> Int:
            child = 2 * index + self[2 * index + 1].precedes(self[2 * index]).to(I64)
            self[index] = self[child]
            return child

        self._raise_from(
            loops.repeat(simd.constant(1), lambda index: 2 * index < self.size, lift_child), self[self.size]
        )
        return Heap(self.address, self.size - 1)


def _search(share: Share, room: Int, vector: Int) -> None:
    """A node is at least as likely as any leaf under it, so leaves reach the front of the heap in order."""
    first, stop = vector * share.operands.picks, (vector + 1) * share.operands.picks

    def open_node(heap: Heap) -> Heap:
        likely, unlikely, chance = _branches(share, heap[1], vector)
        fault = Node(simd.constant(-math.inf, F64), simd.constant(0))  # a leaf that goes before all else
        return (
            heap.without_first()
            .plus(likely.unless(chance != chance, fault))
            .plus(unlikely.unless(chance != chance, fault))
        )

    def next_leaf(heap: Heap, place: Int) -> Heap:
        heap = loops.repeat(heap, lambda now: now[1].number < 0, open_node)
        leaf = heap[1]
        _report(share, place, Node(where(leaf.cost < 0.0, math.nan, leaf.cost), leaf.number))
        return loops.only_if(leaf.cost >= 0.0, heap, Heap.without_first)

    loops.fold(first, stop, 1, Heap(room, simd.constant(0)).plus(Node.root()), next_leaf)


def _best(share: Share) -> None:
    pool = Record(Pool, share.call.pool)
    room = call_c(pool.allocate, 2 * WORD * (share.operands.inner + 2))  # pages that it never reaches cost nothing
    with simd.when(room == 0):
        share.call.set(lacks_memory=1)
    with simd.when(room != 0):
        loops.fold(*share.span(share.operands.count), 1, None, lambda _, vector: _search(share, room, vector))
        call_c(pool.free, room)


def exports(variant: MatrixVariant) -> dict[str, Any]:
    return shares.exports(variant, Operands, {"best": _best, "draws": _draws}[variant.job])
