"""Turns any shape, axes and strides into the fewest nested loops over rows and their entries."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

SHORTEST_STRETCH = 3
NARROWEST_RAGGED = 3

# How vectors lie: along a row; across rows, a lane each; or across short rows that are first transposed.
Direction = Literal["along", "across", "packed"]


class ArrayLayout(NamedTuple):
    """All there is to know about an array but its address."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype


class Argument(NamedTuple):
    """An operand of a kernel on rows."""

    name: str
    dtype: np.dtype
    strides: tuple[int, ...]  # against the common shape: 0 where it broadcasts
    per_row: bool
    is_scratch: bool = False


class Dimension(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each operand, in bytes


class Layout(NamedTuple):
    direction: Direction
    kept: list[Dimension]  # the first numbers the rows of a tile
    reduced: list[Dimension]  # the first numbers the columns of a segment
    is_ragged: bool = False


def nearness(stride: int) -> float:
    """Orders dimensions from the innermost. A broadcast one has no place in memory, so it goes last."""
    return abs(stride) or math.inf


def _merged(dimensions: Sequence[Dimension]) -> list[Dimension]:
    """Innermost first by the first operand, with neighbours joined where every operand allows."""
    merged: list[Dimension] = []
    for size, strides in sorted(reversed(dimensions), key=lambda dimension: nearness(dimension.strides[0])):
        if size == 1:
            continue
        if merged and strides == tuple(stride * merged[-1].size for stride in merged[-1].strides):
            merged[-1] = Dimension(size * merged[-1].size, merged[-1].strides)
        else:
            merged.append(Dimension(size, strides))
    return merged


def arrange(shape: Sequence[int], axes: Sequence[int], strides: Sequence[Sequence[int]], longest_packed: int) -> Layout:
    dimensions = [Dimension(size, tuple(each[axis] for each in strides)) for axis, size in enumerate(shape)]
    kept = _merged([dimension for axis, dimension in enumerate(dimensions) if axis not in axes])
    reduced = _merged([dimensions[axis] for axis in sorted(axes)])
    single = Dimension(1, (0,) * len(strides))
    row_stride = abs(reduced[0].strides[0]) if reduced else math.inf
    if kept and (not reduced or nearness(kept[0].strides[0]) < row_stride):
        return Layout("across", kept, reduced or [single])
    lone = (each for axis, each in enumerate(dimensions) if each.size == 1 and axis not in axes)
    if reduced and reduced[0].size > longest_packed and any(nearness(each.strides[0]) < row_stride for each in lone):
        return Layout("across", [single, *kept], reduced)  # a slice of one column sums as it did among the others
    if len(kept) > 1 and kept[0].size < 16:  # too few to fill a tile
        kept.sort(key=lambda dimension: -dimension.size)
    reduced = reduced or [single]
    is_short = len(reduced) == 1 and reduced[0].size <= longest_packed
    return Layout("packed" if is_short else "along", kept or [single], reduced)


def flat(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> Layout:
    """For entries that are independent. The innermost dimension serves as a row, unless it is very short."""
    dimensions = _merged([Dimension(size, tuple(each[axis] for each in strides)) for axis, size in enumerate(shape)])
    if dimensions and dimensions[0].size < SHORTEST_STRETCH:
        dimensions.sort(key=lambda dimension: -dimension.size)
    single = Dimension(1, (0,) * len(strides))
    return Layout("along", dimensions[1:] or [single], dimensions[:1] or [single])


def ragged(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> Layout:
    """For a shape of (slabs, groups, columns), where each group covers only some of the columns."""
    slabs, groups, columns = (Dimension(size, tuple(each[axis] for each in strides)) for axis, size in enumerate(shape))
    if slabs.size >= NARROWEST_RAGGED and nearness(slabs.strides[0]) < nearness(columns.strides[0]):
        return Layout("across", [slabs, groups], [columns], is_ragged=True)
    return Layout("along", [groups, slabs], [columns], is_ragged=True)
