"""A softmax as a product of binary decisions down a Huffman tree."""

import itertools
import math
import os
import zipfile
from typing import Any, Self

import numpy as np

from softmaxx.cpu import sparse as matrices
from softmaxx.cpu.runtime.threads import ThreadConfig
from softmaxx.files import written_whole
from softmaxx.frameworks import Routine
from softmaxx.frameworks.assertions import raise_unless
from softmaxx.frameworks.dispatch import framework_of
from softmaxx.frameworks.formulas import Tools
from softmaxx.ops import checks, contrasts
from softmaxx.ops.activations import log_sigmoid, sigmoid
from softmaxx.ops.huffman import Tree
from softmaxx.ops.layers import Layer, LayerGradients
from softmaxx.ops.sampling import draws_by_row
from softmaxx.ops.token_stats import token_stats

FORMAT_VERSION = 1
_SCORES_NAN = "row {index[0]} of hidden scores NaN; it or weight holds NaN or an infinity"


class TreeLayer:
    """The methods that the NumPy class and the PyTorch module share. `hidden` is [..., dim] in all of them."""

    weight: Any
    sparse = False
    _tree: Tree

    @property
    def num_classes(self) -> int:
        return self._tree.classes

    def _layer(self, hidden: Any, weight: Any = None) -> Layer:
        layer = Layer.of(hidden=hidden, weight=self.weight if weight is None else weight)
        if len(layer.matrix) != self.num_classes - 1:
            raise ValueError(
                f"weight has {len(layer.matrix)} rows; it needs one for each of {self.num_classes - 1} nodes"
            )
        return layer

    def loss(self, hidden: Any, target: Any, reduction: str = "mean") -> Any:
        """-log p(target), in time that grows with the targets' depth. A target of -100 leaves its row out."""
        return contrasts.loss(self._layer(hidden), target, None, self._tree, reduction, self.sparse)

    def log_prob(self, hidden: Any, target: Any) -> Any:
        """log p(target) for each row."""
        return 0.0 - self.loss(hidden, target, "none")

    def log_probs(self, hidden: Any) -> Any:
        """Of every class: [..., num_classes]."""
        layer = self._layer(hidden)
        return layer.restored(self._all_logs(layer))

    def _all_logs(self, layer: Layer) -> Any:
        framework, tree, work = layer.framework, self._tree, layer.types()[1]
        xp, vectors = framework.xp, framework.cast(layer.vectors, work)
        scores = framework.cast(framework.cast(layer.matrix, work) @ vectors.T, work)
        reached, first_slot = xp.zeros_like(vectors[:, :1].sum(1))[None], 0
        levels: list[Any] = []
        for start, stop in itertools.pairwise(tree.levels):
            if levels:
                reached, first_slot = levels[-1][tree.inner_slots[start:stop] - first_slot], 2 * start
            sides = log_sigmoid(xp.stack([-scores[start:stop], scores[start:stop]], 1)) + reached[:, None]
            levels.append(sides.reshape(2 * (stop - start), len(vectors)))
        return (xp.concatenate(levels)[tree.leaf_slots] if levels else reached).T

    def top_k(self, hidden: Any, k: int) -> tuple[Any, Any]:
        """The k most likely classes, best first, and their log-probabilities: both [..., k].

        It is exact, yet opens only nodes that are as likely as the k-th class. Among equals the lowest comes first.
        For gradients, pass the classes to `log_prob`.
        """
        layer, k = self._layer(hidden), checks.integer("k", k)
        if not 1 <= k <= self.num_classes:
            raise ValueError(f"k is {k}; pass a number from 1 to {self.num_classes}")
        found = self._best(layer, k)
        if found is None:
            ids, logs = token_stats(self._all_logs(layer), top_k=k)[-2:]
            found = checks.checked(ids, lambda _: logs == logs, _SCORES_NAN, -1), logs
        return layer.restored(found[0]), layer.restored(found[1])

    def _best(self, layer: Layer, k: int) -> tuple[Any, Any] | None:
        """None if the kernel cannot reach the arrays, or there is no node to open."""
        framework, work = layer.framework, layer.types()[1]
        vectors, matrix = framework.peek(framework.cast(layer.vectors, work)), framework.peek(layer.matrix)
        if vectors is None or matrix is None or not len(matrix):
            return None
        ids, logs = matrices.walk_tree("best", framework.crew(), matrix, self._tree.children, vectors, k)
        raise_unless(ids >= 0, ids, _SCORES_NAN)
        return framework.beside(layer.vectors, "hidden", ids), framework.beside(
            layer.vectors, "hidden", logs.astype(work)
        )

    def sample(self, hidden: Any, num_samples: int | None = None, rng: Any = None) -> Any:
        """A class for each row, by one walk down the tree. The options are as in `softmaxx.sample`."""
        layer, draws = self._layer(hidden), checks.draws(num_samples)
        framework, vectors = layer.framework, layer.framework.cast(layer.vectors, layer.types()[1])

        def draw(rows: Any, rng: Any) -> Any:
            rows = rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])
            inputs = rows, layer.matrix, framework.uniforms(rows, (), rng)
            return framework.perform(_DRAW, inputs, tree=self._tree, draws=draws).reshape(-1)

        ids = draws_by_row(draw, vectors.reshape(*layer.batch_shape, vectors.shape[-1]), rng).reshape(-1, draws)
        return layer.restored(ids[:, 0] if num_samples is None else ids)


