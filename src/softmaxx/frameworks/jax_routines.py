"""Runs a Routine on JAX arrays, and does what else whole matrices need."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from softmaxx.frameworks import Routine, numpy_routines, shapes
from softmaxx.frameworks.jax_calls import cast, default_float, peek, put_beside, seeded_integers, seeded_uniforms


def factors(*arrays: Any) -> tuple[list[Any], str]:
    types = [each.dtype.name for each in arrays if each is not None]
    result = types[0] if types[0] in shapes.FLOATS else default_float()
    floats = {result, *(each for each in types if each in shapes.FLOATS)}
    work = result if len(floats) == 1 else shapes.work_type(*floats)
    return [each if each is None else cast(each, work) for each in arrays], result


def linear(x: Any, weight: Any, bias: Any) -> Any:
    return x @ weight.T if bias is None else x @ weight.T + bias


class JaxTools:
    """See formulas.Tools."""

    xp = jnp
    constant, positions = staticmethod(jnp.asarray), staticmethod(jnp.arange)
    uniforms, integers = staticmethod(seeded_uniforms), staticmethod(seeded_integers)

    def take_rows(self, matrix: Any, ids: Any) -> Any:
        return matrix[ids]

    def by_tiles(self, function: Callable[[Any], Any], rows: int, tile_rows: int) -> Any:
        """A loop that XLA sees as one, or it would be free to hold all the tiles at once."""
        if rows <= tile_rows:
            return function(slice(None))
        tiles = jnp.minimum(jnp.arange(rows + -rows % tile_rows), rows - 1).reshape(-1, tile_rows)
        results = jax.lax.map(jax.checkpoint(function), tiles)
        return results.reshape(-1, *results.shape[2:])[:rows]


def perform(routine: Routine, inputs: Sequence[Any], sparse: bool = False, **settings: Any) -> Any:
    if sparse:
        raise ValueError("sparse is True, but JAX has no sparse gradients; leave it out")
    values = [peek(each) if isinstance(each, jax.Array) else each for each in inputs]
    if any(value is None and each is not None for value, each in zip(values, inputs, strict=True)):
        return routine.formula(JaxTools(), *inputs, **settings)
    return put_beside(inputs[0], numpy_routines.perform(routine, values, **settings))


def add_rows(matrix: Any, gradient: Any, factor: float) -> None:
    raise TypeError("matrix is a JAX array, which cannot change; use matrix.at[rows].add(-learning_rate * values)")
