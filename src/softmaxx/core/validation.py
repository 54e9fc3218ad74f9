"""Checks of values on the host, and the messages that several layers raise."""

import numpy as np

IGNORED = -100  # the target that leaves a row out, as in PyTorch
NOTHING_TO_DRAW = "at index {index}, a row of logits holds NaN or is all -inf or dropped, so there is nothing to draw"


def raise_unless(is_valid: np.ndarray, values: np.ndarray, message: str, origin: int | np.ndarray = 0) -> None:
    """`message` may show the first invalid entry's {value} and {index}. `origin` is the index of a chunk's start."""
    if not is_valid.all():
        place = np.unravel_index(is_valid.argmin(), is_valid.shape)
        value = np.broadcast_to(values, is_valid.shape)[place]
        raise ValueError(message.format(value=value, index=tuple(map(int, np.add(place, origin)))))


def check_ids(name: str, ids: np.ndarray, classes: int, ignored: int | None = None) -> None:
    """That they are integers from 0 up to `classes`, or `ignored`."""
    if ids.dtype.kind not in "biu" and ids.size:
        raise TypeError(f"{name} has dtype {ids.dtype}; pass integers")
    if ids.size and (ids.min() < 0 or int(ids.max()) >= classes):
        values, advice = ids.astype(np.float64), f"labels for {classes} classes run from 0 to {classes - 1}"
        advice += ", so use binary_cross_entropy for binary scores" if classes == 1 else ""
        advice += "" if ignored is None else f", and {ignored} leaves a row out"
        is_valid = ((values >= 0) & (values < classes)) | (values == ignored)
        raise_unless(is_valid, ids, f"{name} is {{value}} at index {{index}}; {advice}")
