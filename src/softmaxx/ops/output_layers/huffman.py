"""The binary tree of a hierarchical softmax."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from softmaxx.backends.base import Backend
from softmaxx.backends.dispatch import NUMPY
from softmaxx.core.types import Array
from softmaxx.ops.output_layers.sampled_scores import Candidates

_ABOVE_ROOT = -2  # a slot whose node is -1 and whose side is 0: it scores -inf, at no loss


class Tree:
    """`children` is [V - 1, 2], for the inner nodes level by level from the root. An entry is a leaf's class, or the
    complement (~) of an inner node's number. Its flat index is that child's slot: twice its parent, plus its side."""

    def __init__(self, children: ndarray) -> None:
        self.children, self.classes = _checked(children), len(children) + 1
        nodes = self.children.ravel()
        self.leaf_slots = np.full(self.classes, _ABOVE_ROOT)
        self.leaf_slots[nodes[nodes >= 0]] = np.flatnonzero(nodes >= 0)
        self.inner_slots = np.concatenate([[_ABOVE_ROOT], np.flatnonzero(nodes < 0), [_ABOVE_ROOT]])
        self.parent_slots = self.inner_slots.repeat(2)
        self.likeliest, levels = int(self.leaf_slots.argmin()), [0, 1][: self.classes]
        while levels[-1] < len(children):
            levels.append(1 + int(np.searchsorted(self.inner_slots[1:-1], 2 * levels[-1])))
        self.levels = tuple(levels)  # the first inner node of each, and the end

    @staticmethod
    def from_counts(counts: ndarray) -> "Tree":
        """Huffman's, from two sorted queues. Among equals a leaf goes first, which keeps the tree shallow."""
        order = np.argsort(counts, kind="stable")
        leaves, classes = [*(counts[order] / counts.max()).tolist(), math.inf], order.tolist()
        inner = len(classes) - 1
        sums, taken, leaf, merged = [0.0] * inner, [], 0, 0
        for step in range(2 * inner):
            if merged == step // 2 or leaves[leaf] <= sums[merged]:
                sums[step // 2] += leaves[leaf]
                taken.append(classes[leaf])
                leaf += 1
            else:
                sums[step // 2] += sums[merged]
                taken.append(~(inner - 1 - merged))
                merged += 1
        return Tree(np.array(taken[::-1], np.int64).reshape(inner, 2))

    def candidates(self, backend: Backend[Any], target: Array, negatives: None) -> Candidates:
        """As a sampled_scores.Chooser: the decisions on the way to each target."""
        links, leaves = (backend.constant(each, target) for each in (self.parent_slots, self.leaf_slots))
        path = [backend.take_rows(leaves, target[None])]
        deepest = int(path[0].max(initial=0)) >> 1 if backend is NUMPY else self.classes - 2
        for _ in range(sum(start <= deepest for start in self.levels[1:])):
            path.append(links[path[-1]])
        slots = backend.xp.concatenate(path)
        return Candidates(slots >> 1, signs=1 - 2 * (slots & 1))


def _checked(children: ndarray) -> ndarray:
    """Kernels follow these numbers, so a tree from a file must be sound."""
    if children.dtype.kind == "i" and children.shape[1:] == (2,):
        nodes = children.ravel()
        slots = np.flatnonzero(nodes < 0)
        numbers = np.arange(1, len(children))
        has_every_leaf = not len(children) or np.array_equal(np.sort(nodes[nodes >= 0]), np.arange(len(children) + 1))
        if has_every_leaf and np.array_equal(~nodes[slots], numbers) and (slots // 2 < numbers).all():
            return np.array(children, np.int64, order="C")
    raise ValueError("the tree is damaged: it must hold each class once, under inner nodes in level order")
