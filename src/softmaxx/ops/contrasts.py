"""Losses that score each row against only a few rows of a large matrix, and so have sparse gradients."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy import ndarray

from softmaxx.cpu import sparse
from softmaxx.cpu import sparse as matrices
from softmaxx.cpu.runtime.threads import ThreadConfig
from softmaxx.frameworks import PullBack, Routine
from softmaxx.frameworks.dispatch import framework_of
from softmaxx.frameworks.formulas import Tools
from softmaxx.ops.activations import softplus, softplus_grad
from softmaxx.ops.cross_entropy import IGNORED, cross_entropy, cross_entropy_and_grad
from softmaxx.ops.layers import Layer, LayerGradients
from softmaxx.ops.losses import check_reduction, share_of


class Contrast(NamedTuple):
    """What N rows are scored against. Scores are [K + S, N], and `offsets` and `signs` broadcast to that.

    With signs, a row's loss is the sum of softplus(sign * (score - offset)). Without, it is the cross-entropy of
    score - offset, with the first as the label.
    """

    ids: Any  # [K, N]: each row's own rows of the matrix. -1 is none, and scores -inf.
    shared: Any = None  # [S]: those of all rows
    offsets: Any = None
    signs: Any = None


class Host(NamedTuple):
    """Stands in for Tools where the arrays are NumPy's."""

    crew: ThreadConfig
    xp: Any = np

    def constant(self, table: ndarray) -> ndarray:
        return table


class Chooser(Protocol):
    @property
    def classes(self) -> int: ...

    @property
    def possible_class(self) -> int:
        """One that can stand in for the target of an ignored row."""

    def negatives(self, tools: Any, given: Any, rows: int, /) -> Any:
        """From an input of its own: [K, N], or [S] for all rows, or None. `tools` is a Host or Tools."""

    def __call__(self, tools: Any, target: Any, negatives: Any, /) -> Contrast:
        """The targets are in range."""


def _margins(scores: Any, contrast: Contrast) -> Any:
    framework = framework_of(type(scores))
    dtype = framework.dtype_name(scores.dtype)
    margins = scores if contrast.offsets is None else scores - framework.cast(contrast.offsets, dtype)
    return margins if contrast.signs is None else margins * framework.cast(contrast.signs, dtype)


def _formula(
    tools: Tools, hidden: Any, matrix: Any, bias: Any, target: Any, extra: Any, choose: Chooser, reduction: str
) -> Any:
    xp, framework, classes = tools.xp, framework_of(type(hidden)), choose.classes
    counts, is_bad = target != IGNORED, (target < 0) | (target >= classes)
    hidden = xp.where(counts[:, None], hidden, 0.0)
    target = xp.where(counts, xp.clip(target, 0, classes - 1), choose.possible_class)
    contrast = choose(tools, target, choose.negatives(tools, extra, len(target)))

    def products(table: Any, vectors: Any) -> Any:
        own, size = contrast.ids, math.prod(contrast.ids.shape)
        ids = own.reshape(-1) if contrast.shared is None else xp.concatenate([own.reshape(-1), contrast.shared])
        rows = tools.take_rows(table, xp.clip(ids, 0, None)) if len(table) else table.sum(0) + 0 * vectors  # one class
        rows = framework.cast(rows, framework.dtype_name(hidden.dtype)).reshape(len(ids), vectors.shape[1])
        found = xp.where(own < 0, -math.inf, (rows[:size].reshape(*own.shape, vectors.shape[1]) * vectors).sum(-1))
        return found if contrast.shared is None else xp.concatenate([found, rows[size:] @ vectors.T])

    scores = products(matrix, hidden)
    if bias is not None:
        scores = scores + products(bias, xp.ones_like(hidden[:, :1].sum(1))[:, None])
    margins = _margins(scores, contrast)
    if contrast.signs is None:
        losses = cross_entropy(margins, xp.zeros_like(target), 0, reduction="none")
    else:
        losses = softplus(margins).sum(0)
    losses = xp.where(counts, xp.where(is_bad, math.nan, losses), 0.0)
    if reduction == "none":
        return losses
    return losses.sum() * (
        share_of(xp, xp.where(counts, xp.ones_like(losses), 0.0).sum()) if reduction == "mean" else 1
    )


