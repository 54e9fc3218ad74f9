"""The error that every framework's `asserted` raises, once the values exist."""

import numpy as np

NOTHING_TO_DRAW = "at index {index}, a row of logits holds NaN or is all -inf or dropped, so there is nothing to draw"


def raise_unless(is_valid: np.ndarray, values: np.ndarray, message: str, origin: int | np.ndarray = 0) -> None:
    """`message` may show the first invalid entry's {value} and {index}. `origin` is the index of a chunk's start."""
    if not is_valid.all():
        place = np.unravel_index(is_valid.argmin(), is_valid.shape)
        value = np.broadcast_to(values, is_valid.shape)[place]
        raise ValueError(message.format(value=value, index=tuple(map(int, np.add(place, origin)))))
