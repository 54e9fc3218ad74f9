"""The formula and the checks of temperature, top-k, top-p and min-p, which filtering and drawing share."""

import math
from typing import Any

import numpy as np

from softmaxx.backends.dispatch import labels_of
from softmaxx.backends.formulas import Rows
from softmaxx.core.kernels import TOP_P_SLACK
from softmaxx.core.op import Role
from softmaxx.core.types import Array, Operand, Operands
from softmaxx.ops import checks
from softmaxx.ops.decoding import penalties
from softmaxx.ops.softmax.formula import distribution, ranking, read_logits

_RANGES: dict[str, tuple[int, checks.Predicate, str]] = {  # the value that means off, a test, and what to ask for
    "temperature": (1, lambda value: (value >= 0) & (value < math.inf), "it must be finite and 0 or more"),
    "top_k": (0, lambda value: (value >= -1) & (value % 1 == 0), "pass a whole number, or 0 to keep all"),
    "top_p": (1, lambda value: (value >= 0) & (value <= 1), "pass a number from 0 to 1"),
    "min_p": (0, lambda value: (value >= 0) & (value <= 1), "pass a number from 0 to 1"),
    "min_keep": (1, lambda value: (value >= 1) & (value % 1 == 0), "pass a whole number, 1 or more"),
}
OPERANDS = dict.fromkeys(_RANGES, Role.PER_ROW) | dict.fromkeys(("where", "bias"), Role.BROADCAST) | penalties.OPERANDS


def operands_of(
    logits: Array, temperature: object, top_k: object, top_p: object, min_p: object, min_keep: object = 1
) -> Operands:
    """Those that are not off."""
    return checks.settings(logits, _RANGES, (temperature, top_k, top_p, min_p, min_keep))


def filtered(
    rows: Rows,
    x: Array,
    where: Array | None = None,
    bias: Operand | None = None,
    temperature: Operand = 1.0,
    top_k: Operand = 0.0,
    top_p: Operand | None = None,
    min_p: Operand | None = None,
    min_keep: Operand = 1.0,
    **others: Any,
) -> tuple[Array, Array, Array]:
    """The logits, with -inf where dropped and NaN in a faulty row; the temperature to apply; and which are faulty."""
    xp, backend, logits = rows.xp, rows.backend, penalties.penalised(rows, read_logits(rows, x, bias, where), **others)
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


def fault(logits: Array, operands: Operands, is_faulty: np.ndarray) -> ValueError:
    """The error for the first faulty row."""
    index, values = tuple(map(int, np.argwhere(np.asarray(is_faulty))[0])), checks.host_array("logits", logits)
    labelled, classes = labels_of("logits", logits), values.shape[-1]

    def row_of(name: str, default: object) -> np.ndarray:
        given = operands.get(name, default)
        array = checks.host_array(name, labelled.align(name, given, range(values.ndim)) if labelled else given)
        return np.broadcast_to(
            array, (*values.shape[:-1], *(array.shape[-1:] if name in penalties.OPERANDS else [classes]))
        )[index]

    ids, words = row_of("history", [0]), row_of("bitmask", [-1] * (classes // 32 + 1)).astype("<i4")
    if (ids >= classes).any():
        return ValueError(penalties.BAD_ID.format(value=ids.max(), index=(*index, int(ids.argmax()))))
    keeps = row_of("where", True) & np.unpackbits(words.view(np.uint8), count=classes, bitorder="little").astype(bool)
    with np.errstate(invalid="ignore"):
        row = np.ma.compressed((values[index].astype(np.float64) + row_of("bias", 0.0))[keeps])
    place = f"row {index[0] if len(index) == 1 else index} of logits" if index else "logits"
    if np.isnan(row).any() or np.isposinf(row).sum() > 1:
        cause = "holds NaN" if np.isnan(row).any() else "holds +inf more than once"
    elif operands.get("draws", 1) > 1 and (row > -math.inf).any():
        return ValueError(f"{place} has fewer than num_samples entries left to draw; lower that, or use replace=True")
    elif "history" in operands and (row > -math.inf).any():
        cause = "overflows under its penalties"
    else:
        cause = "is all -inf or dropped"
    return ValueError(f"{place} {cause}, so there is nothing to draw from")
