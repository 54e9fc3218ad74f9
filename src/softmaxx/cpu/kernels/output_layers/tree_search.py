"""Walks down the tree of a hierarchical softmax, to its most likely leaves or to random ones."""

from __future__ import annotations

import dataclasses
import math

from softmaxx.core import splitmix
from softmaxx.core.kernels import TreeSample
from softmaxx.cpu.compiler import trees
from softmaxx.cpu.compiler.control import Exports, Variable, for_range, loop, when
from softmaxx.cpu.compiler.isa import lanes_of
from softmaxx.cpu.compiler.memory import WORD, load, store
from softmaxx.cpu.compiler.values import F64, I64, Int, Value, constant, maximum, where
from softmaxx.cpu.kernels.output_layers.matrix_rows import as_id, dot
from softmaxx.cpu.math.functions import exp_neg, log1p_up_to_one
from softmaxx.cpu.runtime.workspaces import allocated
from softmaxx.cpu.tiling.tasks import Task, task_function
from softmaxx.cpu.tiling.variants import MatrixVariant

_TOLERANCE = 2.0**-54
_NODE_BYTES = 2 * WORD


@dataclasses.dataclass(frozen=True)
class Node:
    cost: Value  # minus its log-probability
    number: Value  # a leaf's class, or the complement (~) of an inner node's row

    @staticmethod
    def of(cost: float, number: int) -> Node:
        return Node(constant(cost, F64), constant(number))

    def precedes(self, other: Node) -> Value:
        """Among equals, inner nodes come first, so that leaves come in the order of their classes."""
        return (self.cost < other.cost) | ((self.cost == other.cost) & (self.number < other.number))


def _children(task: Task, node: Node, n: Value) -> tuple[Node, Node, Value]:
    """An inner node's likelier child, its other child, and the chance of the latter, which is NaN on any fault."""
    row = ~node.number
    first, second = (as_id(task["children"][row, side]) for side in (0, 1))  # side 1 has sigmoid(score)
    score = where(maximum(~first, ~second) < task["matrix"].shape[0], dot(task, row, n).to(F64), math.nan)
    small = exp_neg(abs(score).broadcast(lanes_of(F64)), _TOLERANCE).lane(0)
    cost = node.cost + log1p_up_to_one(small, _TOLERANCE)
    left, right = Node(cost + maximum(0.0, score), first), Node(cost + maximum(0.0, -score), second)
    return trees.select(score > 0.0, right, left), trees.select(score > 0.0, left, right), small / (1.0 + small)


def _sample(task: Task) -> None:
    ids, inner_nodes, seed = task["ids"], task["matrix"].shape[0], task["seed"][()].to(F64)
    for place in for_range(*task.span(ids.shape[0] * ids.shape[1])):
        n, node, depth = place // ids.shape[1], Variable(Node.of(0, ~0)), Variable(constant(0))
        with loop() as break_if:
            likely, unlikely, chance = _children(task, node.value, n)
            coin = splitmix.uniforms(seed, place * inner_nodes + ~node.value.number, I64, F64)
            node.value = trees.select(coin < chance, unlikely, likely)
            depth.value += 1
            break_if((node.value.number >= 0) | (chance != chance) | (depth.value >= inner_nodes))
        leaf = node.value
        ids[n, place % ids.shape[1]] = where((leaf.cost == leaf.cost) & (leaf.number >= 0), leaf.number, -1)


class Heap:
    """A binary heap of nodes from index 1 on, with the cheapest first."""

    def __init__(self, address: Value) -> None:
        self.address, self.size = address, Variable(constant(0))

    def __getitem__(self, index: Int) -> Node:
        return Node(load(self.address + _NODE_BYTES * index, F64), load(self.address + _NODE_BYTES * index + WORD))

    def __setitem__(self, index: Int, node: Node) -> None:
        store(self.address + _NODE_BYTES * index, node.cost)
        store(self.address + _NODE_BYTES * index + WORD, node.number)

    def _sift_up(self, hole: Variable[Value], node: Node) -> None:
        with loop() as break_if:
            break_if(hole.value <= 1)
            parent = self[hole.value >> 1]
            break_if(~node.precedes(parent))
            self[hole.value] = parent
            hole.value >>= 1
        self[hole.value] = node

    def push(self, node: Node) -> None:
        self.size.value += 1
        self._sift_up(Variable(self.size.value), node)

    def pop(self) -> None:
        hole = Variable(constant(1))
        with loop() as break_if:
            left = 2 * hole.value
            break_if(left >= self.size.value)
            child = left + self[left + 1].precedes(self[left]).to(I64)
            self[hole.value] = self[child]
            hole.value = child
        self._sift_up(hole, self[self.size.value])
        self.size.value -= 1


def _best_first_search(task: Task, heap: Heap, n: Value) -> None:
    """A node is at least as likely as any leaf under it, so leaves reach the front of the heap in order."""
    fault = Node.of(-math.inf, 0)  # a leaf that goes before all else, and stays
    heap.push(Node.of(0, ~0))
    for rank in for_range(0, task["ids"].shape[1]):
        with when(heap.size.value == 0):
            heap.push(fault)
        with loop() as break_if:
            break_if(heap[1].number >= 0)
            likely, unlikely, chance = _children(task, heap[1], n)
            is_faulty = (chance != chance) | (heap.size.value > task["matrix"].shape[0])  # only a cycle grows so
            heap.pop()
            for child in likely, unlikely:
                heap.push(trees.select(is_faulty, fault, child))
        leaf = heap[1]
        task["ids"][n, rank] = where(leaf.cost >= 0.0, leaf.number, -1)
        task["log_probs"][n, rank] = where(leaf.cost >= 0.0, 0.0 - leaf.cost, math.nan)
        with when(leaf.cost >= 0.0):
            heap.pop()


def _top_k(task: Task) -> None:
    with allocated(task.arguments, _NODE_BYTES * (task["matrix"].shape[0] + 3)) as address:
        for n in for_range(*task.span(task["ids"].shape[0])):
            _best_first_search(task, Heap(address), n)


def exports(variant: MatrixVariant) -> Exports:
    return {"run_task": task_function(variant, _sample if isinstance(variant.kernel, TreeSample) else _top_k)}
