"""Cuts a layout into tiles of rows and blocks of columns, and decides how many threads to use.

A plan is a Schedule, then a Tiling, then the layout's dimensions. Each of those is a size and every operand's stride.
"""

import math
from typing import NamedTuple

from softmaxx.core.iteration import Layout
from softmaxx.cpu.runtime.structs import HEADER_BYTES, Schedule

# The dimensions, in the plan's order: a tile's rows, its columns, and then the other kept ones, which number slabs of
# rows. Last come the other reduced ones, which number the segments of a row.
ROWS, COLUMNS, SLABS = range(3)

RUN = 4  # vectors that a sweep handles at once
BAND_ACROSS = 3 * RUN  # columns that a sweep across a wide tile streams at once
TABLE_ROW_BYTES = 128  # the most that a table holds about one row
KERNEL_TABLES = 4  # a kernel's own; one for each block follows

TILE_ELEMENTS = 8192
PACKED_TILE_ELEMENTS = 4096
MOST_TILE_ROWS = 1024
NARROWEST_STRIP = 128  # rows in a tile whose vectors lie across them
CACHED_BYTES = 4 << 20
BLOCK_LENGTH = {"along": 8192, "across": 256}
MOST_BLOCKS = 64
LONGEST_BAND = 16384  # bounds the drift of a rough sum
ELEMENTS_PER_THREAD = 12288  # less work than this does not repay waking a worker
BATCH_ELEMENTS = 1 << 16  # what a thread claims at a time
STEALING_ELEMENTS = 1 << 19  # stealing from a thread with fewer loses more in moving them between caches than it gains
TABLES_BYTES = 1 << 20  # with one large buffer, or a packed tile's few small ones, this must fit in WORKSPACE_BYTES
BUFFER_BYTES = 1 << 20


class Tiling(NamedTuple):
    slab_dimensions: int
    segment_dimensions: int
    tiles_per_slab: int
    tile_rows: int
    blocks: int  # in a row
    block_threads: int
    pieces: int  # in a row
    pieces_per_block: int
    pieces_per_segment: int
    piece_length: int
    band: int  # how many columns a sweep takes from one row before it turns to the next
    table_bytes: int
    buffer_offset: int  # in the workspace
    buffer_columns: int
    buffer_bytes: int  # 0 if a tile does not fit


def _ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _round_up(number: int, multiple: int) -> int:
    return _ceil_div(number, multiple) * multiple


class _Cuts(NamedTuple):
    piece_length: int
    pieces_per_segment: int
    pieces: int
    pieces_per_block: int
    blocks: int


def _cut_row(layout: Layout, columns: int, segments: int, lanes: int) -> _Cuts:
    """This fixes the order of a row's sum, so it must depend on nothing but that row's layout."""
    direction, length = layout.direction, columns * segments
    block_length = max(
        length if layout.is_ragged else BLOCK_LENGTH.get(direction, length), _ceil_div(length, MOST_BLOCKS)
    )
    granule = {"packed": lanes, "across": RUN}.get(direction, RUN * lanes)
    piece_length = _round_up(_ceil_div(columns, _ceil_div(columns, block_length)), granule)
    pieces_per_segment = _ceil_div(columns, piece_length)
    pieces = segments * pieces_per_segment
    pieces_per_block = _ceil_div(pieces, _ceil_div(length, block_length))
    return _Cuts(piece_length, pieces_per_segment, pieces, pieces_per_block, _ceil_div(pieces, pieces_per_block))


def crowds_the_cache(layout: Layout) -> bool:
    """Whether a row's entries are so far apart that they all fall in one or two of the cache's sets."""
    return layout.reduced[0].strides[0] % 2048 == 0


