"""The Python side of the runtime: the thread count, the pool's memory, binding a plan to it, and what a fork needs."""

import contextlib
import ctypes
import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from softmaxx.cpu.compiler import jit
from softmaxx.cpu.compiler.memory import LINE_BYTES, WORD
from softmaxx.cpu.runtime import cpython
from softmaxx.cpu.runtime.structs import MAILBOX_BYTES, Mailbox, Pool, Schedule
from softmaxx.cpu.runtime.structs import MAX_THREADS as MAX_THREADS

_POOL_PROGRAM, _XLA_PROGRAM = "softmaxx.cpu.runtime.pool", "softmaxx.cpu.runtime.xla"
_OMP_PAUSE_SOFT = 1


class ThreadConfig(NamedTuple):
    threads: int
    team: int = 0  # the size of the OpenMP team that they are part of, if they are not our own workers


def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest limit, in CPUs, of this process's control groups and their parents (version 2 or 1)."""
    groups, quotas = {Path()}, [math.inf]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            own = Path(line.partition(":/")[2])
            groups |= {own, *own.parents}
    for group in groups:
        for files in [group / "cpu.max"], [Path("cpu", group, f"cpu.cfs_{part}_us") for part in ("quota", "period")]:
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                words = " ".join((root / "sys/fs/cgroup" / name).read_text() for name in files).split()
                quota, period = map(int, words)
                quotas.append(quota / period)
    return min(quota for quota in quotas if quota > 0)


def _default_count() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    wanted = int(requested) if requested.isdecimal() and int(requested) else cpus
    return math.ceil(min(cpus, wanted, cpu_quota(), MAX_THREADS))


count = _default_count()
chosen_count: int | None = None


def set_count(threads: int) -> None:
    global count, chosen_count
    count = chosen_count = threads


def _aligned_words(words: int) -> np.ndarray:
    """Zeros on cache lines of their own."""
    raw = np.zeros(words + 2 * LINE_BYTES // WORD, np.int64)
    start = -raw.ctypes.data % LINE_BYTES // WORD
    return raw[start : start + words]


_pool = _aligned_words(MAX_THREADS * MAILBOX_BYTES // WORD).reshape(MAX_THREADS, -1)


def _set_pool(**fields: int) -> None:
    for name, word in fields.items():
        _pool[0, Pool._fields.index(name)] = word


def worker_count() -> int:
    """How many threads of our own exist now."""
    return int(_pool[0, Pool._fields.index("workers")])


@functools.cache
def _launcher() -> Callable[..., None]:
    cpython.keep_forever(_pool)  # workers outlive the interpreter
    _set_pool(**cpython.system_services())
    return cpython.make_launcher(_pool.ctypes.data)


@functools.cache
def _load_pool() -> None:
    address_of = jit.load(_POOL_PROGRAM)
    _set_pool(parallel_for=address_of("parallel_for"), start_workers=address_of("start_workers"))


def bind_plan(address_of: Callable[[str], int], schedule: Schedule, words: Sequence[int]) -> Callable[..., None]:
    """`launch(*operands)` for a loaded kernel. `words` follow the schedule, for the kernel to read."""
    if schedule.max_threads > 1:
        _load_pool()
    functions = {name: address_of(name) for name in ("run_task", "drain", "prologue", "epilogue")}
    plan = _aligned_words(len(schedule) + len(words))
    plan[:] = *schedule._replace(**functions), *words
    return functools.partial(_launcher(), plan)


def borrow_openmp(library_path: str) -> bool:
    """Let calls run on the OpenMP threads of a loaded library. Returns whether it has any.

    After its own work they spin for milliseconds, and workers of ours would have to fight them for the cores.
    """
    library = ctypes.CDLL(library_path)
    try:
        _set_pool(
            openmp_parallel=cpython.c_address(library, "GOMP_parallel"),
            openmp_thread_number=cpython.c_address(library, "omp_get_thread_num"),
            openmp_thread_count=cpython.c_address(library, "omp_get_num_threads"),
        )
        # A child that inherits a team waits for ever on threads that it does not have.
        os.register_at_fork(before=functools.partial(library.omp_pause_resource_all, _OMP_PAUSE_SOFT))
    except AttributeError:
        return False
    return True


def xla_handler() -> Callable[[int], int]:
    """The ctypes function to register with XLA. Its first input is an `xla_header`; the operands follow."""
    return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(jit.load(_XLA_PROGRAM)("handler"))


def xla_header(launch: Callable[..., None]) -> np.ndarray:
    """The addresses of a bound plan, which the caller must keep alive, and of the pool."""
    assert isinstance(launch, functools.partial)
    (plan,) = launch.args
    threads = int(plan[Schedule._fields.index("max_threads")])
    if threads > 1:  # the handler has no GIL, so it cannot start workers
        start = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(jit.load(_POOL_PROGRAM)("start_workers"))
        start(_pool.ctypes.data, threads, int(plan[Schedule._fields.index("team")]))
    return np.array([plan.ctypes.data, _pool.ctypes.data], np.uint64)


def _before_fork() -> None:
    """Fork with no threads of ours, so that Python has no cause to warn."""
    if worker_count():
        ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(jit.load(_POOL_PROGRAM)("stop_workers"))(_pool.ctypes.data)


def _after_fork_in_child() -> None:
    global count
    # Another thread may have been in a call at the fork, and left workers counted or tiles in their workspaces.
    _set_pool(busy=0, workers=0, worker_workspaces=0)
    _pool[1:, Mailbox._fields.index("lock")] = 0
    count = chosen_count or _default_count()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
