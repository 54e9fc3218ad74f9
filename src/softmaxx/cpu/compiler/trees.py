"""Trees of Values: nested tuples, lists and dataclasses. Anything else in one is a compile-time constant."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar, cast

from softmaxx.cpu.compiler.values import Value, where

Tree = TypeVar("Tree")


def map_leaves(function: Callable[..., object], tree: Tree, *others: Tree) -> Tree:
    """Apply a function to the matching Values of trees of one shape."""
    if isinstance(tree, Value):
        return cast(Tree, function(tree, *others))
    if isinstance(tree, tuple | list):
        return type(tree)(map_leaves(function, *children) for children in zip(tree, *others, strict=True))
    if dataclasses.is_dataclass(type(tree)):
        fields = zip(*(vars(each).values() for each in (tree, *others)), strict=True)
        return type(tree)(*(map_leaves(function, *children) for children in fields))
    assert all(other == tree for other in others), "only the Values of the trees may differ"
    return tree


def leaves(tree: object) -> list[Value]:
    found: list[Value] = []
    map_leaves(found.append, tree)
    return found


def select(condition: Value, chosen: Tree, otherwise: Tree) -> Tree:
    return map_leaves(lambda yes, no: where(condition, yes, no), chosen, otherwise)
