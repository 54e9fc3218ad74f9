"""Runs Triton kernels on CUDA tensors. Nothing here waits for the device."""

import functools
import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from softmaxx.backends import plans
from softmaxx.backends.torch import private
from softmaxx.backends.torch.cpu import Entry, Key, Launch
from softmaxx.backends.torch.memory import FLOAT, address_of, allocation_of, dtype_name, layout_of
from softmaxx.core import layouts
from softmaxx.core.op import OPS, Call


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


@private.constant_under_compile
def has_kernel(op: str, is_ragged: bool, device: torch.device) -> bool:
    if is_ragged or not chip(device) or (kernel := OPS[op].kernel) is None:
        return False
    from softmaxx.gpu import calls

    return calls.supports(kernel)


def prepare(call: Call, values: Sequence[Any]) -> Launch | None:
    """None if there is no kernel for the call. All tensors must be on one device."""
    device = values[0].device
    if not has_kernel(call.op.name, "bounds" in call.names, device):
        return None
    if not all(type(value) is float or address_of(value) for value in values):
        return None
    described = (FLOAT if type(value) is float else (value.shape, value.stride(), value.dtype) for value in values)
    key: Key = call, device, torch.get_default_dtype(), *described
    return functools.partial(_launch, call, values, *(plans.PLANS.get(key) or plans.remember(key, _plan(*key))))


def _plan(call: Call, device: torch.device, default_float: torch.dtype, *described: Any) -> Entry:
    from softmaxx.gpu import calls

    arrays = [layout_of(name, *each) for name, each in zip(call.names, described, strict=True)]
    placement = layouts.place(call, arrays, dtype_name(default_float))
    assert placement is not None and placement.rows is not None and call.op.kernel is not None
    run = None if placement.is_empty else calls.bind(call.op.kernel, *placement.rows, calls.Chip(*chip(device) or ()))
    return run, [
        functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
        for shape, strides, dtype in map(allocation_of, placement.results)
    ]


def _launch(call: Call, values: Sequence[Any], run: Any, allocators: list[Callable[[], Tensor]]) -> tuple[Tensor, ...]:
    results, returned = [allocate() for allocate in allocators], call.op.returned
    if run is None:
        return tuple(tensor.fill_(result.empty or 0) for tensor, result in zip(results, returned, strict=False))
    with torch.cuda.device_of(values[0]):  # Triton launches on the current device
        run(*values, *results)
    return tuple(results[: len(returned)])
