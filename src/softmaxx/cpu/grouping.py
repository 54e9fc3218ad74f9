"""Brings equal ids together."""

import numpy as np


def _runs(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bounds of each run of equal ids, and its id."""
    is_bound = np.empty(len(ids) + 1, bool)
    is_bound[0] = is_bound[-1] = True
    np.not_equal(ids[1:], ids[:-1], out=is_bound[1:-1])
    bounds = is_bound.nonzero()[0]
    return bounds, ids.take(bounds[:-1])


def _is_sorted(ids: np.ndarray) -> bool:
    return not (ids[1:] < ids[:-1]).any()


def group(ids: np.ndarray) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
    """The stable order that sorts the ids (None if they are sorted), and the runs in that order."""
    if _is_sorted(ids[:64]):
        bounds, labels = _runs(ids)
        if _is_sorted(labels):
            return None, bounds, labels
    index_bits = len(ids).bit_length()
    if max(int(ids.max()), -int(ids.min())).bit_length() + index_bits > 63:
        order = np.argsort(ids, kind="stable")
        return order, *_runs(ids[order])
    keys = np.left_shift(ids, index_bits, dtype=np.int64, casting="unsafe")  # a plain sort is far faster than argsort
    keys |= np.arange(len(ids))
    keys.sort()
    order = keys & (1 << index_bits) - 1
    keys >>= index_bits
    return order, *_runs(keys)
