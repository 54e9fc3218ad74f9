"""The half of the JAX backend that runs no op: conversion, random numbers and array functions."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from softmaxx.backends.base import Backend
from softmaxx.backends.inputs import generator, seeds_by_row
from softmaxx.backends.jax import assertions
from softmaxx.backends.jax.private import is_traced
from softmaxx.backends.numpy.backend import BACKEND as NUMPY
from softmaxx.core import splitmix
from softmaxx.core.dtypes import check_real, dtype_name
from softmaxx.core.types import Rng, Shape

_constants: dict[tuple[int, str], Array] = {}


def is_sharded(array: Array) -> bool:
    """Explicitly, so that an operation with no rule for shardings raises."""
    return any(jax.typeof(array).sharding.spec)


def replicated(array: Array, rank: int) -> jax.NamedSharding:
    return jax.NamedSharding(jax.typeof(array).sharding.mesh, jax.P(*[None] * rank))


def put_beside(x: Array, values: Any) -> Any:
    """NumPy's arrays, on x's one device."""
    return jax.device_put(values, next(iter(x.devices())) if x.committed else None)


class JaxArrays(Backend[Array]):
    xp = jnp

    def default_float(self) -> str:
        return jax.dtypes.canonicalize_dtype(np.float64).name

    def has_float64(self, like: Array) -> bool:
        return self.default_float() == "float64"

    def cast(self, array: Array, dtype: str) -> Array:
        return jnp.asarray(array).astype(jax.dtypes.canonicalize_dtype(dtype))

    def asarray(self, name: str, value: object) -> Any:
        return value if isinstance(value, Array) else NUMPY.asarray(name, value)

    def asarray_like(self, name: str, value: object, like: Array) -> Array | float:
        if isinstance(value, Array):
            return value
        return float(value) if isinstance(value, float) else self.as_matrix_operand(name, value, like)

    def as_matrix_operand(self, name: str, value: Any, like: Array) -> Array:
        if isinstance(value, Array):
            check_real(name, value.dtype.name)
            is_sharded_ids = value.dtype.kind in "iu" and is_sharded(value)  # small, and about to be sorted or joined
            return jax.sharding.reshard(value, replicated(value, value.ndim)) if is_sharded_ids else value
        array = NUMPY.as_matrix_operand(name, value, like)
        array = array.astype(dtype_name(array.dtype), copy=False)
        narrow = jax.dtypes.canonicalize_dtype(array.dtype)
        if array.dtype.kind in "iu" and array.dtype != narrow:  # a label must not wrap round into range
            array = array.clip(np.iinfo(narrow).min, np.iinfo(narrow).max)
        return jnp.asarray(array)

    def constant(self, table: np.ndarray, like: Array) -> Array:
        if (key := (id(table), self.default_float())) not in _constants:
            with jax.ensure_compile_time_eval():
                _constants[key] = jnp.array(table.copy())
            weakref.finalize(table, _constants.pop, key)
        return _constants[key]

    def peek(self, array: Array) -> Any:
        is_at_hand = not is_traced(array) and [device.platform for device in array.devices()] == ["cpu"]
        return np.asarray(array) if is_at_hand else None

    def to_numpy(self, array: Array) -> np.ndarray | None:
        return None if is_traced(array) else np.asarray(array)

    def is_deferred(self, array: Array) -> bool:
        return is_traced(array)

    def assert_all(self, is_valid: Array, values: Array, message: str, is_required: bool = False) -> Array:
        return assertions.assert_all(is_valid, values, message, is_required)

    def uniforms(self, shape: Shape, rng: Rng, like: Array) -> Array:
        """In float64, whatever JAX's default."""
        has_state, count = rng is None or isinstance(rng, np.random.Generator), math.prod(shape)
        if has_state and (is_traced(like) or is_traced(jax.lax.neg(0.0))):  # jit traces even that
            raise TypeError(f"rng is {rng}, whose draws would be fixed when this is traced; pass a key of jax.random")
        key: Any = rng
        if not isinstance(key, Array) or seeds_by_row(key) is not None:
            words = generator(key).random((count, 1)).view(np.uint32)
        else:  # made as bits, since float64 arithmetic may be off: each lower power of two is half as likely
            key = jax.random.key(key) if not key.ndim and jnp.issubdtype(key.dtype, np.integer) else key
            scale, high, low = jax.random.bits(key, (3, count), np.uint32)
            words = jnp.stack([low, (1022 - jax.lax.clz(scale)) << 20 | high >> 12], -1)
        with jax.enable_x64(True):
            return jax.lax.bitcast_convert_type(words, np.float64).reshape(shape)

    def random_words(self, shape: Shape, rng: Rng, like: Array) -> Array:
        numbers = self.uniforms(shape, rng, like)
        with jax.enable_x64(True):
            return (numbers * 2.0**31).astype(np.int32)

    def hashed_uniforms(self, seed: Array, places: Array, stride: int = 1, offsets: Array | int = 0) -> Array:
        dtype = self.default_float()
        with jax.enable_x64(True):
            numbers = _hash(seed, places.astype(np.int64) * stride + offsets).astype(dtype) * 2.0**-splitmix.BITS
        return jnp.minimum(numbers, 1 - np.finfo(dtype).epsneg)  # float32 could round up to 1

    def hashed_integers(self, seed: Array, places: Array, count: int) -> Array:
        with jax.enable_x64(True):
            return splitmix.below(count, _hash(seed, places.astype(np.int64))).astype(places.dtype)

    def erfc(self, array: Array) -> Array:
        return jax.lax.erfc(array)

    def stop_gradient(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array)

    def vjp(
        self, function: Callable[..., tuple[Array, ...]], inputs: Sequence[Array], upstream: tuple[Array, ...]
    ) -> Sequence[Array]:
        return jax.vjp(function, *inputs)[1](upstream)

    def take_rows(self, table: Array, ids: Array, is_sparse: bool = False) -> Array:
        sharded = [each for each in (table, ids) if is_sharded(each)]
        return table.at[ids].get(out_sharding=replicated(sharded[0], ids.ndim + table.ndim - 1) if sharded else None)

    def searchsorted(self, rising: Array, targets: Array) -> Array:
        search = jnp.vectorize(lambda row, own: jnp.searchsorted(row, own, "right"), signature="(n),(k)->(k)")
        return search(rising, targets.astype(rising.dtype))

    def segment_sum(self, values: Array, ids: Array, count: int) -> Array:
        return jax.ops.segment_sum(values, ids, count)

    def segment_max(self, values: Array, ids: Array, count: int) -> Array:
        return jax.ops.segment_max(values, ids, count)

    def count_segments(self, ids: Array) -> int:
        return super().count_segments(ids) if is_traced(ids) else int(ids.max(initial=-1)) + 1

    def map_tiles(self, function: Callable[[Any], Array], like: Array, tile_rows: int) -> Array:
        """A loop that XLA sees as one, or it would be free to hold all the tiles at once."""
        if (rows := like.shape[0]) <= tile_rows:
            return function(slice(None))
        tiles = jnp.minimum(jnp.arange(rows + -rows % tile_rows), rows - 1).reshape(-1, tile_rows)
        results = jax.lax.map(jax.checkpoint(function), tiles)
        return results.reshape(-1, *results.shape[2:])[:rows]

    def add_rows(self, matrix: Array, gradient: object, factor: float) -> None:
        raise TypeError("matrix is a JAX array, which cannot change; use matrix.at[rows].add(-learning_rate * values)")


def _hash(seed: Array, places: Array) -> Array:
    return splitmix.bits((seed * 2.0**splitmix.BITS).astype(np.int64), places)
