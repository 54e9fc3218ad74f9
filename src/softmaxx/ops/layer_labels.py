"""The labels of a layer's inputs and results, where its vectors or its matrix have any."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from softmaxx.backends.dispatch import backend_of, labels_of

if TYPE_CHECKING:
    from pandas import Index

    from softmaxx.backends.labelled.alignment import Labelled


class LayerLabels(NamedTuple):
    inputs: dict[str, Any]  # the vectors, the matrix and any bias, as given
    vectors: Any  # these two are each a Labelled, or None; at least one is a Labelled
    matrix: Any
    class_axis: int  # of the matrix, which xarray may hold either way round

    @staticmethod
    def of(inputs: dict[str, Any]) -> LayerLabels | None:
        vectors, matrix, *_ = (labels_of(*each) for each in inputs.items())
        if vectors is None and matrix is None:
            return None
        own, other = vectors and vectors.names, matrix and matrix.names
        return LayerLabels(inputs, vectors, matrix, int(bool(own and other and other[0] == own[-1])))

    def unwrapped(self) -> tuple[Any, Any]:
        """The vectors, and the matrix with its columns in their order."""
        (_, x), (name, matrix), *_ = self.inputs.items()
        if self.vectors is None:
            return x, self.matrix.values
        axes = [None, x.ndim - 1] if x.ndim else [None, None]
        return self.vectors.values, self.vectors.align(name, matrix, axes, exact=axes)

    def classes(self) -> Index | None:
        """The labels of the matrix's rows, if it has any."""
        return self.matrix.indexes[self.class_axis] if self.matrix and self.matrix.indexes else None

    def by_class(self, name: str, value: object) -> Any:
        axes = [self.class_axis]
        return value if self.matrix is None else self.matrix.align(name, value, axes, exact=axes)

    def by_row(self, name: str, value: Any, is_by_class: bool = False) -> Any:
        """With `is_by_class`, its last axis has an entry for each row of the matrix."""
        if self.vectors is None:
            axes = [*[None] * (np.ndim(value) - 1), self.class_axis]
            return self.matrix.align(name, value, axes, exact=axes) if is_by_class else value
        batch = self.vectors.values.shape[:-1]
        if is_by_class and self.matrix is not None:
            blank = np.broadcast_to(0, (*batch, self.matrix.values.shape[self.class_axis]))
            result: Any = labels_of(name, self.on_rows(blank, True))
            return result.align(name, value, range(blank.ndim), [len(batch)])
        return self.vectors.align(name, value, [*range(len(batch)), *[None] * (np.ndim(value) - len(batch))])

    def on_rows(self, result: Any, is_by_class: bool) -> Any:
        if self.vectors is None:
            return result
        rank = self.vectors.values.ndim - 1
        last = _axis(self.matrix, self.class_axis) if is_by_class and self.matrix else ()
        return self.vectors.relabelled(result, [*range(rank), *[None] * (result.ndim - rank)], *last)

    def on_gradients(self, of_vectors: Any, of_matrix: Any, of_bias: Any) -> tuple[Any, Any, Any]:
        """Each dense one gets the labels of its input, in their order."""
        _, (name, matrix), *rest = self.inputs.items()
        if self.vectors is not None:
            of_vectors = self.vectors.relabelled(of_vectors, range(of_vectors.ndim))
        if self.matrix is not None and hasattr(of_matrix, "ndim"):
            features = _axis(self.vectors, -1) if self.vectors else _axis(self.matrix, 1)
            of_matrix = _like(matrix, name, self.matrix.relabelled(of_matrix, [self.class_axis, None], *features))
            of_bias = of_bias if of_bias is None else self.on_classes(*rest[0], of_bias)
        elif self.matrix is not None:
            self._check_order_of_sparse()
        return of_vectors, of_matrix, of_bias

    def on_classes(self, name: str, given: object, gradient: Any) -> Any:
        """The gradient of an input with an entry for each row of the matrix, with any labels that the input has."""
        if self.matrix is None or not gradient.ndim or labels_of(name, given) is None:
            return gradient
        return _like(given, name, self.matrix.relabelled(gradient, [self.class_axis]))

    def _check_order_of_sparse(self) -> None:
        """A SparseRows has no labels to say in what order it holds its input's entries."""
        (x_name, _), (name, _), *rest = self.inputs.items()
        features = self.vectors and self.vectors.indexes[-1]
        if self.class_axis or _differ(features, self.matrix.indexes[1]):
            advice = f"give it a row for each class, and columns in the order of {x_name}'s"
            raise ValueError(f"the gradient of {name} is sparse and has no labels; {advice}")
        if rest and (bias := labels_of(*rest[0])) and _differ(bias.indexes[0], self.classes()):
            advice = f"put it in the order of {name}'s rows"
            raise ValueError(f"the gradient of {rest[0][0]} is sparse and has no labels; {advice}")


def _differ(index: Index | None, other: Index | None) -> bool:
    return index is not None and other is not None and not index.equals(other)


def _axis(labelled: Labelled, axis: int) -> tuple[Hashable, Index | None]:
    return labelled.title(axis), labelled.indexes[axis]


def _like(given: object, name: str, gradient: Any) -> Any:
    return backend_of(given).asarray_like(f"the gradient of {name}", gradient, given)
