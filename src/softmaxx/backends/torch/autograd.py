"""Gradients and vmap for any Op on tensors."""

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softmaxx.backends import batching, formulas, plans
from softmaxx.backends.base import Backend
from softmaxx.backends.torch import launch, private
from softmaxx.backends.torch.memory import address_of, is_plain
from softmaxx.backends.torch.modes import is_tracing_or_transformed
from softmaxx.backends.vjp import Backward
from softmaxx.core.op import Call, Op

Context = Any  # autograd's `ctx`, which takes any attribute
PullBack = Callable[[Callable[..., Sequence[Tensor]], list[Tensor], Sequence[Tensor]], Sequence[Tensor | None]]


class Tape(NamedTuple):
    """What a backward pass through a call needs, but for the values."""

    call: Call
    needs: tuple[bool, ...]  # for each operand
    needed: tuple[str, ...]
    has_vjps: bool  # for all that are needed; otherwise the formula is differentiated
    saved: tuple[str, ...]
    places: tuple[int, ...]  # of those, among the operands and the results
    fused: Call | None  # gives the needed gradients along with the result


def tape_for(call: Call, needs: tuple[bool, ...]) -> Tape:
    if tape := plans.PLANS.get((call, needs)):
        return tape
    op, needed = call.op, tuple(itertools.compress(call.names, needs))
    has_vjps, indices = set(needed) <= set(op.vjps), [each.name for each in op.returned if each.dtype == "index"]
    saved = call.saved_names(needed) if has_vjps else (*call.names, *indices)
    places = tuple(map((*call.names, *(each.name for each in op.returned)).index, saved))
    fused = (
        call._replace(op=op.fused_vjps[needed], names=(*call.names, "grad_scale")) if needed in op.fused_vjps else None
    )
    return plans.remember((call, needs), Tape(call, needs, needed, has_vjps, saved, places, fused))


def save(ctx: Context, backend: Backend[Tensor], tape: Tape, values: Sequence[Any], results: Sequence[Tensor]) -> None:
    kept = list(map((*values, *results).__getitem__, tape.places))
    ctx.notes = backend, tape, [value if type(value) is float else None for value in kept]
    ctx.save_for_backward(*[None if type(value) is float else value for value in kept])


