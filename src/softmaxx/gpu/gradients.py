"""Vector-Jacobian products of softmax and log_softmax, from their outputs.

A dominant class's gradient is a small difference of large numbers, so it comes from sums over the other classes.
"""

import triton
import triton.language as tl

from softmaxx.gpu import vmath
from softmaxx.gpu.tiles import Block, Group, Scalar, Tile, load, per_row, row_sums
from softmaxx.gpu.vmath import INF, UNIT

FIELDS = 3
_DOMINANT, _DOMINANT_LOG = tl.constexpr(0.5), tl.constexpr(-0.34)


@triton.jit
def read(tile: Tile, columns: Block) -> Group:
    """The outputs and their gradients. An entry of probability 0 takes no part."""
    impossible: tl.constexpr = -INF if tile.setup.writes_logs else 0.0
    outputs = tl.where(columns < tile.length, load(tile, tile.operands.x, columns).to(tile.setup.dtype), impossible)
    gradients = load(tile, tile.operands.grad_output, columns).to(tile.setup.dtype)
    return outputs, tl.where(outputs == impossible, 0.0, gradients)


@triton.jit
def summarise(tile: Tile, inputs: Group) -> Group:
    """The terms of the dominant class, those of the others, and the others' probability."""
    outputs, gradients = inputs
    if tile.setup.writes_logs:
        is_dominant, terms = outputs > _DOMINANT_LOG, tl.where(outputs != outputs, outputs, gradients)
        mass = tl.zeros(tile.rows.shape, tile.setup.wide)
    else:
        is_dominant, terms = outputs > _DOMINANT, outputs * gradients
        mass = row_sums(tile, tl.where(is_dominant, 0.0, outputs))
    dominant = tl.sum(tl.where(is_dominant, terms, 0.0), 1, keep_dims=True).to(tile.setup.wide)
    return dominant, row_sums(tile, tl.where(is_dominant, 0.0, terms)), mass


@triton.jit
def merge(tile: Tile, summaries: Group) -> Group:
    return tl.sum(summaries[0], 1, True), tl.sum(summaries[1], 1, True), tl.sum(summaries[2], 1, True)


@triton.jit
def finish(tile: Tile, summary: Group, stores: Scalar) -> Group:
    dtype: tl.constexpr = tile.setup.dtype
    return (summary[0] + summary[1]).to(dtype), summary[0].to(dtype), summary[1].to(dtype), summary[2].to(dtype)


@triton.jit
def write(tile: Tile, sums: Group, inputs: Group, columns: Block) -> Block:
    total, dominant, others, mass = sums
    outputs, gradients = inputs
    if tile.setup.writes_logs:
        plain = vmath.invert_temperature(tl.full(tile.rows.shape, 1.0, tl.float64), outputs.dtype)
        p = vmath.exp(outputs, tl.zeros_like(outputs), plain, tile.setup.is_rough) * (1 / UNIT)
        exact = ((gradients - dominant) - others) - vmath.exp2_minus_one(outputs * plain.rate_high) * total
        results = tl.where(tl.abs(outputs) < -_DOMINANT_LOG, exact, gradients - p * total)
        is_impossible = outputs == -INF
    else:
        rounding: tl.constexpr = 2.0 ** (2 - tile.operands.x[0].dtype.element_ty.primitive_bitwidth // 2)
        is_dominant = (outputs > _DOMINANT) & (tl.abs(outputs + mass - 1) < rounding)  # and the row sums to 1
        results = outputs * tl.where(is_dominant, gradients * mass - others, gradients - total)
        is_impossible = outputs == 0
    if tile.operands.temperature is not None:
        results *= vmath.saturated(1.0 / per_row(tile, tile.operands.temperature, 1.0), outputs.dtype)
    return tl.where(is_impossible & (total == total), 0.0, results)
