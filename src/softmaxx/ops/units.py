"""The activations that combine several inputs: linear, maxout and radial basis units."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from softmaxx.cpu import matrices
from softmaxx.cpu.calls import Kernel
from softmaxx.cpu.threads import Crew
from softmaxx.frameworks import Op, PullBack, Result, Role, Routine
from softmaxx.frameworks.dispatch import framework_of, labels_of
from softmaxx.frameworks.formulas import Rows, Tools
from softmaxx.ops import checks
from softmaxx.ops.curves import Activation, Maths
from softmaxx.ops.layers import Layer, LayerGradients


def _copy(m: Maths, x: Any) -> Any:
    return x


def _copy_slope(m: Maths, x: Any) -> Any:
    return m.flag(x == x)


_COPY = Activation(_copy, _copy_slope)


def linear(x: Any, weight: Any, bias: Any = None, *, out: Any = None) -> Any:
    """x @ weight.T + bias, for shapes [..., D], [K, D] and [K]."""
    layer = Layer.of(x=x, weight=weight, bias=bias)
    framework = layer.framework
    factors, dtype = framework.factors(layer.vectors, layer.matrix, layer.bias)
    result = framework.linear(*factors)
    if out is None:
        return layer.restored(framework.cast(result, dtype), is_by_class=True)
    return _copied(layer.restored(result, is_by_class=True), dtype, out)


def _copied(result: Any, dtype: str | None, out: Any) -> Any:
    return framework_of(type(result)).apply(_COPY.value, result, {}, (), dtype, out, False)


def linear_grad(x: Any, grad_output: Any, weight: Any, bias: Any = None) -> LayerGradients:
    """The gradients of x, `weight` and `bias`."""
    layer = Layer.of(x=x, weight=weight, bias=bias)
    upstream = layer.flattened("grad_output", grad_output, len(layer.matrix))
    (vectors, matrix, upstream), _ = layer.framework.factors(layer.vectors, layer.matrix, upstream)
    return layer.gradients(upstream @ matrix, upstream.T @ vectors, None if bias is None else upstream.sum(0))


def _maxout(rows: Rows, x: Any) -> list[Any]:
    top = rows.max(x)
    return [rows.xp.where(top == -math.inf, -math.inf, top)]


def _maxout_grad(rows: Rows, x: Any, grad_output: Any) -> list[Any]:
    xp, top = rows.xp, rows.max(x)
    ties = xp.where((x == top) & (top > -math.inf), xp.ones_like(x), 0.0)
    return [xp.where(ties > 0, grad_output / xp.clip(rows.sum(ties), 1, None), xp.where(top == top, 0.0, top))]


_MAXOUT_GRAD = Op("maxout_grad", Kernel("maxout"), _maxout_grad, roles={"grad_output": Role.PER_ROW})
_MAXOUT = Op(
    "maxout",
    Kernel("maxout"),
    _maxout,
    (Result("largest", "rows"),),
    derivatives={"x": lambda run, saved, upstream: run(_MAXOUT_GRAD, saved["x"], {"grad_output": upstream})},
)


def maxout(x: Any, pieces: int, axis: int = -1, *, out: Any = None) -> Any:
    """The largest of each run of `pieces` adjacent entries along `axis`, whose length that must divide."""
    axis = checks.one_axis(axis, x)
    if (labelled := labels_of("x", x)) is not None:
        axes = [None if i == axis % x.ndim else i for i in range(x.ndim)]
        result = labelled.relabelled(maxout(labelled.values, pieces, axis), axes)
        return result if out is None else _copied(result, None, out)
    runs, axis = _runs(checks.array("x", x), pieces, axis)
    return framework_of(type(x)).apply(_MAXOUT, runs, {}, axis + 1, None, out, False)


def maxout_grad(x: Any, grad_output: Any, pieces: int, axis: int = -1, *, out: Any = None) -> Any:
    """grad_output at each run's largest entry, and 0 at the others. Ties share it evenly."""
    x, axis = checks.array("x", x), checks.one_axis(axis, x)
    if (labelled := labels_of("x", x)) is not None:
        upstream = labelled.line_up(
            "grad_output", grad_output, [None if i == axis % x.ndim else i for i in range(x.ndim)]
        )
        gradient = labelled.relabelled(maxout_grad(labelled.values, upstream, pieces, axis), range(x.ndim))
    else:
        (runs, axis), others = _runs(x, pieces, axis), {"grad_output": grad_output}
        gradient = framework_of(type(x)).apply(_MAXOUT_GRAD, runs, others, axis + 1, None, None, False).reshape(x.shape)
    return gradient if out is None else _copied(gradient, None, out)


