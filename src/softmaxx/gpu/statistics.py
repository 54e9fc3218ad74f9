"""A row's largest logit and the sum of its exponentials, which every function of the softmax family starts from.

A summary starts with the top, how many entries equal it, and the sum of the others' exponentials. Keeping the top's own
1 out of that sum preserves a dominant class's small log.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from softmaxx.gpu import vmath
from softmaxx.gpu.tiles import Block, Group, Tile, load, per_row, row_sums
from softmaxx.gpu.vmath import INF, UNIT, InverseTemperature


class Distribution(NamedTuple):
    top: Block
    rest: Block  # the sum of the exponentials besides one top's 1
    total: Block  # NaN for a row that has no softmax
    log_sum: Block


@triton.jit
def read_logits(tile: Tile, columns: Block) -> Block:
    """x + bias, rounded once, and -inf where an entry is dropped or does not exist."""
    if tile.operands.x[0].dtype.element_ty.is_floating():
        logits = load(tile, tile.operands.x, columns, -INF).to(tile.setup.dtype)
    else:
        logits = tl.where(columns < tile.length, load(tile, tile.operands.x, columns).to(tile.setup.dtype), -INF)
    if tile.operands.bias is not None:
        bias = load(tile, tile.operands.bias, columns)
        if bias.dtype.primitive_bitwidth >= 32 and bias.dtype != tl.float32:
            logits = (logits.to(tl.float64) + bias.to(tl.float64)).to(tile.setup.dtype)
        else:
            logits += bias.to(tile.setup.dtype)
    if tile.operands.where is not None:
        logits = tl.where(load(tile, tile.operands.where, columns) != 0, logits, -INF)
    return logits


@triton.jit
def inverse_temperature(tile: Tile, dtype: tl.constexpr) -> InverseTemperature:
    return vmath.invert_temperature(per_row(tile, tile.operands.temperature, 1.0), dtype)


@triton.jit
def origin(top: Block) -> Block:
    return tl.where(top == -INF, 0.0, top)


@triton.jit
def exponentials(tile: Tile, logits: Block, top: Block, is_rough: tl.constexpr) -> Block:
    """UNIT * exp((logits - top) / temperature)."""
    scaling = inverse_temperature(tile, logits.dtype)
    high, low = vmath.distance(logits, origin(top), scaling)
    return tl.where(logits == origin(top), UNIT, vmath.exp(high, low, scaling, is_rough))


@triton.jit
def gaps(tile: Tile, logits: Block, top: Block) -> Block:
    """(top - logits) / temperature."""
    scaling = inverse_temperature(tile, logits.dtype)
    return tl.where(logits == origin(top), 0.0, -vmath.distance(logits, origin(top), scaling)[0] * scaling.inverse)


@triton.jit
def summarise(tile: Tile, logits: Block) -> Group:
    top = tl.max(logits, 1, keep_dims=True)
    exps = exponentials(tile, logits, top, tile.setup.is_rough)
    if tile.setup.writes_logs or tile.operands.logsumexp is not None or tile.operands.losses is not None:
        is_top = logits == origin(top)
        ties, exps = tl.sum(is_top.to(tl.int32), 1, keep_dims=True).to(tile.setup.wide), tl.where(is_top, 0.0, exps)
    else:
        ties = tl.zeros(top.shape, tile.setup.wide)
    return top.to(tile.setup.wide), ties, row_sums(tile, exps)


@triton.jit
def merge(tile: Tile, summaries: Group) -> Group:
    tops, ties, sums = summaries[0], summaries[1], summaries[2]
    top = tl.max(tops, 1, keep_dims=True)
    rescaled = (ties + sums * (1 / UNIT)) * exponentials(tile, tops, top, False)
    is_top = tops == top
    return top, tl.sum(tl.where(is_top, ties, 0.0), 1, True), tl.sum(tl.where(is_top, sums, rescaled), 1, True)


@triton.jit
def distribution(tile: Tile, summary: Group) -> Distribution:
    top, ties, others = summary[0], summary[1], summary[2] * (1 / UNIT)
    if tile.operands.temperature is not None:  # a bad one is NaN, which a row of equal logits would not notice
        others += (0 * per_row(tile, tile.operands.temperature, 1.0)).to(others.dtype)
    rest, total = tl.maximum(ties - 1, 0.0) + others, ties + others
    has_no_limit, is_empty = (top == INF) & (total > 1.5), total == 0
    total = tl.where(has_no_limit, float("nan"), tl.where(is_empty, 1.0, total))
    return Distribution(top.to(tile.setup.dtype), rest, total, vmath.log1p(rest.to(tile.setup.dtype)))


@triton.jit
def scaled_probabilities(tile: Tile, logits: Block, found: Distribution, scale: Block) -> Block:
    """A large scale applies first, so that nothing underflows on the way."""
    lift = tl.minimum(tl.maximum(tl.abs(scale), 1.0), 2.0**100)
    factor = (lift * vmath.reciprocal(found.total * UNIT)).to(logits.dtype)
    lifted = exponentials(tile, logits, found.top, tile.setup.is_rough) * factor
    return lifted * vmath.saturated(scale / lift, logits.dtype)
