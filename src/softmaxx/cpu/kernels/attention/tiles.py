"""Tiles of scores, which the forward and backward passes share.

Each query has a lane, so a tile is keys by queries, and a query's maximum and sum need no work across lanes.
A panel is as many queries as a register tile is wide. Several panels take turns with each packed block of keys.
"""

import dataclasses
from collections.abc import Callable, Iterator

from softmaxx.core.attention import KEY_BLOCK, QUERY_BLOCK, ceil_div
from softmaxx.cpu.compiler.control import Variable, for_range, when
from softmaxx.cpu.compiler.isa import fma
from softmaxx.cpu.compiler.values import I32, I64, Int, Value, as_value, maximum, minimum, transpose, vector
from softmaxx.cpu.kernels.attention import masks
from softmaxx.cpu.kernels.attention.heads import Head, Settings
from softmaxx.cpu.tiling import panels
from softmaxx.cpu.tiling.panels import Buffer, Prefetcher, round_up
from softmaxx.cpu.tiling.products import Epilogue, Format, Matrix, product, tile_vectors

_DEEPEST, _DEPTH_STEP = 96, 64  # in words


class Layout(Settings):
    """The settings, with the shapes of the scratch memory."""

    @property
    def form(self) -> Format:
        return Format.of(self.dtype, *(self.task[name].operand.dtype for name in ("x", "key", "value")))

    @property
    def panel_queries(self) -> int:
        return tile_vectors() * self.lanes

    def words(self, width: int) -> int:
        return ceil_div(width, self.form.per_word)

    def for_each_panel(self, rows: int, is_packed: bool = False) -> Buffer:
        """So many rows for each panel, one panel below the other. There is room to transpose whole squares."""
        height = ceil_div(rows, self.lanes) * self.lanes * (QUERY_BLOCK // self.panel_queries)
        return Buffer(height, self.panel_queries, self.form.word if is_packed else self.dtype)

    def packed_along(self, rows: int, width: int) -> Buffer:
        return Buffer(rows, self.words(width), self.form.word)

    def packed_across(self, rows: int, width: int) -> Buffer:
        return Buffer(self.words(rows), width, self.form.word, is_read_by_column=True)

    def tile_buffers(self) -> dict[str, Buffer]:
        return {
            "scores": Buffer(KEY_BLOCK, self.panel_queries, self.dtype),
            "bits": Buffer(masks.WORDS, self.panel_queries, I32),
            "upcoming": Buffer(1, 2 * KEY_BLOCK + 3 * QUERY_BLOCK, I64),
            "key_hashes": Buffer(1, KEY_BLOCK, I32),
            "queries": self.for_each_panel(self.words(self.key_width), is_packed=True),
            "keys": self.packed_along(KEY_BLOCK, self.key_width),
        }


@dataclasses.dataclass(frozen=True)
class Panel:
    layout: Layout
    buffers: dict[str, Matrix]
    head: Head
    number: Value  # within its block
    query: Value  # its first
    queries: Value

    def own(self, name: str, rows: int) -> Matrix:
        """Its part of a buffer that Layout.for_each_panel made."""
        return self.buffers[name].at(self.number * round_up(rows, self.layout.lanes))

    def for_columns(self) -> Iterator[Value]:
        return for_range(0, self.queries, self.layout.lanes)

    def lanes_at(self, column: Value) -> Value:
        """How many of a vector's lanes hold a query."""
        return minimum(self.layout.lanes, self.queries - column)

    def pack_transposed(self, name: str, operand: str, width: int) -> None:
        packed = self.own(name, self.layout.words(width))
        panels.pack_transposed(self.layout.form, self.head[operand].rows_from(self.query), self.queries, width, packed)

    def fill(self, name: str, rows: int, value: Value) -> None:
        own = self.own(name, rows)
        for row in for_range(0, round_up(rows, self.layout.lanes)):
            for column in range(0, self.layout.panel_queries, self.layout.lanes):
                own.store(row, column, value)

    def store_transposed(self, name: str, operand: str, width: int, factor: Callable[[Value], Value]) -> None:
        """`factor(column)` scales a vector of queries."""
        own, target = self.own(name, width), self.head[operand].rows_from(self.query)
        for row, column, count, values in panels.for_transposed(
            self.queries, width, self.layout.dtype, lambda i, column: own.load(i, column) * factor(column)
        ):
            target.store(row, column, value=values, count=count)

    def query_hashes(self, column: Value) -> Value:
        return self.head.place_hash(vector(range(self.layout.lanes), I32) + (self.query + column).to(I32), is_key=False)


@dataclasses.dataclass(frozen=True)
class QueryBlock:
    """Panels that share each packed block of keys. Panel i belongs to the (i % heads)-th head from `head` on."""

    layout: Layout
    buffers: dict[str, Matrix]
    head: Head
    heads: Int
    start: Value  # the range of panels
    stop: Value

    @staticmethod
    def of_one_head(layout: Layout, buffers: dict[str, Matrix], head: Head, query: Value) -> "QueryBlock":
        stop = ceil_div(minimum(query + QUERY_BLOCK, layout.queries), layout.panel_queries)
        return QueryBlock(layout, buffers, head, 1, query // layout.panel_queries, stop)

    def _first_query(self, panel: Value) -> Value:
        return panel // self.heads * self.layout.panel_queries

    @property
    def query_stop(self) -> Value:
        return minimum(self._first_query(self.stop - 1) + self.layout.panel_queries, self.layout.queries)

    def for_panels(self) -> Iterator[Panel]:
        for index in for_range(self.start, self.stop):
            head, query = self.head.sibling(index % self.heads), self._first_query(index)
            queries = minimum(self.layout.panel_queries, self.layout.queries - query)
            yield Panel(self.layout, self.buffers, head, index - self.start, query, queries)

    def key_range(self, start: Int, stop: Int) -> tuple[Value, Value]:
        """The part of a range of blocks that the diagonals leave."""
        first, after = self.head.key_range(self._first_query(self.start), self.query_stop)
        return maximum(first - first % KEY_BLOCK, start), minimum(after, stop)

    def _prefetch_keys(self, prefetcher: Prefetcher, key: Value, stop: Value) -> None:
        for name in "key", "value":
            prefetcher.add(self.head[name], key, minimum(key + KEY_BLOCK, stop))

    def _prefetch_start(self, prefetcher: Prefetcher, start: Int, stop: Int) -> None:
        for panel in self.for_panels():
            for name in ("x", "grad_output", "output") if self.head.has("grad_output") else ("x",):
                prefetcher.add(panel.head[name], panel.query, panel.query + panel.queries)
        self._prefetch_keys(prefetcher, *self.key_range(start, stop))

    def for_tiles(
        self,
        start: Int,
        stop: Int,
        pack: Callable[[Value, Value], None],
        following: "QueryBlock | None" = None,
        after_block: Callable[[Value, Value], None] = lambda next_key, is_last: None,
    ) -> Iterator["Tile"]:
        """Those in which any score is kept. Before a block's first one, it calls `pack(first key, count)`.

        `following` is the block of queries that this thread is likely to take next.
        """
        layout, (first, after) = self.layout, self.key_range(start, stop)
        row_bytes = max(layout.key_width, layout.value_width) * self.head["key"].storage.itemsize
        prefetcher = Prefetcher(self.buffers["upcoming"], row_bytes)
        for key in for_range(first, after, KEY_BLOCK):
            keys, is_packed = minimum(KEY_BLOCK, layout.keys - key), Variable(as_value(False))
            for panel in self.for_panels():
                extent = masks.find_kept(panel.head, self.buffers["bits"], panel.query, panel.queries, key)
                with when(extent.start < extent.stop):
                    with when(~is_packed.value):
                        source = self.head["key"].rows_from(key)
                        panels.pack_along(layout.form, source, keys, layout.key_width, self.buffers["keys"])
                        pack(key, keys)
                        is_packed.value = as_value(True)
                        prefetcher.clear()
                        self._prefetch_keys(prefetcher, key + KEY_BLOCK, after)
                        if following:
                            with when(key + KEY_BLOCK >= after):
                                following._prefetch_start(prefetcher, start, stop)
                    yield Tile(panel, key, keys, extent, prefetcher)
            after_block(key + KEY_BLOCK, key + KEY_BLOCK >= after)


@dataclasses.dataclass(frozen=True)
class Tile:
    panel: Panel
    key: Value  # its block's first
    keys: Value  # in that block
    extent: masks.Extent
    prefetcher: Prefetcher

    def product(self, left: Matrix, right: Matrix, shape: tuple[Int, Int, Int], epilogue: Epilogue) -> None:
        product(self.panel.layout.form, left, right, shape, epilogue, self.prefetcher.step)

    @property
    def vectors(self) -> Value:
        return ceil_div(self.panel.queries, self.panel.layout.lanes)

    def for_runs(self) -> Iterator[Value]:
        return for_range(self.extent.start, self.extent.stop, masks.KEY_RUN)

    def dots(self, of_keys: str, of_queries: str, width: int, name: str, factor: Value | float = 1.0) -> None:
        """Stores the product of a block that is packed along its rows with a transposed panel."""
        layout, buffers, (start, stop, _) = self.panel.layout, self.panel.buffers, self.extent
        depth, result = layout.words(width), buffers[name].at(start)
        left, right = buffers[of_keys].at(start), self.panel.own(of_queries, depth)

        def add_part(first: Int, size: int, is_first: bool) -> None:
            def store(row: Int, column: Int, total: Value) -> None:
                result.store(row, column, total * factor if is_first else fma(total, factor, result.load(row, column)))

            self.product(left.at(0, first), right.at(first), (stop - start, self.vectors, size), store)

        # A long sum is cut, which bounds its rounding error and keeps its part of the panel in the first-level cache.
        first_size = depth if depth <= _DEEPEST else (depth - 1) % _DEPTH_STEP + 1
        add_part(0, first_size, is_first=True)
        for first in for_range(first_size, depth, _DEPTH_STEP) if first_size < depth else ():
            add_part(first, _DEPTH_STEP, is_first=False)

    def sum_over_keys(self, of_keys: str, weights: Matrix, width: int, epilogue: Epilogue) -> None:
        """The product of a block and the weights, both packed across the keys: its rows are the block's columns."""
        form, (start, stop, _) = self.panel.layout.form, self.extent
        first, depth = start // form.per_word, (stop - start) // form.per_word
        left = self.panel.buffers[of_keys].at(first).T
        self.product(left, weights.view(form.word).at(first), (round_up(width, 2), self.vectors, depth), epilogue)

    def find_scores(self, slopes: Matrix | None = None) -> None:
        """Fills "scores", and readies `survives`. `slopes` gets the derivative of the soft cap."""
        panel, layout, scores = self.panel, self.panel.layout, self.panel.buffers["scores"]
        self.dots("keys", "queries", layout.key_width, "scores", layout.scale)
        if panel.head.has("softcap"):
            for column in panel.for_columns():
                for key in for_range(self.extent.start, self.extent.stop):
                    capped = layout.capped(scores.load(key, column))
                    scores.store(key, column, capped)
                    if slopes:
                        ratio = capped * layout.inverse_softcap
                        slopes.store(key, column, (1.0 - ratio) * (1.0 + ratio))
        if panel.head.has("bias"):
            self._add_bias()
        masks.drop(panel.buffers["bits"], scores, self.extent, panel.queries, layout.lanes)
        if panel.head.has("dropout"):
            for key in for_range(0, KEY_BLOCK, layout.lanes):
                index = vector(range(layout.lanes), I32) + (self.key + key).to(I32)
                panel.buffers["key_hashes"].store(0, key, panel.head.place_hash(index, is_key=True))

    def _add_bias(self) -> None:
        panel, lanes = self.panel, self.panel.layout.lanes
        bias, stop = panel.head["bias"].rows_from(panel.query), minimum(self.extent.stop, self.keys)
        for column in panel.for_columns():
            for key in for_range(self.extent.start & -lanes, stop, lanes):
                rows = [bias.row(minimum(column + i, panel.queries - 1)) for i in range(lanes)]
                count, square = minimum(lanes, self.keys - key), panel.buffers["scores"].at(key, column)
                terms = transpose([masks.read_bias(row, self.key + key, count, panel.layout.dtype) for row in rows])
                for i, term in enumerate(terms):
                    square.store(i, 0, square.load(i, 0) + term)

    def survives(self, query_hashes: Value, key: Int) -> Value:
        return self.panel.layout.survives(query_hashes, self.panel.buffers["key_hashes"][0, key])
