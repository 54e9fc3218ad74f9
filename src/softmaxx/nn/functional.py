"""torch.nn.functional, with our own function wherever we have one. Any other name is PyTorch's.

PyTorch's function also gets the tensors that ours do not take, such as sparse or nested ones.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import hardtanh, linear, relu

import softmaxx
from softmaxx.core.types import Reduction
from softmaxx.nn.activations import _drop_in, _log_sigmoid, _sigmoid, _softplus, _tanh
from softmaxx.nn.drop_in import is_supported
from softmaxx.nn.softmax import _binary_cross_entropy, _cross_entropy, _normalise

__all__ = [
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "elu",
    "gelu",
    "gumbel_softmax",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "logsigmoid",
    "mish",
    "relu",
    "scaled_dot_product_attention",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softsign",
    "tanh",
]


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(functional, name)


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    return _normalise("softmax", input if dtype is None else input.to(dtype), dim)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    return _normalise("log_softmax", input if dtype is None else input.to(dtype), dim)


def sigmoid(input: Tensor) -> Tensor:
    return _sigmoid(input)


def logsigmoid(input: Tensor) -> Tensor:
    return _log_sigmoid(input)


def tanh(input: Tensor) -> Tensor:
    return _tanh(input)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return _softplus(input, beta, threshold)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return _drop_in("silu", input, inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return _drop_in("mish", input, inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _drop_in("elu", input, inplace, alpha=alpha)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    return _drop_in("selu", input, inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _drop_in("leaky_relu", input, inplace, negative_slope=negative_slope)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return _drop_in("hard_sigmoid", input, inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return _drop_in("hard_silu", input, inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    return _drop_in("gelu", input, approximate=approximate)


def softsign(input: Tensor) -> Tensor:
    return _drop_in("softsign", input)


@torch.fx.wrap
def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """`eps` has no effect, as in PyTorch."""
    if not is_supported(logits) or not logits.numel():
        return functional.gumbel_softmax(logits, tau, hard, dim=dim)
    return softmaxx.gumbel_softmax(logits, dim, temperature=tau, hard=hard)


def _reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """The first two are deprecated, but still override the third."""
    if size_average is None and reduce is None:
        return "mean" if reduction == "elementwise_mean" else reduction
    reduces, averages = (each is None or each for each in (reduce, size_average))
    return "none" if not reduces else "mean" if averages else "sum"


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    return _binary_cross_entropy(input, target, weight, pos_weight, _reduction(size_average, reduce, reduction))


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    reduction = _reduction(size_average, reduce, reduction)
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": float(label_smoothing)}
    return _cross_entropy(input, target, weight, **options)


@torch.fx.wrap
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
) -> Tensor:
    """`options` is ignored, since ours always works in tiles. Probabilities as targets take the whole logits."""
    settings: dict[str, Any] = {"weight": weight, "reduction": reduction, "label_smoothing": label_smoothing}
    settings["ignore_index"] = -100 if ignore_index is None else ignore_index
    has_labels = linear_weight.ndim == 2 and not target.is_floating_point()
    if has_labels and is_supported(input, linear_weight, target, linear_bias, weight):
        return softmaxx.linear_cross_entropy(input, linear_weight, target, linear_bias=linear_bias, **settings)
    logits = linear(input, linear_weight.flatten(0, -2), linear_bias if linear_bias is None else linear_bias.flatten())
    return cross_entropy(logits.unflatten(-1, linear_weight.shape[:-1]), target, **settings)


def _is_plain_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    """A subclass as the mask, such as torch.nn.attention.bias.CausalBias, has a meaning of its own."""
    if not is_supported(query, key, value, mask) or torch.overrides.has_torch_function((mask,)):
        return False
    if not query.is_floating_point() or (
        mask is not None and not (mask.is_floating_point() or mask.dtype is torch.bool)
    ):
        return False
    heads, key_heads, value_heads = (each.shape[-3] if each.ndim > 2 else 1 for each in (query, key, value))
    return key_heads == value_heads and (key_heads in (1, heads) or enable_gqa)


@torch.fx.wrap
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not _is_plain_attention(query, key, value, attn_mask, enable_gqa):
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    where, bias = (attn_mask, None) if attn_mask is None or attn_mask.dtype is torch.bool else (None, attn_mask)
    offset = 0 if is_causal else None
    return softmaxx.attention(
        query, key, value, causal=is_causal, offset=offset, where=where, bias=bias, scale=scale, dropout=dropout_p
    )
