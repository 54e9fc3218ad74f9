"""The one kernel that walks rows. A family of functions plugs five steps into it.

- `read(tile, columns)` gives a chunk's inputs.
- `summarise(tile, inputs)` gives a tuple of columns about them.
- `merge(tile, summaries)` reduces several summaries, which stand side by side, to one.
- `finish(tile, summary, stores)` stores the rows' results if `stores`, and gives what the write needs.
- `write(tile, settings, inputs, columns)` gives the chunk's results.
"""

import triton
import triton.language as tl

from softmaxx.gpu.tiles import Group, Operands, Scalar, Setup, Tile, locate, store

# A row fits in one chunk, and so is read once. Or one program loops over it twice. Or it is split among programs,
# which in a first launch gather their parts' summaries, and in a second merge them and write their parts.
RESIDENT, LOOPED, GATHER, SCATTER = map(tl.constexpr, range(4))


@triton.jit
def _side_by_side(first: Group, second: Group) -> Group:
    pairs = ()  # type: Group
    for i in tl.static_range(len(first)):
        pairs += (tl.where(tl.arange(0, 2)[None, :] == 0, first[i], second[i]),)
    return pairs


@triton.jit
def _summarise_part(
    tile: Tile, start: Scalar, stop: Scalar, read: tl.constexpr, summarise: tl.constexpr, merge: tl.constexpr
) -> Group:
    columns = tl.arange(0, tile.setup.width)[None, :]
    summary = summarise(tile, read(tile, start + columns))
    start += tile.setup.width
    while start < stop:
        latest = summarise(tile, read(tile, tl.multiple_of(start, tile.setup.width) + columns))
        summary = merge(tile, _side_by_side(summary, latest))
        start += tile.setup.width
    return summary


@triton.jit
def _sweep_tile(
    tile: Tile,
    chunks_per_part: Scalar,
    partials: Scalar,
    stage: tl.constexpr,
    parts: tl.constexpr,
    fields: tl.constexpr,
    read: tl.constexpr,
    summarise: tl.constexpr,
    merge: tl.constexpr,
    finish: tl.constexpr,
    write: tl.constexpr,
) -> None:
    index, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    columns = tl.arange(0, tile.setup.width)[None, :]
    if stage == RESIDENT:
        inputs = read(tile, columns)
        settings = finish(tile, summarise(tile, inputs), True)
        if tile.operands.out is not None:
            store(tile, columns, write(tile, settings, inputs, columns))
    else:
        start = part * chunks_per_part * tile.setup.width
        stop = tl.minimum((part + 1) * chunks_per_part * tile.setup.width, tile.length)
        if stage != LOOPED:
            lines = partials + (index * tile.setup.height + tl.arange(0, tile.setup.height)[:, None]) * (fields * parts)
        if stage == SCATTER:
            summaries = ()  # type: Group
            for i in tl.static_range(fields):
                summaries += (tl.load(lines + i * parts + tl.arange(0, parts)[None, :]),)
            summary = merge(tile, summaries)
        else:
            summary = _summarise_part(tile, start, stop, read, summarise, merge)
        if stage == GATHER:
            for i in tl.static_range(fields):
                tl.store(lines + i * parts + part, summary[i])
        else:
            settings = finish(tile, summary, part == 0)
            if tile.operands.out is not None:
                # Backwards, as the chunks that were read last are the likeliest to be cached.
                chunk = (stop - 1) // tile.setup.width
                while chunk * tile.setup.width >= start:
                    at = chunk * tile.setup.width + columns
                    store(tile, at, write(tile, settings, read(tile, at), at))
                    chunk -= 1


@triton.jit
def sweep(
    operands: Operands,
    setup: Setup,
    kept: Group,
    reduced: Group,
    length: Scalar,
    divisors: Scalar,
    chunks_per_part: Scalar,
    partials: Scalar,
    stage: tl.constexpr,
    parts: tl.constexpr,
    fields: tl.constexpr,
    read: tl.constexpr,
    summarise: tl.constexpr,
    merge: tl.constexpr,
    finish: tl.constexpr,
    write: tl.constexpr,
) -> None:
    """The grid is (tiles, parts). A part that lies past the end of its rows has an empty summary."""
    slab, rows = locate(setup, kept, tl.program_id(0).to(tl.int64))
    _sweep_tile(
        Tile(operands, setup, kept, reduced, length, slab, rows, divisors),
        *(chunks_per_part, partials, stage, parts, fields),
        *(read, summarise, merge, finish, write),
    )
