"""Checks the values of tensors under torch.compile and torch.func too, as an operator that raises when it runs."""

from typing import Any

import torch
from torch import Tensor

from softmaxx.frameworks.assertions import raise_unless
from softmaxx.frameworks.torch_calls import is_exporting
from softmaxx.frameworks.torch_memory import as_numpy


def can_assert(tensor: Tensor) -> bool:
    return tensor.is_cpu


def asserted(is_valid: Tensor, values: Tensor, message: str, is_required: bool = False) -> Tensor:
    """See numpy.asserted."""
    is_wrapper = hasattr(is_valid, "__tensor_flatten__")  # a DTensor, say, which has no rule for our operator
    if is_exporting():  # such a graph must run without our operators
        torch._assert_async(is_valid.all(), message.format(value="invalid", index="?"))
    elif torch.jit.is_tracing() or (is_wrapper and torch.compiler.is_compiling()):
        if is_required:
            raise ValueError("check_finite cannot run in a TorchScript trace or on a compiled subclass; leave it out")
    elif not is_wrapper:
        return _assert(is_valid, values.detach(), message)
    elif not is_valid.all():
        raise ValueError(message.format(value="invalid", index="?"))
    return is_valid


@torch.library.custom_op("softmaxx::asserted", mutates_args=())
def _assert(is_valid: Tensor, values: Tensor, message: str) -> Tensor:
    if not is_valid.all():
        flags, shown = is_valid.cpu(), values.cpu().resolve_neg()
        raise_unless(as_numpy(flags), as_numpy(shown), message)
    return is_valid.clone()


@_assert.register_fake
def _assert_fake(is_valid: Tensor, values: Tensor, message: str) -> Tensor:
    return torch.empty_like(is_valid)


@_assert.register_vmap
def _assert_batch(info: Any, in_dims: tuple[int | None, ...], is_valid: Tensor, values: Tensor, message: str) -> Any:
    is_valid, values = (
        each.expand(info.batch_size, *each.shape) if dim is None else each.movedim(dim, 0)
        for each, dim in zip((is_valid, values), in_dims, strict=False)
    )
    return _assert(is_valid, values, message), 0
