"""Any Op as one JAX primitive. On one CPU device it lowers to a call of our kernel, and elsewhere to the formula.

Its operands are the call's arrays. `floats` has each input that is a Python float, and None for each that is an array.
"""

import functools
import uuid
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from softmaxx.cpu.runtime import threads
from softmaxx.cpu.tiling import rows as calls
from softmaxx.frameworks import layouts, numpy, shapes
from softmaxx.frameworks.jax_calls import Call, peek, put_beside

Floats = tuple[float | None, ...]

primitive = Primitive("softmaxx")
primitive.multiple_results = True


def evaluate(call: Any, *values: Any) -> list[Any]:
    floats = tuple(value if type(value) is float else None for value in values)
    run = _staged if _may_vary(floats) else _compiled
    return run(call, floats, *[value for value in values if type(value) is not float])


def _may_vary(floats: Floats) -> bool:
    """Floats are part of a compiled program. Whole ones are settings, but an annealed temperature is ever new."""
    return any(each % 1 for each in floats if each is not None)


def _staged(call: Call, floats: Floats, *arrays: Any) -> list[Any]:
    if not all(jax.typeof(each).sharding.mesh.empty for each in arrays):
        return list(call.by_formula(*values_of(floats, arrays)))  # its parts know how shardings carry over
    return primitive.bind(*arrays, call=call, floats=floats)


_compiled = jax.jit(_staged, static_argnums=(0, 1), inline=True)


def values_of(floats: Floats, arrays: Sequence[Any]) -> list[Any]:
    remaining = iter(arrays)
    return [next(remaining) if each is None else each for each in floats]


def array_names(call: Call, floats: Floats) -> list[str]:
    return [name for name, each in zip(call.names, floats, strict=True) if each is None]


def _formula(*arrays: Any, call: Call, floats: Floats) -> tuple[Any, ...]:
    return call.by_formula(*values_of(floats, arrays))


@primitive.def_impl
def _run_now(*arrays: Any, call: Call, floats: Floats) -> list[Any]:
    at_hand = [peek(each) for each in arrays] if _may_vary(floats) else [None]
    if all(each is not None for each in at_hand):
        x, *others = values_of(floats, at_hand)
        dtype = call.measure(call.outlines([x, *others])).dtype
        found = numpy.apply(
            call.op, x, dict(zip(call.names[1:], others, strict=True)), call.axis, dtype, None, call.keepdims
        )
        return put_beside(jnp.asarray(arrays[0]), list(found) if len(call.op.returned) > 1 else [found])
    with jax.disable_jit(False):
        return _compiled(call, floats, *arrays)


def _result_types(*arrays: Any, call: Call, floats: Floats) -> list[Any]:
    inputs = call.outlines(values_of(floats, arrays))
    geometry = call.measure(inputs)
    shapes.align(call.op, inputs, geometry)
    return [
        jax.core.ShapedArray(
            geometry.shape_of(result, call.keepdims), jax.dtypes.canonicalize_dtype(geometry.dtype_of(result))
        )
        for result in call.op.returned
    ]


primitive.def_abstract_eval(_result_types)


@functools.cache
def _target() -> str:
    """Its name is this process's own: a program that holds our addresses must not load in another."""
    name = f"softmaxx_{uuid.uuid4().hex}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(threads.xla_handler()), platform="cpu")
    return name


@functools.cache  # never emptied, as a compiled program may use a plan at any later time
def _bind(call: Call, inputs: tuple[shapes.Input, ...], default_float: str, thread_count: int) -> Any:
    arrays = [
        layouts.Array(name, shape, layouts.c_strides(shape, np.dtype(kind)), np.dtype(kind))
        for name, shape, kind in inputs
    ]
    bind_kernel = functools.partial(calls.bind, threads=threads.ThreadConfig(thread_count))
    return layouts.bind(call.op, arrays, call.axis, call.dtype, call.keepdims, default_float, bind_kernel)


def _kernel(*arrays: Any, call: Call, floats: Floats) -> Sequence[Any]:
    """JAX may have no 64-bit types, so such numbers come and go as pairs of words."""
    values = values_of(floats, arrays)
    run, results = _bind(call, tuple(call.outlines(values)), call.default_float(), threads.count)
    if run is None:
        return call.by_formula(*values)
    operands = [np.array([each]).view(np.uint32) if type(each) is float else each for each in values]
    is_narrowed = [jax.dtypes.canonicalize_dtype(each.dtype) != each.dtype for each in results]
    types = [
        jax.ShapeDtypeStruct((*each.shape, 2), np.int32) if narrowed else jax.ShapeDtypeStruct(each.shape, each.dtype)
        for each, narrowed in zip(results, is_narrowed, strict=True)
    ]
    found = jax.ffi.ffi_call(_target(), types)(threads.xla_header(run).view(np.uint32), *operands)
    return [each[..., 0] if narrowed else each for each, narrowed in zip(found, is_narrowed, strict=True)][
        : len(call.op.returned)
    ]


def _lower_for_cpu(context: Any, *arrays: Any, **settings: Any) -> Any:
    """An exported program must run without us, and only the formula can be split among devices."""
    module = context.module_context
    is_portable = module.lowering_parameters.for_export or getattr(module.axis_context, "num_devices", None) != 1
    return mlir.lower_fun(_formula if is_portable else _kernel)(context, *arrays, **settings)


mlir.register_lowering(primitive, mlir.lower_fun(_formula))
mlir.register_lowering(primitive, _lower_for_cpu, "cpu")


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], call: Call, floats: Floats) -> tuple[Any, list[int]]:
    names = array_names(call, floats)
    size = next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)
    if call.can_batch([name for name, axis in zip(names, axes, strict=True) if axis is not None]):
        batches = [batching.bdim_at_front(array, axis, size) for array, axis in zip(arrays, axes, strict=True)]
        batches = [jnp.broadcast_to(each, (size, *each.shape[1:])) for each in batches]
        whole, values = call.batched(values_of(floats, batches))
        results = evaluate(whole, *values)
    else:
        results = list(jax.vmap(functools.partial(_formula, call=call, floats=floats), tuple(axes))(*arrays))
    return results, [0] * len(results)


batching.primitive_batchers[primitive] = _batch
