"""The forward pass for a few queries, as in decoding, where reading the keys and values is the limit.

Nothing is packed. The width lies in the lanes for both products, and all the queries of a key head share one read.
Long keys are cut into spans whose partial results are merged in order, by one task or after several.
"""

import dataclasses
import math
import operator
from collections.abc import Sequence

import numpy as np

from softmaxx.core.attention import FEW_ROWS, KEY_SPAN, MOST_SPANS, FewQueries, ceil_div
from softmaxx.cpu.compiler.control import Exports, Variable, for_range, when
from softmaxx.cpu.compiler.isa import float_mode, fma
from softmaxx.cpu.compiler.memory import prefetch
from softmaxx.cpu.compiler.values import BOOL, I32, Int, Value, clip, constant, maximum, minimum, vector, where
from softmaxx.cpu.kernels.attention import online
from softmaxx.cpu.kernels.attention.heads import Head, Settings, count_of, unravel
from softmaxx.cpu.kernels.attention.masks import Masks, read_bias
from softmaxx.cpu.math.sums import sums_of_lanes
from softmaxx.cpu.runtime.workspaces import allocate, free
from softmaxx.cpu.tiling.panels import Buffer, for_columns, is_finite, read, round_up, scratch
from softmaxx.cpu.tiling.products import Format, Matrix, tile, tile_vectors
from softmaxx.cpu.tiling.tasks import Array, Task, task_function
from softmaxx.cpu.tiling.variants import MatrixVariant

_BLOCK = 256  # keys
_BAND = 64  # values that are summed in a row, which bounds the rounding error
_PREFETCHED_BYTES = 12 << 10


class _Layout(Settings):
    """A row is a query of any head in the group. Its state is a vector of its top, one of its sum, then its values'."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        assert isinstance(task.variant.kernel, FewQueries)
        self.height, self.rows = task.variant.kernel.height, self.group * self.queries
        self.chunks = ceil_div(self.rows, FEW_ROWS)
        self.wholes = count_of([*self.leading, self.key_heads]) * self.chunks
        self.spans = maximum(1, minimum(MOST_SPANS, self.keys // KEY_SPAN))
        self.is_split = task.tasks != self.wholes
        self.states = Buffer(FEW_ROWS, 2 * self.lanes + self.value_width, self.dtype)

    def span_start(self, span: Value) -> Value:
        return minimum(self.keys, ceil_div(self.keys, _BLOCK) * span // self.spans * _BLOCK)

    def partial(self, number: Value) -> Matrix:
        """Where a task that has one span leaves its states."""
        row_stride = self.states.row_stride
        address = self.task.arguments.from_prologue + number * minimum(self.rows, FEW_ROWS) * row_stride
        return Matrix(address, self.dtype, row_stride, self.dtype.itemsize)


@dataclasses.dataclass(frozen=True)
class _Chunk:
    """The rows that share one read of a key head."""

    layout: _Layout
    head: Head  # the first of its group
    start: Value
    count: Value

    @staticmethod
    def of(layout: _Layout, number: Value) -> "_Chunk":
        key_head, chunk = unravel(number, [layout.wholes, layout.chunks])
        start = chunk * FEW_ROWS
        return _Chunk(layout, Head.of_key_head(layout, key_head), start, minimum(FEW_ROWS, layout.rows - start))

    def locate(self, row: Int) -> tuple[Head, Value]:
        """A row's head and query."""
        member, query = unravel(self.start + row, [self.layout.group, self.layout.queries])
        return self.head.sibling(member), query

    def reset(self, states: Matrix, has_sinks: bool) -> None:
        layout, nothing = self.layout, constant(-math.inf, self.layout.dtype)
        for row in for_range(0, self.count):
            top, total = online.start(layout, self.locate(row)[0].sink() if has_sinks else nothing)
            states.store(row, 0, top)
            states.store(row, layout.lanes, total)
            for column, _ in for_columns(layout.value_width, layout.lanes):
                states.store(row, 2 * layout.lanes + column, layout.full(0))

    def merge(self, states: Matrix, others: Matrix) -> None:
        layout = self.layout
        for row in for_range(0, self.count):
            own, other = states.at(row), others.at(row)
            top = online.raised(own.load(0, 0), other.load(0, 0))
            decay, others_decay = (online.weight(layout, each.load(0, 0) - top) for each in (own, other))
            own.store(0, 0, top)
            for column in for_range(layout.lanes, layout.states.columns, layout.lanes):
                own.store(0, column, fma(own.load(0, column), decay, other.load(0, column) * others_decay))

    def finish(self, states: Matrix) -> None:
        layout = self.layout
        for row in for_range(0, self.count):
            head, query = self.locate(row)
            found = online.finish(layout, states[row, 0], states[row, layout.lanes])
            head["logsumexp"][query,], head["remainder"][query,] = found.logsumexp, found.remainder
            for column, count in for_columns(layout.value_width, layout.lanes):
                head["output"].store(
                    query, column, value=states.load(row, 2 * layout.lanes + column) * found.factor, count=count
                )


