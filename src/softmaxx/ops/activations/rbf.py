"""The radial basis unit."""

import math
from typing import Any, NamedTuple

import numpy as np

from softmaxx.backends.base import Backend
from softmaxx.backends.dispatch import apply, backend_of, peek
from softmaxx.backends.formulas import Context
from softmaxx.backends.vjp import Backward
from softmaxx.core import kernels
from softmaxx.core.dtypes import is_extreme
from softmaxx.core.op import Op, Result
from softmaxx.core.types import Array, ArrayLike, ArrayT, Input, Operand, Operands
from softmaxx.ops import checks
from softmaxx.ops.elementwise import Activation, Maths
from softmaxx.ops.layers import Layer

_TILE_ENTRIES = 1 << 26  # differences that the formula holds at once


def _distances(context: Context, x: Array, centers: Array) -> list[Array]:
    def of_tile(tile: Any) -> Array:
        gaps = x[tile, None] - centers
        is_far = context.xp.isinf(gaps)
        return context.xp.where(is_far, math.inf, context.xp.where(is_far, 0.0, gaps) ** 2).sum(-1)

    return [context.backend.map_tiles(of_tile, x, max(1, _TILE_ENTRIES // max(1, math.prod(centers.shape))))]


def _distance_gradients(backend: Backend[Any], upstream: Array, x: Array, centers: Array) -> dict[str, Array]:
    """The products cancel, so they are in float64 and around the centres' middle."""
    xp, upstream = backend.xp, backend.cast(upstream, "float64")
    # An infinitely far point has no upstream gradient.
    x, centers = (backend.cast(xp.where(xp.isinf(each), 0.0, each), "float64") for each in (x, centers))
    middle = xp.where(centers == centers, centers, 0.0).sum(0) / max(1, centers.shape[0])
    x, centers = x - middle, centers - middle
    of_x, of_centers = (
        upstream.sum(1)[:, None] * x - upstream @ centers,
        upstream.sum(0)[:, None] * centers - upstream.T @ x,
    )
    return {"x": 2 * of_x, "centers": 2 * of_centers}


def _vjp(backward: Backward, upstream: Array) -> dict[str, Array]:
    return _distance_gradients(backward.backend, upstream, **backward.saved)


_DISTANCES = {  # by whether there is float64 for the VJP
    has_float64: Op(
        "squared_distances" + "_with_vjp" * has_float64,
        {"x": "n d", "centers": "k d"},
        (Result("out", "n k"),),
        formula=_distances,
        kernel=kernels.SquaredDistances(),
        vjps={"x": _vjp, "centers": _vjp} if has_float64 else {},
    )
    for has_float64 in (False, True)
}


def _gaussian(m: Maths, x: Array, gamma: Operand = 1.0) -> Array:
    return m.where(x == math.inf, 0.0, m.exp_neg_abs(m.where(x == math.inf, 0.0, x) * -gamma))


def _gaussian_derivative(m: Maths, x: Array, gamma: Operand = 1.0) -> Array:
    return _gaussian(m, x, gamma) * -gamma


_GAUSSIAN = Activation(_gaussian, _gaussian_derivative)


def rbf(x: Input[ArrayT], centers: ArrayLike, gamma: ArrayLike = 1.0, *, out: ArrayT | None = None) -> ArrayT:
    """exp(-gamma * |x - c|**2) for each centre c: shapes [..., D] and [K, D] give [..., K].

    `gamma` is finite and above 0: a scalar, or one for each centre. A point on a centre gives exactly 1.

    >>> act.rbf([0.0], [[0.0], [1.0]]).round(3)
    array([1.   , 0.368])
    """
    given = _Arguments.of(x, centers, gamma)
    distances, dtype = given.layer.restored(given.distances(), is_by_class=True), given.layer.types()[0]
    is_reusable = out is None and type(distances) is np.ndarray and distances.dtype == dtype
    return apply(_GAUSSIAN.value, distances, given.operands, dtype=dtype, out=distances if is_reusable else out)


def rbf_grad(
    x: Input[ArrayT], grad_output: ArrayLike, centers: ArrayLike, gamma: ArrayLike = 1.0
) -> tuple[ArrayT, ArrayT, ArrayT]:
    """The gradients of x, `centers` and `gamma`, given that of `rbf`'s result.

    >>> act.rbf_grad([0.0], [1.0], [[1.0]])[0].round(3)
    array([0.736])
    """
    layer, points, scaled_centers, operands, scale = given = _Arguments.of(x, centers, gamma)
    backend, distances = layer.backend, given.distances()
    upstream = layer.flattened("grad_output", grad_output, layer.matrix.shape[0])
    of_distances = apply(_GAUSSIAN.grad, distances, operands | {"grad_output": upstream})
    of_gamma = (of_distances * backend.xp.where(distances == math.inf, 0.0, distances)).sum(0) / scale / scale
    divisor: Any = backend.asarray_like("gamma", operands.get("gamma", 1.0), distances)
    of_gamma = of_gamma / divisor if np.ndim(divisor) else of_gamma.sum() / float(divisor)
    found = _distance_gradients(backend, of_distances, points, scaled_centers)
    gradients = layer.gradients(found["x"] * scale, found["centers"] * scale)
    if layer.labels is not None:
        of_gamma = layer.labels.on_classes("gamma", gamma, of_gamma)
    return gradients.hidden, gradients.weight, of_gamma


class _Arguments(NamedTuple):
    layer: Layer
    points: Array
    centers: Array
    operands: Operands  # gamma, unless it is 1
    scale: float  # of the points and centres. Without float64, this is what keeps an extreme gamma in range.

    @staticmethod
    def of(x: object, centers: object, gamma: object) -> "_Arguments":
        layer = Layer.of(x=x, centers=centers)
        operands, count = checks.positive("gamma", layer.by_class("gamma", gamma), layer.vectors), layer.matrix.shape[0]
        given = operands.get("gamma", 1.0)
        if not isinstance(given, float) and (shape := tuple(given.shape)) not in ((), (count,)):
            raise ValueError(f"gamma has shape {shape}; pass a scalar, or one for each of the {count} centres")
        backend, dtype, extreme, scale = layer.backend, layer.types()[1], _extreme(given), 1.0
        arrays = [backend.cast(each, "float64" if extreme else dtype) for each in (layer.vectors, layer.matrix)]
        if is_extreme(extreme) and not backend.has_float64(layer.vectors):
            scale = 2.0 ** (32 if extreme > 1 else -32)
            arrays, operands = [each * scale for each in arrays], {"gamma": operands["gamma"] / scale / scale}
            operands["gamma"] = min(operands["gamma"], 1e38) if type(operands["gamma"]) is float else operands["gamma"]
        return _Arguments(layer, arrays[0], arrays[1], operands, scale)

    def distances(self) -> Array:
        return apply(_DISTANCES[self.layer.backend.has_float64(self.points)], self.points, {"centers": self.centers})


def _extreme(gamma: Operand) -> float:
    """A value of gamma that could leave float32's range, or 0 if it has none. 1 if that cannot be told."""
    if type(gamma) is float:
        return gamma if is_extreme(gamma) else 0.0
    if (values := peek(gamma)) is None:
        return float(backend_of(gamma).dtype_of(gamma) == "float64")
    return _extreme(float(np.max(values, initial=1))) or _extreme(float(np.min(values, initial=1)))
