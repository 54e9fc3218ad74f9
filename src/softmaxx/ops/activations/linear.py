"""The linear unit."""

from softmaxx.core.types import ArrayLike, ArrayT, Input
from softmaxx.ops.elementwise import copied
from softmaxx.ops.layers import Layer, LayerGradients


def linear(x: Input[ArrayT], weight: ArrayLike, bias: ArrayLike | None = None, *, out: ArrayT | None = None) -> ArrayT:
    """x @ weight.T + bias: shapes [..., D], [K, D] and [K] give [..., K], in x's float type.

    >>> act.linear([1.0, 2.0], [[3.0, 4.0]], [0.5])
    array([11.5])
    """
    layer = Layer.of(x=x, weight=weight, bias=bias)
    factors, dtype = layer.backend.promote_for_matmul(layer.vectors, layer.matrix, layer.bias)
    result = layer.backend.linear(*factors)
    if out is None:
        return layer.restored(layer.backend.cast(result, dtype), is_by_class=True)
    return copied(layer.restored(result, is_by_class=True), dtype, out)


def linear_grad(
    x: ArrayLike, grad_output: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None
) -> LayerGradients:
    """The gradients of x, `weight` and `bias`, given that of `linear`'s result.

    >>> act.linear_grad([1.0, 2.0], [1.0], [[3.0, 4.0]])
    LayerGradients(hidden=array([3., 4.]), weight=array([[1., 2.]]), bias=None)
    """
    layer = Layer.of(x=x, weight=weight, bias=bias)
    upstream = layer.flattened("grad_output", grad_output, layer.matrix.shape[0])
    (vectors, matrix, upstream), _ = layer.backend.promote_for_matmul(layer.vectors, layer.matrix, upstream)
    return layer.gradients(upstream @ matrix, upstream.T @ vectors, None if bias is None else upstream.sum(0))
