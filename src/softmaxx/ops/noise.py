"""The distribution that negative classes are drawn from."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from softmaxx.cpu import sparse as matrices
from softmaxx.frameworks.dispatch import untraced
from softmaxx.frameworks.numpy_random import generator
from softmaxx.frameworks.numpy_routines import crew
from softmaxx.ops import checks
from softmaxx.ops.contrasts import Host
from softmaxx.ops.softmax import log_softmax


class NoiseDistribution:
    """Classes with probabilities in proportion to counts ** power. A class with a count of 0 is never drawn.

    Setting up takes time in the number of classes, and each draw takes constant time.

    Attributes:
        log_probs: Of each class, in float64. Do not change them.
    """

    def __init__(self, counts: Any, power: float = 0.75) -> None:
        counts = checks.counts(counts)
        if not abs(exponent := checks.real("power", power)) < 1e300:
            raise ValueError(f"power is {power}; pass a number, such as 0.75")
        self.log_probs = log_softmax(exponent * np.log(np.where(counts > 0, counts, 1)), where=counts > 0)
        self._prepare()

    def _prepare(self) -> None:
        self._buckets = _alias_table(self.probs)
        self._aliases, self.likeliest = self._buckets[:, 1].astype(np.int64), int(self.log_probs.argmax())

    def __getstate__(self) -> dict[str, ndarray]:
        return {"log_probs": self.log_probs}

    def __setstate__(self, state: dict[str, ndarray]) -> None:
        self.log_probs = state["log_probs"]
        self._prepare()

    def __len__(self) -> int:
        return len(self.log_probs)

    @property
    def probs(self) -> ndarray:
        return np.exp(self.log_probs)

    def sample(self, shape: int | tuple[int, ...], rng: Any = None) -> ndarray:
        """Independent draws. `rng` is a seed or a NumPy Generator."""
        sizes = tuple(checks.integer("shape", each) for each in (shape if isinstance(shape, tuple | list) else [shape]))
        if min(sizes, default=0) < 0:
            raise ValueError(f"shape is {shape}; pass sizes that are 0 or more")
        return untraced(lambda: self.draw(Host(crew()), generator(rng).random(), sizes))()

    def draw(self, tools: Any, seed: Any, shape: Any) -> Any:
        """For the losses, which draw where their inputs are."""
        if isinstance(tools, Host):
            return matrices.draw_aliases(tools.crew, self._buckets, float(seed), shape)
        places = tools.positions(math.prod(shape)).reshape(shape)
        own, coins = tools.integers(seed, places, len(self)), tools.uniforms(seed, places + math.prod(shape))
        return tools.xp.where(coins < tools.constant(self._buckets)[own, 0], own, tools.constant(self._aliases)[own])


def _alias_table(probs: ndarray) -> ndarray:
    """For each of as many equal buckets as classes: the share that its own class has, and the class with the rest.

    Lay what the light classes lack end to end, and beside it what the heavy ones have to spare. A light bucket is
    filled by the heavy class at its start. That may overdraw the class, and then the next heavy one fills its bucket.
    """
    masses = probs * len(probs)
    is_heavy = masses >= min(1.0, masses.max())
    light, heavy = np.flatnonzero(~is_heavy), np.flatnonzero(is_heavy)
    lacking, spare = np.concatenate([[0], np.cumsum(1 - masses[light])]), np.cumsum(np.maximum(masses[heavy] - 1, 0))
    overdrawn = lacking[np.minimum(np.searchsorted(lacking, spare), len(light))] - spare
    buckets = np.empty((len(probs), 2))
    buckets[light, 0] = masses[light]
    buckets[light, 1] = heavy[np.minimum(np.searchsorted(spare, lacking[:-1], "right"), len(heavy) - 1)]
    buckets[heavy, 0], buckets[heavy, 1] = 1 - overdrawn, np.append(heavy[1:], heavy[-1])
    return buckets
