"""What lets our modules go wherever torch.nn's do."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Proxy

from softmaxx.backends.torch.private import has_own_operators
from softmaxx.core.dtypes import REALS

_REAL_TYPES = frozenset(getattr(torch, name) for name in REALS)

Device = torch.device | str | int | None


def is_supported(*tensors: Tensor | None) -> bool:
    """Whether these are dense tensors of real numbers. PyTorch's own operator gets any others."""
    return all(
        tensor is None
        or (
            tensor.dtype in _REAL_TYPES
            and tensor.layout is torch.strided
            and not tensor.is_nested
            and (type(tensor) is Tensor or not has_own_operators(type(tensor)))
        )
        for tensor in tensors
    )


def as_one_node(function: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
    """function(*tensors), which torch.fx records without tracing into it. Unlike fx.wrap, this takes a closure."""
    for tensor in tensors:
        if isinstance(tensor, Proxy):
            return tensor.tracer.create_proxy("call_function", lambda *values: function(*values), tensors, {}, "loss")
    return function(*tensors)
