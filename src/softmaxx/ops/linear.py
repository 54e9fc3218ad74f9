"""The linear unit."""

from typing import Any

from softmaxx.ops.curves import copied
from softmaxx.ops.layers import Layer, LayerGradients


def linear(x: Any, weight: Any, bias: Any = None, *, out: Any = None) -> Any:
    """x @ weight.T + bias, for shapes [..., D], [K, D] and [K]."""
    layer = Layer.of(x=x, weight=weight, bias=bias)
    framework = layer.framework
    factors, dtype = framework.factors(layer.vectors, layer.matrix, layer.bias)
    result = framework.linear(*factors)
    if out is None:
        return layer.restored(framework.cast(result, dtype), is_by_class=True)
    return copied(layer.restored(result, is_by_class=True), dtype, out)


def linear_grad(x: Any, grad_output: Any, weight: Any, bias: Any = None) -> LayerGradients:
    """The gradients of x, `weight` and `bias`."""
    layer = Layer.of(x=x, weight=weight, bias=bias)
    upstream = layer.flattened("grad_output", grad_output, len(layer.matrix))
    (vectors, matrix, upstream), _ = layer.framework.factors(layer.vectors, layer.matrix, upstream)
    return layer.gradients(upstream @ matrix, upstream.T @ vectors, None if bias is None else upstream.sum(0))
