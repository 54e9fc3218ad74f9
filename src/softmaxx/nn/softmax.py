"""The softmax family and its losses as modules."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import softmaxx
from softmaxx.core.types import ArrayLike, Reduction
from softmaxx.nn.drop_in import is_supported


@torch.fx.wrap  # each of these is one node to torch.fx
def _normalise(name: str, input: Tensor, dim: int | None) -> Tensor:
    """As in PyTorch, a missing `dim` follows from the rank, and the result is contiguous."""
    axis = dim if dim is not None else 0 if input.ndim in (0, 1, 3) else 1
    if is_supported(input) and input.numel():
        return getattr(softmaxx, name)(input, axis).contiguous()
    return getattr(functional, name)(input, axis)


@torch.fx.wrap
def _cross_entropy(input: Tensor, target: Tensor, weight: Tensor | None, **options: Any) -> Tensor:
    axis = 1 if input.ndim > 1 else 0
    if not is_supported(input, target, weight) or (input.ndim and not input.shape[axis]):
        return functional.cross_entropy(input, target, weight, **options)
    if input.ndim == 1 and target.shape == (1,) and not target.is_floating_point():
        target = target[0]
    return softmaxx.cross_entropy(input, target, axis, weight=weight, **options)


@torch.fx.wrap
def _binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: Any
) -> Tensor:
    """PyTorch's mean divides by the number of entries, whatever their weights."""
    if not is_supported(input, target, weight, pos_weight) or not input.numel():
        options: dict[str, Any] = {"reduction": reduction, "pos_weight": pos_weight}
        return functional.binary_cross_entropy_with_logits(input, target, weight, **options)
    if weight is None:
        return softmaxx.binary_cross_entropy(input, target, pos_weight=pos_weight, reduction=reduction)
    weights = weight[(None,) * (input.ndim - weight.ndim)]
    own: Reduction = "sum" if reduction == "mean" else reduction
    loss = softmaxx.binary_cross_entropy(input, target, pos_weight=pos_weight, sample_weight=weights, reduction=own)
    return loss / input.numel() if reduction == "mean" else loss


@torch.fx.wrap
def _distillation_loss(student: Tensor, teacher: Tensor, **options: Any) -> Tensor:
    return softmaxx.distillation_loss(student, teacher, **options)


class Softmax(torch.nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return functional.softmax(input, self.dim)
        return _normalise("softmax", input, self.dim)


class LogSoftmax(torch.nn.LogSoftmax):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return functional.log_softmax(input, self.dim)
        return _normalise("log_softmax", input, self.dim)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """The classes are on axis 1, or on the only axis."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        ignored, smoothing, reduction = self.ignore_index, float(self.label_smoothing), self.reduction
        if torch.jit.is_scripting():
            return functional.cross_entropy(
                input, target, self.weight, ignore_index=ignored, label_smoothing=smoothing, reduction=reduction
            )
        return _cross_entropy(
            input, target, self.weight, ignore_index=ignored, label_smoothing=smoothing, reduction=reduction
        )


class BCEWithLogitsLoss(torch.nn.BCEWithLogitsLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return functional.binary_cross_entropy_with_logits(
                input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
            )
        return _binary_cross_entropy(input, target, self.weight, self.pos_weight, self.reduction)


class DistillationLoss(torch.nn.Module):
    """temperature**2 * KL(teacher || student) over the last axis: see `softmaxx.distillation_loss`."""

    def __init__(self, temperature: ArrayLike = 1.0, reduction: Reduction = "mean") -> None:
        super().__init__()
        self.temperature, self.reduction = temperature, reduction

    def forward(self, student: Tensor, teacher: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        return _distillation_loss(
            student, teacher, temperature=self.temperature, sample_weight=sample_weight, reduction=self.reduction
        )

    def extra_repr(self) -> str:
        return f"temperature={self.temperature!s}, reduction={self.reduction!r}"
