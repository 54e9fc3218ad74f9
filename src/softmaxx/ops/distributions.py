"""Checks that numbers are probabilities."""

import functools
import math
import numbers
from typing import Any

import numpy as np

from softmaxx.core import kernels as ks
from softmaxx.frameworks import Axis, Op, Result
from softmaxx.frameworks.dispatch import framework_of, unlabelled
from softmaxx.frameworks.formulas import Rows
from softmaxx.frameworks.shapes import FLOATS, resolve_axes
from softmaxx.ops import checks


def _deviation(rows: Rows, p: Any) -> list[Any]:
    return [abs(rows.sum(rows.widen(rows.xp.where(p < 0, math.nan, p))) - 1)]


_DEVIATION = Op("deviation", ks.Deviation(), _deviation, (Result("deviation", "rows", 1.0, is_loss=True),), x_name="p")


def is_distribution(p: Any, axis: Axis = -1, *, atol: float | None = None) -> bool:
    """Whether every row of `p` is finite, never negative, and sums to 1 within `atol`.

    The default `atol` allows for rounding each entry to its type and for a plain sum of that many terms.
    The masked entries of a masked array are left out.
    """
    p = checks.array("p", p)
    if atol is not None and not (isinstance(atol, numbers.Real) and float(atol) >= 0):
        raise ValueError(f"atol is {atol!r}; pass a number that is 0 or more")
    axis = checks.axis(axis, p)
    deviations = framework_of(type(p)).apply(_DEVIATION, p, {}, axis, None, None, False)
    deviations = np.asarray(checks.host_array("p", deviations))
    if atol is None:
        values = unlabelled("p", p)
        dtype = framework_of(type(values)).dtype_name(values.dtype)
        length = math.prod(p.shape[i] for i in resolve_axes(axis, p.shape))
        atol = _rounding_allowance(dtype if dtype in FLOATS else "float64", length)
    worst = float(deviations.max(initial=0))
    return worst <= atol and worst < math.inf


@functools.lru_cache
def _rounding_allowance(dtype: str, length: int) -> float:
    import ml_dtypes

    spacing, smallest = float(ml_dtypes.finfo(dtype).eps), float(ml_dtypes.finfo(dtype).smallest_subnormal)
    sum_spacing = min(spacing, float(np.finfo(np.float32).eps))  # half types are summed in float32
    return min(0.25, 2 * spacing + 4 * math.sqrt(length) * sum_spacing + length * smallest / 2)
