"""Cross-entropy and its gradient.

Each class has a mass, weight * ((1 - smoothing) * target + smoothing / live classes). The loss is the sum of
mass * (gap + log_sum), and the gradient is p * (the row's whole mass) - mass.

After the statistics, a summary has the amount and the moment (the sum of mass * gap) of the target probabilities,
the same of the classes that smoothing spreads over, and how many those are.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from softmaxx.gpu import statistics
from softmaxx.gpu.statistics import Distribution
from softmaxx.gpu.tiles import (
    Block,
    Group,
    Operands,
    Scalar,
    Setup,
    Tile,
    has_row,
    load,
    locate,
    per_row,
    row_sums,
    store_per_row,
)
from softmaxx.gpu.vmath import INF, UNIT, multiply_no_nan, saturated

TARGETS, SMOOTHING, LIVE = map(tl.constexpr, (3, 5, 7))  # places in a summary; a moment follows its amount
FIELDS = 8
DIVISOR_PARTS = tl.constexpr(64)


class Gradient(NamedTuple):
    """Per row, and in float64 but for the distribution."""

    found: Distribution
    scale: Block
    mass: Block
    kept: Block  # 1 - smoothing
    uniform: Block  # smoothing / live classes
    label: Block
    at_label: Block


@triton.jit
def _class_weights(tile: Tile, columns: Block) -> Block:
    weights = tl.full(columns.shape, 1, tile.setup.dtype)
    if tile.operands.weight is not None:
        weights = load(tile, tile.operands.weight, columns).to(tile.setup.dtype)
    return weights


@triton.jit
def _labels(tile: Tile) -> Group:
    """Each row's column, which is 0 for a label that is no class; and its weight, which is NaN for a bad one."""
    labels = per_row(tile, tile.operands.target, 0)  # as floats, so that they compare by value
    is_class = (labels >= 0) & (labels < tl.cast(tile.length, tl.float64))
    weights = tl.where(is_class, per_row(tile, tile.operands.sample_weight, 1.0), float("nan"))
    is_ignored = labels == per_row(tile, tile.operands.ignore_index, 0)
    return tl.where(is_class, labels, 0.0).to(tl.int64), tl.where(is_ignored, 0.0, weights)


@triton.jit
def _divisor_terms(tile: Tile) -> Block:
    """As in PyTorch, class weights count only for labels."""
    weights = per_row(tile, tile.operands.sample_weight, 1.0)
    if tile.operands.ignore_index is not None:
        label, weights = _labels(tile)
        weights = tl.where(
            weights != weights, 1.0, multiply_no_nan(weights, _class_weights(tile, label).to(tl.float64))
        )
    return tl.where(has_row(tile), weights, 0.0)


@triton.jit
def add_up_weights(
    operands: Operands, setup: Setup, kept: Group, reduced: Group, length: Scalar, divisors: Scalar, tiles: Scalar
) -> None:
    """A mean's divisor, in DIVISOR_PARTS parts."""
    index, total = tl.program_id(0).to(tl.int64), tl.zeros((setup.height, 1), tl.float64)
    while index < tiles:
        slab, rows = locate(setup, kept, index)
        total += _divisor_terms(Tile(operands, setup, kept, reduced, length, slab, rows, None))
        index += DIVISOR_PARTS
    tl.store(divisors + tl.program_id(0), tl.sum(total))


@triton.jit
def read(tile: Tile, columns: Block) -> Group:
    """The logits, the weighted target probabilities, and the weights of the live classes."""
    logits, weights = statistics.read_logits(tile, columns), _class_weights(tile, columns)
    targets = tl.zeros_like(logits)
    if tile.operands.ignore_index is None:
        targets = load(tile, tile.operands.target, columns).to(tile.setup.dtype) * weights
    return logits, targets, tl.where(logits == -INF, 0.0, weights)


@triton.jit
def summarise(tile: Tile, inputs: Group) -> Group:
    logits, targets, live_weights = inputs
    summary, nothing = statistics.summarise(tile, logits), tl.zeros(tile.rows.shape, tile.setup.wide)
    gaps = statistics.gaps(tile, logits, summary[0].to(logits.dtype))
    if tile.operands.ignore_index is None:
        summary += row_sums(tile, targets), row_sums(tile, multiply_no_nan(targets, gaps))
    else:
        summary += nothing, nothing
    if tile.operands.label_smoothing is not None:
        live = tl.sum((logits != -INF).to(tl.int32), 1, keep_dims=True).to(tile.setup.wide)
        summary += row_sums(tile, live_weights), row_sums(tile, multiply_no_nan(live_weights, gaps)), live
    else:
        summary += nothing, nothing, nothing
    return summary


