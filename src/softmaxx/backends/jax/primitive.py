"""Any Op with a kernel as one JAX primitive. On one CPU device it lowers to that kernel, and elsewhere to the formula.

JAX gets reverse mode by transposing forward mode. So the tangents come from a second primitive, which is the formula's
derivative if it is run, and the op's own VJPs if it is transposed. Its operands are the arrays, the results, and the
tangents of the arrays that `varying` numbers.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from softmaxx.backends import batching, formulas
from softmaxx.backends.base import Backend
from softmaxx.backends.jax import kernels, private
from softmaxx.backends.jax.arrays import put_beside
from softmaxx.backends.numpy.backend import BACKEND as NUMPY
from softmaxx.backends.vjp import Backward
from softmaxx.core import shapes
from softmaxx.core.op import Call


class Static(NamedTuple):
    """All of a call but its arrays."""

    backend: Backend[Array]
    call: Call
    floats: tuple[float | None, ...]  # each operand that is a Python float, and None for each that is an array

    def values(self, arrays: Sequence[Any]) -> list[Any]:
        remaining = iter(arrays)
        return [next(remaining) if each is None else each for each in self.floats]

    def formula(self, *arrays: Array, **indices: Array) -> tuple[Array, ...]:
        return formulas.evaluate(self.backend, self.call, self.values(arrays), **indices)

    @property
    def array_names(self) -> list[str]:
        return [name for name, each in zip(self.call.names, self.floats, strict=True) if each is None]

    @property
    def is_float(self) -> list[bool]:
        """For each result. Only those have tangents."""
        return [result.dtype != "index" for result in self.call.op.returned]

    @property
    def may_vary(self) -> bool:
        """Floats are part of a compiled program. Whole ones are settings, but an annealed temperature is ever new."""
        return any(each % 1 for each in self.floats if each is not None)


def evaluate(backend: Backend[Array], call: Call, values: Sequence[Any]) -> Sequence[Array]:
    static = Static(backend, call, tuple(value if type(value) is float else None for value in values))
    return (_staged if static.may_vary else _compiled)(static, *[each for each in values if type(each) is not float])


def _staged(static: Static, *arrays: Array) -> Sequence[Array]:
    mesh = next((mesh for each in arrays if not (mesh := jax.typeof(each).sharding.mesh).empty), None)
    if mesh is not None and mesh.explicit_axes:
        return _on_explicit_mesh(static, mesh, arrays)
    return (
        static.formula(*arrays) if mesh is not None or static.call.op.kernel is None else _bind(*arrays, static=static)
    )


_compiled = jax.jit(_staged, static_argnums=0, inline=True)


def _on_explicit_mesh(static: Static, mesh: Any, arrays: Sequence[Array]) -> Sequence[Array]:
    """Sorts and gathers have no rule for explicit shardings, so the compiler chooses those inside the formula."""
    call, spec = static.call, tuple(jax.typeof(arrays[0]).sharding.spec)
    geometry = formulas.geometry_of(static.backend, call, static.values(arrays))
    spec = (None,) * (len(geometry.shape) - len(spec)) + spec
    by_row = [None if i in geometry.axes else each for i, each in enumerate(spec)]
    dropped = [each for i, each in enumerate(spec) if i not in geometry.axes]
    specs = {"entries": spec, "rows": by_row if call.keepdims else dropped, "lists": by_row}
    shardings = tuple(jax.NamedSharding(mesh, jax.P(*specs.get(each.shape, ()))) for each in call.op.returned)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(static.formula, out_sharding=shardings)(*arrays)


def _run(*arrays: Array, static: Static) -> Sequence[Array]:
    backend, call, _ = static
    on_host = [backend.peek(jnp.asarray(each)) for each in arrays] if static.may_vary else [None]
    if any(each is None for each in on_host):
        with jax.disable_jit(False):
            return _compiled(static, *arrays)
    x, *others = static.values(on_host)
    dtype, operands = (
        formulas.geometry_of(backend, call, [x, *others]).dtype,
        dict(zip(call.names[1:], others, strict=True)),
    )
    found = NUMPY.apply(call.op, x, operands, call.axis, dtype, None, call.keepdims, call.options)
    return put_beside(jnp.asarray(arrays[0]), list(found) if len(call.op.returned) > 1 else [found])


def _infer(*arrays: Array, static: Static) -> list[tuple[object, ...]]:
    backend, call, _ = static
    specs = formulas.specs_of(backend, call, static.values(arrays))
    shapes.align(call.op, specs, geometry := shapes.infer(call, specs, backend.default_float()))
    return [
        (geometry.shape_of(result, call.keepdims), jax.dtypes.canonicalize_dtype(geometry.dtype_of(result)))
        for result in call.op.returned
    ]


def _lower(target: private.Target, *arrays: Array, static: Static) -> Sequence[Array]:
    if target.is_exported or not target.is_one_cpu:  # only the formula can be split among devices
        return static.formula(*arrays)
    return kernels.evaluate(static.backend, static.call, static.values(arrays))


def _batch(arrays: Sequence[Array], is_batched: Sequence[bool], static: Static) -> Sequence[Array]:
    pairs = list(zip(arrays, is_batched, strict=True))
    varying = list(itertools.compress(static.array_names, is_batched))
    if not batching.can_batch(static.call, varying):
        return jax.vmap(static.formula, [0 if each else None for each in is_batched])(*arrays)
    size = next(len(array) for array, each in pairs if each)
    batches = [array if each else jnp.broadcast_to(array, (size, *array.shape)) for array, each in pairs]
    return batching.batched(static.backend, static.call, static.values(batches), varying)


def _jvp(arrays: Sequence[Array], tangents: Sequence[Array | None], static: Static) -> tuple[Any, Any]:
    results, varying = _bind(*arrays, static=static), tuple(i for i, each in enumerate(tangents) if each is not None)
    has_vjps = all(static.array_names[i] in static.call.op.vjps for i in varying)
    find = _bind_tangents if has_vjps else _tangents_by_formula
    found = iter(find(*arrays, *results, *(tangents[i] for i in varying), static=static, varying=varying))
    pairs = zip(results, static.is_float, strict=True)
    return results, [next(found) if is_float else np.zeros(each.shape, jax.dtypes.float0) for each, is_float in pairs]


_bind: private.Rule = private.define("softmaxx", run=_run, infer=_infer, lower=_lower, batch=_batch, jvp=_jvp)


def _split(operands: Sequence[Any], static: Static, varying: Sequence[int]) -> tuple[Sequence[Any], ...]:
    count = static.floats.count(None)
    return operands[:count], operands[count : -len(varying)], operands[-len(varying) :]


def _tangents_by_formula(*operands: Array, static: Static, varying: Sequence[int]) -> list[Array]:
    arrays, results, tangents = _split(operands, static, varying)
    returned = zip(static.call.op.returned, results, strict=True)
    indices = {result.name: each for result, each in returned if result.dtype == "index"}

    def formula(*varied: Array) -> tuple[Array, ...]:
        return static.formula(*(dict(enumerate(arrays)) | dict(zip(varying, varied, strict=True))).values(), **indices)

    return list(itertools.compress(jax.jvp(formula, [arrays[i] for i in varying], list(tangents))[1], static.is_float))


def _transpose(upstream: Sequence[Array], operands: Sequence[Any], static: Static, varying: Sequence[int]) -> list[Any]:
    (arrays, results, tangents), call = _split(operands, static, varying), static.call
    known = dict(zip(call.names, static.values(arrays), strict=True))
    known |= {result.name: each for result, each in zip(call.op.returned, results, strict=True)}
    needed, given = tuple(static.array_names[i] for i in varying), iter(upstream)
    upstream = [next(given) if is_float else None for is_float in static.is_float]
    backward = Backward(
        static.backend, call, {name: known[name] for name in call.saved_names(needed)}, needed, upstream
    )

    def gradient(name: str) -> Array:
        found = backward.gradient(name)
        unbroadcast = jax.linear_transpose(
            lambda each: jnp.broadcast_to(each, found.shape).astype(found.dtype), known[name]
        )
        return unbroadcast(found)[0]

    wanted = [gradient(name) if each is None else None for name, each in zip(needed, tangents, strict=True)]
    return [None] * (len(arrays) + len(results)) + wanted


def _batch_tangents(operands: Sequence[Array], is_batched: Sequence[bool], **settings: Any) -> Sequence[Array]:
    axes = [0 if each else None for each in is_batched]
    return jax.vmap(functools.partial(_tangents_by_formula, **settings), axes)(*operands)


def _second_jvp(operands: Sequence[Array], tangents: Sequence[Array | None], **settings: Any) -> tuple[Any, Any]:
    moving = [i for i, each in enumerate(tangents) if each is not None]

    def function(*moved: Array) -> list[Array]:
        return _tangents_by_formula(
            *(dict(enumerate(operands)) | dict(zip(moving, moved, strict=True))).values(), **settings
        )

    return jax.jvp(function, [operands[i] for i in moving], [tangents[i] for i in moving])


_bind_tangents = private.define(
    "softmaxx_tangents",
    run=_tangents_by_formula,
    infer=lambda *operands, static, varying: [
        *itertools.compress(_split(operands, static, varying)[1], static.is_float)
    ],
    lower=lambda target, *operands, **settings: _tangents_by_formula(*operands, **settings),
    batch=_batch_tangents,
    jvp=_second_jvp,
    transpose=_transpose,
)
