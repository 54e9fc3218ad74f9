"""Picks how a call on real tensors runs: by a CPU kernel, a GPU kernel or the op's eager function."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from softmaxx.backends import formulas
from softmaxx.backends.base import Backend
from softmaxx.backends.torch import cpu, gpu
from softmaxx.backends.torch.cpu import Launch
from softmaxx.backends.torch.memory import address_of
from softmaxx.core.op import Call


def is_supported(call: Call, x: Tensor) -> bool:
    """Whether `prepare` would take the call, if its tensors were plain."""
    if call.op.kernel is None:
        return call.op.eager is not None
    return x.is_cpu or gpu.has_kernel(call.op.name, "bounds" in call.names, x.device)


def prepare(backend: Backend[Tensor], call: Call, values: Sequence[Any]) -> Launch | None:
    """None if only the formula will do, or if a value needs converting first."""
    if call.op.kernel is not None and (launch := cpu.prepare(call, values)):
        return launch
    device = values[0].device
    if not all(type(each) is float or (address_of(each) and each.device == device) for each in values):
        return None
    if call.op.eager is not None:
        return functools.partial(formulas.run_eager, backend, call, values)
    return gpu.prepare(call, values)
