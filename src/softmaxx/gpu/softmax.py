"""softmax, log_softmax and logsumexp, and the gradient of logsumexp, which is a scaled softmax."""

import triton
import triton.language as tl

from softmaxx.gpu import statistics
from softmaxx.gpu.statistics import Distribution
from softmaxx.gpu.tiles import Block, Group, Scalar, Tile, per_row, store_per_row
from softmaxx.gpu.vmath import INF, UNIT, reciprocal

FIELDS = 3
read, summarise, merge = statistics.read_logits, statistics.summarise, statistics.merge


@triton.jit
def finish(tile: Tile, summary: Group, stores: Scalar) -> Distribution:
    found = statistics.distribution(tile, summary)
    if tile.operands.logsumexp is not None:
        result = summary[0] / per_row(tile, tile.operands.temperature, 1.0) + found.log_sum.to(tl.float64)
        store_per_row(tile, tile.operands.logsumexp, result, stores)
        if tile.operands.sign is not None:
            sign = tl.where(result != result, result, (result > -INF).to(tl.float64))
            store_per_row(tile, tile.operands.sign, sign, stores)
    return found


@triton.jit
def write(tile: Tile, found: Distribution, logits: Block, columns: Block) -> Block:
    if tile.setup.writes_logs:
        results = -statistics.gaps(tile, logits, found.top) - tl.where(
            found.total != found.total, float("nan"), found.log_sum
        )
    elif tile.setup.is_logsumexp_grad:
        scale = per_row(tile, tile.operands.grad_scale, 1.0) / per_row(tile, tile.operands.temperature, 1.0)
        results = statistics.scaled_probabilities(tile, logits, found, scale)
    else:  # no exponential exceeds the top's, which is exactly UNIT, so no probability exceeds 1
        factor = reciprocal(found.total * UNIT).to(logits.dtype)
        results = statistics.exponentials(tile, logits, found.top, tile.setup.is_rough) * factor
    return results
