"""Checks the arguments of attention, and makes them the operands of its op."""

import math
from typing import Any, NamedTuple

import numpy as np

from softmaxx.backends.base import Backend
from softmaxx.backends.dispatch import backend_of
from softmaxx.core.dtypes import FLOATS, INTEGERS, compute_type, is_extreme
from softmaxx.core.types import Array, Operand, Operands, Shape
from softmaxx.ops import checks

Window = tuple[int | None, int | None] | None
_FAR = 2**30  # a wider window is no limit, and sums with it fit JAX's int32


class Arguments(NamedTuple):
    backend: Backend[Any]
    query: Array
    operands: Operands
    dtype: str | None  # of the result, if the query was widened from that
    has_heads: bool

    @property
    def heads_shape(self) -> Shape:
        shapes = self.query.shape[:-3], self.operands["key"].shape[:-3], self.operands["value"].shape[:-3]
        leading = shapes[0] if shapes[0] == shapes[1] == shapes[2] else self.backend.xp.broadcast_shapes(*shapes)
        return (*leading, self.query.shape[-3])

    def with_seeds(self, rng: object) -> Operands:
        """The operands, with a seed for each head if there is dropout."""
        if "dropout" not in self.operands:
            return self.operands
        return self.operands | {"seeds": self.backend.random_words(self.heads_shape, rng, self.query)}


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
        operands |= _diagonals(backend, query, key, _sides(causal, window), offset)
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


def _diagonals(backend: Backend[Any], query: Array, key: Array, sides: list[int | None], offset: Any) -> Operands:
    """The first and the last key of query 0, where there is such a limit."""
    length, keys, (left, right) = query.shape[-2], key.shape[-2], sides
    position: Operand
    if offset is None:
        if (left is not None or right is not None) and length != keys:
            advice = f"pass offset={keys - length} if they follow cached keys, or offset=0 as PyTorch's is_causal means"
            raise ValueError(f"offset is missing, but there are {length} queries for {keys} keys; {advice}")
        position = 0.0
    elif isinstance(offset, int) or not (hasattr(offset, "ndim") or isinstance(offset, list | tuple | range)):
        position = float(checks.integer("offset", offset, "an integer, or one for each entry of the leading axes"))
    else:
        offsets = backend.as_matrix_operand("offset", offset, query)
        if (dtype := backend.dtype_of(offsets)) not in INTEGERS and 0 not in offsets.shape:
            raise TypeError(f"offset has dtype {dtype}; pass integers")
        leading = (1,) * (key.ndim - query.ndim) + tuple(query.shape[:-3])
        if offsets.ndim > len(leading):
            raise ValueError(
                f"offset has shape {tuple(offsets.shape)}; pass one for each entry of the axes before the heads"
            )
        position = backend.cast(offsets, "int64")
    diagonals = {} if left is None or left >= _FAR else {"first": position - left}
    return diagonals if right is None or right >= _FAR else diagonals | {"last": position + right}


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
    widened = backend.cast(query, "float64" if is_wide else compute_type(result, *floats))
    return widened if factor is None else widened * factor, result
