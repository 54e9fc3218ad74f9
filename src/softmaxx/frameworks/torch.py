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

from softmaxx.core import splitmix
from softmaxx.cpu.runtime import threads
from softmaxx.frameworks import (
    Axis,
    Op,
    Shape,
    layouts,
    numpy,
    shapes,
    torch_autograd,
    torch_calls,
    torch_cpu,
    torch_groups,
    torch_operator,
)
from softmaxx.frameworks.numpy_inputs import as_array
from softmaxx.frameworks.torch_assertions import asserted as asserted
from softmaxx.frameworks.torch_assertions import can_assert as can_assert
from softmaxx.frameworks.torch_calls import Call, is_watched, to_device
from softmaxx.frameworks.torch_calls import cast as cast
from softmaxx.frameworks.torch_cpu import SHORTCUTS
from softmaxx.frameworks.torch_memory import PLAIN_TYPES, address_of, as_numpy, describe, is_plain
from softmaxx.frameworks.torch_routines import add_rows as add_rows
from softmaxx.frameworks.torch_routines import crew as crew
from softmaxx.frameworks.torch_routines import default_float as default_float
from softmaxx.frameworks.torch_routines import factors as factors
from softmaxx.frameworks.torch_routines import linear as linear
from softmaxx.frameworks.torch_routines import perform as perform

xp = torch
_SHARED_TYPES = (np.dtype(np.float32), np.dtype(np.float64))
_are_floats = frozenset({float}).issuperset
_HALVES = (torch.float16, torch.bfloat16)


def apply(op: Op, x: Tensor, others: dict[str, Any], axis: Axis, dtype: str | None, out: Any, keepdims: bool) -> Any:
    """The op's result, or a tuple if it has several. `others` are its inputs besides x."""
    # On small tensors this Python is most of the time, so a lone one of a known layout goes by the shortest way.
    if (
        not (x.requires_grad or is_watched())
        and out is None
        and (not others or _are_floats(map(type, others.values())))
    ):
        try:
            fits, run, allocate = SHORTCUTS[
                op,
                axis,
                dtype,
                keepdims,
                get_num_threads(),
                threads.chosen_count,
                x.shape,
                tuple(others) if others else (),
            ]
        except (KeyError, RuntimeError, TypeError):  # the shape is new, nested or symbolic
            pass
        else:
            if fits(x) and (address := x.data_ptr()):
                result = allocate()
                if others:
                    run(address, *others.values(), result.data_ptr())
                else:
                    run(address, result.data_ptr())
                return result
        torch_cpu.learn_shortcut(Call(op, ("x", *others), axis, dtype, keepdims), x)

    if x.is_cuda and op.autocasts and dtype is out is None and x.dtype in _HALVES and torch.is_autocast_enabled("cuda"):
        dtype = "float32"
    call = Call(op, ("x", *others), axis, dtype, keepdims)
    results = _evaluate(call, x, *others.values()) if out is None else _evaluate_into(out, call, x, *others.values())
    return results if len(results) > 1 else results[0]


def to_array(name: str, value: Any) -> Any:
    """A tensor, or else a NumPy array, whose values can then be checked with no wait."""
    if isinstance(value, Tensor):
        return value
    return torch.as_tensor(np.asarray(value)) if is_dynamo_compiling() else as_array(name, value)


def beside(x: Tensor, name: str, value: Any) -> Any:
    """An input as a tensor on x's device."""
    if isinstance(value, Tensor):
        if value.is_nested or value.layout != torch.strided:
            raise TypeError(f"{name} is a sparse or nested tensor; pass a dense one, or see segment_softmax")
        if value.device == x.device:
            return value
        if (value.ndim and not is_dynamo_compiling()) or not value.is_cpu:
            raise ValueError(f"{name} is on {value.device}, but the first argument is on {x.device}; move it there")
        return to_device(value, x.device)
    if is_dynamo_compiling():
        return value if type(value) is float else to_device(torch.as_tensor(np.asarray(value)), x.device)
    if isinstance(value, float):
        return float(value)
    array = as_array(name, value)
    if np.ma.is_masked(array):
        raise TypeError(f"{name} is a masked array, which does not mix with tensors; pass the mask in `where`")
    shapes.check_real(name, layouts.type_name(array.dtype))
    return to_device(torch.from_numpy(np.array(array, _native_type(array), order="C")).clone(), x.device)


def _native_type(array: np.ndarray) -> str:
    return "float32" if array.dtype.name == "bfloat16" else array.dtype.name


def as_operand(x: Tensor, name: str, value: Any) -> Tensor:
    """An input of a Routine. A NumPy matrix is shared if it can be, as a call may touch only a few of its rows."""
    is_matrix = type(value) is np.ndarray and value.ndim == 2 and not is_dynamo_compiling()
    is_shareable = is_matrix and value.flags.carray and value.dtype in _SHARED_TYPES
    tensor = beside(x, name, torch.from_numpy(value) if is_shareable and x.is_cpu else value)
    tensor = (
        tensor
        if isinstance(tensor, Tensor)
        else x.new_tensor(tensor, dtype=torch_calls.type_on(x.device, torch.float64))
    )
    shapes.check_real(name, torch_calls.dtype_name(tensor.dtype))
    return tensor


def _converted(call: Call, values: Sequence[Any]) -> list[Any]:
    return [beside(values[0], name, value) for name, value in zip(call.names, values, strict=True)]


