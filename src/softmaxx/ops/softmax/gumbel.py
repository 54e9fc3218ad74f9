"""The Gumbel-softmax: a differentiable stand-in for drawing a one-hot vector."""

import math
from typing import Any

from softmaxx.backends.dispatch import backend_of, unlabelled
from softmaxx.backends.vjp import Backward
from softmaxx.core.dtypes import FLOATS
from softmaxx.core.types import Array, ArrayLike, ArrayT, Input, OneAxis, Rng
from softmaxx.ops import checks
from softmaxx.ops.elementwise import Body, Maths
from softmaxx.ops.softmax.forward import log_softmax, softmax
from softmaxx.ops.softmax.gradients import softmax_grad


def _perturbed(m: Maths, x: Array, seed: Array) -> Array:
    return x + m.gumbel(seed)


def _vjp(backward: Backward, upstream: Array) -> Array:
    return upstream


_PERTURBED = Body(_perturbed).op("gumbel_perturbed", vjps={"x": _vjp}, saves={"x": ()})


def _draw(logits: object, axis: int, temperature: Any, where: Any, rng: Rng) -> tuple[Any, Any]:
    """The soft sample, and the log-probabilities with their noise. Large logits or a half type would round that off."""
    x = checks.array("logits", logits)
    backend = backend_of(x)
    half = dtype if (dtype := backend.dtype_of(x)) in FLOATS[:2] else None
    log_probs = log_softmax(x, axis, where=where, dtype=half and "float32")
    perturbed = backend.apply(_PERTURBED, log_probs, {"seed": backend.uniforms((), rng, x)})
    return softmax(perturbed, axis, temperature=temperature, dtype=half), perturbed


def gumbel_softmax(
    logits: Input[ArrayT],
    axis: OneAxis = -1,
    *,
    temperature: ArrayLike = 1.0,
    hard: bool = False,
    where: ArrayLike | None = None,
    rng: Rng = None,
) -> ArrayT:
    """softmax((logits + Gumbel noise) / temperature). Its largest entry is a draw from softmax(logits).

    Args:
        axis, temperature, where: As in `softmax`.
        hard: Give that draw as a one-hot vector, with the gradient of the soft result (straight-through).
        rng: One seed, generator or key, as in `sample`.

    >>> smx.gumbel_softmax([0.0, 99.0], hard=True, rng=0)
    array([0., 1.])
    """
    along = checks.one_axis(axis, logits)
    soft, perturbed = _draw(logits, along, temperature, where, rng)
    if not hard or not soft.ndim:
        return soft

    def one_hot(values: Array) -> Array:
        backend, shape = backend_of(values), [-1 if i == along % values.ndim else 1 for i in range(values.ndim)]
        scores = backend.xp.where(values > 0, unlabelled("logits", perturbed), -math.inf)
        is_drawn = backend.arange(values.shape[along], values).reshape(shape) == scores.argmax(along, keepdims=True)
        return backend.cast(is_drawn & (values > 0), backend.dtype_of(values)) + (
            values - backend.stop_gradient(values)
        )

    return backend_of(soft).map_values(one_hot, soft)


def gumbel_softmax_grad(
    logits: Input[ArrayT],
    grad_output: ArrayLike,
    axis: OneAxis = -1,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    rng: Rng,
) -> ArrayT:
    """The logits' gradient, for a hard or a soft result. `rng` is the seed or key that `gumbel_softmax` got.

    >>> smx.gumbel_softmax_grad([0.0, 0.0], [1.0, 1.0], rng=0).round(9) + 0
    array([0., 0.])
    """
    along, rng = checks.one_axis(axis, logits), checks.repeatable(rng)
    return softmax_grad(_draw(logits, along, temperature, where, rng)[0], grad_output, along, temperature=temperature)
