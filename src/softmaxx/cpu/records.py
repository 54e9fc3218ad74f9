"""What Python and the machine code both know: the layout of the memory they share, and kernel variants."""

from typing import NamedTuple

WORD = 8
WORKSPACE_BYTES = 5 << 19  # each thread's scratch memory; pages it never touches cost nothing
HEADER_BYTES = 512  # the start of a workspace, where the tiles in hand are described
TABLE_ROW_BYTES = 128  # the most that a table holds about one row
KERNEL_TABLES = 4  # a kernel's own; one for each block follows
RUN = 4  # vectors that a sweep handles at once
BAND_ACROSS = 3 * RUN  # columns that a sweep across a wide tile streams at once
MAX_OPERANDS = 16
MAX_THREADS = 256
MAILBOX_BYTES = 1024
LINE_BYTES = 128  # two cache lines, which some processors fetch as a pair


class Plan(NamedTuple):
    """The words that steer a call. After them come the dimensions, each a size and every operand's stride:
    that of a tile's rows, that of a segment's columns, the other kept ones, the other reduced ones."""

    run_tile: int
    close: int
    prologue: int  # prologue(call, workspace) runs once before the tiles, and the epilogue after them; 0 for none
    epilogue: int
    team: int  # how many OpenMP threads to run on; 0 to use our own workers
    flushes_subnormals: int
    releases_gil: int
    tile_threads: int
    block_threads: int
    batch: int
    kept_dimensions: int
    reduced_dimensions: int
    tiles: int
    tiles_per_slab: int
    tile_rows: int
    blocks: int
    pieces: int
    pieces_per_block: int
    pieces_per_segment: int
    piece_length: int
    band: int
    table_bytes: int
    stash_offset: int
    stash_columns: int
    stash_bytes: int


class Pool(NamedTuple):
    """The head of the thread pool's memory. Worker k's mailbox lies k * MAILBOX_BYTES in."""

    busy: int
    workers: int
    equipped: int  # how many mailboxes have a workspace
    workspaces: int  # a list of those that callers use
    parallel_for: int
    start_thread: int
    allocate_lock: int
    acquire_lock: int
    release_lock: int
    release_gil: int
    acquire_gil: int
    new_reference: int
    allocate: int
    allocate_zeros: int
    free: int
    raise_no_memory: int
    address_from_int: int
    none: int
    float_type: int
    int_type: int
    held_lock: int
    openmp_parallel: int
    openmp_member: int
    openmp_members: int


class Mailbox(NamedTuple):
    state: int
    lock: int
    workspace: int
    pool: int
    member: int
