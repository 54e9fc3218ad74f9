"""Runs an Op on PyTorch tensors, by the cheapest way that is right for the call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch._C import _any_requires_grad, _are_functorch_transforms_active
from torch._functorch.utils import unwrap_dead_wrappers
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from softmaxx.cpu import threads
from softmaxx.frameworks import (
    OPS,
    Axis,
    Op,
    layouts,
    numpy,
    shapes,
    torch_autograd,
    torch_calls,
    torch_cpu,
    torch_groups,
)
from softmaxx.frameworks.numpy_inputs import as_array
from softmaxx.frameworks.torch_calls import Call, is_watched
from softmaxx.frameworks.torch_cpu import PLAIN_TYPES, PREPARED, address_of, as_numpy, is_plain

xp = torch


def apply(op: Op, x: Tensor, others: dict[str, Any], axis: Axis, dtype: str | None, out: Any, keepdims: bool) -> Any:
    """The op's result, or a tuple if it has several. `others` are its inputs besides x."""
    # On small tensors this Python is most of the time, so a lone one of a known layout goes by the shortest way.
    if not (others or is_watched()) and out is None and type(x) is Tensor and x.is_cpu and not x.requires_grad:
        try:
            key = (
                op,
                axis,
                dtype,
                keepdims,
                get_num_threads(),
                threads.chosen_count,
                "x",
                x.shape,
                x.stride(),
                x.dtype,
            )
            (run, (allocate,)), address = PREPARED[key], x.data_ptr()
        except (KeyError, ValueError, RuntimeError):  # a new layout; several results; no plain memory
            address = 0
        if address and not x.is_neg():
            result = allocate()
            run(address, result.data_ptr())
            return result

    call = Call(op, ("x", *others), axis, dtype, keepdims)
    results = _evaluate(call, x, *others.values()) if out is None else _evaluate_into(out, call, x, *others.values())
    return results if len(results) > 1 else results[0]


def _beside(x: Tensor, name: str, value: Any) -> Any:
    """An input as a tensor on x's device."""
    if isinstance(value, Tensor):
        if value.is_nested or value.layout != torch.strided:
            raise TypeError(f"{name} is a sparse or nested tensor; pass a dense one, or see segment_softmax")
        if value.device == x.device:
            return value
        if value.ndim or not value.is_cpu:
            raise ValueError(f"{name} is on {value.device}, but the first argument is on {x.device}; move it there")
        return value.to(x.device, non_blocking=True)
    if isinstance(value, float):
        return float(value)
    array = as_array(name, value)
    if np.ma.is_masked(array):
        raise TypeError(f"{name} is a masked array, which does not mix with tensors; pass the mask in `where`")
    shapes.check_real(name, layouts.type_name(array.dtype))
    native = np.array(array, np.float32 if array.dtype.name == "bfloat16" else array.dtype.name, order="C")
    return torch.from_numpy(native).to(x.device, non_blocking=True)


def _converted(call: Call, values: Sequence[Any]) -> list[Any]:
    return [_beside(values[0], name, value) for name, value in zip(call.names, values, strict=True)]


def _evaluate(call: Call, *values: Any) -> tuple[Tensor, ...]:
    if is_watched():
        return _evaluate_watched(call, _converted(call, values))
    scanned = torch_cpu.scan(call, values)
    if scanned is None:
        values = unwrap_dead_wrappers(tuple(_converted(call, values)))  # those that a torch.func.vjp saved
        scanned = torch_cpu.scan(call, values)
        if scanned is None:
            return call.by_formula(*values)
    if is_grad_enabled() and _any_requires_grad(*values):
        return torch_autograd.record_on_cpu((_evaluate, call, scanned), *values)
    return torch_cpu.launch(*scanned)


