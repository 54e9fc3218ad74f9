"""Looks at tensors as plain memory. No address may outlive the call that took it, as PyTorch may move or free it."""

import ctypes
import functools
import mmap
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softmaxx.backends.numpy.buffers import is_large
from softmaxx.core.dtypes import check_real, numpy_dtype
from softmaxx.core.iteration import ArrayLayout

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
FLOAT = (), (), torch.float64  # the shape, strides and type of a Python float


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def address_of(tensor: Tensor) -> int:
    """Not 0 if this, the strides and the type say all there is to know about a tensor's values."""
    try:
        return 0 if type(tensor) not in PLAIN_TYPES or tensor.is_neg() else tensor.data_ptr() or int(not tensor.numel())
    except RuntimeError:  # it is sparse, say, or a transform's wrapper
        return 0


def is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and not tensor.is_nested and address_of(tensor) != 0


@functools.cache
def _numpy_dtype(name: str, dtype: torch.dtype) -> np.dtype:
    check_real(name, dtype_name(dtype))
    return numpy_dtype(dtype_name(dtype))


def layout_of(name: str, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> ArrayLayout:
    size = dtype.itemsize
    return ArrayLayout(name, tuple(shape), tuple([each * size for each in strides]), _numpy_dtype(name, dtype))


def allocation_of(array: ArrayLayout) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    """The shape, strides and type of a tensor with this layout."""
    return array.shape, tuple(each // array.dtype.itemsize for each in array.strides), getattr(torch, array.dtype.name)


@functools.lru_cache(1024)
def _array_interface(shape: torch.Size, strides: Sequence[int], dtype: torch.dtype) -> tuple[dict[str, Any], np.dtype]:
    layout = layout_of("a tensor", shape, strides, dtype)
    return dict(shape=layout.shape, strides=layout.strides, typestr=f"u{dtype.itemsize}"), layout.dtype


def as_numpy(tensor: Tensor) -> np.ndarray:
    """A view. Tensor.numpy() refuses bfloat16, and stops the user's tensor from ever being resized."""
    interface, dtype = _array_interface(tensor.shape, tensor.stride(), tensor.dtype)
    if 0 in interface["shape"]:
        return np.empty(interface["shape"], dtype)
    exporter = types.SimpleNamespace(__array_interface__=interface | {"data": (tensor.data_ptr(), False)}, owner=tensor)
    return np.asarray(exporter).view(dtype)


def with_huge_pages(tensor: Tensor) -> Tensor:
    """For a new, dense tensor. Faulting in a large one 4 kB at a time takes several times as long as a softmax."""
    if is_large(tensor.nbytes):
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor
