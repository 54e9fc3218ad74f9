"""The softmax family over ragged groups, as in choice models and graph attention."""

from softmaxx.backends.dispatch import backend_of
from softmaxx.core.types import ArrayLike, ArrayT, Input
from softmaxx.ops.softmax.forward import LOG_SOFTMAX, LOGSUMEXP, SOFTMAX


def segment_softmax(x: Input[ArrayT], segment_ids: ArrayLike) -> ArrayT:
    """The softmax within each group of entries along axis 0 that share an id, in x's shape.

    Args:
        x: The logits. Further axes are independent.
        segment_ids: An integer, 0 or more, for each entry of axis 0, in any order; sorted is fastest. If `x` is from
            pandas or xarray, they may be any keys.

    >>> smx.segment_softmax([1.0, 5.0, 1.0], [0, 2, 0])
    array([0.5, 1. , 0.5])
    """
    return backend_of(x).apply_to_groups(SOFTMAX, x, segment_ids)


def segment_log_softmax(x: Input[ArrayT], segment_ids: ArrayLike) -> ArrayT:
    """The log_softmax within each group, in x's shape. The arguments are those of `segment_softmax`.

    >>> smx.segment_log_softmax([1.0, 1.0], [7, 7]).round(3)
    array([-0.693, -0.693])
    """
    return backend_of(x).apply_to_groups(LOG_SOFTMAX, x, segment_ids)


def segment_logsumexp(x: Input[ArrayT], segment_ids: ArrayLike) -> ArrayT:
    """The logsumexp of each group. The arguments are those of `segment_softmax`.

    Returns:
        An entry along axis 0 for each id up to the largest, which is -inf if that id does not occur. If `x` is from
        pandas or xarray, one for each key that occurs, labelled by it.

    >>> smx.segment_logsumexp([1.0, 5.0, 1.0], [0, 2, 0]).round(3)
    array([1.693,  -inf, 5.   ])
    """
    return backend_of(x).apply_to_groups(LOGSUMEXP, x, segment_ids)
