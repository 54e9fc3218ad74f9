"""The gradients of the queries, keys and values. Each sum has one owner and a fixed order, so the bits never vary."""

import dataclasses
from typing import NamedTuple

from softmaxx.core.attention import KEY_BLOCK, KEY_SPAN, QUERY_BLOCK, AttentionGrad, ceil_div
from softmaxx.cpu.compiler.control import Exports, for_range, when
from softmaxx.cpu.compiler.values import I64, Int, Value, constant, minimum, where
from softmaxx.cpu.kernels.attention import gradients
from softmaxx.cpu.kernels.attention.heads import Head, count_of, unravel
from softmaxx.cpu.kernels.attention.masks import KEY_RUN
from softmaxx.cpu.kernels.attention.tiles import Layout, Panel, QueryBlock, Tile
from softmaxx.cpu.tiling.panels import Buffer, for_columns, pack_across, round_up, scratch
from softmaxx.cpu.tiling.products import Matrix
from softmaxx.cpu.tiling.tasks import Array, Task, task_function
from softmaxx.cpu.tiling.variants import MatrixVariant, Operand


class _Work(NamedTuple):
    """A task's part of one key head. The ranges are of query heads in its group, of queries and of keys."""

    key_head: Value
    members: tuple[Value, Value]
    queries: tuple[Value, Value]
    keys: tuple[Value, Value]
    owns_queries: Value
    owns_keys: Value


def _work_of(layout: Layout) -> _Work:
    """The inverse of AttentionGrad.tasks."""
    task, blocks = layout.task, ceil_div(layout.queries, QUERY_BLOCK)
    parts = task.tasks // count_of([*layout.leading, layout.key_heads])
    part, spans = task.number % parts, ceil_div(layout.keys, KEY_SPAN)
    owns_keys, owns_queries = (parts == 1) | (part < spans), (parts == 1) | (part >= spans)
    member, block = (part - spans) // blocks, (part - spans) % blocks

    def one_or_all(takes_all: Value, number: Value, size: int, count: Value) -> tuple[Value, Value]:
        return where(takes_all, 0, number * size), where(takes_all, count, minimum(count, (number + 1) * size))

    return _Work(
        key_head=task.number // parts,
        members=one_or_all(owns_keys, member, 1, layout.group),
        queries=one_or_all(owns_keys, blocks - 1 - block, QUERY_BLOCK, layout.queries),
        keys=one_or_all(owns_queries, part, KEY_SPAN, layout.keys),
        owns_queries=owns_queries,
        owns_keys=owns_keys,
    )


@dataclasses.dataclass(frozen=True)
class _KeyGradient:
    """That of the keys or the values: the sum over queries of a tile times their rows of `source`."""

    result: Array
    sums: Array  # the result itself, unless that has a half type
    width: int
    tile: str
    source: str
    factor: Value

    def clear(self, layout: Layout, start: Value, stop: Value) -> None:
        for key in for_range(start, stop):
            for column, count in for_columns(self.width, layout.lanes):
                self.sums.store(key, column, value=layout.full(0), count=count)

    def _rows(self, panel: Panel) -> Matrix:
        return panel.buffers[f"rows_of_{self.source}"].at(panel.number * panel.layout.words(panel.layout.panel_queries))

    def pack(self, panel: Panel) -> None:
        form, source = panel.layout.form, panel.head[self.source].rows_from(panel.query)
        pack_across(form, source, panel.queries, panel.queries, self.width, self._rows(panel))

    def add(self, tile: Tile) -> None:
        panel, layout, (start, stop, _) = tile.panel, tile.panel.layout, tile.extent
        sums, rows = self.sums.rows_from(tile.key + start), minimum(stop, tile.keys) - start
        lanes, weights = layout.lanes, _packed_along_queries(tile, self.tile).at(start)

        def accumulate(row: Int, column: Int, total: Value) -> None:
            count = minimum(lanes, constant(self.width) - column) if self.width % lanes else None
            with when(rows > row):
                sums.store(row, column, value=sums.load(row, column, count=count) + total, count=count)

        depth = ceil_div(panel.queries, layout.form.per_word)
        tile.product(weights, self._rows(panel), (stop - start, ceil_div(self.width, lanes), depth), accumulate)

    def finish(self, layout: Layout, start: Value, stop: Value) -> None:
        for key in for_range(start, stop):
            for column, count in for_columns(self.width, layout.lanes):
                self.result.store(
                    key, column, value=self.sums.load(key, column, count=count) * self.factor, count=count
                )


