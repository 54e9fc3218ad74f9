"""What the functions of a batch of vectors and a matrix share: checks, shapes and the form of their gradients."""

import math
from typing import Any, NamedTuple

import numpy as np

from softmaxx.cpu.sparse import SparseRows
from softmaxx.frameworks import shapes
from softmaxx.frameworks.class_labels import to_positions
from softmaxx.frameworks.dispatch import framework_of, unlabelled
from softmaxx.ops import checks
from softmaxx.ops.layer_labels import LayerLabels


class LayerGradients(NamedTuple):
    """Of the layer's input, its matrix and its bias. The last is None if there is no bias."""

    hidden: Any
    weight: Any
    bias: Any


class Layer(NamedTuple):
    framework: Any
    vectors: Any  # [N, D]
    matrix: Any  # [V, D]
    bias: Any  # [V], or None
    batch_shape: tuple[int, ...]  # what N stands for
    labels: LayerLabels | None

    @staticmethod
    def of(**inputs: Any) -> "Layer":
        """From the vectors, the matrix and any bias, in that order and under the names that users know."""
        (x_name, x), (matrix_name, matrix), *rest = inputs.items()
        labels = None if type(x) is type(matrix) is np.ndarray else LayerLabels.of(inputs)
        if labels is not None:
            x, matrix = labels.unwrapped()
            rest = [(name, labels.by_class(name, value)) for name, value in rest]
        framework = framework_of(type(x))
        x = framework.as_operand(x, x_name, x)
        matrix, bias = framework.as_operand(x, matrix_name, matrix), None
        if not x.ndim or matrix.ndim != 2 or matrix.shape[1] != x.shape[-1]:
            found = f"{x_name} has shape {tuple(x.shape)} and {matrix_name} has {tuple(matrix.shape)}"
            raise ValueError(f"{found}; pass shapes (..., D) and (V, D), with the same D")
        if rest and rest[0][1] is not None:
            bias = framework.as_operand(x, *rest[0])
            if bias.shape != matrix.shape[:1]:
                mend = f"pass one number for each row of {matrix_name}, in shape {tuple(matrix.shape[:1])}"
                raise ValueError(f"{rest[0][0]} has shape {tuple(bias.shape)}; {mend}")
        batch_shape = tuple(x.shape[:-1])
        vectors = x if x.ndim == 2 else x.reshape(math.prod(batch_shape), x.shape[-1])
        return Layer(framework, vectors, matrix, bias, batch_shape, labels)

    def without_autograd(self) -> "Layer":
        if self.framework.xp is not np:
            raise TypeError("hidden is no NumPy array; call the function without `_and_grad`, and use autograd")
        return self

    def classes(self) -> int:
        if not len(self.matrix):
            raise ValueError(f"linear_weight has shape {tuple(self.matrix.shape)}; it needs a row for each class")
        return len(self.matrix)

    def types(self) -> tuple[str, str]:
        """That of a result, which follows the vectors, and that to compute in."""
        own, other = map(self.framework.dtype_name, (self.vectors.dtype, self.matrix.dtype))
        result = own if own in shapes.FLOATS else self.framework.default_float()
        return result, shapes.work_type(result, other if other in shapes.FLOATS else result)

    def by_row(self, name: str, value: Any) -> Any:
        """An input whose first axes are the batch's, without any labels."""
        return value if self.labels is None else self.labels.by_row(name, value)

    def by_class(self, name: str, value: Any) -> Any:
        """The same for one with an entry for each row of the matrix."""
        return value if self.labels is None else self.labels.by_class(name, value)

    def on_classes(self, name: str, given: Any, gradient: Any) -> Any:
        """The gradient of such an input, with its labels."""
        return gradient if self.labels is None else self.labels.on_classes(name, given, gradient)

    def positions(self, name: str, value: Any, classes: int, ignored: Any) -> tuple[Any, Any]:
        """As `to_positions`. Only a matrix with a row for each class labels them; a tree's has one for each node."""
        if self.labels is None or classes != len(self.matrix):
            return value, ignored
        return to_positions(name, value, self.labels.classes(), ignored)

    def ids(self, name: str, value: Any, classes: int) -> Any:
        """A list of classes for each row, or one that all rows share."""
        if self.labels is not None:
            value, _ = self.positions(name, value, classes, None)
            value = unlabelled(name, value) if np.ndim(value) == 1 else self.by_row(name, value)
        return self._checked_ids(name, value, classes, None)

    def _checked_ids(self, name: str, value: Any, classes: int, ignored: int | None) -> Any:
        """As int64."""
        ids = self.framework.as_operand(self.vectors, name, value)
        values, dtype = self.framework.peek(ids), self.framework.dtype_name(ids.dtype)
        if values is not None:
            shapes.check_ids(name, np.asarray(values), classes, ignored)
        elif dtype in shapes.FLOATS:
            raise TypeError(f"{name} has dtype {dtype}; pass integers")
        else:
            ids = checks.checked_ids(name, ids, classes, ignored)
        return self.framework.cast(ids, "int64")

    def targets(self, target: Any, ignored: int, classes: int) -> Any:
        return self.targets_by_position(*self.positions("target", target, classes, ignored), classes)

    def targets_by_position(self, target: Any, ignored: int, classes: int) -> Any:
        if not -(2**53) < ignored < 2**53:
            raise ValueError(f"ignore_index is {ignored}; pass one below 2**53 in magnitude")
        return self.flattened("target", self._checked_ids("target", self.by_row("target", target), classes, ignored))

    def flattened(self, name: str, value: Any, *own_shape: int) -> Any:
        """An input with one entry, or one array of `own_shape`, for each vector."""
        if self.labels is not None:
            value = self.labels.by_row(name, value, is_by_class=name in ("grad_output", "target") and bool(own_shape))
        array, wanted = self.framework.as_operand(self.vectors, name, value), (*self.batch_shape, *own_shape)
        if tuple(array.shape) != wanted:
            raise ValueError(f"{name} has shape {tuple(array.shape)}; it needs {wanted}")
        return array if len(self.batch_shape) == 1 else array.reshape(len(self.vectors), *own_shape)

    def unflattened(self, result: Any) -> Any:
        if len(self.batch_shape) == 1:
            return result
        return result.reshape((*self.batch_shape, *result.shape[1:])) if self.batch_shape else result[0]

    def restored(self, result: Any, is_by_class: bool = False) -> Any:
        """With the batch's shape and labels."""
        result = self.unflattened(result)
        return result if self.labels is None else self.labels.on_rows(result, is_by_class)

    def reduced(self, loss: Any) -> Any:
        return self.restored(loss) if loss.ndim else loss

    def gradient_for(self, given: Any, gradient: Any) -> Any:
        """In the type of the input, if that is a float."""
        dtype = None if given is None or isinstance(gradient, SparseRows) else self.framework.dtype_name(given.dtype)
        return self.framework.cast(gradient, dtype) if dtype and "float" in dtype else gradient

    def gradients(self, hidden: Any, weight: Any, bias: Any) -> LayerGradients:
        hidden, weight, bias = map(self.gradient_for, self[1:4], (hidden, weight, bias))
        found = self.unflattened(hidden), weight, bias
        return LayerGradients(*(found if self.labels is None else self.labels.on_gradients(*found)))
