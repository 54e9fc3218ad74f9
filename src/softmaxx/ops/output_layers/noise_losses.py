"""Losses that set the target against a few classes drawn from noise, in place of all the others."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from softmaxx.backends.base import Backend
from softmaxx.backends.dispatch import NUMPY
from softmaxx.core.types import Array, ArrayLike, ArrayT, Input, Reduction, Rng
from softmaxx.ops import checks
from softmaxx.ops.layers import Layer, LayerGradients
from softmaxx.ops.output_layers import sampled_scores
from softmaxx.ops.output_layers.noise import NoiseDistribution
from softmaxx.ops.output_layers.sampled_scores import Candidates

Method = Literal["sampled softmax", "nce", "negative sampling"]
_NEVER_DRAWN = "class {value} has a count of 0 in noise, so it cannot be scored; add 1 to the counts"


class _AgainstNoise(NamedTuple):
    """A sampled_scores.Chooser."""

    method: Method
    noise: NoiseDistribution
    classes: int
    likeliest: int

    def candidates(self, backend: Backend[Any], target: Array, negatives: Array) -> Candidates:
        xp, count, nan_or_zero = backend.xp, negatives.shape[0], None
        if backend is not NUMPY:  # nothing may have checked them
            inside = xp.clip(negatives, 0, self.classes - 1)
            negatives, nan_or_zero = inside, xp.where(xp.any(inside != negatives), math.nan, 0.0)
        shared = negatives + 0 if negatives.ndim == 1 else None  # a copy, as it may be a view of a tensor
        by_row = negatives if shared is None else xp.broadcast_to(shared[:, None], (count, target.shape[0]))
        ids, is_target = xp.concatenate([target[None], by_row]), backend.arange(1 + count, target)[:, None] == 0
        own, signs = ids if shared is None else ids[:1], backend.cast(xp.where(is_target, -1, 1), "float32")
        if self.method == "negative sampling":
            return Candidates(own, shared, nan_or_zero, signs * ((ids != target) | is_target))
        offsets = backend.take_rows(backend.constant(self.noise.log_probs, target), ids) + math.log(count)
        if nan_or_zero is not None:
            is_drawn = checks.checked(ids, lambda _: offsets > -math.inf, _NEVER_DRAWN, -1) >= 0
            offsets = xp.where(is_drawn, offsets + nan_or_zero, math.nan)
        elif offsets.min(initial=0) == -np.inf:
            raise ValueError(_NEVER_DRAWN.format(value=ids.flat[offsets.argmin()]))
        return Candidates(own, shared, offsets, None if self.method == "sampled softmax" else signs)


def _arguments(
    method: Method, layer: Layer, target: object, noise: NoiseDistribution, negatives: object, rng: Rng
) -> tuple[Layer, object, Array, _AgainstNoise]:
    classes = layer.classes()
    if not isinstance(noise, NoiseDistribution):
        raise TypeError(f"noise is a {type(noise).__name__}; pass a NoiseDistribution")
    if len(noise) != classes:
        raise ValueError(f"noise has {len(noise)} classes, but linear_weight has {classes} rows")
    if layer.labels is not None:
        noise.check_labels(layer.labels.classes())
    is_count = type(negatives) is int or not checks.array("negatives", negatives, layer.vectors).ndim
    ids = None if is_count else layer.ids("negatives", negatives, classes)
    count = checks.integer("negatives", negatives, "a count, or an array of classes") if ids is None else ids.shape[-1]
    if count < 1:
        raise ValueError(f"negatives gives {count} classes for each row; it needs 1 or more")
    if ids is None:
        ids = noise.draw(layer.backend, count, layer.vectors, rng)
    elif ids.ndim > 1:
        ids = layer.flattened("negatives", ids, count).T
    return layer, target, ids, _AgainstNoise(method, noise, classes, noise.likeliest)


def sampled_softmax_loss(
    hidden: Input[ArrayT],
    linear_weight: ArrayLike,
    target: ArrayLike,
    noise: NoiseDistribution,
    negatives: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    reduction: Reduction = "mean",
    rng: Rng = None,
    sparse: bool = False,
) -> ArrayT:
    """The cross-entropy of the target among itself and K negatives, with log(q) taken off each score.

    q is a class's probability under `noise`. A negative that equals the target stays, which keeps the loss consistent:
    at its minimum, the softmax of all scores is the true distribution.

    Args:
        hidden: [..., D].
        linear_weight: [V, D]. A class's score is its row's product with `hidden`, plus its entry of `linear_bias`.
        target: Integer labels, [...]. -100 leaves a row out.
        negatives: A count, K, to draw for each row on its own. Or your own draws from `noise`: [..., K], or [K] to
            share them among all rows.
        rng: One seed or generator, as in `sample`.
        sparse: For tensors: give `linear_weight` and `linear_bias` sparse gradients, as torch.nn.Embedding can.

    Returns:
        The loss, as `cross_entropy` does.

    >>> noise = smx.NoiseDistribution([1, 1])
    >>> print(smx.sampled_softmax_loss([[1.0]], [[0.0], [0.0]], [0], noise, [1]).round(3))
    0.693
    """
    layer = Layer.of(hidden=hidden, linear_weight=linear_weight, linear_bias=linear_bias)
    return sampled_scores.loss(*_arguments("sampled softmax", layer, target, noise, negatives, rng), reduction, sparse)


def sampled_softmax_loss_and_grad(
    hidden: Input[ArrayT],
    linear_weight: ArrayLike,
    target: ArrayLike,
    noise: NoiseDistribution,
    negatives: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    reduction: Reduction = "mean",
    rng: Rng = None,
) -> tuple[ArrayT, LayerGradients]:
    """`sampled_softmax_loss` and its gradients, for NumPy. Those of the weight and the bias are SparseRows.

    >>> noise = smx.NoiseDistribution([1, 1])
    >>> _, gradients = smx.sampled_softmax_loss_and_grad([[1.0]], [[0.0], [0.0]], [0], noise, [1])
    >>> gradients.weight.to_dense()[:, 0].round(2)
    array([-0.5,  0.5])
    """
    layer = Layer.of(hidden=hidden, linear_weight=linear_weight, linear_bias=linear_bias)
    return sampled_scores.loss_and_grad(*_arguments("sampled softmax", layer, target, noise, negatives, rng), reduction)


def nce_loss(
    hidden: Input[ArrayT],
    linear_weight: ArrayLike,
    target: ArrayLike,
    noise: NoiseDistribution,
    negatives: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    reduction: Reduction = "mean",
    rng: Rng = None,
    sparse: bool = False,
) -> ArrayT:
    """Noise-contrastive estimation: the logistic loss of telling the target from K negatives by score - log(K * q).

    At its minimum, each score is the class's log-probability. A negative that equals the target stays.
    The arguments are those of `sampled_softmax_loss`.

    >>> noise = smx.NoiseDistribution([1, 1])
    >>> print(smx.nce_loss([[1.0]], [[0.0], [0.0]], [0], noise, [1]).round(3))
    1.504
    """
    layer = Layer.of(hidden=hidden, linear_weight=linear_weight, linear_bias=linear_bias)
    return sampled_scores.loss(*_arguments("nce", layer, target, noise, negatives, rng), reduction, sparse)


def nce_loss_and_grad(
    hidden: Input[ArrayT],
    linear_weight: ArrayLike,
    target: ArrayLike,
    noise: NoiseDistribution,
    negatives: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    reduction: Reduction = "mean",
    rng: Rng = None,
) -> tuple[ArrayT, LayerGradients]:
    """`nce_loss` and its gradients, for NumPy. Those of the weight and the bias are SparseRows.

    >>> noise = smx.NoiseDistribution([1, 1])
    >>> _, gradients = smx.nce_loss_and_grad([[1.0]], [[0.0], [0.0]], [0], noise, [1])
    >>> gradients.weight.to_dense()[:, 0].round(2)
    array([-0.33,  0.67])
    """
    layer = Layer.of(hidden=hidden, linear_weight=linear_weight, linear_bias=linear_bias)
    return sampled_scores.loss_and_grad(*_arguments("nce", layer, target, noise, negatives, rng), reduction)


def negative_sampling_loss(
    hidden: Input[ArrayT],
    linear_weight: ArrayLike,
    target: ArrayLike,
    noise: NoiseDistribution,
    negatives: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    reduction: Reduction = "mean",
    rng: Rng = None,
    sparse: bool = False,
) -> ArrayT:
    """word2vec's loss: softplus(-score) for the target, plus softplus(score) for each negative that is not the target.

    It learns vectors, not probabilities. The arguments are those of `sampled_softmax_loss`.

    >>> noise = smx.NoiseDistribution([1, 1])
    >>> print(smx.negative_sampling_loss([[1.0]], [[0.0], [0.0]], [0], noise, [1]).round(3))
    1.386
    """
    layer = Layer.of(hidden=hidden, linear_weight=linear_weight, linear_bias=linear_bias)
    return sampled_scores.loss(
        *_arguments("negative sampling", layer, target, noise, negatives, rng), reduction, sparse
    )


def negative_sampling_loss_and_grad(
    hidden: Input[ArrayT],
    linear_weight: ArrayLike,
    target: ArrayLike,
    noise: NoiseDistribution,
    negatives: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    reduction: Reduction = "mean",
    rng: Rng = None,
) -> tuple[ArrayT, LayerGradients]:
    """`negative_sampling_loss` and its gradients, for NumPy. Those of the weight and the bias are SparseRows.

    >>> noise = smx.NoiseDistribution([1, 1])
    >>> _, gradients = smx.negative_sampling_loss_and_grad([[1.0]], [[0.0], [0.0]], [0], noise, [1])
    >>> gradients.weight.to_dense()[:, 0].round(2)
    array([-0.5,  0.5])
    """
    layer = Layer.of(hidden=hidden, linear_weight=linear_weight, linear_bias=linear_bias)
    return sampled_scores.loss_and_grad(
        *_arguments("negative sampling", layer, target, noise, negatives, rng), reduction
    )