def _evaluate(call: Call, *values: Any) -> tuple[Tensor, ...]:
    if is_watched():
        return _evaluate_watched(call, _converted(call, values))
    kernels: Any = torch_cpu
    scanned = kernels.scan(call, values)
    if scanned is None:
        values = unwrap_dead_wrappers(tuple(_converted(call, values)))  # those that a torch.func.vjp saved
        kernels = torch_operator.kernels_for(values[0])
        scanned = kernels.scan(call, values)
        if scanned is None:
            return call.by_formula(*values)
    if is_grad_enabled() and _any_requires_grad(*values):
        return torch_autograd.record((_evaluate, call, kernels, scanned), *values)
    return kernels.launch(*scanned)


def _is_functionalized() -> bool:
    """PyTorch has no rule for an autograd.Function under this transform."""
    functorch = torch._C._functorch
    return any(each.key() == functorch.TransformType.Functionalize for each in functorch.get_interpreter_stack())


def _evaluate_watched(call: Call, values: Sequence[Any]) -> tuple[Tensor, ...]:
    is_compiling, is_transformed = is_dynamo_compiling(), _are_functorch_transforms_active()
    is_portable = torch_calls.is_exporting() or torch.jit.is_tracing()  # such a graph must run without us
    if is_portable or forward_ad._current_level >= 0 or not torch_operator.has_kernel(call, values[0]):
        return call.by_formula(*values)
    if is_transformed and not is_compiling and not _is_functionalized():
        return torch_autograd.Transformable.apply(_evaluate, call, *values)
    has_subclasses = any(isinstance(value, Tensor) and type(value) not in PLAIN_TYPES for value in values)
    if is_transformed or (is_compiling and has_subclasses):
        return call.by_formula(*values)
    return torch_operator.evaluate(call, *values)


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
    shapes.check_out(tuple(out.shape), torch_calls.dtype_name(out.dtype), geometry, call.op.results[0])
    if not is_watched() and all(address_of(tensor) for tensor in (out, *tensors)):
        layouts.check_out(describe("out", out.shape, out.stride(), out.dtype), geometry, call.op.results[0])
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError("out was made in inference mode, so it is read-only here; pass a clone")
        scanned = torch_cpu.scan(call._replace(names=(*call.names, "out")), [*values, out])
        if scanned and torch_cpu.prepare(scanned[0])[0] and not numpy.clobbers(as_numpy(out), map(as_numpy, tensors)):
            torch.autograd.graph.increment_version(out)
            return out, *torch_cpu.launch(*scanned)
    first, *rest = _evaluate(call, *values)
    return out.copy_(first), *rest


def apply_to_groups(op: Op, x: Tensor, segment_ids: Any) -> Tensor:
    ids = beside(x, "segment_ids", segment_ids)
    if not isinstance(ids, Tensor):
        raise TypeError(f"segment_ids is {ids}; pass one integer for each entry of axis 0")
    if is_watched() or not (is_plain(x) and is_plain(ids)):
        return torch_groups.by_formula(op, x, ids)
    return torch_groups.OnCpu.apply(op, x, ids)


def uniforms(x: Tensor, shape: Shape, rng: Any) -> Tensor:
    """Random numbers from 0 up to 1, to go with x. Without float64, a lone one is a seed, given as its 53 bits."""
    has_float64 = torch_calls.type_on(x.device, torch.float64) is torch.float64
    if rng is not None and not isinstance(rng, torch.Generator):
        drawn = torch.from_numpy(numpy.uniforms(x, shape, rng))
    elif rng is None:
        drawn = torch.rand(shape, dtype=torch.float64, device=x.device if has_float64 else "cpu")
    elif torch_calls.type_on(rng.device, torch.float64) is torch.float64:
        drawn = torch.rand(shape, dtype=torch.float64, device=rng.device, generator=rng)
    else:
        drawn = torch.randint(2**splitmix.BITS, shape, device=rng.device, generator=rng)
    if has_float64:
        return drawn if x.is_cpu and drawn.is_cpu else to_device(drawn, x.device)
    bits = to_device((drawn * 2.0**splitmix.BITS).long() if drawn.is_floating_point() else drawn, x.device)
    return torch_calls.as_uniforms(bits) if shape else bits


def positions(x: Tensor, count: int) -> Tensor:
    return torch.arange(count, device=x.device)


def peek(tensor: Tensor) -> Any:
    """The values, if looking costs no wait and ends no trace. Otherwise None."""
    if is_dynamo_compiling() or not is_plain(tensor):
        return None
    if is_watched():
        return None if torch.jit.is_tracing() else as_numpy(tensor)
    return as_numpy(tensor) if tensor.ndim else tensor.item()


def is_deferred(tensor: Tensor) -> bool:
    return is_watched() and peek(tensor) is None


def to_numpy(tensor: Tensor) -> Any:
    """The values, after any wait. None while they do not exist, as in a trace."""
    if torch.compiler.is_compiling() or _are_functorch_transforms_active() or torch.jit.is_tracing() or tensor.is_meta:
        return None
    return as_numpy(tensor.detach().cpu().to_dense().resolve_neg().as_subclass(Tensor))


def dtype_name(dtype: Any) -> str | None:
    return torch_calls.dtype_name(dtype) if isinstance(dtype, torch.dtype) else numpy.dtype_name(dtype)
