"""Runs Triton kernels on CUDA tensors. Nothing here waits for the device."""

import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softmaxx.frameworks import layouts
from softmaxx.frameworks.torch_calls import Call, dtype_name
from softmaxx.frameworks.torch_cpu import address_of, describe

Key = tuple[Call, tuple[layouts.Array, ...], torch.device, str]  # the last is the default float type


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """0 if our kernels cannot run there."""
    if device.type != "cuda" or torch.version.hip or importlib.util.find_spec("triton") is None:
        return 0
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count if properties.major >= 8 else 0


@torch.compiler.assume_constant_result
def has_kernel(program: str, device: torch.device) -> bool:
    if not multiprocessors(device):
        return False
    from softmaxx.gpu import calls

    return program in calls.FAMILIES


def scan(call: Call, values: Sequence[Any]) -> tuple[Key, Sequence[Any]] | None:
    """The call's key and operands, if there is a kernel for it. All tensors must be on one device."""
    device = values[0].device
    if not has_kernel(call.op.kernel.program, device):
        return None
    if not all(type(value) is float or address_of(value) for value in values):
        return None
    arrays = tuple(
        layouts.Array(name, (), (), np.dtype(float)) if type(value) is float else describe(name, value)
        for name, value in zip(call.names, values, strict=True)
    )
    return (call, arrays, device, dtype_name(torch.get_default_dtype())), values


@functools.lru_cache(layouts.MOST_REMEMBERED)
def _bind(call: Call, arrays: tuple[layouts.Array, ...], device: torch.device, default_float: str) -> Any:
    from softmaxx.gpu import calls

    bind_kernel = functools.partial(calls.bind, multiprocessors=multiprocessors(device))
    return layouts.bind(call.op, arrays, call.axis, call.dtype, call.keepdims, default_float, bind_kernel)


def launch(key: Key, values: Sequence[Any]) -> tuple[Tensor, ...]:
    (run, arrays), op, x = _bind(*key), key[0].op, values[0]
    results = [x.new_empty_strided(each.shape, each.steps, dtype=getattr(torch, each.dtype.name)) for each in arrays]
    if run is None:
        return tuple(tensor.fill_(result.empty or 0) for tensor, result in zip(results, op.returned, strict=False))
    with torch.cuda.device_of(x):  # Triton launches on the current device
        run(*values, *results)
    return tuple(results[: len(op.returned)])
