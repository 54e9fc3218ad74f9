"""Checks of arguments that several functions share."""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from softmaxx.frameworks import Axis
from softmaxx.frameworks.dispatch import framework_of, labels_of, unlabelled
from softmaxx.frameworks.numpy_inputs import real_array
from softmaxx.frameworks.shapes import FLOATS, INTEGERS


def integer(name: str, value: Any, wanted: str = "an integer") -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{name} is {value!r}; pass {wanted}")
    return operator.index(value)


def real(name: str, value: Any, wanted: str = "a number") -> float:
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; pass {wanted}")
    return float(value)


def size(name: str, value: Any) -> int:
    if (number := integer(name, value)) < 1:
        raise ValueError(f"{name} is {number}; pass 1 or more")
    return number


def draws(num_samples: Any) -> int:
    return 1 if num_samples is None else size("num_samples", num_samples)


def axis(value: Any, x: Any) -> Axis:
    if value is None or type(value) is int:
        return value
    if isinstance(value, tuple | list):
        return tuple(one_axis(each, x) for each in value)
    return one_axis(value, x, "an integer, a tuple of them or None")


def one_axis(value: Any, x: Any, wanted: str = "an integer") -> int:
    labelled = labels_of("x", x) if isinstance(value, str) else None
    if labelled is None:
        return integer("axis", value, wanted)
    if value not in (names := labelled.axis_names()):
        raise ValueError(f"axis is {value!r}; pass one of {[*names]}, or a number")
    return names[value]


def float_dtype(value: Any, framework: Any) -> str | None:
    name = None if value is None else framework.dtype_name(value)
    if value is not None and name not in FLOATS:
        raise TypeError(f"dtype is {value!r}; pass one of {', '.join(FLOATS)}")
    return name


def array(name: str, value: Any, x: Any = None) -> Any:
    """Any framework's array as it is, and a plain container as one that can go with x."""
    return value if hasattr(value, "ndim") else framework_of(type(x)).to_array(name, value)


def host_array(name: str, value: Any) -> np.ndarray:
    """For functions whose answer is a Python value, and so must wait for any device."""
    value = unlabelled(name, value)
    values = framework_of(type(value)).to_numpy(value)
    if values is None and value is not None:
        raise TypeError(f"{name} has no values to look at here; call this outside of compiled or transformed code")
    return real_array(name, values)


def counts(value: Any) -> np.ndarray:
    """How often each class occurs, in float64."""
    values = np.ma.filled(host_array("counts", value).astype(np.float64), 0)
    if values.ndim != 1 or not values.size:
        raise ValueError(f"counts has shape {values.shape}; pass one number for each class")
    is_valid = (values >= 0) & (values < math.inf)
    if not is_valid.all():
        raise ValueError(
            f"counts is {values[is_valid.argmin()]} at index {is_valid.argmin()}; each must be finite and 0 or more"
        )
    if not values.any():
        raise ValueError("counts is all 0; at least one class must occur")
    return values


def present(**inputs: Any) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if value is not None}


def vocabulary(logits: Any) -> Any:
    """Logits with the classes on the last axis."""
    logits = array("logits", logits)
    if not logits.ndim or logits.shape[-1] >= 2**31:
        raise ValueError(f"logits has shape {tuple(logits.shape)}; it needs a last axis, of under 2**31 classes")
    return logits


def asserted(is_valid: Any, values: Any, message: str) -> Any:
    """`is_valid`. If it is on the CPU and not all True, ValueError, at the latest when the result is computed."""
    framework = framework_of(type(is_valid))
    return framework.asserted(is_valid, values, message) if framework.can_assert(is_valid) else is_valid


def asserted_ids(name: str, ids: Any, classes: int, ignored: int | None = None) -> Any:
    """For class ids that cannot be looked at yet: the same in int64, which raise when computed if one is out of range."""
    framework = framework_of(type(ids))
    dtype = framework.dtype_name(ids.dtype)
    if dtype not in INTEGERS or not framework.can_assert(ids):
        return ids
    signed = framework.cast(ids, "int64")
    is_valid = (signed >= 0) & (signed < classes)
    if ignored is not None and (ignored >= 0 or not dtype.startswith("u")):
        is_valid = is_valid | (signed == ignored)
    message = f"{name} is {{value}} at index {{index}}; labels run from 0 to one less than the number of classes"
    return framework.xp.where(framework.asserted(is_valid, ids, message), signed, -2 if ignored == -1 else -1)


def in_range(name: str, value: Any, x: Any, allows: Callable[[Any], Any], mend: str) -> Any:
    """A float, or an array to go with x. On an accelerator, which we never wait for, a bad value becomes NaN."""
    if type(value) is float or (type(value) is int and abs(value) < 2**63):
        if not allows(value):
            raise ValueError(f"{name} holds {value}; {mend}")
        return float(value)
    value = framework_of(type(x)).to_array(name, value)
    framework = framework_of(type(value))
    values = framework.peek(value)
    if values is None:
        return framework.xp.where(asserted(allows(value), value, f"{name} holds {{value}}; {mend}"), value, math.nan)
    values = real_array(name, values).astype(np.float64)
    values = values if type(values) is np.ndarray else np.ma.filled(values, np.nan)
    with np.errstate(invalid="ignore"):
        is_valid = allows(values)
    if not is_valid.all():
        raise ValueError(f"{name} holds {values[~is_valid].flat[0]}; {mend}")
    return float(values) if isinstance(value, np.ndarray) and not value.ndim else value


def _is_positive(value: Any) -> Any:
    return (value > 0) & (value < math.inf)


def positive(name: str, value: Any, x: Any) -> dict[str, Any]:
    """A factor as an input of an op on x, or nothing if it is 1."""
    if type(value) is not float or not 0 < value < math.inf:
        value = in_range(name, value, x, _is_positive, "it must be finite and above 0")
    return {} if type(value) is float and value == 1 else {name: value}
