"""The distribution that negative classes are drawn from."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

import numpy as np
from numpy import ndarray

from softmaxx.backends.base import Backend
from softmaxx.backends.dispatch import NUMPY, untraced
from softmaxx.backends.formulas import Context
from softmaxx.core import kernels
from softmaxx.core.op import Op, Result
from softmaxx.core.types import Array, ArrayLike, Rng, Shape, Shaped
from softmaxx.ops import checks
from softmaxx.ops.output_layers.counts import checked_counts
from softmaxx.ops.softmax.forward import log_softmax

if TYPE_CHECKING:
    from pandas import Index


class _Options(NamedTuple):
    draws: int


def _alias_sample(context: Context, seed: Array, chances: Array, aliases: Array, rows: Array) -> list[Array]:
    """`rows` gives only its length."""
    backend, shape = context.backend, (context.options.draws, rows.shape[0])
    places = backend.arange(math.prod(shape), chances).reshape(shape)
    own, coins = (
        backend.hashed_integers(seed, places, chances.shape[0]),
        backend.hashed_uniforms(seed, places + math.prod(shape)),
    )
    return [context.xp.where(coins < backend.take_rows(chances, own), own, backend.take_rows(aliases, own))]


_ALIAS_SAMPLE = Op(
    "alias_sample",
    {"x": "", "chances": "v", "aliases": "v", "rows": "n d"},
    (Result("ids", "draws n", "index"),),
    formula=_alias_sample,
    kernel=kernels.AliasSample(),
    options=_Options,
)


class NoiseDistribution:
    """Classes with probabilities in proportion to counts ** power. A class with a count of 0 is never drawn.

    Setting up takes time in the number of classes, and each draw takes constant time.

    Attributes:
        log_probs: Of each class, in float64. Do not change them.

    >>> smx.NoiseDistribution([9, 1, 0], power=0.5).probs
    array([0.75, 0.25, 0.  ])
    """

    def __init__(self, counts: ArrayLike, power: float = 0.75) -> None:
        values, labels = checked_counts(counts)
        if not abs(exponent := checks.real("power", power)) < 1e300:
            raise ValueError(f"power is {power}; pass a number, such as 0.75")
        log_probs = log_softmax(exponent * np.log(np.where(values > 0, values, 1)), where=values > 0)
        self.__setstate__({"log_probs": log_probs, "labels": labels})

    def __getstate__(self) -> dict[str, object]:
        return {"log_probs": self.log_probs, "labels": self._labels}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.log_probs: ndarray = state["log_probs"]
        self._labels, self.likeliest = state.get("labels"), int(self.log_probs.argmax())
        self._chances, self._aliases = _alias_table(self.probs)

    def __len__(self) -> int:
        return len(self.log_probs)

    @property
    def probs(self) -> ndarray:
        return np.exp(self.log_probs)

    def sample(self, shape: SupportsIndex | Sequence[SupportsIndex], rng: Rng = None) -> ndarray:
        """Independent draws. `rng` is a seed or a NumPy Generator."""
        sizes = tuple(checks.integer("shape", each) for each in (shape if isinstance(shape, tuple | list) else [shape]))
        if min(sizes, default=0) < 0:
            raise ValueError(f"shape is {shape}; pass sizes that are 0 or more")
        return untraced(NoiseDistribution._sample)(self, sizes, rng)

    def _sample(self, shape: Shape, rng: Rng) -> ndarray:
        return self.draw(NUMPY, 1, np.empty((math.prod(shape), 0)), rng).reshape(shape)

    def draw(self, backend: Backend[Any], count: int, rows: Shaped, rng: Rng) -> Any:
        """[count, len(rows)] draws, on the device of `rows`."""
        tables = {"chances": backend.constant(self._chances, rows), "aliases": backend.constant(self._aliases, rows)}
        seed = backend.uniforms((), rng, rows)
        return backend.apply(
            _ALIAS_SAMPLE, seed, tables | {"rows": backend.stop_gradient(rows)}, options=_Options(count)
        )

    def check_labels(self, classes: "Index | None") -> None:
        """That the counts, if they had labels, were in the order of a labelled matrix's rows."""
        if classes is not None and self._labels is not None and classes.tolist() != self._labels:
            advice = "make it from counts.reindex(linear_weight.index)"
            raise ValueError(
                f"noise has other labels than linear_weight's rows, or has them in another order; {advice}"
            )


def _alias_table(probs: ndarray) -> tuple[ndarray, ndarray]:
    """For each of as many equal buckets as classes: the chance of its own class, and the class with the rest.

    Lay what the light classes lack end to end, and beside it what the heavy ones have to spare. A light bucket is
    filled by the heavy class at its start. That may overdraw the class, and then the next heavy one fills its bucket.
    """
    masses = probs * len(probs)
    is_heavy = masses >= min(1.0, masses.max())
    light, heavy = np.flatnonzero(~is_heavy), np.flatnonzero(is_heavy)
    lacking, spare = np.concatenate([[0], np.cumsum(1 - masses[light])]), np.cumsum(np.maximum(masses[heavy] - 1, 0))
    overdrawn = lacking[np.minimum(np.searchsorted(lacking, spare), len(light))] - spare
    buckets = np.empty((len(probs), 2))  # side by side, so that a draw costs one cache miss
    chances, aliases = buckets[:, 0], buckets[:, 1].view(np.int64)
    chances[light], chances[heavy] = masses[light], 1 - overdrawn
    aliases[light] = heavy[np.minimum(np.searchsorted(spare, lacking[:-1], "right"), len(heavy) - 1)]
    aliases[heavy] = np.append(heavy[1:], heavy[-1])
    return chances, aliases
