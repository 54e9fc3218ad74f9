"""The softmax family over ragged groups, as in choice models and graph attention."""

import numpy as np
from numpy.typing import ArrayLike

from softmaxx.frameworks.numpy_groups import apply_to_groups
from softmaxx.ops.softmax import LOG_SOFTMAX, LOGSUMEXP, SOFTMAX


def segment_softmax(x: ArrayLike, segment_ids: ArrayLike) -> np.ndarray:
    """The softmax within each group of entries along axis 0 that share an id. Further axes are independent.

    `segment_ids` holds one integer, 0 or more, for each entry of axis 0, in any order. Sorted ids are fastest.
    """
    return apply_to_groups(SOFTMAX, x, segment_ids)


def segment_log_softmax(x: ArrayLike, segment_ids: ArrayLike) -> np.ndarray:
    """The log_softmax within each group. The arguments are those of `segment_softmax`."""
    return apply_to_groups(LOG_SOFTMAX, x, segment_ids)


def segment_logsumexp(x: ArrayLike, segment_ids: ArrayLike) -> np.ndarray:
    """The logsumexp of each group. Entry k along axis 0 is that of id k, and -inf if that id does not occur."""
    return apply_to_groups(LOGSUMEXP[False, False], x, segment_ids)
