"""Checks that numbers are probabilities."""

import math
import numbers

import numpy as np

from softmaxx.backends.dispatch import backend_of
from softmaxx.backends.formulas import Rows
from softmaxx.core import kernels
from softmaxx.core.op import Op, Result
from softmaxx.core.shapes import resolve_axes
from softmaxx.core.types import Array, ArrayLike, AxisLike
from softmaxx.ops import checks

_SPACINGS = {"float16": (2**-10, 2**-24), "bfloat16": (2**-7, 2**-133), "float32": (2**-23, 2**-149)}  # at 1 and at 0


def _deviation(rows: Rows, p: Array) -> list[Array]:
    return [abs(rows.sum(rows.backend.cast(rows.xp.where(p < 0, math.nan, p), "float64")) - 1)]


_RESULT = Result("deviation", "rows", "loss", empty=1.0)
_DEVIATION = Op("deviation", {}, (_RESULT,), formula=_deviation, kernel=kernels.Deviation(), x_name="p")


def is_distribution(p: ArrayLike, axis: AxisLike = -1, *, atol: float | None = None) -> bool:
    """Whether every row of `p` along `axis` is finite, never negative, and sums to 1 within `atol`.

    The default `atol` allows for rounding each entry to its type and for a plain sum of that many terms.
    The masked entries of a masked array are left out.

    >>> smx.is_distribution([0.25, 0.75]), smx.is_distribution([0.25, 0.7])
    (True, False)
    """
    if atol is not None and not (isinstance(atol, numbers.Real) and float(atol) >= 0):
        raise ValueError(f"atol is {atol!r}; pass a number that is 0 or more")
    array = checks.array("p", p)
    backend, axes = backend_of(array), checks.axis(axis, array)
    worst = float(np.asarray(checks.host_array("p", backend.apply(_DEVIATION, array, {}, axes))).max(initial=0))
    if atol is None:
        length = math.prod(array.shape[i] for i in resolve_axes(axes, array.shape))
        spacing, smallest = _SPACINGS.get(backend.dtype_of(array), (2**-52, 0))
        sum_spacing = min(spacing, 2**-23)  # half types are summed in float32
        atol = min(0.25, 2 * spacing + 4 * math.sqrt(length) * sum_spacing + length * smallest / 2)
    return worst <= atol and worst < math.inf
