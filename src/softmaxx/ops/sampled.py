"""Losses that set the target against a few classes drawn from noise, in place of all the others."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from softmaxx.ops import checks, contrasts
from softmaxx.ops.contrasts import Contrast
from softmaxx.ops.layers import Layer, LayerGradients
from softmaxx.ops.noise import NoiseDistribution

_NEVER_DRAWN = "class {value} has a count of 0 in noise, so it cannot be scored; add 1 to the counts"


class _Negatives(NamedTuple):
    """A contrasts.Chooser, whose own input is a seed or the caller's ids."""

    method: Literal["sampled softmax", "nce", "negative sampling"]
    noise: Any
    draws: int
    classes: int

    @property
    def possible_class(self) -> int:
        return self.noise.likeliest

    def negatives(self, tools: Any, given: Any, rows: int) -> Any:
        return given if given.ndim else self.noise.draw(tools, given, (self.draws, rows))

    def __call__(self, tools: Any, target: Any, negatives: Any) -> Contrast:
        xp, is_checked, spoiler = tools.xp, isinstance(tools, contrasts.Host), 0.0
        if not is_checked:
            inside = xp.clip(negatives, 0, self.classes - 1)
            negatives, spoiler = inside, xp.where(xp.any(inside != negatives), math.nan, 0.0)
        shared = negatives if negatives.ndim == 1 else None
        by_row = negatives if shared is None else xp.broadcast_to(shared[:, None], (self.draws, len(target)))
        ids, signs = xp.concatenate([target[None], by_row]), tools.constant(_signs(self.draws))
        if self.method == "negative sampling":
            offsets = xp.where((ids == target) & (signs > 0), math.inf, spoiler)
        else:
            offsets = tools.constant(self.noise.log_probs)[ids] + math.log(self.draws) + spoiler
            if not is_checked:
                is_possible = tools.constant(self.noise.log_probs)[ids] > -math.inf
                offsets = xp.where(checks.checked(ids, lambda _: is_possible, _NEVER_DRAWN, -1) < 0, math.nan, offsets)
            elif offsets.min(initial=0) == -math.inf:
                raise ValueError(_NEVER_DRAWN.format(value=ids.flat[offsets.argmin()]))
        own = ids if shared is None else ids[:1]
        return Contrast(own, shared, offsets, None if self.method == "sampled softmax" else signs)


def _signs(negatives: int) -> np.ndarray:
    signs = np.ones((1 + negatives, 1), np.float32)
    signs[0] = -1
    return signs


def _arguments(
    method: Any, hidden: Any, linear_weight: Any, target: Any, noise: Any, negatives: Any, linear_bias: Any, rng: Any
) -> tuple[Layer, Any, Any, _Negatives]:
    layer = Layer.of(hidden=hidden, linear_weight=linear_weight, linear_bias=linear_bias)
    framework, classes = layer.framework, layer.classes()
    if not isinstance(noise, NoiseDistribution):
        raise TypeError(f"noise is a {type(noise).__name__}; pass a NoiseDistribution")
    if len(noise) != classes:
        raise ValueError(f"noise has {len(noise)} classes, but linear_weight has {classes} rows")
    if type(negatives) is int or not checks.array("negatives", negatives, layer.vectors).ndim:
        count = checks.integer("negatives", negatives, "a count, or an array of classes")
        given = framework.uniforms(layer.vectors, (), rng)
    else:
        given = layer.ids("negatives", negatives, classes)
        count = given.shape[-1]
        given = given if given.ndim == 1 else layer.flattened("negatives", given, count).T
    if count < 1:
        raise ValueError(f"negatives gives {count} classes for each row; it needs 1 or more")
    return layer, target, given, _Negatives(method, noise, count, classes)


