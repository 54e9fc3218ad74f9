"""Every interface of JAX that we use and that it does not promise to keep. Without them, only formulas run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

try:
    from jax.core import ShapedArray, Tracer
    from jax.extend.core import Primitive
    from jax.interpreters.ad import Zero, is_undefined_primal, primitive_jvps, primitive_transposes
    from jax.interpreters.batching import primitive_batchers
    from jax.interpreters.mlir import lower_fun, register_lowering
except ImportError:
    HAS_PRIMITIVES = False
else:
    HAS_PRIMITIVES = True

Rule = Callable[..., Sequence[Any]]  # of a primitive's arrays, and of its settings by name


class Target(NamedTuple):
    """What a program is being lowered for."""

    is_exported: bool  # so it must run without us
    is_one_cpu: bool


def is_traced(array: object) -> bool:
    if HAS_PRIMITIVES:
        return isinstance(array, Tracer)
    return any(kind.__name__.endswith("Tracer") for kind in type(array).__mro__)


def _target(context: Any) -> Target:
    try:
        module = context.module_context
        is_one_cpu = tuple(module.platforms) == ("cpu",) and getattr(module.axis_context, "num_devices", None) == 1
        return Target(module.lowering_parameters.for_export, is_one_cpu)
    except AttributeError:
        return Target(is_exported=False, is_one_cpu=False)


def define(
    name: str,
    *,
    run: Rule,
    infer: Rule,
    lower: Rule,
    batch: Rule,
    jvp: Callable[..., Any] | None = None,
    transpose: Rule | None = None,
) -> Rule:
    """A primitive with several results. Returns the function that binds it.

    Args:
        run: Its eager form.
        infer: Gives the shape and the type of each result.
        lower: Also takes a Target first, and is traced into the program.
        batch: Takes the arrays with any batch first, then which of them have one. Its results all have one.
        jvp: Takes the arrays, then their tangents, with None for zeros.
        transpose: Takes the cotangents, then the arrays, with None for those that it must give a cotangent.
    """
    if not HAS_PRIMITIVES:
        return lambda *arrays, **settings: lower(Target(is_exported=False, is_one_cpu=False), *arrays, **settings)
    primitive = Primitive(name)
    primitive.multiple_results = True

    def lowering(context: Any, *arrays: Any, **settings: Any) -> Any:
        return lower_fun(lambda *each: lower(_target(context), *each, **settings))(context, *arrays)

    def batcher(arrays: Sequence[Any], axes: Sequence[int | None], **settings: Any) -> Any:
        moved = [each if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in zip(arrays, axes, strict=True)]
        results = batch(moved, [axis is not None for axis in axes], **settings)
        return results, [0] * len(results)

    def jvp_rule(arrays: Sequence[Any], tangents: Sequence[Any], **settings: Any) -> Any:
        return jvp and jvp(arrays, [None if type(each) is Zero else each for each in tangents], **settings)

    def transpose_rule(upstream: Sequence[Any], *arrays: Any, **settings: Any) -> Any:
        upstream = [jnp.zeros(each.aval.shape, each.aval.dtype) if type(each) is Zero else each for each in upstream]
        known = [None if is_undefined_primal(each) else each for each in arrays]
        return transpose and transpose(upstream, known, **settings)

    def abstract(*arrays: Any, **settings: Any) -> list[Any]:
        results = infer(*arrays, **settings)
        return [each if isinstance(each, ShapedArray) else ShapedArray(*each) for each in results]

    primitive.def_impl(run)
    primitive.def_abstract_eval(abstract)
    register_lowering(primitive, lowering)
    primitive_batchers[primitive], primitive_jvps[primitive] = batcher, jvp_rule
    primitive_transposes[primitive] = transpose_rule
    return primitive.bind
