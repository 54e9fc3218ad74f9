"""Sparse gradients of tensors. On the CPU, NumPy's backend does the work, on views and on PyTorch's threads."""

from typing import Any

import torch
from torch import Tensor

from softmaxx.backends.base import Backend
from softmaxx.backends.numpy.backend import NumpyBackend
from softmaxx.backends.numpy.sparse import distinct_rows, sum_rows
from softmaxx.backends.torch import cpu, private
from softmaxx.backends.torch.memory import as_numpy, dtype_name, is_plain
from softmaxx.core.types import Shape


def gradient(shape: Shape, ids: Tensor, scales: Tensor, vectors: Tensor) -> Tensor:
    """See Backend.sparse_gradient."""
    if torch.is_grad_enabled() or not all(map(is_plain, (ids, scales, vectors))):
        values = torch.where(ids[..., None] < 0, 0.0, scales[..., None] * vectors).reshape(-1, *shape[1:])
        return torch.sparse_coo_tensor(ids.clamp(min=0).reshape(1, -1), values, shape, check_invariants=False)
    rows, places = distinct_rows(as_numpy(ids))
    # In PyTorch's own memory, since a view of NumPy's could never be resized.
    indices, values = ids.new_empty((1, len(rows)), dtype=torch.int64), vectors.new_empty((len(rows), *shape[1:]))
    as_numpy(indices)[0], matrix = rows, as_numpy(values).reshape(len(rows), vectors.shape[1])
    sum_rows(NumpyBackend(cpu.thread_config()), matrix, places, as_numpy(scales), as_numpy(vectors))
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True, check_invariants=False)


def add_rows(backend: Backend[Tensor], matrix: Tensor, gradient: Any, factor: float) -> None:
    """See Backend.add_rows."""
    if not matrix.is_floating_point():
        raise TypeError(f"matrix has dtype {dtype_name(matrix.dtype)}; pass floats")
    if isinstance(gradient, Tensor):
        if gradient.shape != matrix.shape:
            raise ValueError(f"gradient has shape {tuple(gradient.shape)}; it needs matrix's, {tuple(matrix.shape)}")
        if not (gradient.is_sparse and gradient.sparse_dim() == 1 and matrix.ndim < 3 and is_plain(matrix)):
            matrix.detach().add_(gradient, alpha=factor)
            return
        gradient = private.rows_and_values(gradient)
    if not is_plain(matrix):
        rows, values = (backend.as_matrix_operand("gradient", each, matrix).detach() for each in gradient)
        matrix.detach().index_add_(0, rows.reshape(-1), values.reshape(-1, *matrix.shape[1:]).to(matrix), alpha=factor)
        return
    if isinstance(gradient, tuple):
        gradient = tuple(as_numpy(each) if isinstance(each, Tensor) and is_plain(each) else each for each in gradient)
    NumpyBackend(cpu.thread_config()).add_rows(as_numpy(matrix), gradient, factor)
    torch.autograd.graph.increment_version(matrix)