def sampled_softmax_loss(
    hidden: Any,
    linear_weight: Any,
    target: Any,
    noise: NoiseDistribution,
    negatives: Any,
    *,
    linear_bias: Any = None,
    reduction: str = "mean",
    rng: Any = None,
    sparse: bool = False,
) -> Any:
    """The cross-entropy of the target among itself and K negatives, with log(q) taken off each score.

    q is a class's probability under `noise`. A negative that equals the target stays, which keeps the loss consistent:
    at its minimum, the softmax of all scores is the true distribution.

    Args:
        hidden: [..., D].
        linear_weight: [V, D]. A class's score is its row's product with `hidden`, plus its entry of `linear_bias`.
        target: Integer labels, [...]. -100 leaves a row out.
        negatives: A count, K, to draw for each row on its own. Or your own draws from `noise`: [..., K], or [K] to
            share them among all rows.
        rng: As in `sample`.
        sparse: For tensors: give `linear_weight` and `linear_bias` sparse gradients, as torch.nn.Embedding can.
    """
    arguments = _arguments("sampled softmax", hidden, linear_weight, target, noise, negatives, linear_bias, rng)
    return contrasts.loss(*arguments, reduction, sparse)


def sampled_softmax_loss_and_grad(
    hidden: Any,
    linear_weight: Any,
    target: Any,
    noise: NoiseDistribution,
    negatives: Any,
    *,
    linear_bias: Any = None,
    reduction: str = "mean",
    rng: Any = None,
) -> tuple[Any, LayerGradients]:
    """`sampled_softmax_loss` and its gradients, for NumPy. Those of the weight and the bias are SparseRows."""
    arguments = _arguments("sampled softmax", hidden, linear_weight, target, noise, negatives, linear_bias, rng)
    return contrasts.loss_and_grad(*arguments, reduction)


def nce_loss(
    hidden: Any,
    linear_weight: Any,
    target: Any,
    noise: NoiseDistribution,
    negatives: Any,
    *,
    linear_bias: Any = None,
    reduction: str = "mean",
    rng: Any = None,
    sparse: bool = False,
) -> Any:
    """Noise-contrastive estimation: the logistic loss of telling the target from K negatives by score - log(K * q).

    At its minimum, each score is the class's log-probability. A negative that equals the target stays.
    The arguments are those of `sampled_softmax_loss`.
    """
    arguments = _arguments("nce", hidden, linear_weight, target, noise, negatives, linear_bias, rng)
    return contrasts.loss(*arguments, reduction, sparse)


def nce_loss_and_grad(
    hidden: Any,
    linear_weight: Any,
    target: Any,
    noise: NoiseDistribution,
    negatives: Any,
    *,
    linear_bias: Any = None,
    reduction: str = "mean",
    rng: Any = None,
) -> tuple[Any, LayerGradients]:
    """`nce_loss` and its gradients, for NumPy. Those of the weight and the bias are SparseRows."""
    arguments = _arguments("nce", hidden, linear_weight, target, noise, negatives, linear_bias, rng)
    return contrasts.loss_and_grad(*arguments, reduction)


def negative_sampling_loss(
    hidden: Any,
    linear_weight: Any,
    target: Any,
    noise: NoiseDistribution,
    negatives: Any,
    *,
    linear_bias: Any = None,
    reduction: str = "mean",
    rng: Any = None,
    sparse: bool = False,
) -> Any:
    """word2vec's loss: softplus(-score) for the target, plus softplus(score) for each negative that is not the target.

    It learns vectors, not probabilities. The arguments are those of `sampled_softmax_loss`.
    """
    arguments = _arguments("negative sampling", hidden, linear_weight, target, noise, negatives, linear_bias, rng)
    return contrasts.loss(*arguments, reduction, sparse)


def negative_sampling_loss_and_grad(
    hidden: Any,
    linear_weight: Any,
    target: Any,
    noise: NoiseDistribution,
    negatives: Any,
    *,
    linear_bias: Any = None,
    reduction: str = "mean",
    rng: Any = None,
) -> tuple[Any, LayerGradients]:
    """`negative_sampling_loss` and its gradients, for NumPy. Those of the weight and the bias are SparseRows."""
    arguments = _arguments("negative sampling", hidden, linear_weight, target, noise, negatives, linear_bias, rng)
    return contrasts.loss_and_grad(*arguments, reduction)
