"""Looks at tensors as plain memory."""

import ctypes
import functools
import mmap
import types
from typing import Any

import ml_dtypes  # noqa: F401 (gives NumPy the name "bfloat16")
import numpy as np
import torch
from torch import Tensor

from softmaxx.frameworks import layouts, numpy_buffers, shapes
from softmaxx.frameworks.torch_calls import dtype_name

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
FLOAT = (), (), torch.float64  # the shape, strides and type of a Python float


def address_of(tensor: Any) -> int:
    """Not 0 if this, the strides and the type say all there is to know about a tensor's values."""
    try:
        return 0 if type(tensor) not in PLAIN_TYPES or tensor.is_neg() else tensor.data_ptr() or int(not tensor.numel())
    except RuntimeError:  # it is sparse, say, or a transform's wrapper
        return 0


def is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and not tensor.is_nested and address_of(tensor) != 0


@functools.cache
def _numpy_type(name: str, dtype: torch.dtype) -> np.dtype:
    shapes.check_real(name, dtype_name(dtype))
    return np.dtype(dtype_name(dtype))


def describe(name: str, shape: Any, strides: Any, dtype: torch.dtype) -> layouts.Array:
    size = dtype.itemsize
    return layouts.Array(name, tuple(shape), tuple([each * size for each in strides]), _numpy_type(name, dtype))


def as_numpy(tensor: Tensor) -> np.ndarray:
    """A view, which must not outlive the call: PyTorch may move or free the memory afterwards.

    Tensor.numpy() refuses bfloat16, and stops the user's tensor from ever being resized.
    """
    _, shape, strides, dtype = describe("a tensor", tensor.shape, tensor.stride(), tensor.dtype)
    if not tensor.numel():
        return np.empty(shape, dtype)
    interface = {
        "data": (tensor.data_ptr(), False),
        "shape": shape,
        "strides": strides,
        "typestr": f"u{dtype.itemsize}",
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=tensor)).view(dtype)


def with_huge_pages(tensor: Tensor) -> Tensor:
    """For a new, dense tensor. Faulting in a large one 4 kB at a time takes several times as long as a softmax."""
    if numpy_buffers.is_large(tensor.nbytes):
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor


def copy_to_tensor(array: np.ndarray) -> Tensor:
    """A tensor from torch.from_numpy could never be resized."""
    tensor = with_huge_pages(torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu"))
    as_numpy(tensor)[...] = array
    return tensor
