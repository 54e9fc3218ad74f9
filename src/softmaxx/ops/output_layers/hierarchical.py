"""A softmax as a product of binary decisions down a Huffman tree."""

import math
import os
from typing import Any, Self, SupportsIndex

import numpy as np

from softmaxx.backends.dispatch import NUMPY
from softmaxx.core.dtypes import numpy_dtype
from softmaxx.core.types import Array, ArrayLike, ArrayT, DTypeLike, Input, Reduction, Rng, Shape
from softmaxx.ops import checks
from softmaxx.ops.decoding.sampling import row_seeds
from softmaxx.ops.layers import Layer, LayerGradients
from softmaxx.ops.output_layers import sampled_scores, tree_ops
from softmaxx.ops.output_layers.counts import checked_counts
from softmaxx.ops.output_layers.huffman import Tree

FORMAT_VERSION = 1


class TreeLayer:
    """The methods that the NumPy class and the PyTorch module share. `hidden` is [..., dim] in all of them."""

    weight: Any
    sparse = False
    _tree: Tree

    @property
    def num_classes(self) -> int:
        return self._tree.classes

    def __getstate__(self) -> dict[str, object]:
        """A pickle names no class of ours but the public one."""
        return {**super().__getstate__(), "_tree": self._tree.children}  # type: ignore[dict-item]

    def __setstate__(self, state: dict[str, Any]) -> None:
        tree = Tree(getattr(state["_tree"], "children", state["_tree"]))  # version 0.3.0 stored a Tree
        getattr(super(), "__setstate__", vars(self).update)(state | {"_tree": tree})

    def _layer(self, hidden: object, weight: Array | None = None) -> Layer:
        layer = Layer.of(hidden=hidden, weight=self.weight if weight is None else weight)
        if (rows := layer.matrix.shape[0]) != self.num_classes - 1:
            raise ValueError(f"weight has {rows} rows; it needs one for each of {self.num_classes - 1} nodes")
        return layer

    def loss(self, hidden: Input[ArrayT], target: ArrayLike, reduction: Reduction = "mean") -> ArrayT:
        """-log p(target), in time that grows with the targets' depth. A target of -100 leaves its row out."""
        return sampled_scores.loss(self._layer(hidden), target, None, self._tree, reduction, self.sparse)

    def log_prob(self, hidden: Input[ArrayT], target: ArrayLike) -> ArrayT:
        """log p(target) for each row."""
        return 0.0 - sampled_scores.loss(self._layer(hidden), target, None, self._tree, "none", self.sparse)

    def log_probs(self, hidden: Input[ArrayT]) -> ArrayT:
        """Of every class: [..., num_classes]."""
        layer = self._layer(hidden)
        return layer.restored(tree_ops.log_probs(layer, self._tree))

    def top_k(self, hidden: Input[ArrayT], k: SupportsIndex) -> tuple[ArrayT, ArrayT]:
        """The k most likely classes, best first, and their log-probabilities: both [..., k].

        It is exact, yet opens only nodes that are as likely as the k-th class. Among equals the lowest comes first.
        For gradients, pass the classes to `log_prob`.
        """
        layer, count = self._layer(hidden), checks.integer("k", k)
        if not 1 <= count <= self.num_classes:
            raise ValueError(f"k is {count}; pass a number from 1 to {self.num_classes}")
        ids, logs = tree_ops.top_k(layer, self._tree, count)
        return layer.restored(ids), layer.restored(logs)

    def sample(self, hidden: Input[ArrayT], num_samples: SupportsIndex | None = None, rng: Rng = None) -> ArrayT:
        """A class for each row, by one walk down the tree. The options are as in `softmaxx.sample`."""
        layer, draws = self._layer(hidden), 1 if num_samples is None else checks.size("num_samples", num_samples)
        backend = layer.backend

        def draw(vectors: Array, shape: Shape, rng: Rng) -> Array:
            if not (seeds := row_seeds(rng, shape)):
                return tree_ops.sample(layer._replace(vectors=vectors), self._tree, draws, rng if seeds is None else 0)
            rows = backend.arange(size := math.prod(shape[1:]), vectors)
            parts = [draw(backend.take_rows(vectors, rows + i * size), shape[1:], each) for i, each in enumerate(seeds)]
            return backend.xp.concatenate(parts)

        ids = draw(layer.vectors, layer.batch_shape, rng)
        return layer.restored(ids[:, 0] if num_samples is None else ids)


class HierarchicalSoftmax(TreeLayer):
    """A distribution over classes whose loss and gradients cost about log2(classes) products of vectors.

    Args:
        counts: How often each class occurs. Frequent ones get short paths.
        dim: The length of a hidden vector.

    Attributes:
        weight: [classes - 1, dim], a row for each inner node. It starts at 0, where p follows the counts roughly.

    >>> np.exp(smx.HierarchicalSoftmax([2, 1, 1], dim=2).log_probs([1.0, 0.0]))
    array([0.5 , 0.25, 0.25])
    """

    def __init__(self, counts: ArrayLike, dim: SupportsIndex, dtype: DTypeLike = np.float32) -> None:
        self._tree = Tree.from_counts(checked_counts(counts)[0])
        shape = self.num_classes - 1, checks.size("dim", dim)
        self.weight = np.zeros(shape, numpy_dtype(checks.float_dtype(dtype, NUMPY) or "float64"))

    def loss_and_grad(
        self, hidden: Input[ArrayT], target: ArrayLike, reduction: Reduction = "mean"
    ) -> tuple[ArrayT, LayerGradients]:
        """`loss` and its gradients. That of `weight` is a SparseRows, for `sgd_step`."""
        return sampled_scores.loss_and_grad(self._layer(hidden), target, None, self._tree, reduction)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tree and the weights to exactly this path, as an .npz. It appears whole or not at all."""
        from softmaxx.files import written_whole  # its imports would slow every start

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
        import zipfile

        layer = cls.__new__(cls)
        with open(path, "rb") as file:
            try:
                # NumPy trusts a member's header, and may stop reading before the checksum is compared.
                if (name := zipfile.ZipFile(file).testzip()) is not None:
                    raise ValueError(f"{name} in it is damaged")
                stored = dict(np.lib.npyio.NpzFile(file))
                if (version := int(stored["version"])) != FORMAT_VERSION:
                    raise ValueError(f"its format is version {version}, which needs a newer softmaxx")
                layer._tree, layer.weight = Tree(stored["children"]), stored.get("weight")
                if layer.weight is None:
                    layer.weight = stored["bfloat16_weight"].astype(np.uint16).view(numpy_dtype("bfloat16"))
                layer._layer(layer.weight[:0])
            except MemoryError:  # the checksums held, so the file is just too large
                raise
            except Exception as error:  # zipfile and its decompressors raise many kinds
                raise ValueError(f"{os.fspath(path)} does not load as a HierarchicalSoftmax: {error}") from error
        return layer
