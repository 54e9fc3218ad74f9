"""What PyTorch is doing with the operations that we run."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from softmaxx.backends.torch import private
from softmaxx.backends.torch.private import is_jit_tracing
from softmaxx.backends.torch.private import is_tracing_or_transformed as is_tracing_or_transformed


@private.constant_under_compile
def is_exporting() -> bool:
    """Traced directly, this is always True in PyTorch 2.11."""
    return torch.compiler.is_exporting()


def is_portable() -> bool:
    """Whether the graph that is being made must run without softmaxx."""
    return is_exporting() or (not is_dynamo_compiling() and is_jit_tracing())


_untraced: dict[object, Any] = {}


def untraced(function: private.Function) -> private.Function:
    """Until the compiler is loaded nothing can be traced, and loading it takes a second."""
    if function not in _untraced and private.is_compiler_loaded():
        _untraced[function] = torch.compiler.disable(function)
    return _untraced.get(function, function)
