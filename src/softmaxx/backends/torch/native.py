"""Formulas on PyTorch's own operators, for devices without our kernels and for exported graphs.

They mend what those get wrong on special values, but are otherwise only as accurate as PyTorch. Each gives None for a
call that it does not take, which then runs the op's general formula.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_LOW, _HIGH = -1e4, 64.0  # beyond these, each of the gated activations is 0 or x


def _taking_floats(function: Callable[..., Tensor], *names: str) -> Callable[..., Tensor | None]:
    def formula(x: Tensor, **settings: Any) -> Tensor | None:
        fit = all(type(each) is float and abs(each) <= torch.finfo(x.dtype).max for each in settings.values())
        return function(x, *(settings[name] for name in names)) if fit else None

    return formula


def _gated(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """An infinity times a gate of 0, or times its slope, would be NaN."""
    return torch.maximum(function(x.clamp(_LOW, _HIGH)), functional.threshold(x, _HIGH, -math.inf))


def _softplus(x: Tensor) -> Tensor:
    return functional.softplus(x, threshold=40)  # where the rest is below float64's rounding


def _leaky_relu(x: Tensor, negative_slope: Tensor | float) -> Tensor | None:
    return functional.leaky_relu(x, negative_slope) if type(negative_slope) is float and negative_slope else None


def _shifted(axis: int, x: Tensor, bias: Any = None, where: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Logits that no operator turns into NaN, and each row's top. NaN and an infinite top become 0."""
    logits = x if bias is None else x + (bias if type(bias) is float else bias.to(x.dtype))
    logits = logits if where is None else torch.where(where, logits, -math.inf)
    top = logits.amax(axis, keepdim=True)
    return (logits - torch.where(top.isinf(), top.detach(), 0.0)).nan_to_num_(0.0, 0.0, -math.inf), top


def _nan_or_one(top: Tensor, has_several_tops: Tensor) -> Tensor:
    """NaN for a row that has no softmax."""
    return torch.where(top.isnan() | ((top == math.inf) & has_several_tops), math.nan, torch.ones_like(top))


def _on_logits(function: Callable[..., Tensor], *names: str) -> Callable[..., Tensor | None]:
    """For function(axis, logits, top, *operands). A bias would be rounded too far in a half type."""

    def formula(axis: int, x: Tensor, bias: Any = None, where: Tensor | None = None, **others: Any) -> Tensor | None:
        if len(others) != len(names) or (bias is not None and x.dtype.itemsize == 2):
            return None
        return function(axis, *_shifted(axis, x, bias, where), *(others[name] for name in names))

    return formula


def _softmax(axis: int, logits: Tensor, top: Tensor) -> Tensor:
    p = logits.softmax(axis)
    factor = torch.where(top == -math.inf, 0.0, _nan_or_one(top, p.detach().amax(axis, keepdim=True) < 1))
    return (p * factor).relu_()  # so that the upstream gradient of a 0 is ignored


def _log_softmax(axis: int, logits: Tensor, top: Tensor) -> Tensor:
    logs = logits.log_softmax(axis, torch.float32 if logits.dtype is torch.float16 else None)  # or the sum overflows
    factor = _nan_or_one(top, logs.detach().amax(axis, keepdim=True) < 0)
    logs = torch.addcmul(torch.where(top == -math.inf, top.detach(), 0.0), logs, factor)
    return functional.threshold(logs, -math.inf, -math.inf, inplace=True)  # likewise for a -inf


def _logsumexp(axis: int, logits: Tensor, top: Tensor) -> Tensor:
    """PyTorch's own backward pass subtracts the rounded result, which is wrong for large logits."""
    origin = torch.where(top.isfinite(), top.detach(), 0.0).to(torch.promote_types(top.dtype, torch.float32))
    found = ((logits - origin).exp_().sum(axis, keepdim=True).log() + origin) * torch.where(top.isnan(), math.nan, 1.0)
    return torch.where(top == -math.inf, -math.inf, torch.where(top == math.inf, top, found))


def _cross_entropy(axis: int, logits: Tensor, top: Tensor, target: Tensor, ignore_index: Any) -> Tensor:
    logs = logits.log_softmax(axis, torch.promote_types(logits.dtype, torch.float32))
    labels = target.long() if target.dtype.is_signed else target.long().clamp(min=-1)
    is_class = (labels >= 0) & (labels < logits.shape[axis])
    is_ignored = labels == (min(int(ignore_index), 2**63 - 1) if type(ignore_index) is float else ignore_index)
    labels = torch.where(is_class, labels, 0)
    losses, others = -logs.gather(axis, labels), logs.scatter(axis, labels, -math.inf).exp_().sum(axis, keepdim=True)
    losses = torch.where(others < 0.5, -torch.log1p(-others.clamp(max=0.5)), losses)  # keeps a dominant class's loss
    losses = torch.where((top == -math.inf) | ((losses == math.inf) & (top < math.inf)), math.inf, losses)
    factor = torch.where(is_class, _nan_or_one(top, logs.detach().amax(axis, keepdim=True) < 0), math.nan)
    return torch.where(is_ignored, 0.0, losses) * torch.where(is_ignored, 1.0, factor)


FORMULAS: dict[str, Callable[..., Any]] = {  # by the op's name
    "relu": _taking_floats(torch.relu),
    "abs": _taking_floats(torch.abs),
    "hard_tanh": _taking_floats(functional.hardtanh, "low", "high"),
    "sigmoid": _taking_floats(torch.sigmoid),
    "log_sigmoid": _taking_floats(functional.logsigmoid),
    "tanh": _taking_floats(torch.tanh),
    "softplus": _softplus,
    "leaky_relu": _leaky_relu,
    "elu": _taking_floats(functional.elu, "alpha"),
    "selu": _taking_floats(functional.selu),
    "hard_sigmoid": _taking_floats(functional.hardsigmoid),
    "softsign": lambda x: functional.softsign(x.clamp(-torch.finfo(x.dtype).max, torch.finfo(x.dtype).max)),
    "silu": functools.partial(_gated, functional.silu),
    "mish": functools.partial(_gated, functional.mish),
    "hard_silu": functools.partial(_gated, functional.hardswish),
    "gelu": functools.partial(_gated, functional.gelu),
    "gelu_tanh": functools.partial(_gated, functools.partial(functional.gelu, approximate="tanh")),
    "softmax": _on_logits(_softmax),
    "approximate_softmax": _on_logits(_softmax),
    "log_softmax": _on_logits(_log_softmax),
    "logsumexp": _on_logits(_logsumexp),
    "cross_entropy_of_labels_none": _on_logits(_cross_entropy, "target", "ignore_index"),
}
