"""Gradients and vmap for any Op on tensors. Each function gets `evaluate(call, *values)`, which runs a call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from softmaxx.frameworks import Op, Role, shapes
from softmaxx.frameworks.torch_calls import Call, outline

Evaluate = Callable[..., tuple[Tensor, ...]]


def has_derivatives(call: Call, needs_gradient: Sequence[bool]) -> bool:
    """Whether kernels can give every gradient that is wanted."""
    return all(name in call.op.derivatives for name, needs in zip(call.names, needs_gradient, strict=True) if needs)


def save(ctx: Any, call: Call, values: Sequence[Any], results: Sequence[Tensor], needs: Sequence[bool]) -> None:
    saved, op = dict(zip(call.names, values, strict=True)), call.op
    ctx.uses_kernels = has_derivatives(call, needs)
    if ctx.uses_kernels and op.saves is not None:
        saved[op.results[0].name] = results[0]
        saved = {name: saved[name] for name in op.saves if name in saved}
    ctx.call, ctx.needs = call, needs
    ctx.saved = {name: None if isinstance(value, Tensor) else value for name, value in saved.items()}
    ctx.save_for_backward(*[value for value in saved.values() if isinstance(value, Tensor)])


def gradients(ctx: Any, evaluate: Evaluate, upstream: Sequence[Tensor]) -> list[Tensor | None]:
    """Autograd itself sums each over the axes along which its input was broadcast, and converts its type."""
    call, tensors = ctx.call, iter(ctx.saved_tensors)
    saved = {name: next(tensors) if value is None else value for name, value in ctx.saved.items()}
    wanted = [name for name, needs in zip(call.names, ctx.needs, strict=True) if needs]

    def run(op: Op, x: Tensor, others: dict[str, Any]) -> Tensor:
        return evaluate(Call(op, ("x", *others), call.axis, None, False), x, *others.values())[0]

    def formula(*varied: Tensor) -> tuple[Tensor, ...]:
        return call.by_formula(*(saved | dict(zip(wanted, varied, strict=True))).values())

    if ctx.uses_kernels:
        derivatives = call.op.derivatives
        found = {each: each(run, saved, *upstream) for each in {derivatives[name] for name in wanted}}
        return [found[derivatives[name]] if name in wanted else None for name in call.names]
    found_in_order = iter(torch.func.vjp(formula, *(saved[name] for name in wanted))[1](tuple(upstream)))
    return [next(found_in_order) if name in wanted else None for name in call.names]


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, evaluate: Evaluate, call: Call, *values: Any) -> tuple[Tensor, ...]:
        results = evaluate(call, *values)
        Transformable.setup_context(ctx, (evaluate, call, *values), results)
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *gradients(ctx, ctx.evaluate, upstream)


class Transformable(Differentiable):
    """The form that torch.func needs. Calling it costs several times as much."""

    @staticmethod
    def forward(evaluate: Evaluate, call: Call, *values: Any) -> tuple[Tensor, ...]:  # type: ignore[override]
        return evaluate(call, *values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.evaluate = inputs[0]
        save(ctx, inputs[1], inputs[2:], output, ctx.needs_input_grad[2:])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], evaluate: Evaluate, call: Call, *values: Any) -> Any:
        """The batch becomes a new first axis of rows."""
        op, dims = call.op, in_dims[2:]
        varies = [name for name, dim in zip(call.names, dims, strict=True) if dim is not None]
        if op.mixes_rows or any(op.role(name) is Role.PER_CLASS for name in varies):
            return torch.vmap(call.by_formula, dims)(*values), 0
        batches = list(map(functools.partial(_batch_first, info.batch_size), values, dims))
        inputs = [outline(name, batch) for name, batch in zip(call.names, batches, strict=True)]
        inputs = [each._replace(shape=each.shape[1:]) for each in inputs]
        geometry = call.measure(inputs)
        for i, aligned in enumerate(shapes.align(op, inputs, geometry)):
            role = op.role(call.names[i])
            if role is Role.PER_CLASS:
                batches[i] = values[i]
            elif role is not Role.LABELS and isinstance(batches[i], Tensor):
                batches[i] = batches[i].reshape(info.batch_size, *aligned)
        return evaluate(call._replace(axis=tuple(axis + 1 for axis in geometry.axes)), *batches), 0


def _batch_first(size: int, value: Any, dim: int | None) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.expand(size, *value.shape) if dim is None else value.movedim(dim, 0)
