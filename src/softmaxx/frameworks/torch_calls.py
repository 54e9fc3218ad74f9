"""A call on tensors, and the portable way to run it: its op's formula, on the tensors' own device."""

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from softmaxx.core import splitmix
from softmaxx.frameworks import calls, shapes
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


def type_on(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Apple's GPUs and several others have no float64."""
    return torch.float32 if dtype is torch.float64 and device.type not in ("cpu", "cuda") else dtype


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(type_on(device, tensor.dtype)).to(device, non_blocking=tensor.is_cpu)


def cast(tensor: Tensor, dtype: str) -> Tensor:
    """To this type, or the widest like it that the tensor's device is sure to have."""
    wanted = getattr(torch, dtype)
    return tensor if tensor.dtype is wanted else tensor.to(type_on(tensor.device, wanted))


def outline(name: str, value: Tensor | float) -> shapes.Input:
    if isinstance(value, Tensor):
        return shapes.Input(name, tuple(value.shape), dtype_name(value.dtype))
    return shapes.Input(name, (), "float64")


def random_bits(seed: Tensor, places: Tensor) -> Tensor:
    """The kernels' numbers. A generator would need the seed on the host. See `uniforms` in torch.py for its type."""
    key = (seed * 2.0**splitmix.BITS).long() if seed.is_floating_point() else seed
    return splitmix.bits(key, places + (key < 0))  # adds 0, so that Inductor does not take the hash for an index


def as_uniforms(bits: Tensor) -> Tensor:
    numbers = cast(bits, "float64") * 2.0**-splitmix.BITS
    return numbers.clamp(max=1 - torch.finfo(numbers.dtype).eps / 2)  # float32 could round up to 1


class TensorRows(Rows):
    def take(self, values: Tensor, indices: Tensor) -> Tensor:
        return values.gather(-1, indices)

    def widen(self, values: Tensor) -> Tensor:
        return cast(values, "float64")

    def search(self, rising: Tensor, targets: Tensor) -> Tensor:
        return torch.searchsorted(rising.contiguous(), targets.contiguous(), right=True)

    def frozen(self, values: Tensor) -> Tensor:
        return values.detach()

    def uniforms(self, seed: Tensor, like: Tensor) -> Tensor:
        return as_uniforms(random_bits(seed, torch.arange(like.numel(), device=like.device).reshape(like.shape)))


class Call(calls.Call):
    def type_of(self, array: Tensor) -> str:
        return dtype_name(array.dtype)

    def default_float(self) -> str:
        return dtype_name(torch.get_default_dtype())

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return cast(array, dtype)

    def rows(self, geometry: shapes.Geometry) -> Rows:
        return TensorRows(torch, geometry.axes, torch.finfo(getattr(torch, geometry.loss_dtype)).max)
