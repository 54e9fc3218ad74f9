"""Makes plain NumPy arrays and generators of whatever users pass."""

import collections
import contextlib
import decimal
import functools
import itertools
import numbers
import os
import sys
from typing import Any

import numpy as np

from softmaxx.core.dtypes import check_real, dtype_name

_SEQUENCES = (list, tuple, collections.deque)


def as_array(name: str, value: Any) -> np.ndarray:
    """Keeps masked arrays, and lists of them, masked."""
    if isinstance(value, np.ndarray):
        array = value if type(value) is np.ndarray or np.ma.isMaskedArray(value) else np.asarray(value)
    else:
        try:
            is_masked = _holds_masked_arrays(value)
            array = np.ma.stack([as_array(name, part) for part in value]) if is_masked else np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is ragged; pad its rows to one length") from error
        except (RuntimeError, TypeError) as error:  # such as a tensor that needs a gradient, or a tracer
            raise TypeError(
                f"{name} does not convert to NumPy, as the first argument's kind needs: {str(error).splitlines()[0]}"
            ) from error
    return _from_objects(name, array) if array.dtype == object else array


def real_array(name: str, value: object) -> np.ndarray:
    array = as_array(name, value)
    check_real(name, dtype_name(array.dtype))
    return array


def _from_objects(name: str, array: np.ndarray) -> np.ndarray:
    """Python's booleans, big integers, fractions and decimals."""
    if type(array) is np.ndarray and all(isinstance(item, bool | np.bool_) for item in array.flat):
        return array.astype(bool)
    for item in np.ma.compressed(array):
        if not isinstance(item, numbers.Real | decimal.Decimal):
            raise TypeError(f"{name} holds {item!r:.60}; pass an array or a sequence of real numbers")
    try:
        return array.astype(np.float64)
    except OverflowError:
        raise ValueError(f"{name} holds a number beyond float64's range; pass an infinity in its place") from None


def _holds_masked_arrays(value: Any) -> bool:
    level: Any = value if isinstance(value, _SEQUENCES) and "numpy.ma" in sys.modules else ()
    for _ in range(64):  # NumPy's most dimensions; a list can hold itself
        if _are_plain_numbers(level):
            break
        kinds = set(map(type, level))
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
            return True
        if not any(issubclass(kind, _SEQUENCES) for kind in kinds):
            break
        rows = level if kinds <= {list, tuple} else [part for part in level if isinstance(part, _SEQUENCES)]
        level = list(itertools.chain.from_iterable(rows))
    return False


def _are_plain_numbers(items: Any) -> bool:
    """Adding them up is several times faster than looking at each one's type."""
    if len(items) < 100 or type(items[0]) not in (float, int):
        return False
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError), np.errstate(all="ignore"):
        return type(sum(items)) in (float, int)
    return False


def unmask(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Plain arrays, and under "mask" the union of any masks."""
    plain = {name: np.asarray(array) for name, array in arrays.items()}
    masks = {
        name: np.ma.getmask(array)
        for name, array in arrays.items()
        if type(array) is not np.ndarray and np.ma.is_masked(array)
    }
    try:
        return plain | {"mask": np.asarray(functools.reduce(np.logical_or, masks.values()))} if masks else plain
    except ValueError:
        shapes = " and ".join(f"{name} has shape {np.shape(mask)}" for name, mask in masks.items())
        raise ValueError(f"{shapes}, which do not broadcast together") from None


def seeds_by_row(rng: Any) -> list[Any] | None:
    """The entries of a sequence or an array of seeds, generators or keys. None for a single one."""
    if isinstance(rng, list | tuple | range):
        return list(rng)
    if not getattr(rng, "ndim", 0):
        return None
    if not (jax := sys.modules.get("jax")) or not isinstance(rng, jax.Array):
        return rng.tolist()
    return None if rng.ndim == 1 and rng.dtype == np.uint32 else list(rng)  # JAX's older keys are rows of words


@functools.cache
def _unseeded(process: int) -> "np.random.Generator":
    """Making one takes longer than a draw. A forked child must not repeat its parent's numbers."""
    return np.random.default_rng()


def generator(rng: Any) -> "np.random.Generator":
    if rng is None:
        return _unseeded(os.getpid())
    if type(rng) is not np.random.Generator and seeds_by_row(rng) is not None:  # NumPy would take it for one long seed
        raise TypeError(
            f"rng is a {type(rng).__name__}, but this function does not take one for each row; pass just one"
        )
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        choices = "a seed that is 0 or more, a NumPy Generator or, with tensors, a torch.Generator"
        raise type(error)(f"rng is {rng!r}; pass {choices}") from None
