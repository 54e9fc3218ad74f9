"""The attention kernels: how their work is cut into tasks, and dropout's draws.

Query i keeps the keys from "first" + i to "last" + i. Every kernel has "logsumexp", whose shape is that of the queries.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from softmaxx.core.iteration import ArrayLayout
from softmaxx.core.kernels import MatrixKernel, Shapes

KEY_BLOCK = 96  # keys in a tile of scores, which must stay in the first-level cache
QUERY_BLOCK = 256  # queries that share one packed block of keys
WIDEST_PANEL = 64  # queries in a register tile, with AVX-512; any other count divides it
KEY_SPAN = 6 * KEY_BLOCK  # the keys of one task, where a head's keys are shared out
FEW_QUERIES = 12  # up to here, the queries would leave too many lanes empty
FEW_ROWS = 32  # queries, of any heads in a group, that share one read of the keys
MOST_SPANS = 32
SUMS_BYTES = 9 << 19  # room for the float32 sums of gradients that are stored in a half type
DRAW_BITS = 31

_SCALARS = "scale", "softcap", "dropout"
_ARRAYS = {  # each operand's axes after the leading ones
    **dict.fromkeys(("x", "key", "value", "output", "grad_output", "grad_x", "grad_key", "grad_value"), 3),
    **dict.fromkeys(("where", "bias", "grad_bias"), 3),
    **dict.fromkeys(("logsumexp", "remainder", "grad_logsumexp"), 2),
    **dict.fromkeys(("sinks", "seeds"), 1),
    **dict.fromkeys(("first", "last"), 0),
}


def ceil_div(count: Any, size: Any) -> Any:
    return (count + size - 1) // size


def _mixed(words: Any) -> Any:
    words = words * 0x21F0AAAD & 2**DRAW_BITS - 1
    return (words ^ words >> 15) * 0x735A2D97 & 2**DRAW_BITS - 1


def place_hash(seed: Any, index: Any, is_key: bool) -> Any:
    """Of a query's or a key's index, for any integer type of 32 bits or more whose arithmetic wraps."""
    words = _mixed(2 * index + int(is_key)) ^ seed
    words = _mixed(words ^ words >> 16)
    return words ^ words >> 16


def draw(query_hash: Any, key_hash: Any) -> Any:
    """DRAW_BITS random bits. Dropout removes a weight if they are below its rate's share of their range."""
    return _mixed(query_hash ^ key_hash)


@dataclasses.dataclass(frozen=True)
class AttentionKernel(MatrixKernel):
    key_width: int = 0
    value_width: int = 0
    operands = (*_SCALARS, *_ARRAYS)
    flushes_subnormals = True

    def specialise(self, arrays: Sequence[ArrayLayout]) -> tuple[MatrixKernel, Sequence[ArrayLayout]]:
        """All get the same leading axes, at least one, and a stride of 0 along any axis that is broadcast."""
        shapes = {each.name: each.shape for each in arrays}
        leading = np.broadcast_shapes(
            (1,), *(shapes[name][: -axes or None] for name, axes in _ARRAYS.items() if name in shapes)
        )

        def view(array: ArrayLayout) -> ArrayLayout:
            if array.name in _SCALARS:
                return array
            padding = len(leading) + _ARRAYS[array.name] - len(array.shape)
            shape, strides = (1,) * padding + array.shape, (0,) * padding + array.strides
            strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
            if _ARRAYS[array.name] < 2:  # one number a head or batch entry; a last axis is kept for vectors
                return array._replace(shape=(*shape, 1), strides=(*strides, 0))
            if array.name in ("where", "bias", "grad_bias"):
                shape = (*shape[:-1], shapes["key"][-2])
            return array._replace(
                shape=(*leading, *shape[-2:]) if array.name == "logsumexp" else shape, strides=strides
            )

        kernel = dataclasses.replace(self, key_width=shapes["key"][-1], value_width=shapes["value"][-1])
        return kernel, list(map(view, arrays))

    def cost(self, shapes: Shapes) -> int:
        return math.prod(shapes["logsumexp"]) * (shapes["key"][-2] + 16) * (self.key_width + self.value_width) // 16


