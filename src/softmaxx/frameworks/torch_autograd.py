"""Gradients and vmap for any Op on tensors. Each function gets `evaluate(call, *values)`, which runs a call."""

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _top_saved_tensors_default_hooks as _saving_hooks

from softmaxx.frameworks import Op, torch_cpu
from softmaxx.frameworks.calls import Derivation
from softmaxx.frameworks.torch_calls import Call, is_watched
from softmaxx.frameworks.torch_memory import is_plain

Evaluate = Callable[..., tuple[Tensor, ...]]


def has_derivatives(call: Call, needs: Sequence[bool]) -> bool:
    """Whether kernels can give every gradient that is needed."""
    return all(name in call.op.derivatives for name in itertools.compress(call.names, needs))


@functools.lru_cache(maxsize=256)
def _keeper(call: Call, needs: tuple[bool, ...]) -> tuple[bool, tuple[str, ...], tuple[int, ...]]:
    """Whether kernels will do; the names of what to save; and their places among the inputs and the results."""
    op, uses_kernels = call.op, has_derivatives(call, needs)
    names = (*call.names, *(each.name for each in op.returned))
    indices = [each.name for each in op.returned if each.is_index]
    kept = call.read_by_derivatives(itertools.compress(call.names, needs)) if uses_kernels else (*call.names, *indices)
    return uses_kernels, kept, tuple(map(names.index, kept))


def save(ctx: Any, call: Call, values: Sequence[Any], results: Sequence[Tensor], needs: tuple[bool, ...]) -> None:
    uses_kernels, names, places = _keeper(call, needs)
    kept = list(map((*values, *results).__getitem__, places))
    floats = [value if type(value) is float else None for value in kept]
    ctx.notes = call, needs, uses_kernels, names, floats
    ctx.save_for_backward(*[None if type(value) is float else value for value in kept])


def pull_back_eagerly(function: Callable[..., Any], inputs: list[Tensor], upstream: Sequence[Tensor]) -> Sequence[Any]:
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [each.view_as(each) for each in inputs]  # or one input could get the gradient of another
        pairs = [pair for pair in zip(function(*aliases), upstream, strict=True) if pair[0].requires_grad]
    results, weights = zip(*pairs, strict=True)
    return torch.autograd.grad(results, aliases, weights, create_graph=creates_graph, allow_unused=True)


def _pull_back_transformed(function: Callable[..., Any], inputs: list[Tensor], upstream: Sequence[Tensor]) -> Any:
    return torch.func.vjp(function, *inputs)[1](tuple(upstream))


def gradients(
    ctx: Any, evaluate: Evaluate, upstream: Sequence[Tensor], pull_back: Any = pull_back_eagerly
) -> list[Any]:
    """Autograd itself sums each over the axes along which its input was broadcast, and converts its type."""
    call, needs, uses_kernels, names, floats = ctx.notes
    kept = zip(names, ctx.saved_tensors, floats, strict=True)
    saved = {name: number if tensor is None else tensor for name, tensor, number in kept}
    wanted = list(itertools.compress(call.names, needs))
    if uses_kernels:
        found = map(Derivation(evaluate, call, saved, upstream).gradient_of, wanted)
        return [next(found) if each else None for each in needs]
    is_float = [not result.is_index for result in call.op.returned]

    def formula(*varied: Tensor) -> tuple[Tensor, ...]:
        known = saved | dict(zip(wanted, varied, strict=True))
        results = call.by_formula(*[known.pop(name) for name in call.names], **known)
        return tuple(itertools.compress(results, is_float))

    pulled = iter(pull_back(formula, [saved[name] for name in wanted], list(itertools.compress(upstream, is_float))))
    return [next(pulled) if each else None for each in needs]


def _nothing() -> None:
    """A weak reference that is already dead."""


class Forecast:
    """The gradient that a total will get from upstream: 1, say, or a loss scale, or 1 / accumulation steps.

    While it stays the same, the forward pass makes x's gradient too, which saves a pass over x. The bits are the
    same either way. Only one such gradient waits at a time, or a sum of many losses would hold twice the memory.
    """

    def __init__(self) -> None:
        self.upstream, self.is_steady = 1.0, True
        self.waiting: Callable[[], Any] = _nothing  # a weak reference to the gradient that was made last

    def observe(self, upstream: float) -> None:
        self.upstream, self.is_steady = upstream, upstream == self.upstream


_forecasts: dict[Op, Forecast] = collections.defaultdict(Forecast)


class WithKernels(torch.autograd.Function):
    """For a call that the `scan` of torch_cpu or torch_gpu accepted."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Evaluate, Call, Any, Any], *values: Any) -> tuple[Tensor, ...]:
        ctx.evaluate, call, kernels, scanned = job
        needs = ctx.needs_input_grad[1:]
        # Checking a forecast would wait for a GPU. Hooks, as in checkpointing, mean that memory is short.
        can_forecast = call.op.with_gradient and kernels is torch_cpu and not any(needs[1:]) and not _saving_hooks(True)
        ctx.forecast = _forecasts[call.op] if can_forecast else None
        if can_forecast and ctx.forecast.is_steady and ctx.forecast.waiting() is None:
            ctx.expected = ctx.forecast.upstream
            ctx.ready, total = torch_cpu.launch_with_gradient(ctx.expected, *scanned)
            ctx.forecast.waiting = weakref.ref(ctx.ready)
            results: tuple[Tensor, ...] = (total,)
        else:
            ctx.ready, results = None, kernels.launch(*scanned)
        save(ctx, call, values, results, needs)
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.forecast and not (torch.is_grad_enabled() or is_watched()) and is_plain(upstream[0]):
            ctx.forecast.observe(scale := upstream[0].item())
            if ctx.ready is not None and scale == ctx.expected:
                ready, ctx.ready, ctx.forecast.waiting = ctx.ready, None, _nothing
                _ = ctx.saved_tensors  # raises, as autograd always does, if an input has changed or been freed
                return None, ready, *[None] * (len(ctx.needs_input_grad) - 2)
        ctx.ready = None
        return None, *gradients(ctx, ctx.evaluate, upstream)


record = super(torch.autograd.Function, WithKernels).apply  # Function.apply first looks for transforms, slowly


class Transformable(torch.autograd.Function):
    """The form that torch.func needs."""

    @staticmethod
    def forward(evaluate: Evaluate, call: Call, *values: Any) -> tuple[Tensor, ...]:
        return evaluate(call, *values)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *gradients(ctx, ctx.evaluate, upstream, _pull_back_transformed)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.evaluate = inputs[0]
        save(ctx, inputs[1], inputs[2:], output, ctx.needs_input_grad[2:])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], evaluate: Evaluate, call: Call, *values: Any) -> Any:
        """The batch becomes a new first axis of rows."""
        dims = in_dims[2:]
        if not call.can_batch([name for name, dim in zip(call.names, dims, strict=True) if dim is not None]):
            return torch.vmap(call.by_formula, dims)(*values), 0
        whole, batches = call.batched(list(map(functools.partial(_batch_first, info.batch_size), values, dims)))
        return evaluate(whole, *batches), 0


def _batch_first(size: int, value: Any, dim: int | None) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.expand(size, *value.shape) if dim is None else value.movedim(dim, 0)
