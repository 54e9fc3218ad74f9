"""A call on tensors, and the portable way to run it: its op's formula, on the tensors' own device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from softmaxx.cpu import splitmix
from softmaxx.frameworks import Axis, Op, Role, shapes
from softmaxx.frameworks.formulas import Rows


def is_watched() -> bool:
    """Whether something must see each operation: a compiler, a tracer, a transform or forward-mode autograd."""
    return (
        is_dynamo_compiling()
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Traced directly, this is always True in PyTorch 2.11."""
    return torch.compiler.is_exporting()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def outline(name: str, value: Tensor | float) -> shapes.Input:
    if isinstance(value, Tensor):
        return shapes.Input(name, tuple(value.shape), dtype_name(value.dtype))
    return shapes.Input(name, (), "float64")


def seeded_uniforms(seed: Tensor, shape: Sequence[int]) -> Tensor:
    """The kernels' numbers. A generator would need the seed on the host."""
    places = torch.arange(math.prod(shape), device=seed.device).reshape(shape)
    return splitmix.uniforms(seed, places, torch.int64, torch.float64)


class TensorRows(Rows):
    def take(self, values: Tensor, indices: Tensor) -> Tensor:
        return values.gather(-1, indices)

    def widen(self, values: Tensor) -> Tensor:
        return values.double()

    def search(self, rising: Tensor, targets: Tensor) -> Tensor:
        return torch.searchsorted(rising.contiguous(), targets.contiguous(), right=True)

    def frozen(self, values: Tensor) -> Tensor:
        return values.detach()

    def uniforms(self, seed: Tensor, like: Tensor) -> Tensor:
        return seeded_uniforms(seed, like.shape)


class Call(NamedTuple):
    """All but the inputs' values, which are tensors or floats."""

    op: Op
    names: tuple[str, ...]
    axis: Axis
    dtype: str | None
    keepdims: bool

    def measure(self, inputs: Sequence[shapes.Input]) -> shapes.Geometry:
        return shapes.measure(self.op, inputs, self.axis, self.dtype, dtype_name(torch.get_default_dtype()))

    def outlines(self, values: Sequence[Any]) -> list[shapes.Input]:
        return [outline(name, value) for name, value in zip(self.names, values, strict=True)]

    def by_formula(self, *values: Any, **known: Tensor) -> tuple[Tensor, ...]:
        op, inputs = self.op, self.outlines(values)
        geometry = self.measure(inputs)
        work = getattr(torch, geometry.work_dtype)
        if values[0].device.type == "mps":  # it has no float64
            work = torch.float32
        arrays = {}
        for name, value, shape in zip(self.names, values, shapes.align(op, inputs, geometry), strict=True):
            arrays[name] = _for_formula(op, name, value.reshape(shape), work) if isinstance(value, Tensor) else value
        x = arrays.pop("x").expand(geometry.shape)
        if any(geometry.shape[i] == 0 for i in geometry.axes):
            sums = x.sum(geometry.axes, keepdim=True)
            results = [x if result.extent == "entries" else sums + (result.empty or 0) for result in op.returned]
        else:
            largest = torch.finfo(getattr(torch, geometry.dtype)).max
            results = op.formula(TensorRows(torch, geometry.axes, largest), x, **arrays, **known)
        return tuple(
            value.reshape(geometry.shape_of(result, self.keepdims)).to(getattr(torch, geometry.dtype_of(result)))
            for value, result in zip(results, op.returned, strict=True)
        )


def _for_formula(op: Op, name: str, value: Tensor, work: torch.dtype) -> Tensor:
    if op.role(name) is Role.LABELS:  # no label may wrap round to ignore_index
        return value.long().clamp(min=-1) if value.dtype == torch.uint64 else value.long()
    return value if name == "where" or op.role(name) in (Role.LISTS, Role.SEED) else value.to(work)
