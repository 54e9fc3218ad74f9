"""Checks of arguments that several functions share."""

import math
import operator
from typing import Any

import numpy as np

from softmaxx.frameworks import Axis
from softmaxx.frameworks.dispatch import framework_of
from softmaxx.frameworks.numpy_inputs import real_array
from softmaxx.frameworks.shapes import FLOATS


def integer(name: str, value: Any, wanted: str = "an integer") -> int:
    if type(value) is int:
        return value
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


def float_dtype(value: Any, framework: Any) -> str | None:
    name = None if value is None else framework.dtype_name(value)
    if value is not None and name not in FLOATS:
        raise TypeError(f"dtype is {value!r}; pass one of {', '.join(FLOATS)}")
    return name


def array(name: str, value: Any, x: Any = None) -> Any:
    """Any framework's array as it is, and a plain container as an array of x's kind."""
    return value if hasattr(value, "ndim") else framework_of(type(x)).beside(x, name, value)


def host_array(name: str, value: Any) -> np.ndarray:
    """For functions whose answer is a Python value, and so must wait for any device."""
    values = framework_of(type(value)).to_numpy(value)
    if values is None and value is not None:
        raise TypeError(f"{name} has no values to look at here; call this outside of compiled or transformed code")
    return real_array(name, values)


def present(**inputs: Any) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if value is not None}


def temperature(value: Any, x: Any) -> dict[str, Any]:
    """The temperature as an input of an op on x, or nothing if it is 1."""
    if type(value) in (float, int) and 0 < value < 1e308:
        return {} if value == 1 else {"temperature": float(value)}
    if type(value) is float and not 0 < value < math.inf:
        raise _bad_temperature(value)
    framework = framework_of(type(x))
    value = framework.beside(x, "temperature", value)
    values = value if type(value) is float else framework.peek(value)
    if values is None:  # then a bad one can only spoil its row
        return {"temperature": framework.xp.where((value > 0) & (value < math.inf), value, math.nan)}
    values = real_array("temperature", values)
    if type(values) is not np.ndarray:
        values = np.ma.filled(values.astype(np.float64), np.nan)
    with np.errstate(invalid="ignore"):
        is_valid = (values > 0) & np.isfinite(values)
    if not is_valid.all():
        raise _bad_temperature(values[~is_valid].flat[0])
    if isinstance(value, np.ndarray) and not value.ndim:
        return {} if values == 1 else {"temperature": float(values)}
    return {"temperature": value}


def _bad_temperature(value: Any) -> ValueError:
    return ValueError(f"temperature holds {value}; it must be finite and above 0")