def _draw(
    crew: ThreadConfig, needs: Any, vectors: Any, matrix: Any, seed: Any, tree: Tree, draws: int
) -> tuple[Any, Any]:
    if not len(matrix):
        return np.zeros((len(vectors), draws), np.int64), None
    ids = matrices.walk_tree("draws", crew, matrix, tree.children, vectors, draws, float(seed))[0]
    raise_unless(ids >= 0, ids, _SCORES_NAN)
    return ids, None


def _draw_formula(tools: Tools, vectors: Any, matrix: Any, seed: Any, tree: Tree, draws: int) -> Any:
    """The kernel's walk, a level at a time, so that a seed gives the same classes."""
    xp, framework, children = tools.xp, framework_of(type(vectors)), tools.constant(tree.children)
    places = tools.positions(vectors.shape[0] * draws).reshape(vectors.shape[0], draws)
    nodes, is_sound = xp.full_like(places, ~0 if len(matrix) else 0), places >= 0
    for _ in tree.levels[1:]:
        inner = xp.clip(~nodes, 0, None)
        scores = (framework.cast(matrix[inner], framework.dtype_name(vectors.dtype)) * vectors[:, None]).sum(-1)
        takes_unlikely = tools.uniforms(seed, places, len(matrix), inner) < sigmoid(-abs(scores))
        is_sound = is_sound & ((scores == scores) | (nodes >= 0))
        nodes = xp.where(nodes < 0, children[inner, xp.where((scores > 0) != takes_unlikely, 1, 0)], nodes)
    return checks.checked(nodes, lambda _: is_sound, _SCORES_NAN, -1)


_DRAW = Routine(_draw, _draw_formula, differentiable=0)


class HierarchicalSoftmax(TreeLayer):
    """A distribution over classes whose loss and gradients cost about log2(classes) products of vectors.

    Args:
        counts: How often each class occurs. Frequent ones get short paths.
        dim: The length of a hidden vector.

    Attributes:
        weight: [classes - 1, dim], a row for each inner node. It starts at 0, where p follows the counts roughly.
    """

    def __init__(self, counts: Any, dim: int, dtype: Any = np.float32) -> None:
        self._tree = Tree.from_counts(checks.counts(counts))
        dtype = checks.float_dtype(dtype, framework_of(np.ndarray))
        self.weight = np.zeros((self.num_classes - 1, checks.size("dim", dim)), dtype)

    def loss_and_grad(self, hidden: Any, target: Any, reduction: str = "mean") -> tuple[Any, LayerGradients]:
        """`loss` and its gradients. That of `weight` is a SparseRows, for `sgd_step`."""
        return contrasts.loss_and_grad(self._layer(hidden), target, None, self._tree, reduction)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tree and the weights to exactly this path, as an .npz. It appears whole or not at all."""
        weight = checks.host_array("weight", self.weight)
        self._layer(weight[:0])
        is_bfloat16 = weight.dtype.name == "bfloat16"  # NumPy's files have no such type
        stored = {"bfloat16_weight": weight.astype("bfloat16").view(np.uint16)} if is_bfloat16 else {"weight": weight}
        with written_whole(path) as file:
            np.savez(file, version=FORMAT_VERSION, children=self._tree.children, **stored)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote. Nothing is unpickled.

        Raises:
            ValueError: If the file is damaged, or holds something else.
        """
        layer = cls.__new__(cls)
        with open(path, "rb") as file:
            try:
                # NumPy trusts a member's header, and may stop reading before the checksum is compared.
                if (name := zipfile.ZipFile(file).testzip()) is not None:
                    raise ValueError(f"{name} in it is damaged")
                stored = dict(np.lib.npyio.NpzFile(file))
                if (version := int(stored["version"])) != FORMAT_VERSION:
                    raise ValueError(f"its format is version {version}, which needs a newer softmaxx")
                layer._tree = Tree(stored["children"])
                layer.weight = stored["weight"] if "weight" in stored else _from_bits(stored["bfloat16_weight"])
                layer._layer(layer.weight[:0])
            except MemoryError:  # the checksums held, so the file is just too large
                raise
            except Exception as error:  # zipfile and its decompressors raise many kinds
                raise ValueError(f"{os.fspath(path)} does not load as a HierarchicalSoftmax: {error}") from error
        return layer


def _from_bits(bits: np.ndarray) -> np.ndarray:
    import ml_dtypes

    return bits.astype(np.uint16).view(ml_dtypes.bfloat16)
