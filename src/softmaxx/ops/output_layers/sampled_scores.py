"""Losses that score each row against only a few rows of a large matrix, and so have sparse gradients."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from softmaxx.backends.base import Backend
from softmaxx.backends.dispatch import NUMPY, untraced
from softmaxx.backends.formulas import Context
from softmaxx.backends.numpy.sparse import from_pairs
from softmaxx.core.types import Array, Operand, Operands, Reduction
from softmaxx.core.validation import IGNORED
from softmaxx.ops import checks
from softmaxx.ops.activations.pointwise import sigmoid_of, softplus_of
from softmaxx.ops.elementwise import Activation, Maths
from softmaxx.ops.layers import Layer, LayerGradients
from softmaxx.ops.losses.cross_entropy_ops import CROSS_ENTROPY
from softmaxx.ops.losses.reductions import check_reduction, reciprocal
from softmaxx.ops.output_layers.gather import GATHER_DOT, GATHER_SUM, GatherOptions


class Candidates(NamedTuple):
    """What N rows are scored against. Scores are [K + S, N], and `offsets` and `signs` broadcast to that.

    With signs, a row's loss is the sum of softplus(sign * (score - offset)), and a sign of 0 leaves a term out.
    Without, it is the cross-entropy of score - offset, with the first as the label.
    """

    ids: Array  # [K, N]: each row's own rows of the matrix. -1 is none, and scores -inf.
    shared: Array | None = None  # [S]: those of all rows. With these, K is 1.
    offsets: Array | None = None
    signs: Array | None = None
    counts: Array | None = None  # [N]: which rows are not ignored; None if all count


class Chooser(Protocol):
    @property
    def classes(self) -> int: ...

    @property
    def likeliest(self) -> int:
        """A class that can stand in for the target of an ignored row."""

    def candidates(self, backend: Backend[Any], target: Array, negatives: Any, /) -> Candidates:
        """The targets are in range. Any negatives are [K, N], or [S] for all rows."""


def _margin(m: Maths, x: Array, signs: Array, offsets: Operand) -> Array:
    return m.where(signs == 0, -math.inf, signs * (x - offsets))


def _logistic(m: Maths, x: Array, signs: Array, offsets: Operand = 0.0) -> Array:
    return softplus_of(m, _margin(m, x, signs, offsets))


def _logistic_derivative(m: Maths, x: Array, signs: Array, offsets: Operand = 0.0) -> Array:
    return signs * sigmoid_of(m, _margin(m, x, signs, offsets))


_LOGISTIC = Activation(_logistic, _logistic_derivative)


def _candidates(layer: Layer, target: object, negatives: Array | None, chooser: Chooser) -> Candidates:
    """Ids that are on the host are worked on by NumPy, which takes far less time for a small step."""
    backend, (ids, _) = layer.backend, layer.targets(target, chooser.classes, IGNORED)
    known, known_negatives = backend.peek(ids), None if negatives is None else backend.peek(negatives)
    if known is None or (known_negatives is None and negatives is not None):
        return _with_ignored_rows(backend, ids, negatives, chooser)
    if known.min(initial=0) < 0:
        found = _with_ignored_rows(NUMPY, known, known_negatives, chooser)
    else:
        found = chooser.candidates(NUMPY, known, known_negatives)
    if backend is NUMPY:
        return found
    return Candidates(*[each if each is None else backend.from_host(each, ids) for each in found])  # type: ignore[arg-type]


def _with_ignored_rows(backend: Backend[Any], target: Array, negatives: Array | None, chooser: Chooser) -> Candidates:
    xp, counts, is_class = backend.xp, target != IGNORED, (target >= 0) & (target < chooser.classes)
    if negatives is not None and negatives.ndim == 2:
        negatives = xp.where(counts, negatives, chooser.likeliest)
    ids, shared, offsets, signs, _ = chooser.candidates(
        backend, xp.where(is_class, target, chooser.likeliest), negatives
    )
    if backend is not NUMPY:  # nothing may have checked the targets
        offsets = xp.where(counts & ~is_class, math.nan, 0.0) + (0.0 if offsets is None else offsets)
    return Candidates(
        xp.where(counts, ids, -1), shared, offsets, None if signs is None else xp.where(counts, signs, 0), counts
    )


def _scores(layer: Layer, vectors: Array, found: Candidates, is_sparse: bool) -> Array:
    backend, xp = layer.backend, layer.backend.xp
    if found.shared is None:
        operands = checks.present(matrix=layer.matrix, ids=found.ids, bias=layer.bias)
        return backend.apply(GATHER_DOT, vectors, operands, options=GatherOptions(is_sparse))
    count, dtype = vectors.shape[0], backend.dtype_of(vectors)
    ids = xp.clip(xp.concatenate([found.ids[0], found.shared]), 0, None)
    rows = backend.cast(backend.take_rows(layer.matrix, ids, is_sparse), dtype)
    own, shared = (rows[:count] * vectors).sum(-1), backend.cast(vectors @ rows[count:].T, dtype).T
    if layer.bias is not None:
        biases = backend.cast(backend.take_rows(layer.bias, ids, is_sparse), dtype)
        own, shared = own + biases[:count], shared + biases[count:, None]
    return xp.concatenate([own[None], shared])


def _vectors(layer: Layer, found: Candidates) -> Array:
    """A matrix product reads the ignored rows too, which may hold anything."""
    vectors = layer.promoted_vectors()
    return (
        vectors
        if found.shared is None or found.counts is None
        else layer.backend.xp.where(found.counts[:, None], vectors, 0.0)
    )


def _softmax_arguments(backend: Backend[Any], scores: Array, found: Candidates) -> tuple[Array, Operands]:
    labels = backend.xp.zeros_like(found.ids[0])
    labels = labels if found.counts is None else backend.xp.where(found.counts, labels, IGNORED)
    return scores - backend.cast(found.offsets, backend.dtype_of(scores)), {
        "target": labels,
        "ignore_index": float(IGNORED),
    }


def _logistic_loss(
    backend: Backend[Any], scores: Array, found: Candidates, reduction: Reduction
) -> tuple[Array, Operand]:
    """And the derivative of that with respect to each term."""
    terms = backend.apply(_LOGISTIC.value, scores, checks.present(signs=found.signs, offsets=found.offsets))
    if reduction != "mean":
        return terms.sum(0) if reduction == "none" else terms.sum(), 1.0
    if found.counts is None:
        factor: Operand = 1 / max(1, scores.shape[1])
    else:
        factor = reciprocal(Context(backend), backend.cast(found.counts.sum(), backend.dtype_of(terms)))
    return terms.sum() * factor, factor


def _loss(
    layer: Layer, target: object, negatives: Array | None, chooser: Chooser, reduction: Reduction, is_sparse: bool
) -> Any:
    backend, found = layer.backend, _candidates(layer, target, negatives, chooser)
    scores = _scores(layer, _vectors(layer, found), found, is_sparse)
    if found.signs is not None:
        return layer.restored(_logistic_loss(backend, scores, found, reduction)[0])
    return layer.restored(
        backend.apply(CROSS_ENTROPY[True][reduction].value, *_softmax_arguments(backend, scores, found), 0)
    )


def loss(
    layer: Layer, target: object, negatives: Array | None, chooser: Chooser, reduction: Reduction, sparse: bool
) -> Any:
    if sparse and not layer.backend.has_sparse_gradients:
        raise ValueError("sparse is True, but JAX has no sparse gradients; leave it out")
    function = untraced(_loss) if sparse else _loss  # as for torch.nn.Embedding, a graph cannot hold a sparse gradient
    return function(layer, target, negatives, chooser, check_reduction(reduction), bool(sparse))


def loss_and_grad(
    layer: Layer, target: object, negatives: Array | None, chooser: Chooser, reduction: Reduction
) -> tuple[Any, LayerGradients]:
    found, reduction = _candidates(layer.without_autograd(), target, negatives, chooser), check_reduction(reduction)
    vectors: Any = _vectors(layer, found)
    scores = _scores(layer, vectors, found, is_sparse=False)
    if found.signs is None:
        margins, operands = _softmax_arguments(NUMPY, scores, found)
        of_scores, value = NUMPY.apply(CROSS_ENTROPY[True][reduction].grad_and_value, margins, operands, axis=0)
    else:
        value, factor = _logistic_loss(NUMPY, scores, found, reduction)
        operands = checks.present(grad_output=float(factor), signs=found.signs, offsets=found.offsets)  # type: ignore[arg-type]
        of_scores = NUMPY.apply(_LOGISTIC.grad, scores, operands)
    ids: Any = found.ids
    own, shared = of_scores[: len(ids)], of_scores[len(ids) :]

    def of_table(table: Array, factors: np.ndarray) -> Any:
        if found.shared is None:
            return NUMPY.sparse_gradient(table.shape, ids, own, factors.copy())  # the user may reuse them
        values = np.concatenate([own[0, :, None] * factors, shared @ factors])
        return from_pairs(NUMPY, table.shape, np.concatenate([ids[0], found.shared]), values)

    of_vectors = NUMPY.apply(GATHER_SUM, own, {"matrix": layer.matrix, "ids": ids})
    if found.shared is not None:
        of_vectors += shared.T @ NUMPY.cast(layer.matrix[found.shared], vectors.dtype.name)
    of_bias = None if layer.bias is None else of_table(layer.bias, np.ones((len(vectors), 1), vectors.dtype))
    return layer.restored(value), layer.gradients(of_vectors, of_table(layer.matrix, vectors), of_bias)
