"""Any Op as one PyTorch operator, softmaxx::apply, which is how torch.compile sees our kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmaxx.frameworks import OPS, layouts, torch_autograd, torch_cpu, torch_gpu
from softmaxx.frameworks.torch_calls import Call


def kernels_for(x: Tensor) -> Any:
    """A module with `scan` and `launch`."""
    return torch_gpu if torch_gpu.chip(x.device) else torch_cpu


def has_kernel(call: Call, x: Tensor) -> bool:
    return x.is_cpu or torch_gpu.has_kernel(call.op.kernel, x.device)


def evaluate(call: Call, *values: Any) -> tuple[Tensor, ...]:
    needs = [isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled() for value in values]
    if not (has_kernel(call, values[0]) and torch_autograd.has_derivatives(call, needs)):
        return call.by_formula(*values)
    one = values[0].new_ones((), dtype=torch.float64)  # a product keeps a float that varies out of the graph
    tensors = [value if isinstance(value, Tensor) else one * value for value in values]
    axes = (
        None if call.axis is None else [len(call.axis), *call.axis] if isinstance(call.axis, tuple) else [1, call.axis]
    )
    return tuple(_operator(tensors, call.op.name, " ".join(call.names), axes, call.dtype, call.keepdims))


def _call_from(op: str, names: str, axes: Sequence[int] | None, dtype: str | None, keepdims: bool) -> Call:
    """The axes follow their count: PyTorch's autograd wrapper mistakes an empty list for one of tensors."""
    axis = None if axes is None else axes[1] if axes[0] == 1 else tuple(axes[1:])
    return Call(OPS[op], tuple(names.split()), axis, dtype, keepdims)


@torch.library.custom_op("softmaxx::apply", mutates_args=())
def _operator(
    values: list[Tensor], op: str, names: str, axes: list[int] | None, dtype: str | None, keepdims: bool
) -> list[Tensor]:
    """Any op, as one node of a graph."""
    kernels = kernels_for(values[0])
    scanned = kernels.scan(_call_from(op, names, axes, dtype, keepdims), values)
    if scanned is None:
        raise ValueError("a tensor has no memory of its own; pass a clone of it")
    return list(kernels.launch(*scanned))


@_operator.register_fake
def _blank_results(values: list[Tensor], *settings: Any) -> list[Tensor]:
    call = _call_from(*settings)
    geometry, x = call.measure(call.outlines(values)), values[0]
    return [
        x.new_empty_strided(
            geometry.shape_of(result, call.keepdims),
            layouts.result_strides(geometry, result, x.stride(), call.keepdims),
            dtype=getattr(torch, geometry.dtype_of(result)),
        )
        for result in call.op.returned
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    values, *settings = inputs
    torch_autograd.save(ctx, _call_from(*settings), values, output, tuple(value.requires_grad for value in values))


def _backward(ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
    return torch_autograd.gradients(ctx, evaluate, upstream), None, None, None, None, None


_operator.register_autograd(_backward, setup_context=_save)
