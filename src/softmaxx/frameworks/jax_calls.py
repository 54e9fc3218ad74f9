"""A call on JAX arrays, and the portable way to run it: its op's formula."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from softmaxx.core import splitmix
from softmaxx.frameworks import calls, shapes
from softmaxx.frameworks.formulas import Rows


def cast(array: Any, dtype: str) -> Any:
    return jnp.asarray(array).astype(jax.dtypes.canonicalize_dtype(dtype))


def default_float() -> str:
    return jax.dtypes.canonicalize_dtype(np.float64).name


def peek(array: Any) -> Any:
    """The values, if looking costs no copy from a device and ends no trace. Otherwise None."""
    if isinstance(array, jax.core.Tracer):
        return None
    is_at_hand = not isinstance(array, jax.Array) or [device.platform for device in array.devices()] == ["cpu"]
    return np.asarray(array) if is_at_hand else None


def put_beside(x: Any, values: Any) -> Any:
    """NumPy's arrays, on x's one device."""
    return jax.device_put(values, next(iter(x.devices())) if x.committed else None)


def _random_bits(seed: Any, places: Any, stride: int = 1, offsets: Any = 0) -> Any:
    key = (seed * 2.0**splitmix.BITS).astype(np.int64)
    return splitmix.bits(key, places.astype(np.int64) * stride + offsets)


def seeded_uniforms(seed: Any, places: Any, stride: int = 1, offsets: Any = 0) -> Any:
    """The kernels' numbers, which need 64-bit integers whatever JAX's default."""
    dtype = default_float()
    with jax.enable_x64(True):
        numbers = _random_bits(seed, places, stride, offsets).astype(dtype) * 2.0**-splitmix.BITS
    return jnp.minimum(numbers, 1 - np.finfo(dtype).epsneg)  # float32 could round up to 1


def seeded_integers(seed: Any, places: Any, count: int) -> Any:
    with jax.enable_x64(True):
        return splitmix.below(count, _random_bits(seed, places)).astype(places.dtype)


class JaxRows(Rows):
    def take(self, values: Any, indices: Any) -> Any:
        return jnp.take_along_axis(values, indices, -1)

    def widen(self, values: Any) -> Any:
        return cast(values, "float64")

    def search(self, rising: Any, targets: Any) -> Any:
        if not jax.typeof(rising).sharding.mesh.empty:  # a binary search has no rule for explicit shardings
            return jnp.sum(rising[..., None, :] <= targets.astype(rising.dtype)[..., None], -1)
        search = jnp.vectorize(lambda row, own: jnp.searchsorted(row, own, "right"), signature="(n),(k)->(k)")
        return search(rising, targets.astype(rising.dtype))

    def frozen(self, values: Any) -> Any:
        return jax.lax.stop_gradient(values)

    def uniforms(self, seed: Any, like: Any) -> Any:
        return seeded_uniforms(seed, jnp.arange(like.size).reshape(like.shape))


class Call(calls.Call):
    def type_of(self, array: Any) -> str:
        return array.dtype.name

    def default_float(self) -> str:
        return default_float()

    def cast(self, array: Any, dtype: str) -> Any:
        return cast(array, dtype)

    def rows(self, geometry: shapes.Geometry) -> Rows:
        return JaxRows(jnp, geometry.axes, float(jnp.finfo(geometry.loss_dtype).max))
