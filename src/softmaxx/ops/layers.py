"""What the functions of a batch of vectors and a matrix share: checks, shapes and the form of their gradients."""

import math
from typing import Any, NamedTuple

import numpy as np

from softmaxx.backends.base import Backend
from softmaxx.backends.dispatch import NUMPY, backend_of, unlabelled
from softmaxx.backends.numpy.sparse import SparseRows
from softmaxx.core.dtypes import FLOATS, compute_type
from softmaxx.core.types import Array, Shape
from softmaxx.core.validation import check_ids
from softmaxx.ops import checks
from softmaxx.ops.layer_labels import LayerLabels


class LayerGradients(NamedTuple):
    """Of a layer's input, its matrix and its bias: arrays, or SparseRows. The last is None if there is no bias."""

    hidden: Any
    weight: Any
    bias: Any


class Layer(NamedTuple):
    backend: Backend[Any]
    vectors: Array  # [N, D]
    matrix: Array  # [V, D]
    bias: Array | None  # [V]
    batch_shape: Shape  # what N stands for
    labels: LayerLabels | None

    @staticmethod
    def of(**inputs: Any) -> "Layer":
        """From the vectors, the matrix and any bias, in that order and under the names that users know."""
        (x_name, x), (matrix_name, matrix), *rest = inputs.items()
        labels = None if type(x) is type(matrix) is np.ndarray else LayerLabels.of(inputs)
        if labels is not None:
            x, matrix = labels.unwrapped()
            rest = [(name, labels.by_class(name, value)) for name, value in rest]
        backend = backend_of(x)
        x = backend.as_matrix_operand(x_name, x, x)
        matrix, bias = backend.as_matrix_operand(matrix_name, matrix, x), None
        if not x.ndim or matrix.ndim != 2 or matrix.shape[1] != x.shape[-1]:
            found = f"{x_name} has shape {tuple(x.shape)} and {matrix_name} has {tuple(matrix.shape)}"
            raise ValueError(f"{found}; pass shapes (..., D) and (V, D), with the same D")
        if rest and rest[0][1] is not None:
            bias = backend.as_matrix_operand(*rest[0], x)
            if bias.shape != matrix.shape[:1]:
                advice = f"pass one number for each row of {matrix_name}, in shape {tuple(matrix.shape[:1])}"
                raise ValueError(f"{rest[0][0]} has shape {tuple(bias.shape)}; {advice}")
        batch_shape = tuple(x.shape[:-1])
        vectors = x if x.ndim == 2 else x.reshape(math.prod(batch_shape), x.shape[-1])
        return Layer(backend, vectors, matrix, bias, batch_shape, labels)

    def without_autograd(self) -> "Layer":
        if self.backend is not NUMPY:
            raise TypeError("hidden is no NumPy array; call the function without `_and_grad`, and use autograd")
        return self

    def classes(self) -> int:
        if not self.matrix.shape[0]:
            raise ValueError(f"linear_weight has shape {tuple(self.matrix.shape)}; it needs a row for each class")
        return self.matrix.shape[0]

    def types(self) -> tuple[str, str]:
        """That of a result, which follows the vectors, and that to compute in."""
        own, other = self.backend.dtype_of(self.vectors), self.backend.dtype_of(self.matrix)
        result = own if own in FLOATS else self.backend.default_float()
        return result, compute_type(result, other if other in FLOATS else result)

    def promoted_vectors(self) -> Array:
        return self.backend.cast(self.vectors, self.types()[1])

    def by_row(self, name: str, value: object) -> Any:
        """An argument whose first axes are the batch's, without any labels."""
        return value if self.labels is None else self.labels.by_row(name, value)

    def by_class(self, name: str, value: object) -> Any:
        """The same for one with an entry for each row of the matrix."""
        return value if self.labels is None else self.labels.by_class(name, value)

    def class_positions(self, name: str, value: object, classes: int, ignored: object) -> tuple[Any, Any]:
        """As in checks. Only a matrix with a row for each class labels them; a tree's has one for each node."""
        if self.labels is None or self.labels.matrix is None or classes != self.matrix.shape[0]:
            return value, ignored
        return checks.class_positions(name, value, self.labels.matrix.whole, self.labels.class_axis, ignored)

    def ids(self, name: str, value: Any, classes: int) -> Array:
        """A list of classes for each row, or one that all rows share."""
        if self.labels is not None:
            value, _ = self.class_positions(name, value, classes, None)
            value = unlabelled(name, value) if np.ndim(value) == 1 else self.by_row(name, value)
        return self._checked_ids(name, value, classes, None)

    def targets(self, target: object, classes: int, ignored: object) -> tuple[Array, int]:
        """A class for each vector, and the value that now leaves a row out."""
        target, ignored = self.class_positions("target", target, classes, ignored)
        if not -(2**53) < (ignored := checks.integer("ignore_index", ignored)) < 2**53:
            raise ValueError(f"ignore_index is {ignored}; pass one below 2**53 in magnitude")
        return self.flattened(
            "target", self._checked_ids("target", self.by_row("target", target), classes, ignored)
        ), ignored

    def _checked_ids(self, name: str, value: object, classes: int, ignored: int | None) -> Array:
        ids = self.backend.as_matrix_operand(name, value, self.vectors)
        if (values := self.backend.peek(ids)) is not None:
            check_ids(name, np.asarray(values), classes, ignored)
        elif (dtype := self.backend.dtype_of(ids)) in FLOATS:
            raise TypeError(f"{name} has dtype {dtype}; pass integers")
        else:
            ids = checks.checked_ids(name, ids, classes, ignored)
        return self.backend.cast(ids, "int64")

    def flattened(self, name: str, value: object, *own_shape: int) -> Array:
        """An argument with one entry, or one array of `own_shape`, for each vector."""
        if self.labels is not None:
            value = self.labels.by_row(name, value, is_by_class=name in ("grad_output", "target") and bool(own_shape))
        array, wanted = self.backend.as_matrix_operand(name, value, self.vectors), (*self.batch_shape, *own_shape)
        if tuple(array.shape) != wanted:
            raise ValueError(f"{name} has shape {tuple(array.shape)}; it needs {wanted}")
        return array if len(self.batch_shape) == 1 else array.reshape(self.vectors.shape[0], *own_shape)

    def _unflattened(self, result: Array) -> Array:
        if len(self.batch_shape) == 1:
            return result
        return result.reshape((*self.batch_shape, *result.shape[1:])) if self.batch_shape else result[0]

    def restored(self, result: Array, is_by_class: bool = False) -> Any:
        """With the batch's shape and labels. A total stays as it is."""
        if not result.ndim:
            return result
        result = self._unflattened(result)
        return result if self.labels is None else self.labels.on_rows(result, is_by_class)

    def gradients(
        self, hidden: Array, weight: Array | SparseRows, bias: Array | SparseRows | None = None
    ) -> LayerGradients:
        """With the shapes and labels of the inputs, and their types if those are floats."""

        def typed(given: Array | None, gradient: Any) -> Any:
            dtype = None if given is None or isinstance(gradient, SparseRows) else self.backend.dtype_of(given)
            return self.backend.cast(gradient, dtype) if dtype in FLOATS else gradient

        found = self._unflattened(typed(self.vectors, hidden)), typed(self.matrix, weight), typed(self.bias, bias)
        return LayerGradients(*(found if self.labels is None else self.labels.on_gradients(*found)))