def _read_ahead(array: Array, row: Value, width: int, column: Int, count: Value | None, dtype: np.dtype) -> Value:
    """Each read prefetches a later row, so that memory stays busy while the core computes."""
    own, distance = array.row(row), 1 + _PREFETCHED_BYTES // (width * array.storage.itemsize)
    if array.operand.access == "adjacent":
        prefetch(own.address_of(column) + distance * array.strides[0])
    return read(own, column, count, dtype)


@dataclasses.dataclass(frozen=True)
class _Tile:
    """A register tile's worth of rows against a block of keys."""

    chunk: _Chunk
    buffers: dict[str, Matrix]
    states: Matrix
    row: Value
    rows: Value
    key: Value
    keys: Value

    def find_biases(self) -> Value:
        """They are -inf for a key that is dropped. Returns whether all are."""
        layout, all_dropped = self.chunk.layout, Variable(constant(True, BOOL, self.chunk.layout.lanes))
        for i in for_range(0, self.rows):
            head, query = self.chunk.locate(self.row + i)
            masks = Masks.of(head).row(query)
            first, after = (clip(each + query - self.key, _BLOCK).to(I32) for each in head.diagonals())
            for key in for_range(0, self.keys, layout.lanes):
                count, index = minimum(layout.lanes, self.keys - key), vector(range(layout.lanes), I32) + key.to(I32)
                kept = (
                    masks.keeps(self.key + key, count, layout.dtype, layout.lanes) & (index >= first) & (index < after)
                )
                bias = read_bias(masks.bias, self.key + key, count, layout.dtype) if masks.bias else layout.full(0)
                self.buffers["biases"].store(i, key, where(kept, bias, -math.inf))
                all_dropped.value &= ~kept
        return all_dropped.value.all()

    def multiply_keys(self) -> None:
        """Leaves a vector for each row and key, whose lanes add up to their product."""
        layout, head, run = self.chunk.layout, self.chunk.head, tile_vectors()
        keys, queries = head["key"].rows_from(self.key), self.buffers["queries"].at(self.row)
        for key in for_range(0, self.keys, run):
            rows = [minimum(key + j, self.keys - 1) for j in range(run)]
            totals = [[Variable(layout.full(0)) for _ in rows] for _ in range(layout.height)]
            for column, count in for_columns(layout.key_width, layout.lanes):
                own = [queries.load(i, column) for i in range(layout.height)]
                for j, row in enumerate(rows):
                    entries = _read_ahead(keys, row, layout.key_width, column, count, layout.dtype)
                    for i, query in enumerate(own):
                        totals[i][j].value = fma(query, entries, totals[i][j].value)
            for i, of_row in enumerate(totals):
                for j, total in enumerate(of_row):
                    self.buffers["products"].store(i, (key + j) * layout.lanes, total.value)

    def weigh(self, i: Value) -> None:
        """Fills a row of "weights", and updates its state."""
        layout, lanes, state = self.chunk.layout, self.chunk.layout.lanes, self.states.at(self.row + i)
        products, biases, weights = (self.buffers[name].at(i) for name in ("products", "biases", "weights"))
        (head, query), old_top = self.chunk.locate(self.row + i), state.load(0, 0)
        tops, total = Variable(old_top), Variable(layout.full(0))
        for key in for_range(0, self.keys, lanes):
            scores = sums_of_lanes([products.load(0, (key + j) * lanes) for j in range(lanes)]) * layout.scale
            scores, bias = layout.capped(scores) if head.has("softcap") else scores, biases.load(0, key)
            scores = where(bias == -math.inf, bias, scores + bias)
            weights.store(0, key, scores)
            tops.value = maximum(scores, tops.value)
        top = online.raised(old_top, tops.value.reduce(maximum))
        for key in for_range(0, self.keys, lanes):
            found = online.weight(layout, weights.load(0, key) - top)
            total.value += found
            if head.has("dropout"):
                index = vector(range(lanes), I32) + (self.key + key).to(I32)
                survives = layout.survives(head.place_hash(query, is_key=False), head.place_hash(index, is_key=True))
                found = where(survives, found, 0.0)
            weights.store(0, key, found)
        decay = online.weight(layout, old_top - top)
        state.store(0, 0, top)
        state.store(0, lanes, fma(state.load(0, lanes), decay, total.value.reduce(operator.add)))
        self.buffers["decays"].store(i, 0, decay)

    def _sum_values(self, start: Value, columns: Sequence[tuple[Int, Value | None]]) -> None:
        """For a band of keys, and a register tile's worth of vectors."""
        layout, weights, sums = self.chunk.layout, self.buffers["weights"].at(0, start), self.buffers["sums"]
        values, width = self.chunk.head["value"].rows_from(self.key + start), layout.value_width

        def operands(key: Value) -> tuple[list[Value], list[Value]]:
            entries = [_read_ahead(values, key, width, column, count, layout.dtype) for column, count in columns]
            return [weights[i, key] for i in range(layout.height)], entries

        found = tile(Format(layout.dtype), operands, (layout.height, len(columns)), minimum(_BAND, self.keys - start))
        for i, totals in enumerate(found):
            for (column, _), total in zip(columns, totals, strict=True):
                sums.store(i, column, where(start == 0, 0.0, sums.load(i, column)) + total)

    def _sum_kept_values(self, i: Value, column: Value) -> Value:
        """The bits that `_sum_values` gives if the dropped values are finite."""
        layout, weights, biases = self.chunk.layout, self.buffers["weights"], self.buffers["biases"]
        values, count = self.chunk.head["value"].rows_from(self.key), minimum(layout.lanes, layout.value_width - column)
        total = Variable(layout.full(0))
        for start in for_range(0, self.keys, _BAND):
            of_band = Variable(layout.full(0))
            for key in for_range(start, minimum(start + _BAND, self.keys)):
                with when(biases[i, key] != -math.inf):
                    entries = read(values.row(key), column, count, layout.dtype)
                    of_band.value = fma(weights[i, key], entries, of_band.value)
            total.value += of_band.value
        return total.value

    def add_values(self) -> None:
        layout, lanes = self.chunk.layout, self.chunk.layout.lanes
        step = min(8, 4 * tile_vectors() // layout.height) * lanes
        whole = layout.value_width - layout.value_width % step
        for start in for_range(0, self.keys, _BAND):
            for first in for_range(0, whole, step) if whole else ():
                self._sum_values(start, [(first + each, None) for each in range(0, step, lanes)])
            if rest := [(whole + column, count) for column, count in for_columns(layout.value_width - whole, lanes)]:
                self._sum_values(start, rest)
        for i in for_range(0, self.rows):
            state, decay = self.states.at(self.row + i, 2 * lanes), self.buffers["decays"].load(i, 0)
            for column in for_range(0, layout.value_width, lanes):
                total = Variable(self.buffers["sums"].load(i, column))
                with when(~is_finite(total.value).all()):  # a weight of 0 does not hide a dropped key's NaN
                    total.value = self._sum_kept_values(i, column)
                state.store(0, column, fma(state.load(0, column), decay, total.value))


def _attend(chunk: _Chunk, buffers: dict[str, Matrix], states: Matrix, span: Value) -> None:
    layout = chunk.layout
    first, after = chunk.head.key_range(0, layout.queries)
    start, stop = maximum(layout.span_start(span), first & -_BLOCK), minimum(layout.span_start(span + 1), after)
    chunk.reset(states, has_sinks=False)
    for key in for_range(start, stop, _BLOCK):
        for row in for_range(0, chunk.count, layout.height):
            own = _Tile(
                chunk, buffers, states, row, minimum(layout.height, chunk.count - row), key, minimum(_BLOCK, stop - key)
            )
            with when(~own.find_biases()):
                own.multiply_keys()
                for i in for_range(0, own.rows):
                    own.weigh(i)
                own.add_values()


def _run(task: Task) -> None:
    layout, lanes = _Layout(task), task.lanes
    number, own_span = unravel(task.number, [layout.wholes, task.tasks // layout.wholes])
    chunk, height = _Chunk.of(layout, number), layout.height
    columns = {
        "biases": _BLOCK,
        "weights": _BLOCK,
        "products": _BLOCK * lanes,
        "decays": lanes,
        "sums": layout.value_width,
    }
    wanted = {name: Buffer(height, count, layout.dtype) for name, count in columns.items()}
    wanted |= {"queries": Buffer(FEW_ROWS + height, layout.key_width, layout.dtype)}
    wanted |= {"states": layout.states, "partial": layout.states}
    with scratch(task, wanted) as buffers, when(task.arguments.lacks_memory == 0):
        for row in for_range(0, round_up(chunk.count, height)):
            head, query = chunk.locate(minimum(row, chunk.count - 1))
            for column, count in for_columns(layout.key_width, lanes):
                buffers["queries"].store(row, column, read(head["x"].row(query), column, count, layout.dtype))
        partial = dataclasses.replace(
            buffers["partial"],
            address=where(layout.is_split, layout.partial(task.number).address, buffers["partial"].address),
        )
        chunk.reset(buffers["states"], has_sinks=True)
        for span in for_range(own_span, where(layout.is_split, own_span + 1, layout.spans)):
            _attend(chunk, buffers, partial, span)
            chunk.merge(buffers["states"], partial)
        with when(~layout.is_split):
            chunk.finish(buffers["states"])


def _allocate_partials(task: Task) -> None:
    layout = _Layout(task)
    with when(layout.is_split):
        size = task.tasks * minimum(layout.rows, FEW_ROWS) * layout.states.row_stride
        task.arguments.set(from_prologue=allocate(task.arguments, size))


def _merge_partials(task: Task) -> None:
    layout = _Layout(task)
    with when(layout.is_split), when(task.arguments.from_prologue != 0):
        with scratch(task, {"states": layout.states}) as buffers, float_mode(constant(1)):
            for number in for_range(0, layout.wholes):
                chunk = _Chunk.of(layout, number)
                chunk.reset(buffers["states"], has_sinks=True)
                for span in for_range(0, layout.spans):
                    chunk.merge(buffers["states"], layout.partial(number * layout.spans + span))
                chunk.finish(buffers["states"])
        free(task.arguments, task.arguments.from_prologue)


def exports(variant: MatrixVariant) -> Exports:
    return {
        "prologue": lambda arguments, workspace: _allocate_partials(Task(variant, arguments, 0, workspace)),
        "run_task": task_function(variant, _run),
        "epilogue": lambda arguments, workspace: _merge_partials(Task(variant, arguments, 0, workspace)),
    }
