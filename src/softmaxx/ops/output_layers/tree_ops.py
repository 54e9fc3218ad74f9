"""Walks down the tree of a hierarchical softmax: to every leaf, to the most likely ones, or to random ones."""

import itertools
from typing import NamedTuple

from softmaxx.backends.formulas import Context
from softmaxx.core import kernels
from softmaxx.core.op import Op, Result
from softmaxx.core.types import Array, Operands, Rng
from softmaxx.core.validation import raise_unless
from softmaxx.ops import checks
from softmaxx.ops.activations.pointwise import log_sigmoid, sigmoid
from softmaxx.ops.decoding.token_stats import token_stats
from softmaxx.ops.layers import Layer
from softmaxx.ops.output_layers.huffman import Tree

_SCORES_NAN = "row {index[0]} of hidden scores NaN; it or weight holds NaN or an infinity"
_OPERANDS = {"x": "n d", "matrix": "m d", "children": "m sides", "inner_slots": "...", "leaf_slots": "...", "seed": ""}
_IDS = Result("ids", "n picks", "index")


class _Options(NamedTuple):
    picks: int
    levels: tuple[int, ...]


def _log_probs(context: Context, x: Array, matrix: Array, inner_slots: Array, leaf_slots: Array) -> Array:
    backend, xp, dtype = context.backend, context.xp, context.backend.dtype_of(x)
    scores = backend.cast(backend.cast(matrix, dtype) @ x.T, dtype)
    reached, first_slot = xp.zeros_like(x[:, :1].sum(1))[None], 0
    levels: list[Array] = []
    for start, stop in itertools.pairwise(context.options.levels):
        if levels:
            reached, first_slot = backend.take_rows(levels[-1], inner_slots[start:stop] - first_slot), 2 * start
        sides = log_sigmoid(xp.stack([-scores[start:stop], scores[start:stop]], 1)) + reached[:, None]
        levels.append(sides.reshape(2 * (stop - start), x.shape[0]))
    return (backend.take_rows(xp.concatenate(levels), leaf_slots) if levels else reached).T


def _top_k(
    context: Context, x: Array, matrix: Array, children: Array, ids: Array | None = None, **slots: Array
) -> list[Array]:
    """A backward pass gives the `ids` that the kernel found, which rounding may have ordered otherwise."""
    logs = _log_probs(context, x, matrix, **slots)
    if ids is not None:
        return [ids, context.backend.take_along_rows(logs, context.xp.clip(ids, 0, None))]
    stats = token_stats(logs, top_k=context.options.picks)
    assert stats.top_ids is not None and stats.top_log_probs is not None
    return [context.xp.where(stats.top_log_probs == stats.top_log_probs, stats.top_ids, -1), stats.top_log_probs]


def _sample(context: Context, x: Array, matrix: Array, children: Array, seed: Array) -> list[Array]:
    """The kernel's walk, a level at a time, so that a seed gives the same classes."""
    backend, xp, (draws, levels) = context.backend, context.xp, context.options
    places = backend.arange(x.shape[0] * draws, x).reshape(x.shape[0], draws)
    nodes, is_sound = xp.full_like(places, ~0), places >= 0
    for _ in levels[1:]:
        inner = xp.clip(~nodes, 0, None)
        scores = (backend.cast(backend.take_rows(matrix, inner), backend.dtype_of(x)) * x[:, None]).sum(-1)
        takes_unlikely = backend.hashed_uniforms(seed, places, matrix.shape[0], inner) < sigmoid(-abs(scores))
        is_sound = is_sound & ((scores == scores) | (nodes >= 0))
        nodes = xp.where(nodes < 0, children[inner, xp.where((scores > 0) != takes_unlikely, 1, 0)], nodes)
    return [xp.where(is_sound, nodes, -1)]


_TOP_K = Op(
    "tree_top_k",
    _OPERANDS,
    (_IDS, Result("log_probs", "n picks")),
    formula=_top_k,
    kernel=kernels.TreeTopK(),
    options=_Options,
)
_SAMPLE = Op("tree_sample", _OPERANDS, (_IDS,), formula=_sample, kernel=kernels.TreeSample(), options=_Options)


def _tables(layer: Layer, tree: Tree, *names: str) -> Operands:
    return {name: layer.backend.constant(getattr(tree, name), layer.vectors) for name in names}


def log_probs(layer: Layer, tree: Tree) -> Array:
    context = Context(layer.backend, _Options(tree.classes, tree.levels))
    return _log_probs(
        context, layer.promoted_vectors(), layer.matrix, **_tables(layer, tree, "inner_slots", "leaf_slots")
    )


def _detached(layer: Layer) -> Layer:
    stop_gradient = layer.backend.stop_gradient
    return layer._replace(vectors=stop_gradient(layer.vectors), matrix=stop_gradient(layer.matrix))


def _walk(op: Op, layer: Layer, tree: Tree, picks: int, operands: Operands) -> tuple[Array, ...]:
    backend, x, matrix = layer.backend, layer.promoted_vectors(), layer.matrix
    if tree.classes == 1:  # there is no node to open
        zeros = backend.xp.stack([backend.arange(x.shape[0], x) * 0] * picks, 1)
        return zeros, backend.cast(zeros, backend.dtype_of(x))
    operands = {"matrix": matrix} | _tables(layer, tree, "children") | operands
    found = backend.apply(op, x, operands, options=_Options(picks, tree.levels))
    ids, *rest = found if isinstance(found, tuple) else (found,)
    if (known := backend.peek(ids)) is None:
        return checks.checked(ids, lambda each: each >= 0, _SCORES_NAN, -1), *rest
    raise_unless(known >= 0, known, _SCORES_NAN)
    return ids, *rest


def top_k(layer: Layer, tree: Tree, count: int) -> tuple[Array, ...]:
    """PyTorch's results are detached. In JAX that would silently give a gradient of 0, so there they have their own."""
    layer = _detached(layer) if layer.backend.has_tape else layer
    return _walk(_TOP_K, layer, tree, count, _tables(layer, tree, "inner_slots", "leaf_slots"))


def sample(layer: Layer, tree: Tree, draws: int, rng: Rng) -> Array:
    return _walk(_SAMPLE, _detached(layer), tree, draws, {"seed": layer.backend.uniforms((), rng, layer.vectors)})[0]
