"""The class counts that a noise distribution or a tree is built from."""

import math

import numpy as np

from softmaxx.backends.dispatch import labels_of
from softmaxx.core.validation import raise_unless
from softmaxx.ops import checks


def checked_counts(counts: object) -> tuple[np.ndarray, list[object] | None]:
    """How often each class occurs, in float64; and the classes' labels, if they have any that are not positions."""
    values = np.ma.filled(checks.host_array("counts", counts).astype(np.float64), 0)
    if values.ndim != 1 or not values.size:
        raise ValueError(f"counts has shape {values.shape}; pass one number for each class")
    is_valid = (values >= 0) & (values < math.inf)
    raise_unless(is_valid, values, "counts is {value} at index {index[0]}; each must be finite and 0 or more")
    if not values.any():
        raise ValueError("counts is all 0; at least one class must occur")
    labelled, positions = labels_of("counts", counts), range(len(values))
    if labelled is None or labelled.indexes[0] is None or (labels := labelled.indexes[0].tolist()) == list(positions):
        return values, None
    if set(labels) == set(positions):  # as from value_counts()
        advice = "pass counts.sort_index() if they are the classes, or counts.to_numpy() to go by position"
        raise ValueError(f"counts is labelled by the integers from 0, but not in order; {advice}")
    return values, labels
