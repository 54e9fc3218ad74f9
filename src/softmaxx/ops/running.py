"""Settings for how functions run."""

from softmaxx.cpu.runtime.threads import MAX_THREADS
from softmaxx.cpu.runtime import threads
from softmaxx.ops import checks


def set_num_threads(n: int) -> None:
    """Let each call use at most `n` threads, the caller's included. Results do not depend on it."""
    count = checks.integer("n", n)
    if not 1 <= count <= MAX_THREADS:
        raise ValueError(f"n is {count}; pass a thread count from 1 to {MAX_THREADS}")
    threads.set_count(count)


def get_num_threads() -> int:
    """The most threads that a call uses. The default follows CPU affinity, container quota and OMP_NUM_THREADS."""
    return threads.count
