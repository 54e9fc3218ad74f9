"""The half of the PyTorch backend that runs no op: conversion, random numbers and array functions."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from softmaxx.backends.base import Backend
from softmaxx.backends.inputs import real_array
from softmaxx.backends.torch import assertions, private
from softmaxx.backends.torch.memory import address_of, as_numpy, dtype_name, is_plain
from softmaxx.backends.torch.modes import is_exporting, is_tracing_or_transformed
from softmaxx.core import splitmix
from softmaxx.core.dtypes import FLOATS, check_real
from softmaxx.core.types import Rng, Shape

_SHARED_TYPES = frozenset(map(np.dtype, ("float32", "float64", "int64")))
_FLOAT_NAMES = {getattr(torch, name): name for name in FLOATS}
_constants: dict[tuple[int, torch.device], Tensor] = {}


def _has_float64(device: torch.device) -> bool:
    """Apple's GPUs and several others have none."""
    return device.type in ("cpu", "cuda")


def _is_dense_float(tensor: Tensor) -> bool:
    return tensor.dtype in _FLOAT_NAMES and tensor.layout is torch.strided and not tensor.is_nested


def _moved(tensor: Tensor, like: Tensor) -> Tensor:
    if type(like) is not Tensor and hasattr(like, "device_mesh") and not hasattr(tensor, "device_mesh"):
        return type(like).from_local(tensor.to(like.device), like.device_mesh)  # type: ignore[attr-defined]  # a DTensor
    if tensor.is_cpu and like.is_cpu:
        return tensor
    narrowed = tensor.float() if tensor.dtype is torch.float64 and not _has_float64(like.device) else tensor
    return narrowed.to(like.device, non_blocking=tensor.is_cpu)


