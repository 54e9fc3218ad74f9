"""The thread count, and the Python side of the pool in kernels/pool.py: its memory, and what a fork needs."""

import contextlib
import ctypes
import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from softmaxx.cpu.compiler import jit
from softmaxx.cpu.records import LINE_BYTES, MAILBOX_BYTES, MAX_THREADS, Mailbox, Pool

_METH_FASTCALL = 0x80
_OMP_PAUSE_SOFT = 1

# PyDLL holds the GIL through each call; a private one keeps our argument types from other users of ctypes.
_python = ctypes.PyDLL(ctypes.pythonapi._name, handle=ctypes.pythonapi._handle)
_python.PyThread_allocate_lock.restype = ctypes.c_void_p
_python.PyCFunction_NewEx.restype = ctypes.py_object


def aligned_zeros(size: int) -> np.ndarray:
    """Words that share no cache line with anything else."""
    raw = np.zeros(size + 2 * LINE_BYTES, np.uint8)
    return raw[-raw.ctypes.data % LINE_BYTES :][:size].view(np.int64)


_pool = aligned_zeros(MAX_THREADS * MAILBOX_BYTES).reshape(MAX_THREADS, -1)
_python.Py_IncRef(ctypes.py_object(_pool))  # never freed: workers outlive the interpreter
chosen_count: int | None = None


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


class ThreadConfig(NamedTuple):
    threads: int
    team: int = 0  # the size of the OpenMP team that they are part of, if they are not our own workers


def set_count(threads: int) -> None:
    global count, chosen_count
    count = chosen_count = threads


def borrow_openmp(library_path: str) -> bool:
    """Let calls run on the OpenMP threads of a loaded library. Returns whether it has any.

    After its own work they spin for milliseconds, and workers of ours would have to fight them for the cores.
    """
    library, fields = ctypes.CDLL(library_path), Pool._fields
    try:
        functions = library.GOMP_parallel, library.omp_get_thread_num, library.omp_get_num_threads
        # A child that inherits a team waits for ever on threads that it does not have.
        os.register_at_fork(before=functools.partial(library.omp_pause_resource_all, _OMP_PAUSE_SOFT))
    except AttributeError:
        return False
    _pool[0, fields.index("openmp_parallel") : len(fields)] = [_address(function) for function in functions]
    return True


def _held_lock() -> int:
    lock = _python.PyThread_allocate_lock()
    _python.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
    return lock


def _address(function: Callable[..., object]) -> int:
    return ctypes.c_void_p.from_buffer(function).value or 0  # type: ignore[arg-type]


@functools.cache
def launcher() -> Callable[..., None]:
    """`launch(plan, *operands)`, as a builtin: ctypes alone would take longer than a small softmax."""
    address_of = jit.load("softmaxx.cpu.kernels.runtime")
    constants = dict(
        parallel_for=address_of("parallel_for"),
        start_thread=_address(_python.PyThread_start_new_thread),
        allocate_lock=_address(_python.PyThread_allocate_lock),
        acquire_lock=_address(_python.PyThread_acquire_lock_timed),
        release_lock=_address(_python.PyThread_release_lock),
        release_gil=_address(_python.PyEval_SaveThread),
        acquire_gil=_address(_python.PyEval_RestoreThread),
        new_reference=_address(_python.Py_NewRef),
        allocate=_address(_python.PyMem_RawMalloc),
        free=_address(_python.PyMem_RawFree),
        allocate_zeros=_address(_python.PyMem_RawCalloc),
        raise_no_memory=_address(_python.PyErr_NoMemory),
        address_from_int=_address(_python.PyLong_AsVoidPtr),
        none=id(None),
        float_type=id(float),
        int_type=id(int),
        held_lock=_held_lock(),
    )
    _pool[0, [Pool._fields.index(name) for name in constants]] = list(constants.values())
    name = ctypes.create_string_buffer(b"launch")
    method = (ctypes.c_int64 * 4)(ctypes.addressof(name), address_of("launch"), _METH_FASTCALL, 0)
    return _python.PyCFunction_NewEx(method, ctypes.py_object(_pool), ctypes.py_object((name, method)))


def xla_handler() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(jit.load("softmaxx.cpu.kernels.xla")("handler"))


def xla_header(bound: Any) -> np.ndarray:
    """What that handler needs to run a result of calls.bind. It cannot start workers, so they start now."""
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(jit.load("softmaxx.cpu.kernels.runtime")("hire"))(
        _pool.ctypes.data, count
    )
    return np.array([bound.args[0].ctypes.data, _pool.ctypes.data], np.uint64)


def _before_fork() -> None:
    """Fork with no threads of ours, so that Python has no cause to warn."""
    if _pool[0, Pool._fields.index("workers")]:
        ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(jit.load("softmaxx.cpu.kernels.runtime")("dismiss"))(_pool.ctypes.data)


def _after_fork_in_child() -> None:
    global count
    # Another thread may have been in a call at the fork, and left workers counted or tiles in their workspaces.
    _pool[0, [Pool._fields.index(name) for name in ("busy", "workers", "equipped")]] = 0
    _pool[1:, Mailbox._fields.index("lock")] = 0
    count = chosen_count or _default_count()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
