"""Runs Triton kernels on CUDA tensors. Nothing here waits for the device."""

import functools
import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from softmaxx.frameworks import layouts
from softmaxx.frameworks.torch_calls import Call, dtype_name
from softmaxx.frameworks.torch_memory import FLOAT, address_of, describe

Key = tuple[Any, ...]  # the call, the device and the default float type; then each input's shape, strides and type


def _can_run_triton() -> bool:
    """Triton builds each kernel's launcher from C, against Python's headers. Slim images have neither."""
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    has_headers = Path(sysconfig.get_config_var("INCLUDEPY") or "", "Python.h").exists()
    return bool(importlib.util.find_spec("triton") and has_compiler and has_headers)


@functools.cache
def chip(device: torch.device) -> tuple[int, int] | None:
    """The fields of a gpu.calls.Chip, if our kernels can run there."""
    if device.type != "cuda" or torch.version.hip or not _can_run_triton():
        return None
    found: Any = torch.cuda.get_device_properties(device)
    return (found.multi_processor_count, found.shared_memory_per_block_optin) if found.major >= 8 else None


@torch.compiler.assume_constant_result
def has_kernel(program: str, device: torch.device) -> bool:
    if not chip(device):
        return False
    from softmaxx.gpu import calls

    return calls.supports(program)


def scan(call: Call, values: Sequence[Any]) -> tuple[Key, Sequence[Any]] | None:
    """The call's key and operands, if there is a kernel for it. All tensors must be on one device."""
    device = values[0].device
    if not has_kernel(call.op.kernel, device):
        return None
    if not all(type(value) is float or address_of(value) for value in values):
        return None
    described = (FLOAT if type(value) is float else (value.shape, value.stride(), value.dtype) for value in values)
    return (call, device, torch.get_default_dtype(), *described), values


@functools.lru_cache(layouts.MOST_REMEMBERED)
def _prepare(call: Call, device: torch.device, default_float: torch.dtype, *described: Any) -> Any:
    """A function of the values and the results, or None if they are empty; and an allocator for each result."""
    from softmaxx.gpu import calls

    arrays = [describe(name, *each) for name, each in zip(call.names, described, strict=True)]
    bind_kernel = functools.partial(calls.bind, chip=calls.Chip(*chip(device) or ()))
    binding = layouts.bind(
        call.op, arrays, call.axis, call.dtype, call.keepdims, dtype_name(default_float), bind_kernel
    )
    assert binding is not None
    return binding.run, [
        functools.partial(
            torch.empty_strided, each.shape, each.steps, dtype=getattr(torch, each.dtype.name), device=device
        )
        for each in binding.results
    ]


def launch(key: Key, values: Sequence[Any]) -> tuple[Tensor, ...]:
    (run, allocators), returned = _prepare(*key), key[0].op.returned
    results = [allocate() for allocate in allocators]
    if run is None:
        return tuple(tensor.fill_(result.empty or 0) for tensor, result in zip(results, returned, strict=False))
    with torch.cuda.device_of(values[0]):  # Triton launches on the current device
        run(*values, *results)
    return tuple(results[: len(returned)])