class _Scores:
    """The same scores from kernels, and the way back to the inputs' gradients. It keeps no view of an input."""

    def __init__(
        self, crew: ThreadConfig, hidden: ndarray, matrix: ndarray, bias: ndarray | None, contrast: Contrast
    ) -> None:
        self.crew, self.ids, self.shared = crew, contrast.ids, None
        self.values = matrices.dots(crew, matrix, self.ids, hidden)
        if bias is not None:
            self.values += bias[self.ids].astype(hidden.dtype)
        if contrast.shared is not None:
            self.shared = contrast.shared.copy()
            self.shared_rows = matrix[self.shared].astype(hidden.dtype, copy=False)
            products = self.shared_rows @ hidden.T
            if bias is not None:
                products += bias[self.shared, None].astype(hidden.dtype)
            self.values = np.concatenate([self.values, products])

    def of_hidden(self, matrix: ndarray, slopes: ndarray) -> ndarray:
        own = matrices.mixtures(self.crew, matrix, self.ids, slopes[: len(self.ids)])
        return own if self.shared is None else own + slopes[len(self.ids) :].T @ self.shared_rows

    def of_table(self, shape: tuple[int, ...], slopes: ndarray, vectors: ndarray) -> sparse.SparseRows:
        if self.shared is None:
            return sparse.SparseRows(shape, self.crew, self.ids, slopes, vectors.copy())  # the user may reuse them
        values = np.concatenate([*(slopes[: len(self.ids), :, None] * vectors), slopes[len(self.ids) :] @ vectors])
        return sparse.of_pairs(shape, self.crew, np.concatenate([*self.ids, self.shared]), values)


def _forward(
    crew: ThreadConfig,
    needs: Sequence[bool],
    hidden: ndarray,
    matrix: ndarray,
    bias: ndarray | None,
    target: ndarray,
    extra: Any,
    choose: Chooser,
    reduction: str,
) -> tuple[Any, PullBack]:
    count, dtype = len(target), hidden.dtype
    kept = np.flatnonzero(target >= 0) if target.min(initial=0) < 0 else None
    negatives = choose.negatives(Host(crew), extra, count)
    if kept is not None:
        hidden, target = hidden[kept], target[kept]
        negatives = negatives[:, kept] if np.ndim(negatives) == 2 else negatives
    contrast = choose(Host(crew), target, negatives)
    scores = _Scores(crew, hidden, matrix, bias, contrast)
    margins, share = _margins(scores.values, contrast), 1 / max(1, len(hidden)) if reduction == "mean" else 1.0
    labels = np.zeros(len(hidden), np.int64) if contrast.signs is None else None
    terms = softplus(margins) if labels is None else cross_entropy(margins, labels, 0, reduction="none")[None]

    def spread(by_row: ndarray) -> ndarray:
        if kept is None:
            return by_row
        whole = np.zeros((count, *by_row.shape[1:]), dtype)
        whole[kept] = by_row
        return whole

    signs = contrast.signs

    def pull_back(upstream: Any, hidden: ndarray, matrix: ndarray, bias: ndarray | None) -> list[Any]:
        hidden = hidden if kept is None else hidden[kept]
        scale = float(upstream) * share if not np.ndim(upstream) else upstream if kept is None else upstream[kept]
        if labels is None:
            slopes = softplus_grad(margins, signs * np.asarray(scale, dtype))
        else:
            slopes = cross_entropy_and_grad(margins, labels, 0, reduction="none", grad_scale=scale)[1]
        return [
            spread(scores.of_hidden(matrix, slopes)) if needs[0] else None,
            scores.of_table(matrix.shape, slopes, hidden) if needs[1] else None,
            scores.of_table(matrix.shape[:1], slopes, np.ones((len(hidden), 1), dtype)) if needs[2] else None,
        ]

    return spread(terms.sum(0)) if reduction == "none" else terms.sum() * share, pull_back


_CONTRASTIVE_LOSS = Routine(_forward, _formula, differentiable=3)


def _inputs(layer: Layer, target: Any, extra: Any, choose: Chooser) -> list[Any]:
    hidden = layer.framework.cast(layer.vectors, layer.types()[1])
    return [hidden, layer.matrix, layer.bias, layer.targets(target, IGNORED, choose.classes), extra]


def loss(layer: Layer, target: Any, extra: Any, choose: Chooser, reduction: Any, sparse: bool) -> Any:
    inputs, reduction = _inputs(layer, target, extra, choose), check_reduction(reduction)
    return layer.reduced(layer.framework.perform(_CONTRASTIVE_LOSS, inputs, sparse, choose=choose, reduction=reduction))


def loss_and_grad(layer: Layer, target: Any, extra: Any, choose: Chooser, reduction: Any) -> tuple[Any, LayerGradients]:
    inputs, needs = _inputs(layer.without_autograd(), target, extra, choose), (True, True, layer.bias is not None)
    value, pull_back = _forward(layer.framework.crew(), needs, *inputs, choose, check_reduction(reduction))  # type: ignore[call-arg]
    return layer.reduced(value), layer.gradients(*pull_back(1.0, *inputs[:3]))
