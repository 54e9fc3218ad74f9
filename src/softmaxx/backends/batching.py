"""vmap for any op: a batch of calls is one call on more rows, or with one more leading axis."""

from collections.abc import Sequence
from typing import Any

from softmaxx.backends.base import Backend
from softmaxx.backends.formulas import specs_of
from softmaxx.core import shapes
from softmaxx.core.op import Call, Role
from softmaxx.core.types import Array, Operand, Operands, Shape


def can_batch(call: Call, varying: Sequence[str]) -> bool:
    """If not, the framework maps the formula. `varying` names the operands that differ within the batch."""
    op, roles = call.op, [call.op.role(name) for name in call.names]
    if op.is_on_matrices:
        return op.has_leading_axes and "..." not in map(op.role, varying)
    if op.mixes_rows or Role.SEED in roles or Role.BOUNDS in roles:
        return False
    return Role.PER_CLASS not in map(op.role, varying)


def batched(backend: Backend[Any], call: Call, batches: Sequence[Operand], varying: Sequence[str]) -> tuple[Array, ...]:
    """The results of that one call, given arrays that each have the batch as a first axis."""
    op, specs = call.op, [each._replace(shape=each.shape[1:]) for each in specs_of(backend, call, batches)]
    geometry = shapes.infer(call, specs, backend.default_float())

    def on_rows(name: str, batch: Array, aligned: Shape) -> Array:
        if op.role(name) is Role.LABELS:
            return batch
        return batch[0].reshape(-1) if op.role(name) is Role.PER_CLASS else batch.reshape(batch.shape[0], *aligned)

    def on_matrices(name: str, batch: Array, shape: Shape) -> Array:
        if name not in ("x", *varying, *(result.shape for result in op.results)):
            return batch[0]
        rank = len(geometry.sizes["*"]) + sum(map(str.isalpha, str(op.role(name)).split()))
        return batch.reshape(batch.shape[0], *(1,) * (rank - len(shape)), *shape)

    arrange, axes = (on_matrices, ()) if op.is_on_matrices else (on_rows, tuple(i + 1 for i in geometry.axes))
    operands: Operands = {
        name: batch if isinstance(batch, float | int) else arrange(name, batch, aligned)
        for name, batch, aligned in zip(call.names, batches, shapes.align(op, specs, geometry), strict=True)
    }
    found = backend.apply(op, operands.pop("x"), operands, axes, call.dtype, None, call.keepdims, call.options)
    return tuple(
        backend.reshape(each, (each.shape[0], *geometry.shape_of(result, call.keepdims)))
        for each, result in zip(found if isinstance(found, tuple) else (found,), op.returned, strict=True)
    )
