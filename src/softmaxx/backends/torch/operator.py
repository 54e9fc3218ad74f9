"""Any Op as one PyTorch operator, softmaxx::apply, which is how torch.compile sees our kernels."""

import ast
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmaxx.backends import formulas
from softmaxx.backends.base import Backend
from softmaxx.backends.torch import autograd, launch
from softmaxx.core import layouts
from softmaxx.core.op import OPS, Call


def evaluate(call: Call, values: Sequence[Any]) -> tuple[Tensor, ...]:
    one = values[0].new_ones((), dtype=torch.float64 if values[0].device.type in ("cpu", "cuda") else torch.float32)
    tensors = [each if isinstance(each, Tensor) else one * each for each in values]  # so that a float may vary
    return tuple(torch.ops.softmaxx.apply(tensors, str(_literal((call.op.name, *call[1:])))))


def _literal(value: object) -> object:
    """With plain tuples, and with the value of any integer that the compiler had made symbolic."""
    if isinstance(value, tuple):
        return tuple([_literal(each) for each in value])
    return operator.index(value) if isinstance(value, int | torch.SymInt) and not isinstance(value, bool) else value


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Call:
    name, *settings, options = ast.literal_eval(text)
    op = OPS[name]
    return Call(op, *settings, options=op.options and op.options(*options))  # type: ignore[misc]


def register(backend: Backend[Tensor]) -> None:
    def run(values: list[Tensor], text: str) -> list[Tensor]:
        call = _parse(text)
        if (prepared := launch.prepare(backend, call, values)) is None:
            raise ValueError("a tensor has no memory of its own; pass a clone of it")
        return list(prepared())

    def infer(values: list[Tensor], text: str) -> list[Tensor]:
        call, x = _parse(text), values[0]
        geometry = formulas.geometry_of(backend, call, values)
        return [
            x.new_empty_strided(
                geometry.shape_of(result, call.keepdims),
                layouts.result_strides(geometry, result, x.stride(), call.keepdims),
                dtype=getattr(torch, geometry.dtype_of(result)),
            )
            for result in call.op.returned
        ]

    def save(ctx: autograd.Context, inputs: tuple[list[Tensor], str], output: list[Tensor]) -> None:
        values, text = inputs
        tape = autograd.tape_for(_parse(text), tuple(value.requires_grad for value in values))
        autograd.save(ctx, backend, tape, values, output)

    def backward(ctx: autograd.Context, upstream: list[Tensor]) -> tuple[list[Tensor | None], None]:
        return autograd.gradients(ctx, ctx.saved_tensors, upstream), None

    # Each call of a torch.library.custom_op would cost twice as much.
    torch.library.define(
        "softmaxx::apply", "(Tensor[] values, str call) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag]
    )
    torch.library.impl("softmaxx::apply", "default", run)
    torch.library.register_fake("softmaxx::apply", infer)
    torch.library.register_autograd("softmaxx::apply", backward, setup_context=save)
