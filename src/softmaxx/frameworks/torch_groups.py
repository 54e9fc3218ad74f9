"""Runs an Op on ragged groups along axis 0 of a tensor."""

import math
from typing import Any

import torch
from torch import Tensor

from softmaxx.frameworks import Op, numpy_groups, shapes
from softmaxx.frameworks.formulas import Rows
from softmaxx.frameworks.numpy_groups import NEGATIVE_ID
from softmaxx.frameworks.torch_assertions import asserted, can_assert
from softmaxx.frameworks.torch_calls import dtype_name, is_watched, outline
from softmaxx.frameworks.torch_memory import as_numpy, copy_to_tensor


class Groups(Rows):
    def __init__(self, ids: Tensor, count: int) -> None:
        super().__init__(torch, (0,))
        self.ids, self.count = ids, count

    def sum(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.count, *values.shape[1:]).index_add(0, self.ids, values)

    def max(self, values: Tensor) -> Tensor:
        index = self.ids.reshape(-1, *[1] * (values.ndim - 1)).expand(values.shape)
        return values.new_full((self.count, *values.shape[1:]), -math.inf).scatter_reduce(0, index, values, "amax")

    def spread(self, per_row: Tensor) -> Tensor:
        return per_row.index_select(0, self.ids)


def _groups(op: Op, ids: Tensor, are_dense: bool = False) -> Groups:
    ids = ids.long()
    if can_assert(ids):
        ids = torch.where(asserted(ids >= 0, ids, NEGATIVE_ID), ids, 0)
    if are_dense or op.results[0].extent == "rows":
        count: Any = ids.max().item() + 1 if len(ids) else 0
        if len(ids) and not ids.is_cpu and not torch.compiler.is_compiling():  # we have just waited for the device
            asserted(ids >= 0, ids, NEGATIVE_ID)
        torch._check(count >= 0)
        return Groups(ids, count)
    # Any numbering will do, so take one whose size is known without looking at the ids.
    return Groups(torch.searchsorted(ids.sort().values, ids.contiguous()), len(ids))


def _in_work_type(op: Op, groups: Groups, x: Tensor, others: dict[str, Tensor]) -> Tensor:
    geometry = shapes.measure(op, [outline("x", x)], 0, None, dtype_name(torch.get_default_dtype()))
    work = getattr(torch, geometry.work_dtype)
    (result,) = op.formula(groups, x.to(work), **{name: value.to(work) for name, value in others.items()})
    return result.to(getattr(torch, geometry.dtype))


def by_formula(op: Op, x: Tensor, ids: Tensor) -> Tensor:
    shapes.check_real("x", dtype_name(x.dtype))
    numpy_groups.check_ids(outline("segment_ids", ids), tuple(x.shape))
    return _in_work_type(op, _groups(op, ids), x, {})


class OnCpu(torch.autograd.Function):
    """The kernel gives the result, and the formula of the op's derivative the gradient."""

    @staticmethod
    def forward(ctx: Any, op: Op, x: Tensor, ids: Tensor) -> Tensor:
        result = copy_to_tensor(numpy_groups.apply_to_groups(op, as_numpy(x), as_numpy(ids)))
        result = result if x.is_floating_point() else result.to(torch.get_default_dtype())
        ctx.op = op
        ctx.save_for_backward(result if op.saves else x, ids)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, None]:
        op, (kept, ids) = ctx.op, ctx.saved_tensors
        groups = _groups(op, ids, are_dense=as_numpy(ids).max(initial=0) < len(ids))

        def run(derivative: Op, x: Tensor, others: dict[str, Tensor]) -> Tensor:
            if others.keys() == {"grad_scale"} and not torch.is_grad_enabled() and not is_watched():
                return OnCpu.apply(derivative, x, ids) * groups.spread(others["grad_scale"])
            return _in_work_type(derivative, groups, x, others)

        return None, op.derivatives["x"](run, {"out" if op.saves else "x": kept}, upstream), None
