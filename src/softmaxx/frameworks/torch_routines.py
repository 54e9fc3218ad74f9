"""Runs a Routine on tensors, and does what else whole matrices need."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch._C._autograd import _top_saved_tensors_default_hooks as _saving_hooks
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from softmaxx.core import splitmix
from softmaxx.cpu.runtime import threads
from softmaxx.cpu.sparse import SparseRows
from softmaxx.frameworks import Routine, numpy_routines, shapes, torch_cpu
from softmaxx.frameworks.torch_autograd import pull_back_eagerly
from softmaxx.frameworks.torch_calls import as_uniforms, dtype_name, is_exporting, is_watched, random_bits, to_device
from softmaxx.frameworks.torch_memory import address_of, as_numpy, copy_to_tensor, is_plain, with_huge_pages

linear = functional.linear
_constants: dict[tuple[int, torch.device], Tensor] = {}


def default_float() -> str:
    return dtype_name(torch.get_default_dtype())


def factors(*tensors: Any) -> tuple[list[Any], str]:
    """The tensors in the type that matrix products of them run in, and the name of the result's: the first one's."""
    result = tensors[0].dtype if tensors[0].is_floating_point() else torch.get_default_dtype()
    types = {result, *(each.dtype for each in tensors if each is not None and each.is_floating_point())}
    work = result if len(types) == 1 else getattr(torch, shapes.work_type(*map(dtype_name, types)))
    device = tensors[0].device.type if torch._C._is_any_autocast_enabled() else "meta"
    if work != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        work = result = torch.get_autocast_dtype(device)
    return [each if each is None or each.dtype is work else each.to(work) for each in tensors], dtype_name(result)


@dataclasses.dataclass(frozen=True)
class TensorTools:
    """See formulas.Tools."""

    device: torch.device
    sparse: bool
    has_hooks: bool  # a subclass's, which are off in a backward pass, so that a tile would not recompute alike
    xp = torch

    def constant(self, table: np.ndarray) -> Tensor:
        if is_watched() or self.device.type == "cpu":
            return to_device(torch.as_tensor(table, device="cpu"), self.device)
        key = id(table), self.device
        if key not in _constants:
            with torch.inference_mode(False):
                _constants[key] = to_device(torch.as_tensor(table, device="cpu"), self.device)
            weakref.finalize(table, _constants.pop, key)
        return _constants[key]

    def take_rows(self, matrix: Tensor, ids: Tensor) -> Tensor:
        if matrix.ndim == 2:
            return functional.embedding(ids, matrix, sparse=self.sparse)
        return matrix.gather(0, ids.reshape(-1), sparse_grad=self.sparse).reshape(ids.shape)

    def positions(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def uniforms(self, seed: Tensor, places: Tensor, stride: int = 1, offsets: Tensor | int = 0) -> Tensor:
        return as_uniforms(random_bits(seed, places * stride + offsets))

    def integers(self, seed: Tensor, places: Tensor, count: int) -> Tensor:
        return splitmix.below(count, random_bits(seed, places))

    def by_tiles(self, function: Callable[[slice], Tensor], rows: int, tile_rows: int) -> Tensor:
        tiles = [slice(i * tile_rows, (i + 1) * tile_rows) for i in range(max(1, -(-rows // tile_rows)))]
        is_transformed = self.has_hooks or _are_functorch_transforms_active() or forward_ad._current_level >= 0
        if len(tiles) == 1 or is_transformed or is_exporting() or not torch.is_grad_enabled():
            return torch.cat([function(tile) for tile in tiles])
        return torch.cat([checkpoint(function, tile, use_reentrant=False) for tile in tiles])


def crew() -> threads.ThreadConfig:
    return torch_cpu.crew(torch.get_num_threads(), threads.chosen_count)


def perform(routine: Routine, inputs: Sequence[Any], sparse: bool = False, **settings: Any) -> Tensor:
    """The routine's result. `sparse` says how autograd should hand over a SparseRows."""
    if sparse and is_dynamo_compiling():  # as for torch.nn.Embedding, a graph cannot hold a sparse gradient
        return _perform_eagerly(routine, inputs, sparse, **settings)
    fits = is_plain if routine.is_for_numpy else address_of
    if is_watched() or not all(fits(each) for each in inputs if isinstance(each, Tensor)):
        return _by_formula(routine, sparse, settings, *inputs)
    needs = [torch.is_grad_enabled() and isinstance(each, Tensor) and each.requires_grad for each in inputs]
    if not routine.differentiable:  # its result is integers
        return _forward(routine, needs, settings, inputs)[0]
    if any(needs[routine.differentiable :]):
        return _by_formula(routine, sparse, settings, *inputs)
    if any(needs):
        return _record((routine, needs, sparse, settings), *inputs)
    return _forward(routine, needs, settings, inputs)[0]


_perform_eagerly = torch.compiler.disable(perform)


def _by_formula(routine: Routine, sparse: bool, settings: Any, *inputs: Any) -> Tensor:
    tools = TensorTools(inputs[0].device, sparse, torch.overrides.has_torch_function(inputs))
    return routine.formula(tools, *inputs, **settings)


