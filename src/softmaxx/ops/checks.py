"""Checks of arguments that several functions share."""

import math
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from softmaxx.backends.base import Backend
from softmaxx.backends.dispatch import backend_of, labels_of, unlabelled
from softmaxx.backends.inputs import real_array
from softmaxx.core.dtypes import FLOATS, INTEGERS
from softmaxx.core.types import Array, Axis, Operands
from softmaxx.core.validation import IGNORED

Predicate = Callable[[Any], Any]  # of a number, or of each entry of an array


def integer(name: str, value: Any, wanted: str = "an integer") -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{name} is {value!r}; pass {wanted}")
    return operator.index(value)


def real(name: str, value: object, wanted: str = "a number") -> float:
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; pass {wanted}")
    return float(value)


def size(name: str, value: object) -> int:
    if (number := integer(name, value)) < 1:
        raise ValueError(f"{name} is {number}; pass 1 or more")
    return number


def axis(value: object, x: object) -> Axis:
    if value is None or type(value) is int:
        return value
    if isinstance(value, tuple | list):
        return tuple(one_axis(each, x) for each in value)
    return one_axis(value, x, "an integer, a tuple of them or None")


def one_axis(value: object, x: object, wanted: str = "an integer") -> int:
    labelled = labels_of("x", x) if isinstance(value, str) else None
    if labelled is None:
        return integer("axis", value, wanted)
    if value not in (names := labelled.axis_names()):
        raise ValueError(f"axis is {value!r}; pass one of {[*names]}, or a number")
    return names[value]


def float_dtype(value: object, backend: Backend[Any]) -> str | None:
    name = None if value is None else backend.parse_dtype(value)
    if value is not None and name not in FLOATS:
        raise TypeError(f"dtype is {value!r}; pass one of {', '.join(FLOATS)}")
    return name


def array(name: str, value: Any, x: object = None) -> Array:
    """Any framework's array as it is, and a plain container as one that can go with x."""
    return value if hasattr(value, "ndim") else backend_of(x).asarray(name, value)


def host_array(name: str, value: object) -> np.ndarray:
    """For functions whose answer is a Python value, and so must wait for any device."""
    value = unlabelled(name, value)
    values = backend_of(value).to_numpy(value)
    if values is None and value is not None:
        raise TypeError(f"{name} has no values to look at here; call this outside of compiled or transformed code")
    return real_array(name, values)


def repeatable(rng: object) -> object:
    """For a gradient that makes its function's draws again."""
    if not (hasattr(rng, "__index__") or hasattr(rng, "ndim") or type(rng) is np.random.SeedSequence):
        raise TypeError(f"rng is {rng}, which would not repeat the forward pass's draws; give both the same seed")
    return rng


def present(**operands: object) -> Operands:
    return {name: value for name, value in operands.items() if value is not None}


def vocabulary(logits: object) -> Array:
    """Logits with the classes on the last axis."""
    found = array("logits", logits)
    if not found.ndim or found.shape[-1] >= 2**31:
        raise ValueError(f"logits has shape {tuple(found.shape)}; it needs a last axis, of under 2**31 classes")
    return found


def class_positions(name: str, target: object, logits: Array, axis: int, ignored: object = IGNORED) -> tuple[Any, Any]:
    """The target and its ignored value. If the classes have labels, the target names them, and this finds them."""
    if type(logits) is np.ndarray or (classes := backend_of(logits).classes_of(logits, axis)) is None:
        return target, ignored
    from softmaxx.backends.labelled.class_labels import to_positions

    return to_positions(name, target, classes, ignored)


def checked(value: Array, allows: Predicate, message: str, spoiled: float = math.nan) -> Array:
    """The same array, but computing it raises if an entry is not allowed: see Backend.assert_all.

    On an accelerator, which we never wait for, such an entry becomes `spoiled` instead.
    """

    def check(values: Array) -> Array:
        backend = backend_of(values)
        return backend.xp.where(backend.assert_all(allows(values), values, message), values, spoiled)

    return backend_of(value).map_values(check, value)


def checked_ids(name: str, ids: Array, classes: int, ignored: int | None = None) -> Array:
    """Class ids as they are, or if they are traced or lazy, `checked` for their range."""
    if type(ids) is np.ndarray or not (backend := backend_of(ids)).is_deferred(ids):
        return ids
    if (dtype := backend.dtype_of(ids)) not in INTEGERS:
        return ids
    ids = backend.map_values(lambda values: backend_of(values).cast(values, "int64"), ids)
    limit = 2 ** (8 * ids.dtype.itemsize - 1)  # JAX's int64 may be int32
    can_be_ignored = ignored is not None and (0 if dtype.startswith("u") else -limit) <= ignored < limit

    def allows(values: Array) -> Array:
        is_class = (values >= 0) & (values < classes)
        return is_class | (values == ignored) if can_be_ignored else is_class

    message = f"{name} is {{value}} at index {{index}}; labels run from 0 to one less than the number of classes"
    return checked(ids, allows, message, -2 if ignored == -1 else -1)


def in_range(name: str, value: Any, x: object, allows: Predicate, advice: str) -> Any:
    """A float, or an array to go with x."""
    if type(value) is float or (type(value) is int and abs(value) < 2**63):
        if not allows(value):
            raise ValueError(f"{name} holds {value}; {advice}")
        return float(value)
    value = backend_of(x).asarray(name, value)
    if (values := backend_of(value).peek(value)) is None:
        return checked(value, allows, f"{name} holds {{value}}; {advice}")
    values = real_array(name, values).astype(np.float64)
    values = values if type(values) is np.ndarray else np.ma.filled(values, np.nan)
    with np.errstate(invalid="ignore"):
        is_valid = allows(values)
    if not is_valid.all():
        raise ValueError(f"{name} holds {values[~is_valid].flat[0]}; {advice}")
    return float(values) if isinstance(value, np.ndarray) and not value.ndim else value


def settings(x: object, ranges: Mapping[str, tuple[int, Predicate, str]], values: Sequence[object]) -> Operands:
    """Those that are not off. `ranges` has for each the value that means off, and the arguments of `in_range`."""
    return {
        name: in_range(name, value, x, allows, advice)
        for (name, (off, allows, advice)), value in zip(ranges.items(), values, strict=True)
        if value is not None and (type(value) not in (int, float) or value != off)
    }


def positive(name: str, value: object, x: object) -> Operands:
    """A factor as an operand of an op on x, or nothing if it is 1."""
    if type(value) is not float or not 0 < value < math.inf:
        value = in_range(name, value, x, lambda each: (each > 0) & (each < math.inf), "it must be finite and above 0")
    return {} if type(value) is float and value == 1 else {name: value}
