"""The plan cache. A plan is a kernel bound to a layout, so a later call with that layout costs next to nothing."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from softmaxx.core import layouts
from softmaxx.core.iteration import ArrayLayout
from softmaxx.core.kernels import MatrixKernel
from softmaxx.core.op import Call
from softmaxx.cpu.runtime.threads import ThreadConfig
from softmaxx.cpu.tiling import matrices, rows

Entry = TypeVar("Entry")

MOST_PLANS = 4096
PLANS: dict[Hashable, Any] = {}  # each backend has its own form of key and entry, as its hot path needs


class Plan(NamedTuple):
    launch: Callable[..., None] | None  # takes the operands and then the results; None if there is nothing to compute
    results: list[ArrayLayout]


def remember(key: Hashable, entry: Entry) -> Entry:
    if len(PLANS) >= MOST_PLANS:
        PLANS.clear()
    PLANS[key] = entry
    return entry


def plan_for_cpu(call: Call, arrays: Sequence[ArrayLayout], default_float: str, threads: ThreadConfig) -> Plan | None:
    """None as for layouts.place."""
    kernel, placement = call.op.kernel, layouts.place(call, arrays, default_float)
    if placement is None or placement.is_empty:
        return placement and Plan(None, placement.results)
    if isinstance(kernel, MatrixKernel):
        inputs = [each for each in arrays if each.name != "out"]
        return Plan(matrices.bind(kernel, [*inputs, *placement.results], threads), placement.results)
    assert kernel is not None and placement.rows is not None
    return Plan(rows.bind(kernel, *placement.rows, threads), placement.results)


def with_own_scratch(call: Call, plan: Plan) -> Plan:
    """A plan that finds memory for a scratch result itself."""
    if not call.op.results[-1].is_scratch:
        return plan
    launch, (*results, scratch) = plan
    return Plan(launch and functools.partial(_with_scratch, launch, math.prod(scratch.shape), scratch.dtype), results)


def _with_scratch(launch: Callable[..., None], size: int, dtype: np.dtype, *operands: object) -> None:
    launch(*operands, np.empty(size, dtype))
