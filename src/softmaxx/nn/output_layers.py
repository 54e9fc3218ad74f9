"""Output layers for large vocabularies. Each holds its matrix, and gives the loss of hidden vectors and targets."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

import softmaxx
from softmaxx.core.types import ArrayLike, Reduction
from softmaxx.core.validation import IGNORED
from softmaxx.nn.drop_in import Device, as_one_node
from softmaxx.ops import checks
from softmaxx.ops.output_layers import sampled_scores
from softmaxx.ops.output_layers.counts import checked_counts
from softmaxx.ops.output_layers.hierarchical import TreeLayer
from softmaxx.ops.output_layers.huffman import Tree


class LinearCrossEntropyLoss(torch.nn.Module):
    """See `softmaxx.linear_cross_entropy`. The weights are in `module.linear`, as in torch.nn's."""

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        reduction: Reduction = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(in_features, num_classes, bias, device, dtype)
        self.register_buffer("weight", weight)
        self.reduction, self.ignore_index, self.label_smoothing = reduction, ignore_index, label_smoothing

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return as_one_node(self._loss, input, self.linear.weight, self.linear.bias, target, self.weight)

    def _loss(
        self, hidden: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor, weight: Tensor | None
    ) -> Tensor:
        return softmaxx.linear_cross_entropy(
            hidden,
            matrix,
            target,
            linear_bias=bias,
            weight=weight,
            ignore_index=IGNORED if self.ignore_index is None else self.ignore_index,
            label_smoothing=self.label_smoothing,
            reduction=self.reduction,
        )


class _NoiseLoss(torch.nn.Module):
    """The weights are in `module.linear`. With `sparse`, its parameters get sparse gradients."""

    function: ClassVar[Callable[..., Tensor]]

    def __init__(
        self,
        in_features: int,
        noise: softmaxx.NoiseDistribution,
        negatives: int,
        *,
        bias: bool = False,
        sparse: bool = False,
        reduction: Reduction = "mean",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(in_features, len(noise), bias, device, dtype)
        self.noise, self.negatives, self.sparse, self.reduction = noise, negatives, sparse, reduction

    def forward(self, input: Tensor, target: Tensor, negatives: Tensor | None = None) -> Tensor:
        return as_one_node(self._loss, input, self.linear.weight, self.linear.bias, target, negatives)

    def _loss(
        self, hidden: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor, negatives: Tensor | None
    ) -> Tensor:
        return type(self).function(
            hidden,
            matrix,
            target,
            self.noise,
            self.negatives if negatives is None else negatives,
            linear_bias=bias,
            reduction=self.reduction,
            sparse=self.sparse,
        )


class SampledSoftmaxLoss(_NoiseLoss):
    function = softmaxx.sampled_softmax_loss


class NCELoss(_NoiseLoss):
    function = softmaxx.nce_loss


class NegativeSamplingLoss(_NoiseLoss):
    function = softmaxx.negative_sampling_loss


class HierarchicalSoftmax(TreeLayer, torch.nn.Module):
    """See `softmaxx.HierarchicalSoftmax`. The `state_dict` holds the tree too, which loads with the weights."""

    def __init__(
        self,
        counts: ArrayLike,
        dim: int,
        *,
        sparse: bool = False,
        reduction: Reduction = "mean",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._tree, self.sparse, self.reduction = Tree.from_counts(checked_counts(counts)[0]), sparse, reduction
        shape = self.num_classes - 1, checks.size("dim", dim)
        self.weight = torch.nn.Parameter(torch.zeros(shape, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return as_one_node(self._loss, input, self.weight, target)

    def _loss(self, hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return sampled_scores.loss(self._layer(hidden, weight), target, None, self._tree, self.reduction, self.sparse)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._tree.children, device="cpu")

    def set_extra_state(self, children: Tensor) -> None:
        if len(children) != len(self.weight):
            raise ValueError(f"the stored tree has {len(children) + 1} classes, and this module {self.num_classes}")
        self._tree = Tree(checks.host_array("the stored tree", children))
