"""Checks the arguments of attention, and makes them the operands of its op."""

import math
from typing import Any, NamedTuple

import numpy as np

from softmaxx.backends.base import Backend
from softmaxx.backends.dispatch import backend_of
from softmaxx.core.dtypes import FLOATS, INTEGERS, compute_type, is_extreme
from softmaxx.core.shapes import widened
from softmaxx.core.types import Array, Operands, Shape
from softmaxx.ops import checks

Window = tuple[int | None, int | None] | None
_WIDEST = 2**62  # a wider window is no limit


class Arguments(NamedTuple):
    backend: Backend[Any]
    query: Array
    operands: Operands
    dtype: str | None  # of the result, if the query was widened from that
    has_heads: bool

    def with_seeds(self, rng: object) -> Operands:
        """The operands, with a seed for each head if there is dropout."""
        if "dropout" not in self.operands:
            return self.operands
        heads = (*leading_shape(self.query, self.operands), self.query.shape[-3])
        return self.operands | {"seeds": self.backend.random_words(heads, rng, self.query)}


def leading_shape(query: Array, operands: Operands) -> Shape:
    leading = tuple(query.shape[:-3])
    for name in "key", "value":
        leading = widened(f"the batch of {name}", tuple(operands[name].shape[:-3]), leading, "query")
    return leading


def parse(
    query: Any,
    key: Any,
    value: Any,
    causal: object,
    window: object,
    offset: object,
    where: object,
    bias: object,
    scale: object,
    softcap: object,
    sinks: object,
    dropout: object,
) -> Arguments:
    """The op checks the shapes, once for each layout."""
    backend = backend_of(query)
    convert = backend.as_matrix_operand
    query = convert("query", query, query)
    key, value = convert("key", key, query), convert("value", value, query)
    has_heads = query.ndim > 2 or key.ndim > 2 or value.ndim > 2
    if query.ndim == key.ndim == value.ndim == 2 and (query.shape[1], value.shape[0]) != (key.shape[1], key.shape[0]):
        found = f"query, key and value have shapes {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
        raise ValueError(f"{found}; they need (L, D), (S, D) and (S, E)")
    if query.ndim < 3 or key.ndim < 3 or value.ndim < 3:
        query, key, value = _with_heads("query", query), _with_heads("key", key), _with_heads("value", value)
    operands: Operands = {"key": key, "value": value}
    if where is not None:
        operands["where"] = convert("where", where, query)
    if bias is not None:
        operands["bias"] = _numbers("bias", convert("bias", bias, query), backend, "pass a mask as `where`")
    if sinks is not None:
        operands["sinks"] = _numbers("sinks", convert("sinks", sinks, query), backend, "pass a logit for each head")
    if causal is not False or window is not None or offset is not None:
        operands |= _diagonals(backend, query, operands, _sides(causal, window), offset)
    if softcap is not None:
        operands["softcap"] = _number("softcap", softcap, lambda cap: 0 < cap < math.inf, "finite and above 0")
    if type(dropout) is not float or dropout:
        rate = _number("dropout", dropout, lambda rate: 0 <= rate <= 1, "from 0 to 1")
        operands |= {"dropout": rate} if rate else {}
    learned_scale = None
    if may_be_learned(scale):
        operands["scale"], learned_scale = 1.0, convert("scale", scale, query)
        if learned_scale.ndim:
            raise ValueError(f"scale has shape {tuple(learned_scale.shape)}; pass one number, or scale the query")
    elif scale is not None:
        operands["scale"] = _number("scale", scale, lambda number: -math.inf < number < math.inf, "finite")
    query, dtype = _promoted(backend, query, operands, learned_scale)
    return Arguments(backend, query, operands, dtype, has_heads)


def may_be_learned(number: object) -> bool:
    """Whether it is a framework's array. Such a scale multiplies the query, which gives it a gradient."""
    return (
        number is not None and not isinstance(number, int | float | np.ndarray | np.generic) and hasattr(number, "ndim")
    )


def _with_heads(name: str, array: Array) -> Array:
    if array.ndim < 2:
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}; it needs (..., heads, length, width) or (length, width)"
        )
    return array if array.ndim > 2 else array[None]


def _numbers(name: str, array: Array, backend: Backend[Any], advice: str) -> Array:
    if backend.dtype_of(array) == "bool":
        raise TypeError(f"{name} has dtype bool; {advice}")
    return array


