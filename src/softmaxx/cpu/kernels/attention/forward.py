"""The forward pass, for many queries. It sums the weighted values of each panel, transposed, over the key blocks."""

import functools

from softmaxx.core.attention import KEY_BLOCK, ceil_div
from softmaxx.cpu.compiler.control import Exports, Variable, for_range, when
from softmaxx.cpu.compiler.isa import fma
from softmaxx.cpu.compiler.values import Int, Value, as_value, join, maximum, minimum, where
from softmaxx.cpu.kernels.attention import online
from softmaxx.cpu.kernels.attention.heads import Head, count_of
from softmaxx.cpu.kernels.attention.masks import KEY_RUN, is_kept
from softmaxx.cpu.kernels.attention.tiles import Layout, Panel, QueryBlock, Tile
from softmaxx.cpu.math.sums import pairwise_sum
from softmaxx.cpu.tiling.panels import is_finite, pack_across, round_up, scratch
from softmaxx.cpu.tiling.products import Matrix
from softmaxx.cpu.tiling.tasks import Task, task_function
from softmaxx.cpu.tiling.variants import MatrixVariant

_STATISTICS = 5  # rows of that buffer
_TOP, _TOTAL, _FACTOR, _EARLIER_TOP, _EARLIER_TOTAL = range(_STATISTICS)  # the factor scales the sums
_FLUSH_KEYS = 16 * KEY_BLOCK


def _start(panel: Panel) -> None:
    layout, statistics = panel.layout, panel.own("statistics", _STATISTICS)
    panel.pack_transposed("queries", "x", layout.key_width)
    panel.fill("sums", layout.value_width, layout.full(0))
    top, total = online.start(layout, panel.head.sink())
    for column in panel.for_columns():
        statistics.store(_TOP, column, top)
        statistics.store(_TOTAL, column, total)


