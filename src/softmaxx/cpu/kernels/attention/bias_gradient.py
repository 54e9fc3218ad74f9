"""The gradient of the bias, summed over the axes along which it was broadcast."""

import operator

from softmaxx.core.attention import KEY_SPAN, QUERY_BLOCK, ceil_div
from softmaxx.cpu.compiler.control import Exports, for_range, for_vectors, when
from softmaxx.cpu.compiler.values import Value, constant, first_lanes, minimum, where
from softmaxx.cpu.kernels.attention import gradients
from softmaxx.cpu.kernels.attention.heads import Head, count_of, unravel
from softmaxx.cpu.kernels.attention.tiles import Layout, QueryBlock, Tile
from softmaxx.cpu.tiling.panels import for_transposed, scratch
from softmaxx.cpu.tiling.tasks import Array, Task, task_function
from softmaxx.cpu.tiling.variants import MatrixVariant


def _add(result: Array, query: Value, key: Value, count: Value | None, terms: Value) -> None:
    if result.operand.access == "repeated":
        result[query, 0] += where(first_lanes(count, terms.lanes), terms, 0.0).reduce(operator.add)
    else:
        result.store(query, key, value=result.load(query, key, count=count) + terms, count=count)


def _add_tile(tile: Tile) -> None:
    panel, start = tile.panel, tile.extent.start
    terms, result = panel.buffers["grad_scores"].at(start), panel.head["grad_bias"]
    keys = minimum(tile.extent.stop, tile.keys) - start
    for row, key, count, values in for_transposed(panel.queries, keys, panel.layout.dtype, terms.load):
        _add(result, panel.query + row, tile.key + start + key, count, values)


def _run(task: Task) -> None:
    layout, (*own_heads, own_queries, _) = Layout(task), task["grad_bias"].shape
    is_summed_over_keys = task["grad_bias"].operand.access == "repeated"
    spans = ceil_div(layout.keys, KEY_SPAN)
    *own, block, span = unravel(task.number, [*own_heads, ceil_div(own_queries, QUERY_BLOCK), spans])
    first_query, first_key = block * QUERY_BLOCK, span * KEY_SPAN
    last_query = where(own_queries == 1, layout.queries, minimum(first_query + QUERY_BLOCK, layout.queries))
    last_key = layout.keys if is_summed_over_keys else minimum(first_key + KEY_SPAN, layout.keys)
    repeats = [where(mine == 1, size, 1) for mine, size in zip(own_heads, [*layout.leading, layout.heads], strict=True)]

    with scratch(task, gradients.buffers_for(layout)) as buffers, when((span == 0) | (not is_summed_over_keys)):
        result = Head(layout, own[:-1], own[-1])["grad_bias"]
        for query in for_range(first_query, minimum(last_query, own_queries)):
            for key, count in for_vectors(first_key, last_key, layout.lanes):
                result.store(query, key, value=constant(0, layout.dtype, layout.lanes), count=count)
        for repeat in for_range(0, count_of(repeats)):
            *leading, number = map(operator.add, own, unravel(repeat, repeats))
            head = Head(layout, leading, number)
            for query in for_range(first_query, last_query, QUERY_BLOCK):
                queries = QueryBlock.of_one_head(layout, buffers, head, query)
                for panel in queries.for_panels():
                    gradients.start(panel)
                for tile in gradients.for_tiles(queries, first_key, last_key, lambda key, keys: None):
                    _add_tile(tile)


def exports(variant: MatrixVariant) -> Exports:
    return {"run_task": task_function(variant, _run)}