def _band(layout: Layout, cuts: _Cuts, is_wide: bool, is_cached: bool, vector_bytes: int) -> int:
    if layout.is_ragged:
        return cuts.piece_length
    if layout.direction == "along":
        return min(cuts.piece_length, LONGEST_BAND)
    if layout.direction != "across" or not is_wide:
        return cuts.piece_length
    if crowds_the_cache(layout):  # a vector that takes part of a line needs the rest to stay for the next rows
        return 2 * RUN if cuts.blocks == 1 and vector_bytes >= 64 else RUN
    return cuts.piece_length if is_cached else BAND_ACROSS


def divide(layout: Layout, lanes: int, itemsize: int, most_threads: int, splits_rows: bool) -> tuple[Schedule, Tiling]:
    direction, (rows, _), (columns, _) = layout.direction, layout.kept[0], layout.reduced[0]
    columns = max(columns, 1)  # ragged rows may all be empty
    slabs, segments = (math.prod(size for size, _ in group[1:]) for group in (layout.kept, layout.reduced))
    groups = (slabs if direction == "across" else rows) if layout.is_ragged else 1
    length = _ceil_div(columns * segments, groups)
    elements = slabs * rows * length
    threads = max(1, min(most_threads, elements // ELEMENTS_PER_THREAD))
    cuts, is_cached = _cut_row(layout, columns, segments, lanes), elements * itemsize <= CACHED_BYTES

    if direction == "packed":
        tile_rows = _round_up(PACKED_TILE_ELEMENTS // cuts.piece_length, lanes)
    elif direction != "across":
        tile_rows = max(1, min(MOST_TILE_ROWS // 4, TILE_ELEMENTS // length))
    else:
        narrowest = max(NARROWEST_STRIP if is_cached else 2 * NARROWEST_STRIP, 4 * TILE_ELEMENTS // length)
        strips = max(rows // narrowest, _ceil_div(rows, MOST_TILE_ROWS))
        if cuts.blocks < threads or not splits_rows:  # only tiles can occupy the threads
            strips = max(strips, _ceil_div(threads, slabs))
        tile_rows = _round_up(_ceil_div(rows, strips), lanes)
    tables = KERNEL_TABLES + cuts.blocks
    tile_rows = min(rows, tile_rows, TABLES_BYTES // (TABLE_ROW_BYTES * tables) // lanes * lanes)
    tiles_per_slab = _ceil_div(rows, tile_rows)
    tiles = slabs * tiles_per_slab

    def busiest_thread(tasks: int) -> float:
        """Its fraction of the work."""
        return _ceil_div(tasks, threads) / tasks

    is_by_blocks = splits_rows and busiest_thread(cuts.blocks) < 0.8 * busiest_thread(tiles)
    tasks = tiles * cuts.blocks if is_by_blocks else tiles
    table_bytes = _round_up(tile_rows, lanes) * TABLE_ROW_BYTES
    buffer_columns = cuts.pieces * cuts.piece_length
    buffer_bytes = (tile_rows if direction == "along" else _round_up(tile_rows, lanes)) * buffer_columns * itemsize
    tile_threads, block_threads = (1, min(threads, cuts.blocks)) if is_by_blocks else (min(threads, tiles), 1)
    schedule = Schedule(
        tasks=tiles,
        threads=tile_threads,
        max_threads=max(tile_threads, block_threads),
        batch=_ceil_div(BATCH_ELEMENTS * tasks, elements) if elements > threads * STEALING_ELEMENTS else 0,
        releases_gil=elements > 4096,
    )
    return schedule, Tiling(
        slab_dimensions=len(layout.kept) - 1,
        segment_dimensions=len(layout.reduced) - 1,
        block_threads=block_threads,
        tiles_per_slab=tiles_per_slab,
        tile_rows=tile_rows,
        band=_band(layout, cuts, tile_rows > lanes, is_cached, lanes * itemsize),
        table_bytes=table_bytes,
        buffer_offset=HEADER_BYTES + tables * table_bytes,
        buffer_columns=buffer_columns,
        buffer_bytes=buffer_bytes if buffer_bytes <= BUFFER_BYTES and not layout.is_ragged else 0,
        **cuts._asdict(),
    )