def _weigh(tile: Tile) -> None:
    """Turns the scores into packed weights, in place, and updates the statistics."""
    panel, layout, form = tile.panel, tile.panel.layout, tile.panel.layout.form
    statistics = panel.own("statistics", _STATISTICS)
    for column in panel.for_columns():
        scores, old_top = panel.buffers["scores"].at(0, column), statistics.load(_TOP, column)
        tops = Variable([old_top] * KEY_RUN)
        for key in tile.for_runs():
            tops.value = [maximum(scores.at(key).load(i, 0), top) for i, top in enumerate(tops.value)]
        top, total = online.raised(old_top, functools.reduce(maximum, tops.value)), Variable(layout.full(0))
        hashes = panel.query_hashes(column) if panel.head.has("dropout") else None
        for key in tile.for_runs():
            gaps = join([scores.at(key).load(i, 0) - top for i in range(KEY_RUN)])
            weights = online.weight(layout, gaps).split(KEY_RUN)
            total.value += pairwise_sum(weights)
            if hashes is not None:
                weights = [where(tile.survives(hashes, key + i), each, 0.0) for i, each in enumerate(weights)]
            words = scores.at(key // form.per_word)
            for i in range(0, KEY_RUN, form.per_word):
                words.store(i // form.per_word, 0, form.across(weights[i : i + form.per_word]))
        decay = online.weight(layout, old_top - top)
        statistics.store(_TOP, column, top)
        statistics.store(_TOTAL, column, fma(statistics.load(_TOTAL, column), decay, total.value))
        statistics.store(_FACTOR, column, decay)


def _add_values(tile: Tile) -> None:
    width = tile.panel.layout.value_width
    sums, statistics = tile.panel.own("sums", width), tile.panel.own("statistics", _STATISTICS)

    def accumulate(row: Int, column: Int, total: Value) -> None:
        sums.store(row, column, fma(sums.load(row, column), statistics.load(_FACTOR, column), total))

    tile.sum_over_keys("values", tile.panel.buffers["scores"], width, accumulate)


def _add_nonfinite_values(tile: Tile) -> None:
    """Packing made them 0, so that they would not reach the queries that drop their keys."""
    panel, layout = tile.panel, tile.panel.layout
    values, sums = panel.head["value"].rows_from(tile.key), panel.own("sums", layout.value_width)
    for key in for_range(tile.extent.start, minimum(tile.extent.stop, tile.keys)):
        for row in for_range(0, layout.value_width):
            value = values[key, row].to(layout.dtype)
            with when(~is_finite(value)):
                for column in panel.for_columns():
                    old = sums.load(row, column)
                    sums.store(
                        row, column, where(is_kept(panel.buffers["bits"], key, column, layout.lanes), old + value, old)
                    )


def _flush(panel: Panel, is_first: Value, is_last: Value) -> None:
    """Moves the recent keys' sums into those of the earlier ones, so that few roundings fall on a large sum."""
    layout, statistics = panel.layout, panel.own("statistics", _STATISTICS)
    sums, earlier = panel.own("sums", layout.value_width), panel.own("earlier_sums", layout.value_width)

    def move(source: Matrix, target: Matrix, decay: Value) -> None:
        both = where(is_first, source.load(0, 0), fma(target.load(0, 0), decay, source.load(0, 0)))
        target.store(0, 0, both)
        source.store(0, 0, where(is_last, both, 0.0))

    for column in panel.for_columns():
        decay = online.weight(layout, statistics.load(_EARLIER_TOP, column) - statistics.load(_TOP, column))
        statistics.store(_EARLIER_TOP, column, statistics.load(_TOP, column))
        move(statistics.at(_TOTAL, column), statistics.at(_EARLIER_TOTAL, column), decay)
        for row in for_range(0, layout.value_width):
            move(sums.at(row, column), earlier.at(row, column), decay)


def _finish(panel: Panel) -> None:
    layout, statistics = panel.layout, panel.own("statistics", _STATISTICS)
    for column in panel.for_columns():
        found = online.finish(layout, statistics.load(_TOP, column), statistics.load(_TOTAL, column))
        statistics.store(_FACTOR, column, found.factor)
        for name in "logsumexp", "remainder":
            panel.head[name].store(panel.query + column, value=getattr(found, name), count=panel.lanes_at(column))
    panel.store_transposed("sums", "output", layout.value_width, lambda column: statistics.load(_FACTOR, column))


def _attend(block: QueryBlock, following: QueryBlock) -> None:
    layout, all_finite, is_first_flush = block.layout, Variable(as_value(True)), Variable(as_value(True))

    def pack_values(key: Value, keys: Value) -> None:
        values, packed = block.head["value"].rows_from(key), block.buffers["values"]
        all_finite.value = pack_across(layout.form, values, keys, round_up(keys, KEY_RUN), layout.value_width, packed)

    def after_block(next_key: Value, is_last: Value) -> None:
        with when(where(is_last, ~is_first_flush.value, next_key % _FLUSH_KEYS == 0)):
            for panel in block.for_panels():
                _flush(panel, is_first_flush.value, is_last)
            is_first_flush.value = as_value(False)

    for panel in block.for_panels():
        _start(panel)
    for tile in block.for_tiles(0, layout.keys, pack_values, following, after_block):
        tile.find_scores()
        _weigh(tile)
        _add_values(tile)
        with when(~all_finite.value):
            _add_nonfinite_values(tile)
    for panel in block.for_panels():
        _finish(panel)


def _block_of(layout: Layout, buffers: dict[str, Matrix], task: Value) -> QueryBlock:
    """The inverse of Attention.tasks."""
    parts = layout.task.tasks // count_of([*layout.leading, layout.key_heads])
    panels = layout.group * ceil_div(layout.queries, layout.panel_queries)
    part = parts - 1 - task % parts  # if causal, the last queries take longest
    head = Head.of_key_head(layout, task // parts)
    return QueryBlock(layout, buffers, head, layout.group, panels * part // parts, panels * (part + 1) // parts)


def _run(task: Task) -> None:
    layout = Layout(task)
    own = {
        "values": layout.packed_across(KEY_BLOCK, layout.value_width),
        "sums": layout.for_each_panel(layout.value_width),
        "earlier_sums": layout.for_each_panel(layout.value_width),
        "statistics": layout.for_each_panel(_STATISTICS),
    }
    with scratch(task, layout.tile_buffers() | own) as buffers:
        _attend(*(_block_of(layout, buffers, each) for each in (task.number, minimum(task.number + 1, task.tasks - 1))))


def exports(variant: MatrixVariant) -> Exports:
    return {"run_task": task_function(variant, _run)}
