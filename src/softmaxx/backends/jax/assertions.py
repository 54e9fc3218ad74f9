"""Checks the values of JAX arrays under jit and vmap too, by a call back into Python that only a bad value makes."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from softmaxx.backends.jax import private
from softmaxx.core.validation import raise_unless


def assert_all(is_valid: Array, values: Array, message: str, is_required: bool) -> Array:
    """See Backend.assert_all."""
    if private.is_traced(values):  # under `grad` outside `jit`, `values` is a tracer while `is_valid` is concrete
        values = jax.lax.stop_gradient(values)
    if not private.is_traced(is_valid) and not private.is_traced(values):
        is_on_cpu = all(device.platform == "cpu" for device in is_valid.devices())
        return _check(is_valid, values, message=message)[0] if is_on_cpu or is_required else is_valid
    return _bind(is_valid, values, message=message, is_required=is_required)[0]


def _check(is_valid: Array, values: Array, *, message: str, is_required: bool = False) -> list[Array]:
    raise_unless(np.asarray(is_valid), np.asarray(values), message)
    return [is_valid]


def _lower(target: private.Target, is_valid: Array, values: Array, *, message: str, is_required: bool) -> list[Array]:
    """An accelerator would wait for the branch, and an exported program cannot call Python."""
    if target.is_exported and is_required:
        raise ValueError("check_finite cannot run in an exported program; leave it out")
    if target.is_exported or not (is_required or target.is_one_cpu):
        return [is_valid]

    def report() -> Array:
        def check(*arrays: Array) -> np.bool_:
            return np.all(np.asarray(_check(*arrays, message=message)))

        return jax.pure_callback(check, jax.ShapeDtypeStruct((), bool), is_valid, values, vmap_method="sequential")

    return [is_valid & jax.lax.cond(is_valid.all(), lambda: jnp.asarray(True), report)]


def _batch(arrays: Sequence[Array], is_batched: Sequence[bool], **settings: object) -> Sequence[Array]:
    return _bind(*jnp.broadcast_arrays(*arrays), **settings)


_bind: private.Rule = private.define(
    "softmaxx_assert", run=_check, infer=lambda is_valid, values, **settings: [is_valid], lower=_lower, batch=_batch
)
