"""Differentiates jax_primitive's primitive: forward by the formula, and in reverse by the op's own derivatives.

JAX gets reverse mode by transposing forward mode. So the tangents come from a second primitive, which is the formula's
derivative if it is run, and the kernels' if it is transposed. Its operands are the arrays, the results, and the
tangents of the arrays that `varying` numbers.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from softmaxx.frameworks.calls import Derivation
from softmaxx.frameworks.jax_calls import Call
from softmaxx.frameworks.jax_primitive import Floats, array_names, evaluate, primitive, values_of

_tangents = Primitive("softmaxx_tangents")
_tangents.multiple_results = True


def _split(operands: Sequence[Any], floats: Floats, varying: Sequence[int]) -> tuple[Any, Any, Any]:
    return operands[: floats.count(None)], operands[floats.count(None) : -len(varying)], operands[-len(varying) :]


@_tangents.def_impl
def _by_formula(*operands: Any, call: Call, floats: Floats, varying: tuple[int, ...]) -> list[Any]:
    arrays, results, tangents = _split(operands, floats, varying)
    indices = {result.name: each for result, each in zip(call.op.returned, results, strict=True) if result.is_index}

    def formula(*varied: Any) -> tuple[Any, ...]:
        given = dict(enumerate(arrays)) | dict(zip(varying, varied, strict=True))
        return call.by_formula(*values_of(floats, [*given.values()]), **indices)

    return list(jax.jvp(formula, [arrays[i] for i in varying], list(tangents))[1])


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], call: Call, floats: Floats) -> tuple[Any, list[Any]]:
    results, names = primitive.bind(*arrays, call=call, floats=floats), array_names(call, floats)
    varying = tuple(i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero)
    find = _tangents.bind if all(names[i] in call.op.derivatives for i in varying) else _by_formula
    return results, find(*arrays, *results, *(tangents[i] for i in varying), call=call, floats=floats, varying=varying)


def _transpose(upstream: Sequence[Any], *operands: Any, call: Call, floats: Floats, varying: Sequence[int]) -> Any:
    (arrays, results, tangents), names = _split(operands, floats, varying), array_names(call, floats)
    saved = dict(zip(call.names, values_of(floats, arrays), strict=True))
    saved |= {result.name: each for result, each in zip(call.op.returned, results, strict=True)}
    kept = call.read_by_derivatives([names[i] for i in varying])
    run = Derivation(evaluate, call, {name: saved[name] for name in kept}, list(map(ad.instantiate_zeros, upstream)))

    def gradient(number: int) -> Any:
        array, found = arrays[number], run.gradient_of(names[number])
        spread = jax.linear_transpose(lambda each: jnp.broadcast_to(each, found.shape).astype(found.dtype), array)
        return spread(found)[0]

    wanted = [gradient(i) if ad.is_undefined_primal(each) else None for i, each in zip(varying, tangents, strict=True)]
    return [None] * (len(arrays) + len(results)) + wanted


def _result_types(*operands: Any, call: Call, floats: Floats, varying: Sequence[int]) -> Any:
    return _split(operands, floats, varying)[1]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], **settings: Any) -> tuple[Any, list[int]]:
    results = jax.vmap(functools.partial(_by_formula, **settings), tuple(axes))(*operands)
    return results, [0] * len(results)


def _second_jvp(operands: Sequence[Any], tangents: Sequence[Any], **settings: Any) -> Any:
    return jax.jvp(
        functools.partial(_by_formula, **settings), list(operands), list(map(ad.instantiate_zeros, tangents))
    )


ad.primitive_jvps[primitive], ad.primitive_jvps[_tangents] = _jvp, _second_jvp
ad.primitive_transposes[_tangents], batching.primitive_batchers[_tangents] = _transpose, _batch
_tangents.def_abstract_eval(_result_types)
mlir.register_lowering(_tangents, mlir.lower_fun(_by_formula))
