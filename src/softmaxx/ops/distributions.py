"""Checks that numbers are probabilities."""

import math
import numbers
from typing import Any

import numpy as np

from softmaxx.frameworks import Axis
from softmaxx.frameworks.numpy_inputs import float_type
from softmaxx.ops import checks


def is_distribution(p: Any, axis: Axis = -1, *, atol: float | None = None) -> bool:
    """Whether every row of `p` is finite, never negative, and sums to 1 within `atol`.

    The default `atol` allows for rounding each entry to its type and for a plain sum of that many terms.
    The masked entries of a masked array are left out.
    """
    array, axis = checks.host_array("p", p), checks.axis(axis, p)
    if atol is not None and not (isinstance(atol, numbers.Real) and float(atol) >= 0):
        raise ValueError(f"atol is {atol!r}; pass a number that is 0 or more")
    values = np.atleast_1d(np.ma.filled(array, 0))
    with np.errstate(all="ignore"):
        sums = values.sum(axis, dtype=np.float64)
        if atol is None:
            atol = _rounding_allowance(float_type(array.dtype), values.size // max(sums.size, 1))
        return bool(values.min(initial=0) >= 0 and np.isfinite(sums).all() and (abs(sums - 1) <= atol).all())


def _rounding_allowance(dtype: np.dtype, length: int) -> float:
    one, zero = np.ones((), dtype), np.zeros((), dtype)
    spacing, smallest = float(np.spacing(one)), float(np.nextafter(zero, one))
    sum_spacing = min(spacing, float(np.finfo(np.float32).eps))  # half types are summed in float32
    return min(0.25, 2 * spacing + 4 * math.sqrt(length) * sum_spacing + length * smallest / 2)
