"""Makes plain NumPy arrays of whatever users pass."""

import decimal
import functools
import numbers
from typing import Any

import numpy as np

FLOAT_NAMES = ("float16", "bfloat16", "float32", "float64")


def check_real(name: str, dtype: np.dtype) -> None:
    if dtype.kind not in "biu" and dtype.name not in FLOAT_NAMES:
        raise TypeError(f"{name} has dtype {dtype}; pass integers, booleans or one of {', '.join(FLOAT_NAMES)}")


def float_type(dtype: np.dtype) -> np.dtype:
    """The type of a result, given its input's."""
    return np.dtype(np.float64) if dtype.kind in "biu" else dtype if dtype.isnative else dtype.newbyteorder("=")


def as_array(name: str, value: Any) -> np.ndarray:
    """Keeps masked arrays, and lists of them, masked."""
    if isinstance(value, np.ndarray):
        array = value if type(value) is np.ndarray or np.ma.isMaskedArray(value) else np.asarray(value)
    else:
        try:
            array = (np.ma.asarray if _holds_masked_arrays(value) else np.asarray)(value)
        except ValueError as error:
            raise ValueError(f"{name} is ragged; make its rows one length, padding with -inf") from error
    if array.dtype == object:  # Python's big integers, fractions and decimals
        for item in np.ma.compressed(array):
            if not isinstance(item, numbers.Real | decimal.Decimal):
                raise TypeError(f"{name} holds {item!r:.60}; pass an array or a sequence of real numbers")
        return array.astype(np.float64)
    return array


def _holds_masked_arrays(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        kind.__module__.startswith("numpy.ma") for kind in set(map(type, value))
    )


def unmask(arrays: dict[str, Any]) -> dict[str, np.ndarray]:
    """Plain arrays, and under "mask" the union of any masks."""
    masks = [array.mask for array in arrays.values() if type(array) is not np.ndarray and np.ma.is_masked(array)]
    plain = {name: np.asarray(array) for name, array in arrays.items()}
    return plain | {"mask": np.asarray(functools.reduce(np.logical_or, masks))} if masks else plain
