"""Makes a NumPy Generator of an `rng` argument."""

import functools
import os
from typing import Any

import numpy as np


@functools.cache
def _unseeded(process: int) -> "np.random.Generator":
    """Making one takes longer than a draw. A forked child must not repeat its parent's numbers."""
    return np.random.default_rng()


def generator(rng: Any) -> "np.random.Generator":
    if rng is None:
        return _unseeded(os.getpid())
    if isinstance(rng, list | tuple):  # NumPy would take it for one long seed
        raise TypeError(f"rng is a {type(rng).__name__}, but only `sample` takes one for each row; pass just one")
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        choices = "a seed that is 0 or more, a NumPy Generator or, with tensors, a torch.Generator"
        raise type(error)(f"rng is {rng!r}; pass {choices}") from None