def _runs(x: Any, pieces: Any, axis: int) -> tuple[Any, int]:
    """A view with the axis split in two."""
    pieces = checks.integer("pieces", pieces)
    if not -x.ndim <= axis < x.ndim:
        normalize_axis_index(axis, x.ndim)
    shape, axis = tuple(x.shape), axis % x.ndim
    if pieces < 1 or shape[axis] % pieces:
        raise ValueError(f"pieces is {pieces}; pass a number that divides the length of axis {axis}, {shape[axis]}")
    return x.reshape(*shape[:axis], shape[axis] // pieces, pieces, *shape[axis + 1 :]), axis


def _pull_back_distances(points: Any, centers: Any, upstream: Any) -> tuple[Any, Any]:
    """The products cancel, so they are in float64 and around the centres' middle."""
    framework = framework_of(type(points))
    xp, upstream = framework.xp, framework.cast(upstream, "float64")
    # An infinitely far point has no upstream gradient.
    points, centers = (framework.cast(xp.where(xp.isinf(each), 0.0, each), "float64") for each in (points, centers))
    middle = xp.where(centers == centers, centers, 0.0).sum(0) / max(1, len(centers))
    points, centers = points - middle, centers - middle
    of_points = upstream.sum(1)[:, None] * points - upstream @ centers
    return 2 * of_points, 2 * (upstream.sum(0)[:, None] * centers - upstream.T @ points)


def _distances(crew: Crew, needs: Any, points: np.ndarray, centers: np.ndarray) -> tuple[np.ndarray, PullBack]:
    return matrices.squared_distances(crew, points, centers), functools.partial(_pull_back_distances, points, centers)


def _distances_formula(tools: Tools, points: Any, centers: Any) -> Any:
    def of_tile(tile: slice) -> Any:
        gaps = points[tile, None] - centers
        is_far = tools.xp.isinf(gaps)
        return tools.xp.where(is_far, math.inf, tools.xp.where(is_far, 0.0, gaps) ** 2).sum(-1)

    return tools.by_tiles(of_tile, len(points), max(1, _TILE_ENTRIES // max(1, math.prod(centers.shape))))


def _bell(m: Maths, x: Any, gamma: Any = 1.0) -> Any:
    return m.where(x == math.inf, 0.0, m.decay(m.where(x == math.inf, 0.0, x) * -gamma))


def _bell_slope(m: Maths, x: Any, gamma: Any = 1.0) -> Any:
    return _bell(m, x, gamma) * -gamma


_TILE_ENTRIES = 1 << 26
_DISTANCES, _BELL = Routine(_distances, _distances_formula, differentiable=2), Activation(_bell, _bell_slope)


def rbf(x: Any, centers: Any, gamma: Any = 1.0, *, out: Any = None) -> Any:
    """exp(-gamma * |x - c|**2) for each centre c: shapes [..., D] and [K, D] give [..., K].

    `gamma` is finite and above 0: a scalar, or one for each centre. A point on a centre gives exactly 1.
    """
    layer, factors, dtype, others = _rbf_arguments(x, centers, gamma)
    distances = layer.restored(layer.framework.perform(_DISTANCES, factors), is_by_class=True)
    if out is None and type(distances) is np.ndarray and distances.dtype == dtype:
        out = distances
    return framework_of(type(distances)).apply(_BELL.value, distances, others, (), dtype, out, False)


def rbf_grad(x: Any, grad_output: Any, centers: Any, gamma: Any = 1.0) -> tuple[Any, Any, Any]:
    """The gradients of x, `centers` and `gamma`."""
    layer, factors, _, others = _rbf_arguments(x, centers, gamma)
    framework, upstream = layer.framework, layer.flattened("grad_output", grad_output, len(layer.matrix))
    xp, distances = framework.xp, framework.perform(_DISTANCES, factors)
    of_distances = framework.apply(_BELL.grad, distances, others | {"grad_output": upstream}, (), None, None, False)
    of_gamma = (of_distances * xp.where(distances == math.inf, 0.0, distances)).sum(0)
    gamma = framework.beside(distances, "gamma", others.get("gamma", 1.0)) if others else 1.0
    of_gamma = of_gamma / gamma if np.ndim(gamma) else of_gamma.sum() / float(gamma)
    of_points, of_centers = _pull_back_distances(factors[0], factors[1], of_distances)
    return *layer.gradients(of_points, of_centers, None)[:2], of_gamma


def _rbf_arguments(x: Any, centers: Any, gamma: Any) -> tuple[Layer, list[Any], str, dict[str, Any]]:
    layer = Layer.of(x=x, centers=centers)
    others, framework = checks.positive("gamma", layer.by_class("gamma", gamma), layer.vectors), layer.framework
    if (shape := tuple(getattr(others.get("gamma"), "shape", ()))) not in ((), (len(layer.matrix),)):
        raise ValueError(f"gamma has shape {shape}; pass a scalar, or one for each of the {len(layer.matrix)} centres")
    dtype, work = layer.types()
    return layer, [framework.cast(each, work) for each in (layer.vectors, layer.matrix)], dtype, others
