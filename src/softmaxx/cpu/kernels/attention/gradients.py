"""The gradient of a tile of scores, from which all the others follow."""

import math
import operator
from collections.abc import Callable, Iterator

from softmaxx.core.attention import KEY_BLOCK
from softmaxx.cpu.compiler.control import Variable, for_range
from softmaxx.cpu.compiler.isa import fma
from softmaxx.cpu.compiler.values import Int, Value, join, where
from softmaxx.cpu.kernels.attention import online
from softmaxx.cpu.kernels.attention.masks import KEY_RUN
from softmaxx.cpu.kernels.attention.tiles import Layout, Panel, QueryBlock, Tile
from softmaxx.cpu.tiling.panels import Buffer, for_columns, pack_along, read

_LOGSUMEXP, _REMAINDER, _MEAN = range(3)  # the rows of "statistics"


def buffers_for(layout: Layout) -> dict[str, Buffer]:
    tile = Buffer(KEY_BLOCK, layout.panel_queries, layout.dtype)
    return layout.tile_buffers() | {
        "grad_scores": tile._replace(rows=KEY_BLOCK + layout.lanes),  # room to transpose a square from any key on
        "slopes": tile,
        "values": layout.packed_along(KEY_BLOCK, layout.value_width),
        "grad_outputs": layout.for_each_panel(layout.words(layout.value_width), is_packed=True),
        "statistics": layout.for_each_panel(3),
    }


def start(panel: Panel) -> None:
    """A query's mean is that of its probabilities' gradients, which equals grad_output @ out."""
    layout, head, statistics = panel.layout, panel.head, panel.own("statistics", 3)
    panel.pack_transposed("queries", "x", layout.key_width)
    panel.pack_transposed("grad_outputs", "grad_output", layout.value_width)
    for i in for_range(0, panel.queries):
        query, dot, nan_or_zero = panel.query + i, Variable(layout.full(0)), Variable(layout.full(0))
        rows = head["grad_output"].row(query), head["output"].row(query)
        for column, count in for_columns(layout.value_width, layout.lanes):
            upstream, out = (read(row, column, count, layout.dtype) for row in rows)
            dot.value, nan_or_zero.value = fma(upstream, out, dot.value), fma(upstream, 0.0, nan_or_zero.value)
        mean = dot.value.reduce(operator.add)
        statistics.store(
            _MEAN, i, mean - head["grad_logsumexp"][query].to(layout.dtype) if head.has("grad_logsumexp") else mean
        )
        statistics.store(_LOGSUMEXP, i, head["logsumexp"][query])
        # Packing hides an upstream gradient that is not finite, so the probabilities pass it on to the kept keys.
        statistics.store(_REMAINDER, i, head["remainder"][query] + nan_or_zero.value.reduce(operator.add))


def _differentiate(tile: Tile, is_for_bias: bool) -> None:
    panel, layout, buffers = tile.panel, tile.panel.layout, tile.panel.buffers
    for column in panel.for_columns():
        logsumexp, remainder, mean = (panel.own("statistics", 3).load(row, column) for row in range(3))
        hashes = panel.query_hashes(column) if panel.head.has("dropout") else None
        for key in tile.for_runs():
            own, upstream, slopes = (buffers[name].at(key, column) for name in ("scores", "grad_scores", "slopes"))
            scores = [own.load(i, 0) for i in range(KEY_RUN)]
            found = online.probability(layout, join(scores), logsumexp, remainder).split(KEY_RUN)
            for i, (score, probability) in enumerate(zip(scores, found, strict=True)):
                weight, of_weight = probability, upstream.load(i, 0)
                if hashes is not None:
                    gain = where(tile.survives(hashes, key + i), layout.survivor_gain, 0.0)
                    weight, of_weight = weight * gain, of_weight * gain
                of_score = probability * (of_weight - mean)
                if panel.head.has("softcap") and not is_for_bias:
                    of_score *= slopes.load(i, 0)
                own.store(i, 0, where(score != -math.inf, weight, 0.0))
                upstream.store(i, 0, where(score != -math.inf, of_score, 0.0))


def for_tiles(
    block: QueryBlock, start: Int, stop: Int, pack: Callable[[Value, Value], None], following: QueryBlock | None = None
) -> Iterator[Tile]:
    """With the values' weights in "scores". "grad_scores" includes the soft cap's slope, except for the bias."""
    layout, buffers, is_for_bias = block.layout, block.buffers, block.head.has("grad_bias")

    def pack_values(key: Value, keys: Value) -> None:
        pack_along(layout.form, block.head["value"].rows_from(key), keys, layout.value_width, buffers["values"])
        pack(key, keys)

    for tile in block.for_tiles(start, stop, pack_values, following):
        tile.find_scores(None if is_for_bias else buffers["slopes"])
        tile.dots("values", "grad_outputs", layout.value_width, "grad_scores")
        _differentiate(tile, is_for_bias)
        yield tile
