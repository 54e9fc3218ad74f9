"""The softmax of each row in plain array functions, on which every op's portable formula builds.

Automatic differentiation runs through these, so an infinity is swapped for 0 before anything is multiplied by it.
"""

import math
from typing import NamedTuple

from softmaxx.backends.formulas import Rows
from softmaxx.core.op import Role
from softmaxx.core.types import Array, Operand

LOGIT_OPERANDS = {"bias": Role.BROADCAST, "where": Role.BROADCAST, "temperature": Role.PER_ROW}


class Distribution(NamedTuple):
    p: Array
    log_p: Array  # finite where `is_impossible`
    is_impossible: Array
    logsumexp: Array


def read_logits(rows: Rows, x: Array, bias: Operand | None = None, where: Array | None = None) -> Array:
    logits = x if bias is None else x + bias
    return logits if where is None else rows.xp.where(where, logits, -math.inf)


def distribution(rows: Rows, logits: Array, temperature: Operand = 1.0) -> Distribution:
    xp, row_top = rows.xp, rows.max(logits)
    is_top = (logits == rows.broadcast(row_top)) & (logits > -math.inf)
    ties = rows.sum(xp.where(is_top, xp.ones_like(logits), 0.0))
    has_no_limit = (row_top == math.inf) & (ties > 1)
    nan_or_one = rows.broadcast(xp.where(has_no_limit, math.nan, xp.ones_like(ties)))  # such a row is as one with NaN
    logits, top = logits * nan_or_one, rows.broadcast(row_top) * nan_or_one

    is_impossible = ((logits == -math.inf) | ((top == math.inf) & ~is_top)) & (top == top)
    distances = xp.where(is_impossible | xp.isinf(top), 0.0, logits - xp.where(xp.isinf(top), 0.0, top))
    is_impossible = is_impossible | (distances / temperature == -math.inf)
    distances = xp.where(is_impossible, 0.0, distances) / temperature
    exps = xp.where(is_impossible, 0.0, xp.exp(distances))

    # Leaving one top's 1 out of the sum keeps a dominant class's small log.
    rest = rows.sum(xp.where(is_top, xp.expm1(distances), exps)) + xp.where(ties > 1, ties - 1, 0.0)
    log_sum, is_empty = xp.log1p(rest), row_top == -math.inf
    logsumexp = xp.where(is_empty, -math.inf, xp.where(is_empty, 0.0, row_top) / temperature + log_sum)
    p = xp.where(is_impossible, 0.0, exps / rows.broadcast(1 + rest))
    return Distribution(
        p, distances - rows.broadcast(log_sum), is_impossible, xp.where(has_no_limit, math.inf, logsumexp)
    )


def ranking(rows: Rows, logits: Array) -> Array:
    """Indices along the last axis, from the best entry down. Among equals the lowest comes first."""
    return rows.xp.argsort(-logits, axis=-1, stable=True)


def times(rows: Rows, weight: Array, amount: Array) -> Array:
    """A product in which a weight of 0 wins over an infinity or NaN."""
    xp = rows.xp
    return weight * xp.where((weight == 0) & ~xp.isfinite(amount), 0.0, amount)
