"""Temperature scaling.

A logit's gap is how far it lies below its row's largest. The cross-entropy is least at the temperature where the
gap that the model expects equals the labels' own, on average. The expected gap only rises with the temperature.
"""

import math
from collections.abc import Callable

import numpy as np

from softmaxx.backends.dispatch import apply, labels_of
from softmaxx.core import kernels
from softmaxx.core.dtypes import float_type
from softmaxx.core.op import Op, Role
from softmaxx.core.types import ArrayLike
from softmaxx.core.validation import IGNORED
from softmaxx.ops import checks
from softmaxx.ops.losses.cross_entropy import cross_entropy
from softmaxx.ops.losses.reductions import LOSSES

_PRECISION = 1e-7  # in the log of the temperature
_LOG_RANGE = 700.0
_MOST_STEPS = 200
# In units of the temperature.
_EXPECTED_GAP = Op("expected_gap", {"temperature": Role.PER_ROW}, (LOSSES,), kernel=kernels.Entropy(is_mean_gap=True))


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> float:
    """The temperature T that minimises cross_entropy(logits, labels, temperature=T). Fit it on held-out data.

    Args:
        logits: Scores with the classes on the last axis. A 1-D array holds binary scores, whose calibrated
            probability is then sigmoid(score / T).
        labels: An integer for each row, or -100 to leave that row out. If the classes have labels, it names them.

    Raises:
        ValueError: If no finite temperature above 0 is best: every label is a top class, or the logits do no
            better than a uniform guess.

    >>> round(smx.fit_temperature([1.0, 1.0, 1.0, 1.0], [1, 1, 1, 0]), 3)  # so that sigmoid(1 / T) is 3 / 4
    0.91
    """
    if (labelled := labels_of("logits", logits)) is not None:
        rank = len(labelled.indexes)
        labels = checks.class_positions("labels", labels, labelled.whole, -1)[0] if rank > 1 else labels
        labels = labelled.align("labels", labels, range(max(1, rank - 1)))
    logits, labels = _checked(checks.host_array("logits", logits), checks.host_array("labels", labels))
    if logits.dtype.kind in "iu":  # subtract before rounding; as unsigned numbers, no difference overflows
        logits = -(logits.max(-1, keepdims=True).astype(np.uint64) - logits.astype(np.uint64)).astype(np.float64)
    counts = labels != IGNORED
    at_labels = np.take_along_axis(logits, np.where(counts, labels, 0)[..., None], -1)[..., 0]
    tops, at_labels = (each[counts].astype(np.float64) for each in (logits.max(-1), at_labels))
    is_miss = tops != at_labels  # a top of +inf does not subtract from itself
    label_gap = float(((tops[is_miss] - at_labels[is_miss]) / len(tops)).sum())
    if label_gap == 0:
        raise ValueError(
            "no temperature is best: every label is its row's top class, so the loss never rises as the "
            "temperature falls to 0; fit on held-out data that has some mistakes"
        )

    def misfit(log_temperature: float) -> float:
        gaps = apply(_EXPECTED_GAP, logits, {"temperature": math.exp(log_temperature)}, axis=-1)
        expected = float(gaps[counts].mean(dtype=np.float64))
        return math.log(expected) + log_temperature - math.log(label_gap) if expected else -math.inf

    hottest = min(math.log(label_gap) + 28, _LOG_RANGE)  # every row is as good as uniform there
    if misfit(hottest) < 1e-6:
        raise ValueError(
            "no finite temperature is best: the logits fit the labels no better than a uniform guess; "
            "check that the labels and the classes are in the same order"
        )
    return math.exp(_root(misfit, -_LOG_RANGE, hottest, start=math.log(label_gap)))


def _checked(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if np.ma.isMaskedArray(logits):
        logits = np.ma.filled(logits.astype(float_type(logits.dtype)), np.nan if logits.ndim == 1 else -np.inf)
    if logits.ndim == 1:
        logits = np.stack([np.minimum(-logits.astype(float_type(logits.dtype)), 0), np.minimum(logits, 0)], -1)
    if not logits.ndim or labels.shape != logits.shape[:-1]:
        raise ValueError(f"labels has shape {labels.shape}; pass one for each row of logits, {logits.shape[:-1]}")
    with np.errstate(invalid="ignore"):
        whole = np.ma.filled(labels.astype(np.int64), IGNORED)
    if np.any(whole.astype(np.float64) != labels):
        raise ValueError(f"labels holds {labels[whole.astype(np.float64) != labels][0]}; pass class numbers")
    if (whole == IGNORED).all():
        raise ValueError("there are no labelled rows to fit a temperature to")
    classes, is_bad = logits.shape[-1], ((whole < 0) | (whole >= logits.shape[-1])) & (whole != IGNORED)
    if is_bad.any():
        advice = "pass binary scores as a 1-D array" if classes == 1 else f"number the classes from 0 to {classes - 1}"
        raise ValueError(f"labels holds {whole[is_bad][0]}, but logits has {classes} classes; {advice}")
    losses = cross_entropy(logits, whole, -1, reduction="none")
    if not np.isfinite(losses).all():
        row = tuple(map(int, np.argwhere(~np.isfinite(losses))[0]))
        raise ValueError(f"logits gives a loss of {losses[row]} in row {row} at any temperature; leave that row out")
    return logits, whole


def _root(rising: Callable[[float], float], low: float, high: float, start: float) -> float:
    """The secant method, which bisects whenever a step leaves the bracket or gains too little."""
    point, value, slope = start, rising(start), 1.0
    for _ in range(_MOST_STEPS):
        low, high = (point, high) if value < 0 else (low, point)
        step = -value / slope if slope > 0 else math.inf
        if abs(value) < _PRECISION and abs(step) < _PRECISION:
            return point + step
        following = point + step if low < point + step < high else (low + high) / 2
        if high - low < _PRECISION:
            return following
        found = rising(following)
        slope = (found - value) / (following - point) if math.isfinite(value) else 1.0
        slope = slope if abs(found) < 0.9 * abs(value) else 0.0
        point, value = following, found
    raise ValueError("the search for a temperature did not settle; check the logits for extreme values")