def _number(name: str, value: Any, allows: checks.Predicate, wanted: str) -> float:
    number = checks.real(name, value[()] if type(value) is np.ndarray else value)
    if not allows(number):
        raise ValueError(f"{name} is {number}; it must be {wanted}")
    return number


def _sides(causal: object, window: object) -> list[int | None]:
    """How far before and after its own position a query looks."""
    if not isinstance(causal, bool | np.bool_):
        raise TypeError(f"causal is {causal!r:.60}; pass True or False, and any other mask as `where`")
    if window is None:
        return [None, 0 if causal else None]
    if not isinstance(window, tuple | list | np.ndarray) or len(window) != 2:
        raise TypeError(f"window is {window!r}; pass (keys before, keys after), with None for no limit")
    left, right = (each if each is None else checks.integer("a side of window", each) for each in window)
    if (left is not None and left < 0) or (right is not None and right < 0):
        raise ValueError(f"window is {window!r}; each side is 0 or more, or None for no limit")
    return [left, 0 if causal else right]


def _diagonals(
    backend: Backend[Any], query: Array, operands: Operands, sides: list[int | None], offset: Any
) -> Operands:
    """The first and the last key of query 0, where there is such a limit."""
    length, keys, (left, right) = query.shape[-2], operands["key"].shape[-2], sides
    position: Any
    if offset is None:
        if (left is not None or right is not None) and length != keys:
            advice = f"pass offset={keys - length} if they follow cached keys, or offset=0 as PyTorch's is_causal means"
            raise ValueError(f"offset is missing, but there are {length} queries for {keys} keys; {advice}")
        position = 0
    elif isinstance(offset, int) or not (hasattr(offset, "ndim") or isinstance(offset, list | tuple | range)):
        is_symbolic = type(offset).__name__ == "SymInt"  # as torch.export makes of a difference of lengths
        position = offset if is_symbolic else checks.integer("offset", offset, "an integer, or one a batch entry")
    else:
        position = _offsets(backend, offset, query, operands)
    steps = checks.present(first=None if left is None else -left, last=right)
    if isinstance(position, int):
        return {name: float(position + step) for name, step in steps.items() if abs(step) < _WIDEST}
    if not hasattr(position, "ndim"):
        position = backend.arange(1, query)[0] + position
    limit = 2 ** (8 * position.dtype.itemsize - 2) - 1  # JAX's int64 may be int32, and the sum must not wrap
    position = backend.xp.clip(position, -limit, limit)
    return {name: position + step for name, step in steps.items() if abs(step) <= limit}


def _offsets(backend: Backend[Any], offset: object, query: Array, operands: Operands) -> Array:
    offsets = backend.as_matrix_operand("offset", offset, query)
    if (dtype := backend.dtype_of(offsets)) not in INTEGERS and 0 not in offsets.shape:
        raise TypeError(f"offset has dtype {dtype}; pass integers")
    sizes = list(zip(offsets.shape[::-1], (leading := leading_shape(query, operands))[::-1], strict=False))
    if offsets.ndim > len(leading) or any(own != 1 and own != size for own, size in sizes):
        raise ValueError(f"offset has shape {tuple(offsets.shape)}; pass one for each entry of the batch, {leading}")
    return backend.cast(offsets, "int64")


def _promoted(
    backend: Backend[Any], query: Array, operands: Operands, factor: Array | None
) -> tuple[Array, str | None]:
    """The query, whose type the kernels compute in, and any other type for the result. Only autocast copies keys."""
    key, value, own = operands["key"], operands["value"], backend.dtype_of(query)
    if own != "float64" and (dtype := backend.autocast_type(query)):
        query, own = backend.cast(query, dtype), dtype
        operands["key"], operands["value"] = key, value = backend.cast(key, dtype), backend.cast(value, dtype)
    is_wide = len(operands) > 2 and (is_extreme(operands.get("scale", 1.0)) or is_extreme(operands.get("softcap", 1.0)))
    if query.dtype == key.dtype == value.dtype and own in FLOATS and factor is None and not is_wide:
        return query, None
    result = own if own in FLOATS else backend.default_float()
    floats = [each for each in map(backend.dtype_of, (key, value)) if each in FLOATS]
    wide = backend.cast(query, "float64" if is_wide else compute_type(result, *floats))
    if factor is not None:  # the gradient of a query that is not finite is NaN or 0, and 0 must stay so
        is_finite = backend.xp.isfinite(wide)
        wide = backend.xp.where(
            is_finite, backend.xp.where(is_finite, wide, 0.0) * factor, wide * backend.stop_gradient(factor)
        )
    return wide, result
