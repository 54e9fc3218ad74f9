"""Checks the values of tensors under torch.compile and torch.func too, as an operator that raises when it runs."""

from typing import Any

import torch
from torch import Tensor

from softmaxx.backends.torch import private
from softmaxx.backends.torch.autograd import batch_first
from softmaxx.backends.torch.memory import as_numpy
from softmaxx.backends.torch.modes import is_exporting, is_portable
from softmaxx.core.validation import raise_unless


def assert_all(is_valid: Tensor, values: Tensor, message: str, is_required: bool) -> Tensor:
    """See Backend.assert_all."""
    if not (is_valid.is_cpu or (is_required and not is_valid.is_meta)):
        return is_valid
    has_no_rule = private.has_own_operators(type(is_valid))  # a DTensor, say, does not know our operator
    if is_exporting():
        private.assert_in_graph(is_valid.all(), message.format(value="invalid", index="?"))
    elif is_portable() or (has_no_rule and torch.compiler.is_compiling()):
        if is_required:
            raise ValueError("check_finite cannot run in a TorchScript trace or on a compiled subclass; leave it out")
    elif not has_no_rule:
        return torch.ops.softmaxx.assert_all(is_valid, values.detach(), message)
    elif not is_valid.all():
        raise ValueError(message.format(value="invalid", index="?"))
    return is_valid


def _run(is_valid: Tensor, values: Tensor, message: str) -> Tensor:
    if not is_valid.all():
        raise_unless(as_numpy(is_valid.cpu()), as_numpy(values.cpu().resolve_neg()), message)
    return is_valid.clone()


def _batch(
    info: Any, in_dims: tuple[int | None, ...], is_valid: Tensor, values: Tensor, message: str
) -> tuple[Tensor, int]:
    batches = (batch_first(info.batch_size, *each) for each in zip((is_valid, values), in_dims, strict=False))
    return torch.ops.softmaxx.assert_all(*batches, message), 0


torch.library.define("softmaxx::assert_all", "(Tensor is_valid, Tensor values, str message) -> Tensor")
torch.library.impl("softmaxx::assert_all", "default", _run)
torch.library.register_fake("softmaxx::assert_all", lambda is_valid, values, message: torch.empty_like(is_valid))
torch.library.register_vmap("softmaxx::assert_all", _batch)