def _on_host(inputs: Sequence[Any]) -> list[Any]:
    return [as_numpy(each) if isinstance(each, Tensor) else each for each in inputs]


def _forward(routine: Routine, needs: Sequence[bool], settings: Any, inputs: Sequence[Any]) -> tuple[Tensor, Any]:
    """The result, and a function of its gradient and the inputs."""
    if not routine.is_for_numpy:
        result, pull_back = routine.forward(crew(), needs, *inputs, **settings)
        return result, lambda upstream, inputs: pull_back(upstream)
    result, pull_back = routine.forward(crew(), needs, *_on_host(inputs), **settings)
    count = routine.differentiable
    return copy_to_tensor(np.asarray(result)), lambda upstream, inputs: pull_back(
        *_on_host([upstream, *inputs[:count]])
    )


def _as_gradient(gradient: Any, sparse: bool) -> Tensor | None:
    if not isinstance(gradient, SparseRows):
        return copy_to_tensor(gradient) if isinstance(gradient, np.ndarray) else gradient
    if sparse:
        rows, values = map(copy_to_tensor, gradient)
        return torch.sparse_coo_tensor(rows[None], values, gradient.shape, is_coalesced=True, check_invariants=False)
    dense = with_huge_pages(
        torch.empty(gradient.shape, dtype=getattr(torch, gradient.dtype.name), device="cpu")
    ).zero_()
    gradient.add_to(as_numpy(dense), 1.0, crew())
    return dense


def _outlines(inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
    return [(each.shape, each.dtype, each.device) for each in inputs if isinstance(each, Tensor)]


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Any, *inputs: Any) -> Tensor:
        """A pull-back holds temporaries, so it is dropped after one use, and not kept where hooks manage memory."""
        ctx.routine, ctx.needs, ctx.sparse, ctx.settings = job
        keeps = not _saving_hooks(True)
        result, pull_back = _forward(ctx.routine, [need and keeps for need in ctx.needs], ctx.settings, inputs)
        ctx.pull_back, ctx.outlines = pull_back if keeps else None, _outlines(inputs)
        ctx.others = [None if isinstance(each, Tensor) else each for each in inputs]
        ctx.save_for_backward(*[each if isinstance(each, Tensor) else None for each in inputs])
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [other if each is None else each for each, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        if _outlines(inputs) != ctx.outlines:  # assigning to `.data` does not bump a tensor's version
            raise RuntimeError("an input has changed its shape, type or device since the forward pass")
        if any(isinstance(each, Tensor) and each.numel() and not each.untyped_storage().nbytes() for each in inputs):
            raise RuntimeError("an input's memory has been freed since the forward pass")

        def formula(*varied: Tensor) -> list[Tensor]:
            remaining = iter(varied)
            return [
                _by_formula(
                    ctx.routine,
                    ctx.sparse,
                    ctx.settings,
                    *[next(remaining) if need else each for each, need in zip(inputs, ctx.needs, strict=True)],
                )
            ]

        pull_back, ctx.pull_back = ctx.pull_back, None
        if torch.is_grad_enabled() or is_watched() or not address_of(upstream):
            found = iter(pull_back_eagerly(formula, list(itertools.compress(inputs, ctx.needs)), [upstream]))
        else:
            pull_back = pull_back or _forward(ctx.routine, ctx.needs, ctx.settings, inputs)[1]
            found = (
                _as_gradient(each, ctx.sparse) for each in itertools.compress(pull_back(upstream, inputs), ctx.needs)
            )
        return None, *[next(found) if need else None for need in ctx.needs]


_record = super(torch.autograd.Function, _Recorded).apply  # Function.apply first looks for transforms, slowly


def add_rows(matrix: Tensor, gradient: Any, factor: float) -> None:
    """matrix += factor * gradient, for a tensor, a SparseRows or a pair of rows and their values."""
    if not matrix.is_floating_point():
        raise TypeError(f"matrix has dtype {dtype_name(matrix.dtype)}; pass floats")
    if isinstance(gradient, Tensor):
        if gradient.shape != matrix.shape:
            raise ValueError(f"gradient has shape {tuple(gradient.shape)}; it needs matrix's, {tuple(matrix.shape)}")
        if not (gradient.is_sparse and gradient.sparse_dim() == 1 and matrix.ndim < 3 and is_plain(matrix)):
            matrix.detach().add_(gradient, alpha=factor)
            return
        gradient = gradient._indices()[0], gradient._values()
    if not is_plain(matrix):
        rows, values = (to_device(torch.as_tensor(each), matrix.device).detach() for each in gradient)
        matrix.detach().index_add_(0, rows.reshape(-1), values.reshape(-1, *matrix.shape[1:]).to(matrix), alpha=factor)
        return
    if isinstance(gradient, tuple):
        gradient = tuple(as_numpy(each) if isinstance(each, Tensor) and is_plain(each) else each for each in gradient)
    numpy_routines.add_rows(as_numpy(matrix), gradient, factor, crew())
    torch.autograd.graph.increment_version(matrix)
