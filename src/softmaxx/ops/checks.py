"""Checks of arguments that several functions share."""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from softmaxx.frameworks import Axis
from softmaxx.frameworks.dispatch import framework_of, labels_of, on_values, unlabelled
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


def checked(value: Any, allows: Callable[[Any], Any], message: str, spoiled: float = math.nan) -> Any:
    """For an array that cannot be looked at yet: the same, but computing it raises if an entry is not allowed.

    On an accelerator, which we never wait for, such an entry becomes `spoiled` instead.
    """

    def check(values: Any) -> Any:
        framework, is_valid = framework_of(type(values)), allows(values)
        is_valid = framework.asserted(is_valid, values, message) if framework.can_assert(values) else is_valid
        return framework.xp.where(is_valid, values, spoiled)

    return on_values(check, value)


def checked_ids(name: str, ids: Any, classes: int, ignored: int | None = None) -> Any:
    """Class ids as they are, or if they are traced or lazy, `checked` for their range."""
    if type(ids) is np.ndarray or not framework_of(type(ids)).is_deferred(ids):
        return ids
    dtype = framework_of(type(ids)).dtype_name(ids.dtype)
    if dtype not in INTEGERS:
        return ids
    ids = on_values(lambda values: framework_of(type(values)).cast(values, "int64"), ids)
    limit = 2 ** (8 * ids.dtype.itemsize - 1)  # JAX's int64 may be int32
    can_be_ignored = ignored is not None and (0 if dtype.startswith("u") else -limit) <= ignored < limit

    def allows(values: Any) -> Any:
        is_class = (values >= 0) & (values < classes)
        return is_class | (values == ignored) if can_be_ignored else is_class

    message = f"{name} is {{value}} at index {{index}}; labels run from 0 to one less than the number of classes"
    return checked(ids, allows, message, -2 if ignored == -1 else -1)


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
        return checked(value, allows, f"{name} holds {{value}}; {mend}")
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
