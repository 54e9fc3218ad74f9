"""What an Op's formula knows of its rows, and what a Routine's may use."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from softmaxx.frameworks import Shape


class Rows:
    """Reductions along the axes of a call.

    A formula's inputs all have x's rank, or are Python floats. Its results for each row keep that rank too.
    From `xp` it may use only what NumPy, PyTorch and JAX spell alike.
    """

    def __init__(self, xp: Any, axes: Shape, largest: float = math.inf) -> None:
        self.xp, self.axes, self.largest = xp, axes, largest  # the most that the result's type holds

    def sum(self, values: Any) -> Any:
        return self.xp.sum(values, axis=self.axes, keepdims=True) if self.axes else values

    def max(self, values: Any) -> Any:
        return self.xp.amax(values, axis=self.axes, keepdims=True) if self.axes else values

    def first(self, values: Any) -> Any:
        return values[tuple(slice(1) if i in self.axes else slice(None) for i in range(values.ndim))]

    def spread(self, per_row: Any) -> Any:
        """A number for each row, in a form that broadcasts against the entries."""
        return per_row

    def take(self, values: Any, indices: Any) -> Any:
        """Along the last axis, as is `search`. Frameworks spell these differently."""
        raise NotImplementedError

    def widen(self, values: Any) -> Any:
        """In the widest float there is."""
        raise NotImplementedError

    def search(self, rising: Any, targets: Any) -> Any:
        """How many of each row's rising values are at most each of its targets."""
        raise NotImplementedError

    def frozen(self, values: Any) -> Any:
        """The same numbers, with no derivative."""
        raise NotImplementedError

    def uniforms(self, seed: Any, like: Any) -> Any:
        """Numbers from 0 up to 1, in the shape of `like`, that depend only on a seed in that range."""
        raise NotImplementedError

    def columns(self, values: Any) -> Any:
        """Each entry's place along the one axis."""
        shape = [size if i in self.axes else 1 for i, size in enumerate(values.shape)]
        return self.xp.reshape(
            self.xp.arange(values.shape[self.axes[0]], device=getattr(values, "device", None)), shape
        )


class Tools(Protocol):
    """What a Routine's formula needs that frameworks spell differently."""

    xp: Any

    def constant(self, table: np.ndarray) -> Any:
        """A table that never changes, on the inputs' device. It is copied there once."""

    def take_rows(self, matrix: Any, ids: Any) -> Any:
        """matrix[ids], whose gradient is sparse if the call asked for that."""

    def positions(self, count: int) -> Any:
        """The integers up to `count`."""

    def uniforms(self, seed: Any, places: Any, stride: int = 1, offsets: Any = 0) -> Any:
        """The kernels' random numbers from 0 up to 1, for the places `places * stride + offsets`."""

    def integers(self, seed: Any, places: Any, count: int) -> Any:
        """The same numbers times `count`, rounded down."""

    def by_tiles(self, function: Callable[[Any], Any], rows: int, tile_rows: int) -> Any:
        """A function's results for each tile, an index of some rows, joined. Autograd keeps none of its temporaries."""