def _packed_along_queries(tile: Tile, name: str) -> Matrix:
    form, buffers = tile.panel.layout.form, tile.panel.buffers
    if form.per_word == 1:
        return buffers[name]
    packed, lanes = buffers["packed"], tile.panel.layout.lanes * form.per_word
    for key in for_range(tile.extent.start, tile.extent.stop):
        for column in range(0, tile.panel.layout.panel_queries, lanes):
            packed.store(key, column // form.per_word, form.along(buffers[name].load(key, column, lanes)))
    return packed


def _packed_across_keys(tile: Tile, name: str) -> Matrix:
    layout, form, buffers = tile.panel.layout, tile.panel.layout.form, tile.panel.buffers
    if form.per_word == 1:
        return buffers[name]
    for key in for_range(tile.extent.start, tile.extent.stop, form.per_word):
        for column in range(0, layout.panel_queries, layout.lanes):
            rows = [buffers[name].load(key + i, column) for i in range(form.per_word)]
            buffers["packed"].store(key // form.per_word, column, form.across(rows))
    return buffers["packed"]


def _add_to_queries(tile: Tile) -> None:
    width = tile.panel.layout.key_width
    sums = tile.panel.own("query_sums", width)

    def accumulate(row: Int, column: Int, total: Value) -> None:
        sums.store(row, column, sums.load(row, column) + total)

    tile.sum_over_keys("keys_across", _packed_across_keys(tile, "grad_scores"), width, accumulate)


def _following(block: QueryBlock, work: _Work) -> QueryBlock:
    """The next queries of the head, or else the first of the next head."""
    layout, is_last = block.layout, block.query_stop == block.layout.queries
    sizes = [*layout.leading, layout.heads]
    number = work.key_head * layout.group + block.head.number % layout.group + is_last.to(I64)
    *leading, head = unravel(minimum(number, count_of(sizes) - 1), sizes)
    query = where(is_last, 0, block.query_stop)
    return QueryBlock.of_one_head(layout, block.buffers, Head(layout, leading, head), query)


def _visit(block: QueryBlock, work: _Work, of_keys: list[_KeyGradient]) -> None:
    layout = block.layout

    def pack_keys(key: Value, keys: Value) -> None:
        with when(work.owns_queries):
            source, packed = block.head["key"].rows_from(key), block.buffers["keys_across"]
            pack_across(layout.form, source, keys, round_up(keys, KEY_RUN), layout.key_width, packed)

    for panel in block.for_panels():
        gradients.start(panel)
        panel.fill("query_sums", layout.key_width, layout.full(0))
        with when(work.owns_keys):
            for gradient in of_keys:
                gradient.pack(panel)
    for tile in gradients.for_tiles(block, *work.keys, pack_keys, _following(block, work)):
        with when(work.owns_queries):
            _add_to_queries(tile)
        with when(work.owns_keys):
            for gradient in of_keys:
                gradient.add(tile)
    with when(work.owns_queries):
        for panel in block.for_panels():
            panel.store_transposed("query_sums", "grad_x", layout.key_width, lambda column: layout.scale)


def _key_gradients(layout: Layout, buffers: dict[str, Matrix], work: _Work) -> list[_KeyGradient]:
    head = Head.of_key_head(layout, work.key_head)

    def sums_for(name: str, column: int) -> Array:
        if "key_sums" not in buffers:
            return head[name]
        view = buffers["key_sums"].at(-work.keys[0], column)
        operand = Operand(name, layout.dtype.str, "adjacent")
        return Array(operand, layout.lanes, view.address, (), (view.row_stride, view.column_stride))

    key_width, value_width, one = layout.key_width, layout.value_width, constant(1, layout.dtype)
    return [
        _KeyGradient(head["grad_value"], sums_for("grad_value", key_width), value_width, "scores", "grad_output", one),
        _KeyGradient(head["grad_key"], sums_for("grad_key", 0), key_width, "grad_scores", "x", layout.scale),
    ]


def _buffers_for(layout: Layout) -> dict[str, Buffer]:
    kernel = layout.task.variant.kernel
    assert isinstance(kernel, AttentionGrad)
    own = {
        "packed": Buffer(KEY_BLOCK, layout.panel_queries, layout.form.word),
        "keys_across": layout.packed_across(KEY_BLOCK, layout.key_width),
        "rows_of_x": layout.packed_across(QUERY_BLOCK, layout.key_width),
        "rows_of_grad_output": layout.packed_across(QUERY_BLOCK, layout.value_width),
        "query_sums": layout.for_each_panel(layout.key_width),
    }
    if kernel.is_half:
        own["key_sums"] = Buffer(kernel.most_summed_keys, layout.key_width + layout.value_width, layout.dtype)
    return gradients.buffers_for(layout) | own


def _run(task: Task) -> None:
    layout = Layout(task)
    work = _work_of(layout)
    with scratch(task, _buffers_for(layout)) as buffers:
        of_keys = _key_gradients(layout, buffers, work)
        with when(work.owns_keys):
            for gradient in of_keys:
                gradient.clear(layout, *work.keys)
        for member in for_range(*work.members):
            head = Head.of_key_head(layout, work.key_head, member)
            for query in for_range(*work.queries, QUERY_BLOCK):
                block = QueryBlock.of_one_head(layout, buffers, head, query)
                start, stop = block.key_range(*work.keys)
                with when(work.owns_queries | (start < stop)):
                    _visit(block, work, of_keys)
        with when(work.owns_keys):
            for gradient in of_keys:
                gradient.finish(layout, *work.keys)


def exports(variant: MatrixVariant) -> Exports:
    return {"run_task": task_function(variant, _run)}
