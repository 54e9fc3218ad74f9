"""vmap for any op: a batch of calls on rows is one call on more rows."""

from collections.abc import Sequence
from typing import Any

from softmaxx.backends.base import Backend
from softmaxx.backends.formulas import specs_of
from softmaxx.core import shapes
from softmaxx.core.op import Call, Role
from softmaxx.core.types import Operand, Shape


def can_batch(call: Call, varying: Sequence[str]) -> bool:
    """If not, the framework maps the formula. `varying` names the operands that differ within the batch."""
    op, roles = call.op, [call.op.role(name) for name in call.names]
    if op.mixes_rows or op.is_on_matrices or Role.SEED in roles or Role.BOUNDS in roles:
        return False
    return Role.PER_CLASS not in map(op.role, varying)


def batched(backend: Backend[Any], call: Call, batches: Sequence[Operand]) -> tuple[Call, list[Operand]]:
    """That one call and its values, given arrays that each have the batch as a first axis."""
    specs = [each._replace(shape=each.shape[1:]) for each in specs_of(backend, call, batches)]
    geometry = shapes.infer(call, specs, backend.default_float())

    def arranged(name: str, batch: Operand, aligned: Shape) -> Operand:
        if isinstance(batch, float | int) or call.op.role(name) is Role.LABELS:
            return batch
        return batch[0].reshape(-1) if call.op.role(name) is Role.PER_CLASS else batch.reshape(batch.shape[0], *aligned)

    values = map(arranged, call.names, batches, shapes.align(call.op, specs, geometry))
    return call._replace(axis=tuple(axis + 1 for axis in geometry.axes)), list(values)
