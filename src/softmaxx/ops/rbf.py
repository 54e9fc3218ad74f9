"""The radial basis unit."""

import math
from typing import Any

import numpy as np

from softmaxx.cpu import sparse as matrices
from softmaxx.cpu.runtime.threads import ThreadConfig
from softmaxx.frameworks import PullBack, Routine
from softmaxx.frameworks.dispatch import framework_of
from softmaxx.frameworks.formulas import Tools
from softmaxx.frameworks.shapes import is_extreme
from softmaxx.ops import checks
from softmaxx.ops.curves import Activation, Maths
from softmaxx.ops.layers import Layer

_TILE_ENTRIES = 1 << 26  # differences that the formula holds at once


def _pull_back_distances(upstream: Any, points: Any, centers: Any) -> tuple[Any, Any]:
    """The products cancel, so they are in float64 and around the centres' middle."""
    framework = framework_of(type(points))
    xp, upstream = framework.xp, framework.cast(upstream, "float64")
    # An infinitely far point has no upstream gradient.
    points, centers = (framework.cast(xp.where(xp.isinf(each), 0.0, each), "float64") for each in (points, centers))
    middle = xp.where(centers == centers, centers, 0.0).sum(0) / max(1, len(centers))
    points, centers = points - middle, centers - middle
    of_points = upstream.sum(1)[:, None] * points - upstream @ centers
    return 2 * of_points, 2 * (upstream.sum(0)[:, None] * centers - upstream.T @ points)


def _distances(crew: ThreadConfig, needs: Any, points: np.ndarray, centers: np.ndarray) -> tuple[np.ndarray, PullBack]:
    return matrices.squared_distances(crew, points, centers), _pull_back_distances


def _distances_formula(tools: Tools, points: Any, centers: Any) -> Any:
    def of_tile(tile: slice) -> Any:
        gaps = points[tile, None] - centers
        is_far = tools.xp.isinf(gaps)
        return tools.xp.where(is_far, math.inf, tools.xp.where(is_far, 0.0, gaps) ** 2).sum(-1)

    return tools.by_tiles(of_tile, len(points), max(1, _TILE_ENTRIES // max(1, math.prod(centers.shape))))


def _bell(m: Maths, x: Any, gamma: Any = 1.0) -> Any:
    return m.where(x == math.inf, 0.0, m.exp_neg_abs(m.where(x == math.inf, 0.0, x) * -gamma))


def _bell_slope(m: Maths, x: Any, gamma: Any = 1.0) -> Any:
    return _bell(m, x, gamma) * -gamma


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
    of_points, of_centers = _pull_back_distances(of_distances, *factors)
    return *layer.gradients(of_points, of_centers, None)[:2], of_gamma


def _rbf_arguments(x: Any, centers: Any, gamma: Any) -> tuple[Layer, list[Any], str, dict[str, Any]]:
    layer = Layer.of(x=x, centers=centers)
    others, framework = checks.positive("gamma", layer.by_class("gamma", gamma), layer.vectors), layer.framework
    if (shape := tuple(getattr(others.get("gamma"), "shape", ()))) not in ((), (len(layer.matrix),)):
        raise ValueError(f"gamma has shape {shape}; pass a scalar, or one for each of the {len(layer.matrix)} centres")
    dtype, work = layer.types()
    work = "float64" if others and _is_extreme(others["gamma"]) else work
    return layer, [framework.cast(each, work) for each in (layer.vectors, layer.matrix)], dtype, others


def _is_extreme(gamma: Any) -> bool:
    """Whether gamma, or the squared distances that matter with it, could leave float32's range."""
    if type(gamma) is float:
        return is_extreme(gamma)
    framework = framework_of(type(gamma))
    values = framework.peek(gamma)
    if values is None:
        return framework.dtype_name(gamma.dtype) == "float64"
    return is_extreme(float(np.min(values, initial=1))) or is_extreme(float(np.max(values, initial=1)))
