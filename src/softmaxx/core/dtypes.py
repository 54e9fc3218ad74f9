"""Element types, which go by NumPy's names in every framework."""

import functools
import math

import numpy as np

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
REALS = (*FLOATS, *INTEGERS, "bool")


@functools.cache
def numpy_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401 (it gives NumPy that name, and is slow to import)
    return np.dtype(name)


@functools.lru_cache(maxsize=64)  # NumPy takes a microsecond to say
def dtype_name(dtype: np.dtype) -> str:
    return dtype.name if dtype.name in REALS else str(dtype)


def float_type(dtype: np.dtype) -> np.dtype:
    """The type of a NumPy result, given its input's."""
    return np.dtype(np.float64) if dtype.kind in "biu" else dtype if dtype.isnative else dtype.newbyteorder("=")


def compute_type(*dtypes: str) -> str:
    """The type to compute in, given those of the inputs and the result."""
    return "float32" if all(dtype in FLOATS[:3] for dtype in dtypes) else "float64"


def is_extreme(number: float) -> bool:
    """Whether a factor is too near the ends of float32's range, or beyond them, to compute with in that type."""
    return 0 < abs(number) < 1e-30 or 1e30 < abs(number) < math.inf


def check_real(name: str, dtype: str) -> None:
    if dtype not in REALS:
        raise TypeError(f"{name} has dtype {dtype}; pass integers, booleans or one of {', '.join(FLOATS)}")
