"""Gradient descent on the few rows that a batch has touched."""

import math
from typing import Any

from softmaxx.frameworks.dispatch import framework_of
from softmaxx.ops import checks


def sgd_step(matrix: Any, gradient: Any, learning_rate: float) -> None:
    """matrix -= learning_rate * gradient, in place, in time that depends only on the rows that it touches.

    Args:
        matrix: [V, D], or [V] for a bias. An array of floats, or a tensor.
        gradient: A SparseRows, a sparse tensor, a dense array, or a tuple of row numbers and a row of values for
            each. The values of a repeated row are added up.
    """
    if not math.isfinite(rate := checks.real("learning_rate", learning_rate)):
        raise ValueError(f"learning_rate is {learning_rate}; pass a finite number")
    framework_of(type(matrix)).add_rows(matrix, gradient, -rate)
