"""Checks of arguments that several functions share."""

import math
import operator
from typing import Any

import numpy as np

from softmaxx.frameworks import Axis
from softmaxx.frameworks.numpy_inputs import FLOAT_NAMES, real_array


def integer(name: str, value: Any, wanted: str = "an integer") -> int:
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{name} is {value!r}; pass {wanted}")
    return operator.index(value)


def axis(value: Any) -> Axis:
    if value is None or type(value) is int:
        return value
    wanted = "an integer, a tuple of them or None"
    if isinstance(value, tuple | list):
        return tuple(integer("an entry of axis", each, wanted) for each in value)
    return integer("axis", value, wanted)


def float_dtype(value: Any) -> np.dtype:
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype.name not in FLOAT_NAMES:
        raise TypeError(f"dtype is {value!r}; pass one of {', '.join(FLOAT_NAMES)}")
    return dtype


def temperature(value: Any) -> dict[str, np.ndarray]:
    """The temperature as an op's input, or nothing if it is 1."""
    if type(value) is float and 0.0 < value < math.inf:
        return {} if value == 1.0 else {"temperature": np.array(value)}
    array = real_array("temperature", value)
    if type(array) is not np.ndarray:
        array = np.ma.filled(array.astype(np.float64), np.nan)
    with np.errstate(invalid="ignore"):
        is_valid = (array > 0) & np.isfinite(array)
    if not is_valid.all():
        raise ValueError(f"temperature holds {array[~is_valid].flat[0]}; it must be finite and above 0")
    return {"temperature": array} if array.ndim else temperature(float(array))