@triton.jit
def _merge_masses(amounts: Block, moments: Block, gaps: Block) -> Group:
    return tl.sum(amounts, 1, True), tl.sum(moments + multiply_no_nan(amounts, gaps), 1, True)


@triton.jit
def merge(tile: Tile, summaries: Group) -> Group:
    summary = statistics.merge(tile, summaries)
    gaps = statistics.gaps(tile, summaries[0], summary[0])  # each part's moment was taken from its own top
    summary += _merge_masses(summaries[TARGETS], summaries[TARGETS + 1], gaps)
    summary += _merge_masses(summaries[SMOOTHING], summaries[SMOOTHING + 1], gaps)
    summary += (tl.sum(summaries[LIVE], 1, True),)
    return summary


@triton.jit
def finish(tile: Tile, summary: Group, stores: Scalar) -> Gradient:
    found, smoothing = statistics.distribution(tile, summary), per_row(tile, tile.operands.label_smoothing, 0.0)
    kept, uniform = 1.0 - smoothing, smoothing / tl.maximum(summary[LIVE], 1.0)
    smoothing_mass = uniform * summary[SMOOTHING]
    log_sum = tl.where(found.total != found.total, float("nan"), found.log_sum.to(tl.float64))
    if tile.operands.ignore_index is None:
        weights = per_row(tile, tile.operands.sample_weight, 1.0)
        target_mass, moment = kept * summary[TARGETS], multiply_no_nan(kept, summary[TARGETS + 1])
        is_impossible = (tl.abs(moment) == INF) & (found.top < INF)
        label, at_label = tl.full(target_mass.shape, -1, tl.int64), target_mass
    else:
        label, weights = _labels(tile)
        logit, class_weight = statistics.read_logits(tile, label), _class_weights(tile, label).to(tl.float64)
        target_mass, exp = kept * class_weight, statistics.exponentials(tile, logit, found.top, False).to(tl.float64)
        moment = multiply_no_nan(target_mass, statistics.gaps(tile, logit, found.top).to(tl.float64))
        others = tl.where(logit == found.top, found.rest, found.total - exp * (1 / UNIT))
        at_label = uniform * (summary[SMOOTHING] - class_weight) - (target_mass + smoothing_mass) * others / found.total
        is_impossible, label = (logit == -INF) & (target_mass != 0), tl.where(logit == -INF, -1, label)

    if tile.divisors is not None:
        divisor = tl.sum(tl.load(tile.divisors + tl.arange(0, DIVISOR_PARTS)))
        weights = tl.where(divisor == 0, 0.0 * weights, weights / divisor)
    loss = (moment + uniform * summary[SMOOTHING + 1]) + (target_mass + smoothing_mass) * log_sum
    store_per_row(tile, tile.operands.losses, multiply_no_nan(weights, loss), stores)
    scale = per_row(tile, tile.operands.grad_scale, 1.0) / per_row(tile, tile.operands.temperature, 1.0)
    scale = multiply_no_nan(tl.where(is_impossible & (log_sum == log_sum), 0.0 * weights, weights), scale)
    return Gradient(found, scale, target_mass + smoothing_mass, kept, uniform, label, at_label)


@triton.jit
def write(tile: Tile, row: Gradient, inputs: Group, columns: Block) -> Block:
    logits, targets, live_weights = inputs
    dtype: tl.constexpr = tile.setup.dtype
    results = statistics.scaled_probabilities(tile, logits, row.found, row.scale * row.mass)
    if tile.operands.ignore_index is None:
        own = targets * row.kept.to(dtype) + live_weights * row.uniform.to(dtype)
        shortfall = (row.mass * row.found.rest / row.found.total).to(dtype)  # mass * (1 - the top's probability)
        exact = ((row.mass.to(dtype) - own) - shortfall) * saturated(row.scale, dtype)
        is_lone_top = (logits == row.found.top) & (row.found.rest < 0.5) & (logits > -INF)
        results = tl.where(is_lone_top, exact, results - own * saturated(row.scale, dtype))
    else:
        if tile.operands.label_smoothing is not None:
            results -= live_weights * saturated(row.scale * row.uniform, dtype)
        results = tl.where(columns == row.label, (row.scale * row.at_label).to(dtype), results)
    return tl.where(row.scale == 0, 0.0, results)
