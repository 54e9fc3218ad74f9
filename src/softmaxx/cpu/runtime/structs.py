"""The layout of the memory that both Python and the machine code use. Each field is a 64-bit word."""

from typing import NamedTuple

MAX_OPERANDS = 24
MAX_THREADS = 256
MAILBOX_BYTES = 1024
WORKSPACE_BYTES = 6 << 20  # each thread's scratch memory; pages that it never touches cost nothing
HEADER_BYTES = 512  # the start of a workspace, which kernels on rows keep from call to call


class Schedule(NamedTuple):
    """The start of a plan: what to run, and on how many threads. What follows is for the kernel to read."""

    tasks: int
    threads: int
    max_threads: int  # more than `threads` if a task runs a parallel loop of its own
    batch: int = 0  # how many tasks a thread claims at a time; 0 if they are too short to be worth stealing
    team: int = 0  # the size of the OpenMP team to run on; 0 for our own workers
    flushes_subnormals: int = 0
    releases_gil: int = 1
    # The kernel's functions. All but the first may be 0.
    run_task: int = 0  # (arguments, task, workspace)
    drain: int = 0  # (workspace), on each thread after its last task
    prologue: int = 0  # (arguments, workspace), once before the tasks
    epilogue: int = 0  # and once after them


class Arguments(NamedTuple):
    """Of one call. The operands' addresses follow."""

    plan: int
    pool: int
    from_prologue: int  # whatever it leaves for the tasks
    lacks_memory: int


class Pool(NamedTuple):
    """The head of the thread pool's memory. Worker k's mailbox lies k * MAILBOX_BYTES in."""

    busy: int
    workers: int
    worker_workspaces: int  # how many mailboxes have one
    caller_workspaces: int  # a linked list
    held_lock: int  # never released: waiting for it with a timeout is a portable sleep
    # C functions
    parallel_for: int
    start_workers: int
    start_thread: int
    allocate_lock: int
    acquire_lock: int
    release_lock: int
    malloc: int
    calloc: int
    free: int
    openmp_parallel: int
    openmp_thread_number: int
    openmp_thread_count: int


class Mailbox(NamedTuple):
    state: int
    lock: int  # the worker sleeps on it
    workspace: int
    pool: int
    thread: int
