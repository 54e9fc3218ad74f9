"""Gradient descent on the few rows that a batch has touched."""

import math

from softmaxx.backends.dispatch import backend_of
from softmaxx.backends.numpy.sparse import SparseRows
from softmaxx.core.types import ArrayLike, Shaped
from softmaxx.ops import checks


def sgd_step(matrix: Shaped, gradient: SparseRows | Shaped | tuple[ArrayLike, ArrayLike], learning_rate: float) -> None:
    """matrix -= learning_rate * gradient, in place, in time that depends only on the rows that it touches.

    Args:
        matrix: [V, D], or [V] for a bias. An array of floats, or a tensor.
        gradient: A SparseRows, a sparse tensor, a dense array, or a tuple of row numbers and a row of values for
            each. The values of a repeated row are added up.

    >>> smx.sgd_step(bias := np.zeros(3), ([2, 2], [1.0, 3.0]), 0.5)
    >>> bias
    array([ 0.,  0., -2.])
    """
    if not math.isfinite(rate := checks.real("learning_rate", learning_rate)):
        raise ValueError(f"learning_rate is {learning_rate}; pass a finite number")
    backend_of(matrix).add_rows(matrix, gradient, -rate)
