"""The softmax family over ragged groups, as in choice models and graph attention."""

from typing import Any

from softmaxx.frameworks.dispatch import framework_of
from softmaxx.ops.softmax import LOG_SOFTMAX, LOGSUMEXP, SOFTMAX


def segment_softmax(x: Any, segment_ids: Any) -> Any:
    """The softmax within each group of entries along axis 0 that share an id. Further axes are independent.

    `segment_ids` holds one integer, 0 or more, for each entry of axis 0, in any order. Sorted ids are fastest.
    If `x` is from pandas or xarray, the ids may be any keys.
    """
    return framework_of(type(x)).apply_to_groups(SOFTMAX, x, segment_ids)


def segment_log_softmax(x: Any, segment_ids: Any) -> Any:
    """The log_softmax within each group. The arguments are those of `segment_softmax`."""
    return framework_of(type(x)).apply_to_groups(LOG_SOFTMAX, x, segment_ids)


def segment_logsumexp(x: Any, segment_ids: Any) -> Any:
    """The logsumexp of each group. Entry k along axis 0 is that of id k, and -inf if that id does not occur.

    If `x` is from pandas or xarray, there is one result for each key that occurs, with that key as its label.
    """
    return framework_of(type(x)).apply_to_groups(LOGSUMEXP, x, segment_ids)