def _pull_back_eagerly(
    function: Callable[..., Sequence[Tensor]], inputs: list[Tensor], upstream: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [each.view_as(each) for each in inputs]  # or one input could get the gradient of another
        pairs = [pair for pair in zip(function(*aliases), upstream, strict=True) if pair[0].requires_grad]
    results, weights = zip(*pairs, strict=True)
    return torch.autograd.grad(results, aliases, weights, create_graph=creates_graph, allow_unused=True)


def _pull_back_transformed(
    function: Callable[..., Sequence[Tensor]], inputs: list[Tensor], upstream: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    return torch.func.vjp(function, *inputs)[1](tuple(upstream))


def gradients(
    ctx: Context, tensors: Sequence[Tensor | None], upstream: Sequence[Tensor], pull_back: PullBack = _pull_back_eagerly
) -> list[Any]:
    """Autograd itself sums each over the axes along which its operand was broadcast, and converts its type."""
    backend, (call, needs, needed, has_vjps, names, _, _), floats = ctx.notes
    kept = zip(names, tensors, floats, strict=True)
    saved = {name: number if tensor is None else tensor for name, tensor, number in kept}
    if has_vjps:
        found = map(Backward(backend, call, saved, needed, upstream).gradient, needed)
        return [next(found) if each else None for each in needs]
    is_float = [result.dtype != "index" for result in call.op.returned]

    def formula(*varied: Tensor) -> tuple[Tensor, ...]:
        known = saved | dict(zip(needed, varied, strict=True))
        results = formulas.evaluate(backend, call, [known.pop(name) for name in call.names], **known)
        return tuple(itertools.compress(results, is_float))

    pulled = iter(pull_back(formula, [saved[name] for name in needed], list(itertools.compress(upstream, is_float))))
    return [next(pulled) if each else None for each in needs]


class Forecast:
    """The gradient that a total will get from upstream: 1, say, or a loss scale, or 1 / accumulation steps.

    While it stays the same, the forward pass makes x's gradient too, which saves a pass over x. The bits are the
    same either way. Only one such gradient waits at a time, or a sum of many losses would hold twice the memory.
    """

    def __init__(self) -> None:
        self.upstream, self.is_steady = 1.0, True
        self.waiting: Callable[[], Tensor | None] | None = None  # a weak reference to the gradient that was made last

    def is_usable(self) -> bool:
        return self.is_steady and (self.waiting is None or self.waiting() is None)

    def observe(self, upstream: float) -> None:
        self.upstream, self.is_steady = upstream, upstream == self.upstream


_forecasts: dict[Op, Forecast] = collections.defaultdict(Forecast)


def record(backend: Backend[Tensor], call: Call, values: Sequence[Any]) -> tuple[Tensor, ...] | None:
    """The call's results, as one node of autograd's graph. None as for launch.prepare."""
    tape, x = tape_for(call, tuple([getattr(each, "requires_grad", False) for each in values])), values[0]
    if not tape.has_vjps and call.op.kernel is None:
        return None
    forecast = scale = None
    if tape.fused and not private.saved_tensor_hooks(True):  # hooks, as in checkpointing, mean that memory is short
        if call.op.is_on_matrices and x.dtype != torch.float16:  # scaling later costs far less than a second product
            scale = 1.0
        elif x.is_cpu:  # checking a forecast would wait for a GPU
            forecast = _forecasts[call.op]
            scale = forecast.upstream if forecast.is_usable() else None
    if tape.fused and scale is not None:
        run = launch.prepare(backend, tape.fused, (*values, scale))
    else:
        run = launch.prepare(backend, call, values)
    return run and _apply((backend, tape, run, forecast, scale), *values)


def _layouts(tensors: Sequence[object]) -> list[tuple[object, ...]]:
    return [
        (each.shape, each.dtype, each.device, each.untyped_storage().nbytes() > 0)
        for each in tensors
        if isinstance(each, Tensor)
    ]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, job: tuple[Any, ...], *values: Any) -> tuple[Tensor, ...]:
        backend, tape, run, ctx.forecast, ctx.scale = job
        results, ctx.early = run(), None
        if ctx.scale is not None:
            ctx.early, results = results[:-1], results[-1:]
            if ctx.forecast:
                ctx.forecast.waiting = weakref.ref(ctx.early[0])
        ctx.layouts = _layouts([(*values, *results)[i] for i in tape.places]) if tape.call.op.is_on_matrices else None
        save(ctx, backend, tape, values, results)
        return results

    @staticmethod
    def backward(ctx: Context, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors  # only once, as checkpointing demands; it raises if an input has changed
        # Assigning to `.data`, or freeing the storage as FSDP does, escapes autograd's own check.
        if ctx.layouts is not None and _layouts(tensors) != ctx.layouts:
            raise RuntimeError(
                "an input has been freed, or has changed its shape, type or device, since the forward pass"
            )
        early, ctx.early = ctx.early, None
        if (early or ctx.forecast) and not (torch.is_grad_enabled() or is_tracing_or_transformed()):
            scale = upstream[0].item() if is_plain(upstream[0]) else None
            if ctx.forecast and scale is not None:
                ctx.forecast.observe(scale)
            if early and (scale == ctx.scale or (not ctx.forecast and address_of(upstream[0]))):
                if ctx.forecast:
                    ctx.forecast.waiting = None
                found = iter(early if scale == ctx.scale else [each.mul_(upstream[0]) for each in early])
                return None, *[next(found) if each else None for each in ctx.notes[1].needs]
        del early  # before its replacement is made
        return None, *gradients(ctx, tensors, upstream)


_apply = private.fast_apply(_Eager)


class Transformable(torch.autograd.Function):
    """The form that torch.func needs."""

    @staticmethod
    def forward(backend: Backend[Tensor], call: Call, *values: Any) -> tuple[Tensor, ...]:
        op, names, axis, dtype, keepdims, options = call
        operands = dict(zip(names[1:], values[1:], strict=True))
        found = backend.apply(op, values[0], operands, axis, dtype, None, keepdims, options)
        return found if isinstance(found, tuple) else (found,)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        save(ctx, inputs[0], tape_for(inputs[1], ctx.needs_input_grad[2:]), inputs[2:], output)

    @staticmethod
    def backward(ctx: Context, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *gradients(ctx, ctx.saved_tensors, upstream, _pull_back_transformed)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], backend: Backend[Tensor], call: Call, *values: Any) -> Any:
        dims = in_dims[2:]
        varying = [name for name, dim in zip(call.names, dims, strict=True) if dim is not None]
        if not batching.can_batch(call, varying):
            return torch.vmap(lambda *each: formulas.evaluate(backend, call, each), dims)(*values), 0
        batches = list(map(functools.partial(batch_first, info.batch_size), values, dims))
        return batching.batched(backend, call, batches, varying), 0


def batch_first(size: int, value: Any, dim: int | None) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.expand(size, *value.shape) if dim is None else value.movedim(dim, 0)