def _evaluate_watched(call: Call, values: Sequence[Any]) -> tuple[Tensor, ...]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    is_compiling, is_transformed = is_dynamo_compiling(), _are_functorch_transforms_active()
    needs = [isinstance(value, Tensor) and value.requires_grad and is_grad_enabled() for value in values]
    is_portable = torch.compiler.is_exporting() or torch.jit.is_tracing()  # such a graph must run without us
    if is_portable or forward_ad._current_level >= 0 or not values[0].is_cpu:
        return call.by_formula(*values)
    if is_transformed and not is_compiling:
        return torch_autograd.Transformable.apply(_evaluate, call, *values)
    has_subclasses = is_compiling and any(type(tensor) not in PLAIN_TYPES for tensor in tensors)
    if is_transformed or has_subclasses or not torch_autograd.has_derivatives(call, needs):
        return call.by_formula(*values)
    # Multiplying keeps a float that changes from call to call out of the compiled graph.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    tensors = [value if isinstance(value, Tensor) else one * value for value in values]
    axes = None if call.axis is None else list(call.axis) if isinstance(call.axis, tuple) else [call.axis]
    return tuple(_operator(tensors, call.op.name, " ".join(call.names), axes, call.dtype, call.keepdims))


def _call_from(op: str, names: str, axes: Sequence[int] | None, dtype: str | None, keepdims: bool) -> Call:
    axis = None if axes is None else axes[0] if len(axes) == 1 else tuple(axes)
    return Call(OPS[op], tuple(names.split()), axis, dtype, keepdims)


@torch.library.custom_op("softmaxx::apply", mutates_args=(), device_types="cpu")
def _operator(
    values: list[Tensor], op: str, names: str, axes: list[int] | None, dtype: str | None, keepdims: bool
) -> list[Tensor]:
    """Any op, as one node of a graph."""
    scanned = torch_cpu.scan(_call_from(op, names, axes, dtype, keepdims), values)
    if scanned is None:
        raise ValueError("a tensor has no memory of its own; pass a clone of it")
    return list(torch_cpu.launch(*scanned))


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
    return torch_autograd.gradients(ctx, _evaluate, upstream), None, None, None, None, None


_operator.register_autograd(_backward, setup_context=_save)


def _evaluate_into(out: Any, call: Call, *given: Any) -> tuple[Tensor, ...]:
    values = _converted(call, given)
    if not isinstance(out, Tensor):
        raise TypeError(f"out is a {type(out).__name__}; pass a tensor, like the first argument")
    if out.device != values[0].device:
        raise ValueError(f"out is on {out.device}, but the first argument is on {values[0].device}")
    tensors = [value for value in values if isinstance(value, Tensor)]
    if is_grad_enabled() and any(tensor.requires_grad for tensor in (out, *tensors)):
        raise ValueError("out cannot record the gradient that this call needs; leave it out, or use torch.no_grad()")
    geometry = call.measure(call.outlines(values))
    shapes.check_out(tuple(out.shape), torch_calls.dtype_name(out.dtype), geometry)
    if not is_watched() and all(address_of(tensor) for tensor in (out, *tensors)):
        layouts.check_out(torch_cpu.describe("out", out), geometry)
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError("out was made in inference mode, so it is read-only here; pass a clone")
        scanned = torch_cpu.scan(call._replace(names=(*call.names, "out")), [*values, out])
        if scanned and torch_cpu.prepare(scanned[0])[0] and not numpy.clobbers(as_numpy(out), map(as_numpy, tensors)):
            torch.autograd.graph.increment_version(out)
            return out, *torch_cpu.launch(*scanned)
    first, *rest = _evaluate(call, *values)
    return out.copy_(first), *rest


def apply_to_groups(op: Op, x: Tensor, segment_ids: Any) -> Tensor:
    ids = _beside(x, "segment_ids", segment_ids)
    if not isinstance(ids, Tensor):
        raise TypeError(f"segment_ids is {ids}; pass one integer for each entry of axis 0")
    if is_watched() or not (is_plain(x) and is_plain(ids)):
        return torch_groups.by_formula(op, x, ids)
    return torch_groups.OnCpu.apply(op, x, ids)


def peek(tensor: Tensor) -> Any:
    """The values, if looking costs no wait and ends no trace. Otherwise None."""
    if is_watched() or not is_plain(tensor):
        return None
    return as_numpy(tensor) if tensor.ndim else tensor.item()


def to_numpy(tensor: Tensor) -> Any:
    """The values, after any wait. None while they do not exist, as in a trace."""
    if torch.compiler.is_compiling() or _are_functorch_transforms_active() or tensor.is_meta:
        return None
    return as_numpy(tensor.detach().cpu().to_dense().resolve_neg().as_subclass(Tensor))


def dtype_name(dtype: Any) -> str | None:
    return torch_calls.dtype_name(dtype) if isinstance(dtype, torch.dtype) else numpy.dtype_name(dtype)
