"""Nested tuples and dataclasses of Values, taken apart and put together again."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from softmaxx.cpu.codegen.simd import Value, where

Tree = TypeVar("Tree")


class Leaf(NamedTuple):
    dtype: np.dtype
    lanes: int


class Branch(NamedTuple):
    kind: type
    children: tuple["Shape", ...]


class Static(NamedTuple):
    """Anything else: known when compiling, and absent when running."""

    content: Hashable
    kind: type  # tells True from 1


Shape = Leaf | Branch | Static


def flatten(tree: Any) -> tuple[Shape, list[Value]]:
    if isinstance(tree, Value):
        return Leaf(tree.dtype, tree.lanes), [tree]
    if type(tree) is tuple:
        parts = [flatten(child) for child in tree]
    elif dataclasses.is_dataclass(type(tree)):
        parts = [flatten(getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    else:
        return Static(tree, type(tree)), []
    return Branch(type(tree), tuple(shape for shape, _ in parts)), [leaf for _, leaves in parts for leaf in leaves]


def leaves_of(shape: Shape) -> Iterator[Leaf]:
    if isinstance(shape, Leaf):
        yield shape
    elif isinstance(shape, Branch):
        for child in shape.children:
            yield from leaves_of(child)


def unflatten(shape: Shape, values: Iterable[Value]) -> Any:
    remaining = iter(values)
    if isinstance(shape, Leaf):
        return next(remaining)
    if isinstance(shape, Static):
        return shape.content
    children = [unflatten(child, remaining) for child in shape.children]
    return tuple(children) if shape.kind is tuple else shape.kind(*children)


def select(condition: Value, chosen: Tree, otherwise: Tree) -> Tree:
    return each(lambda yes, no: where(condition, yes, no), chosen, otherwise)


def each(function: Callable[..., Value], tree: Tree, *others: Tree) -> Tree:
    """Apply a function to the matching Values of trees of one shape."""
    shape, values = flatten(tree)
    return unflatten(shape, map(function, values, *(flatten(other)[1] for other in others)))
