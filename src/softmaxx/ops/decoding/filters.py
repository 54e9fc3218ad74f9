"""The formula and the checks of temperature, top-k, top-p and min-p, which filtering and drawing share."""

import math
from collections.abc import Sequence

import numpy as np

from softmaxx.backends.dispatch import labels_of
from softmaxx.backends.formulas import Rows
from softmaxx.core.kernels import TOP_P_SLACK
from softmaxx.core.op import Role
from softmaxx.core.types import Array, Operand, Operands
from softmaxx.ops import checks
from softmaxx.ops.softmax.formula import distribution, ranking, read_logits

_RANGES: dict[str, tuple[int, checks.Predicate, str]] = {  # the value that means off, a test, and what to ask for
    "temperature": (1, lambda value: (value >= 0) & (value < math.inf), "it must be finite and 0 or more"),
    "top_k": (0, lambda value: (value >= -1) & (value % 1 == 0), "pass a whole number, or 0 to keep all"),
    "top_p": (1, lambda value: (value >= 0) & (value <= 1), "pass a number from 0 to 1"),
    "min_p": (0, lambda value: (value >= 0) & (value <= 1), "pass a number from 0 to 1"),
    "min_keep": (1, lambda value: (value >= 1) & (value % 1 == 0), "pass a whole number, 1 or more"),
}
OPERANDS = dict.fromkeys(_RANGES, Role.PER_ROW) | {"where": Role.BROADCAST}


def operands_of(logits: Array, where: object, settings: Sequence[object]) -> Operands:
    """Those that are not off. `settings` are in the order in which they apply."""
    operands = {} if where is None else {"where": where}
    for (name, (off, allows, advice)), value in zip(_RANGES.items(), settings, strict=True):
        if value is not None and (type(value) not in (int, float) or value != off):
            operands[name] = checks.in_range(name, value, logits, allows, advice)
    return operands


def filtered(
    rows: Rows,
    x: Array,
    where: Array | None = None,
    temperature: Operand = 1.0,
    top_k: Operand = 0.0,
    top_p: Operand | None = None,
    min_p: Operand | None = None,
    min_keep: Operand = 1.0,
) -> tuple[Array, Array, Array]:
    """The logits, with -inf where dropped and NaN in a faulty row; the temperature to apply; and which are faulty."""
    xp, backend, logits = rows.xp, rows.backend, read_logits(rows, x, where=where)
    top, ones = rows.max(logits), rows.ones(logits)
    count = xp.where(ones * top_k < 1, 0.0, xp.maximum(ones * top_k, ones * min_keep)) + 0 * min_keep  # NaN stays
    is_greedy = ones * temperature == 0
    count, divisor = xp.where(is_greedy, 1.0, count), xp.where(is_greedy, 1.0, ones * temperature)
    order = ranking(rows, logits)
    ranks = xp.argsort(order, axis=-1)
    logits = xp.where((count == 0) | (ranks < count), logits, -math.inf)
    p = distribution(rows, logits, divisor).p
    is_faulty = ~(rows.sum(p) > 0) | (top != top) | (count != count)
    if top_p is not None:
        reached = xp.cumsum(backend.cast(backend.take_along_rows(p, order), "float64"), -1)
        count = 1 + rows.sum(reached < top_p * reached[..., -1:] * TOP_P_SLACK)
        is_kept = (ranks < count) | (ranks < min_keep) | (top_p == 1)
        logits, is_faulty = xp.where(is_kept, logits, -math.inf), is_faulty | (top_p != top_p)
    if min_p is not None:
        floor = backend.cast(top, "float64") + divisor * xp.log(backend.cast(ones, "float64") * min_p)
        is_dropped = (logits < floor) & (ranks >= min_keep)
        logits, is_faulty = xp.where(is_dropped, -math.inf, logits), is_faulty | (min_p != min_p)
    return xp.where(is_faulty, math.nan, logits), divisor, is_faulty


def fault(logits: Array, where: object, is_faulty: np.ndarray) -> ValueError:
    """The error for the first faulty row."""
    index, values = tuple(map(int, np.argwhere(np.asarray(is_faulty))[0])), checks.host_array("logits", logits)
    if (labelled := labels_of("logits", logits)) is not None:
        where = labelled.align("where", where, range(values.ndim))
    keeps = np.broadcast_to(True if where is None else checks.host_array("where", where), values.shape)
    row = np.ma.compressed(values[index][keeps[index]]).astype(np.float64)
    cause = "holds NaN" if np.isnan(row).any() else "holds +inf more than once" if np.isposinf(row).any() else None
    place = f"row {index[0] if len(index) == 1 else index} of logits" if index else "logits"
    return ValueError(f"{place} {cause or 'is all -inf or dropped'}, so there is nothing to draw from")
