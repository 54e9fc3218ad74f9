"""PyTorch modules. Those named as in torch.nn take its arguments, so only the import has to change."""

from typing import Any

import torch
from torch import Tensor

import softmaxx

__all__ = ["CrossEntropyLoss", "DistillationLoss", "LogSoftmax", "Softmax"]


def _axis(dim: int | None, rank: int) -> int:
    """Without a `dim`, PyTorch picks one from the rank."""
    return dim if dim is not None else 0 if rank in (0, 1, 3) else 1


class Softmax(torch.nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        return softmaxx.softmax(input, _axis(self.dim, input.ndim))


class LogSoftmax(torch.nn.LogSoftmax):
    def forward(self, input: Tensor) -> Tensor:
        return softmaxx.log_softmax(input, _axis(self.dim, input.ndim))


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """The classes are on axis 1, or on the only axis."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if input.ndim == 1 and target.shape == (1,) and not target.is_floating_point():
            target = target[0]
        return softmaxx.cross_entropy(
            input,
            target,
            1 if input.ndim > 1 else 0,
            weight=self.weight,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            reduction=self.reduction,
        )


class DistillationLoss(torch.nn.Module):
    """temperature**2 * KL(teacher || student) over the last axis: see `softmaxx.distillation_loss`."""

    def __init__(self, temperature: Any = 1.0, reduction: str = "mean") -> None:
        super().__init__()
        self.temperature, self.reduction = temperature, reduction

    def forward(self, student: Tensor, teacher: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        return softmaxx.distillation_loss(
            student, teacher, temperature=self.temperature, sample_weight=sample_weight, reduction=self.reduction
        )

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}, reduction={self.reduction!r}"