class TensorArrays(Backend[Tensor]):
    xp = torch

    def dtype_of(self, array: Tensor) -> str:
        return _FLOAT_NAMES.get(array.dtype) or dtype_name(array.dtype)

    def parse_dtype(self, dtype: Any) -> str | None:
        return dtype_name(dtype) if isinstance(dtype, torch.dtype) else super().parse_dtype(dtype)

    def default_float(self) -> str:
        return dtype_name(torch.get_default_dtype())

    def has_float64(self, like: Tensor) -> bool:
        return _has_float64(like.device)

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        if array.dtype is (wanted := getattr(torch, dtype)):
            return array
        return array.to(torch.float32 if wanted is torch.float64 and not _has_float64(array.device) else wanted)

    def autocast_type(self, like: Tensor) -> str | None:
        device = like.device.type if private.is_any_autocast_enabled() else "meta"
        is_enabled = device != "meta" and torch.is_autocast_enabled(device)
        return dtype_name(torch.get_autocast_dtype(device)) if is_enabled else None

    def _matmul_types(self, compute: str, result: str, like: Tensor) -> tuple[str, str]:
        dtype = None if compute == "float64" else self.autocast_type(like)
        return dtype or compute, dtype or result

    def asarray(self, name: str, value: object) -> Any:
        if isinstance(value, Tensor):
            return value
        return torch.as_tensor(np.asarray(value)) if is_dynamo_compiling() else real_array(name, value)

    def asarray_like(self, name: str, value: object, like: Tensor) -> Any:
        if isinstance(value, Tensor):
            if value.is_nested or value.layout != torch.strided:
                raise TypeError(f"{name} is a sparse or nested tensor; pass a dense one, or see segment_softmax")
            if value.device == like.device:
                return value if type(like) is Tensor else _moved(value, like)
            if (value.ndim and not is_dynamo_compiling()) or not value.is_cpu:
                raise ValueError(
                    f"{name} is on {value.device}, but the first argument is on {like.device}; move it there"
                )
            return _moved(value, like)
        if is_dynamo_compiling():
            return value if type(value) is float else _moved(torch.as_tensor(np.asarray(value)), like)
        if isinstance(value, float):
            return float(value)
        array = real_array(name, value)
        if type(array) is not np.ndarray and np.ma.is_masked(array):
            raise TypeError(f"{name} is a masked array, which does not mix with tensors; pass the mask in `where`")
        native = "float32" if array.dtype.name == "bfloat16" else array.dtype.name
        return _moved(torch.from_numpy(np.array(array, native, order="C")), like)

    def as_matrix_operand(self, name: str, value: object, like: Tensor) -> Tensor:
        if type(value) is Tensor and type(like) is Tensor and value.is_cpu and like.is_cpu and _is_dense_float(value):
            return value
        is_matrix = type(value) is np.ndarray and value.ndim == 2 and not is_dynamo_compiling()
        if is_matrix and value.flags.carray and value.dtype in _SHARED_TYPES:  # type: ignore[attr-defined]
            return _moved(torch.from_numpy(value), like)
        tensor = self.asarray_like(name, value, like)
        tensor = tensor if isinstance(tensor, Tensor) else _moved(torch.tensor(tensor, dtype=torch.float64), like)
        check_real(name, dtype_name(tensor.dtype))
        return tensor

    def from_host(self, array: np.ndarray, like: Tensor) -> Tensor:
        return _moved(torch.from_numpy(array), like)

    def constant(self, table: np.ndarray, like: Tensor) -> Tensor:
        if like.is_cpu or is_tracing_or_transformed() or type(like) is not Tensor:
            return _moved(torch.as_tensor(table, device="cpu"), like)
        if (key := (id(table), like.device)) not in _constants:
            with torch.inference_mode(False):
                _constants[key] = _moved(torch.from_numpy(table), like)
            weakref.finalize(table, _constants.pop, key)
        return _constants[key]

    def peek(self, array: Tensor) -> Any:
        if is_tracing_or_transformed() or not is_plain(array):
            return None
        return as_numpy(array) if array.ndim else array.item()

    def to_numpy(self, array: Tensor) -> np.ndarray | None:
        if torch.compiler.is_compiling() or private.is_jit_tracing() or array.is_meta:
            return None
        whole = array.full_tensor() if hasattr(array, "full_tensor") else array
        whole = (whole if whole.layout is torch.strided else whole.to_dense()).detach().cpu().resolve_neg()
        plain = whole if private.has_own_operators(type(whole)) else whole.as_subclass(Tensor)
        return as_numpy(plain) if address_of(plain) else None

    def is_deferred(self, array: Tensor) -> bool:
        return is_tracing_or_transformed()

    def assert_all(self, is_valid: Tensor, values: Tensor, message: str, is_required: bool = False) -> Tensor:
        return assertions.assert_all(is_valid, values, message, is_required)

    def uniforms(self, shape: Shape, rng: Rng, like: Tensor) -> Tensor:
        """On a device with no float64, a seed is given as its 53 bits."""
        if rng is None:
            drawn = torch.rand(shape, dtype=torch.float64, device=like.device if _has_float64(like.device) else "cpu")
        elif not isinstance(rng, torch.Generator):
            drawn = torch.from_numpy(super().uniforms(shape, rng, like))
        elif _has_float64(rng.device):
            drawn = torch.rand(shape, dtype=torch.float64, device=rng.device, generator=rng)
        else:
            drawn = torch.randint(2**splitmix.BITS, shape, device=rng.device, generator=rng)
        if like.is_cpu or _has_float64(like.device):
            return _moved(drawn, like)
        bits = _moved((drawn * 2.0**splitmix.BITS).long() if drawn.is_floating_point() else drawn, like)
        return self._as_uniforms(bits) if shape else bits

    def _as_uniforms(self, bits: Tensor) -> Tensor:
        numbers = self.cast(bits, "float64") * 2.0**-splitmix.BITS
        return numbers.clamp(max=1 - torch.finfo(numbers.dtype).eps / 2)  # float32 could round up to 1

    def _hash(self, seed: Tensor, places: Tensor) -> Tensor:
        key = (seed * 2.0**splitmix.BITS).long() if seed.is_floating_point() else seed
        return splitmix.bits(key, places + (key < 0))  # adds 0, so that Inductor does not take the hash for an index

    def hashed_uniforms(self, seed: Tensor, places: Tensor, stride: int = 1, offsets: Tensor | int = 0) -> Tensor:
        return self._as_uniforms(self._hash(seed, places * stride + offsets))

    def hashed_integers(self, seed: Tensor, places: Tensor, count: int) -> Tensor:
        return splitmix.below(count, self._hash(seed, places))

    def has_fixed_shape(self, array: Tensor) -> bool:
        return not is_exporting() and super().has_fixed_shape(array)  # Dynamo passes a symbolic size off as an int

    def contiguous(self, array: Tensor) -> Tensor:
        return array.contiguous()

    def arange(self, count: int, like: Tensor) -> Tensor:
        return _moved(torch.arange(count, device=like.device), like)

    def amax(self, values: Tensor, axes: Shape) -> Tensor:
        return values.amax(axes, keepdim=True)

    def erfc(self, array: Tensor) -> Tensor:
        return torch.erfc(array)

    def stop_gradient(self, array: Tensor) -> Tensor:
        return array.detach()

    def vjp(
        self, function: Callable[..., tuple[Tensor, ...]], inputs: Sequence[Tensor], upstream: tuple[Tensor, ...]
    ) -> Sequence[Tensor]:
        return torch.func.vjp(function, *inputs)[1](upstream)

    def fused_attention(self, like: Tensor) -> Callable[..., Tensor] | None:
        """It serves other devices than the CPU, except in forward mode and under torch.func."""
        is_usable = not (like.is_cpu or private.is_in_forward_mode() or private.are_transforms_active())
        return functional.scaled_dot_product_attention if is_usable else None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)

    def take_rows(self, table: Tensor, ids: Tensor, is_sparse: bool = False) -> Tensor:
        if not is_sparse:
            rows = table.index_select(0, ids if ids.ndim == 1 else ids.reshape(-1))
            return rows if ids.ndim == 1 else rows.reshape((*ids.shape, *table.shape[1:]))
        if table.ndim == 2:
            return functional.embedding(ids, table, sparse=True)
        return table.gather(0, ids.reshape(-1), sparse_grad=True).reshape(ids.shape)

    def take_along_rows(self, values: Tensor, indices: Tensor) -> Tensor:
        return values.gather(-1, indices)

    def searchsorted(self, rising: Tensor, targets: Tensor) -> Tensor:
        if private.has_own_operators(type(rising)):  # DTensor has no rule for a search
            return (rising[..., None, :] <= targets[..., None]).sum(-1)
        return torch.searchsorted(rising.contiguous(), targets.contiguous(), right=True)

    def segment_sum(self, values: Tensor, ids: Tensor, count: int) -> Tensor:
        return values.new_zeros(count, *values.shape[1:]).index_add(0, ids, values)

    def segment_max(self, values: Tensor, ids: Tensor, count: int) -> Tensor:
        index = ids.reshape(-1, *[1] * (values.ndim - 1)).expand(values.shape)
        return values.new_full((count, *values.shape[1:]), -math.inf).scatter_reduce(0, index, values, "amax")

    def count_segments(self, ids: Tensor) -> int:
        count: Any = ids.max().item() + 1 if ids.shape[0] else 0
        private.assume(count >= 0)
        return count

    def unpermute(self, values: Tensor, order: Tensor) -> Tensor:
        return values.index_copy(0, order, values)

    def map_tiles(self, function: Callable[[Any], Tensor], like: Tensor, tile_rows: int) -> Tensor:
        if like.shape[0] <= tile_rows:
            return function(slice(None))
        # A subclass's hooks are off in a backward pass, so a tile would not be recomputed alike.
        cannot_recompute = torch.overrides.has_torch_function((like,)) or private.are_transforms_active()
        if cannot_recompute or private.is_in_forward_mode() or is_exporting() or not torch.is_grad_enabled():
            return super().map_tiles(function, like, tile_rows)
        from torch.utils.checkpoint import checkpoint

        return super().map_tiles(lambda tile: checkpoint(function, tile, use_reentrant=False), like, tile_rows)
