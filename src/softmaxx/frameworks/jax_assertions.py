"""Checks the values of JAX arrays under jit and vmap too, by a call back into Python that only a bad value makes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from softmaxx.frameworks.assertions import raise_unless

_assert = Primitive("softmaxx_assert")


def can_assert(array: jax.Array) -> bool:
    """A tracer's device is known only when its program is lowered."""
    return isinstance(array, jax.core.Tracer) or all(device.platform == "cpu" for device in array.devices())


def asserted(is_valid: jax.Array, values: jax.Array, message: str, is_required: bool = False) -> jax.Array:
    """See numpy.asserted."""
    return _assert.bind(is_valid, jax.lax.stop_gradient(values), message=message, is_required=is_required)


@_assert.def_impl
def _check(is_valid: Any, values: Any, *, message: str, is_required: bool = False) -> Any:
    raise_unless(np.asarray(is_valid), np.asarray(values), message)
    return is_valid


def _call_back_if_invalid(is_valid: jax.Array, values: jax.Array, *, message: str) -> jax.Array:
    def report() -> jax.Array:
        check = functools.partial(_check, message=message)
        return jax.pure_callback(lambda *arrays: check(*arrays).all(), jax.ShapeDtypeStruct((), bool), is_valid, values)

    return is_valid & jax.lax.cond(is_valid.all(), lambda: jnp.asarray(True), report)


def _lower(context: Any, is_valid: Any, values: Any, *, message: str, is_required: bool) -> Any:
    """An accelerator would wait for the branch, and an exported program cannot call Python."""
    module = context.module_context
    is_exported = module.lowering_parameters.for_export
    if is_exported and is_required:
        raise ValueError("check_finite cannot run in an exported program; leave it out")
    is_on_one_cpu = tuple(module.platforms) == ("cpu",) and getattr(module.axis_context, "num_devices", None) == 1
    if is_exported or not (is_required or is_on_one_cpu):
        return [is_valid]
    check = functools.partial(_call_back_if_invalid, message=message)
    return mlir.lower_fun(check, multiple_results=False)(context, is_valid, values)


def _batch(arrays: Any, axes: Any, **settings: Any) -> tuple[jax.Array, int]:
    size = next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)
    batches = [batching.bdim_at_front(array, axis, size) for array, axis in zip(arrays, axes, strict=True)]
    return _assert.bind(*jnp.broadcast_arrays(*batches), **settings), 0


_assert.def_abstract_eval(lambda is_valid, values, **settings: is_valid)
mlir.register_lowering(_assert, _lower)
batching.primitive_batchers[_assert] = _batch