@dataclasses.dataclass(frozen=True)
class Attention(AttentionKernel):
    """Gives "output", "logsumexp" and the "remainder" that rounding took from that. A task has one block of queries."""

    is_always_tiled: bool = False

    def specialise(self, arrays: Sequence[ArrayLayout]) -> tuple[MatrixKernel, Sequence[ArrayLayout]]:
        (heads, length, _), groups = arrays[0].shape[-3:], arrays[1].shape[-3]
        if length > FEW_QUERIES or self.is_always_tiled:
            return super().specialise(arrays)
        return FewQueries(height=min(4, heads // groups * length)).specialise(arrays)

    def tasks(self, shapes: Shapes, threads: int) -> int:
        groups, heads = key_groups(shapes)
        panels = heads * ceil_div(shapes["logsumexp"][-1], WIDEST_PANEL)
        wanted = max(ceil_div(panels, QUERY_BLOCK // WIDEST_PANEL), ceil_div(4 * (threads - 1), groups))
        return groups * min(wanted, panels)


def key_groups(shapes: Shapes) -> tuple[int, int]:
    """How many key heads there are in all, and how many query heads each has."""
    *leading, heads, _ = shapes["logsumexp"]
    return math.prod(leading) * shapes["key"][-3], heads // shapes["key"][-3]


@dataclasses.dataclass(frozen=True)
class FewQueries(AttentionKernel):
    """The same results. A task has up to FEW_ROWS queries of one key head, and all its keys or one span of them."""

    height: int = 1  # queries in a register tile

    def cost(self, shapes: Shapes) -> int:
        return 4 * super().cost(shapes)

    def tasks(self, shapes: Shapes, threads: int) -> int:
        groups, heads = key_groups(shapes)
        whole = groups * ceil_div(heads * shapes["logsumexp"][-1], FEW_ROWS)
        spans = max(1, min(MOST_SPANS, shapes["key"][-2] // KEY_SPAN))
        return whole * (spans if threads > 1 and whole < 8 * threads else 1)


@dataclasses.dataclass(frozen=True)
class AttentionGrad(AttentionKernel):
    """Gives the gradients of x, key and value.

    Usually a task makes all three for one key head, with five matrix products for each tile. If that would leave
    threads idle, or the keys' sums would not fit, some tasks own a block of queries and the others a span of keys. Both
    kinds then compute the scores, so a tile costs seven products. The bits are the same.
    """

    is_half: bool = False

    def specialise(self, arrays: Sequence[ArrayLayout]) -> tuple[MatrixKernel, Sequence[ArrayLayout]]:
        kernel, views = super().specialise(arrays)
        assert isinstance(kernel, AttentionGrad)
        return dataclasses.replace(kernel, is_half=arrays[0].dtype.itemsize == 2), views

    def cost(self, shapes: Shapes) -> int:
        return 3 * super().cost(shapes)

    def tasks(self, shapes: Shapes, threads: int) -> int:
        (groups, heads), length, keys = key_groups(shapes), shapes["logsumexp"][-1], shapes["key"][-2]
        fits = not self.is_half or keys <= self.most_summed_keys
        if fits and 5 * ceil_div(groups, threads) * threads <= 7 * groups:
            return groups
        return groups * (heads * ceil_div(length, QUERY_BLOCK) + ceil_div(keys, KEY_SPAN))

    @property
    def most_summed_keys(self) -> int:
        return max(KEY_SPAN, SUMS_BYTES // (4 * (self.key_width + self.value_width + 1)))


class BiasGrad(AttentionKernel):
    """Gives "grad_bias". A task has a block of it, and visits all the scores that this was broadcast to."""

    def tasks(self, shapes: Shapes, threads: int) -> int:
        *heads, length, keys = shapes["grad_bias"]
        return math.prod(heads) * ceil_div(length, QUERY_BLOCK) * ceil_div(keys, KEY_SPAN)
