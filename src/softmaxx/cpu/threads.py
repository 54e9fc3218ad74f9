"""The worker threads and their count. No other file starts a thread."""

import atexit
import contextlib
import ctypes
import functools
import math
import os
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from softmaxx.cpu import jit
from softmaxx.cpu.records import LINE_BYTES, MAILBOX_BYTES, MAX_THREADS, WORKSPACE_BYTES, Mailbox, Pool

_BUSY, _WORKERS, _CONSTANTS = map(Pool._fields.index, ("busy", "workers", "parallel_for"))
_METH_FASTCALL = 0x80

# PyDLL holds the GIL through each call; a private one keeps our argument types from other users of ctypes.
_python = ctypes.PyDLL(ctypes.pythonapi._name, handle=ctypes.pythonapi._handle)
_python.PyThread_allocate_lock.restype = ctypes.c_void_p
_python.PyCFunction_NewEx.restype = ctypes.py_object


def aligned_zeros(size: int) -> np.ndarray:
    """Words that share no cache line with anything else."""
    raw = np.zeros(size + 2 * LINE_BYTES, np.uint8)
    return raw[-raw.ctypes.data % LINE_BYTES :][:size].view(np.int64)


_pool = aligned_zeros(MAX_THREADS * MAILBOX_BYTES).reshape(MAX_THREADS, -1)
_workers: list[threading.Thread] = []
_lock = threading.RLock()
_chosen_count: int | None = None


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


def set_count(threads: int) -> None:
    global count, _chosen_count
    count = _chosen_count = threads


def _held_lock() -> int:
    lock = _python.PyThread_allocate_lock()
    _python.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
    return lock


def _address(function: Callable[..., object]) -> int:
    return ctypes.c_void_p.from_buffer(function).value or 0  # type: ignore[arg-type]


@functools.cache
def launcher() -> Callable[..., None]:
    """`launch(plan, *arrays)`, as a builtin: ctypes alone would take longer than a small softmax."""
    address_of = jit.load("runtime")
    header = Pool(
        busy=0,
        workers=0,
        workspaces=0,
        parallel_for=address_of("parallel_for"),
        acquire_lock=_address(_python.PyThread_acquire_lock_timed),
        release_lock=_address(_python.PyThread_release_lock),
        release_gil=_address(_python.PyEval_SaveThread),
        acquire_gil=_address(_python.PyEval_RestoreThread),
        new_reference=_address(_python.Py_NewRef),
        allocate_zeros=_address(_python.PyMem_RawCalloc),
        raise_no_memory=_address(_python.PyErr_NoMemory),
        none=id(None),
        held_lock=_held_lock(),
    )
    _pool[0, _CONSTANTS : len(header)] = header[_CONSTANTS:]  # another thread may be using the words before
    name = ctypes.create_string_buffer(b"launch")
    method = (ctypes.c_int64 * 4)(ctypes.addressof(name), address_of("launch"), _METH_FASTCALL, 0)
    return _python.PyCFunction_NewEx(method, ctypes.py_object(_pool), ctypes.py_object((name, method)))


def start_workers(threads: int) -> None:
    """Have enough workers for a call on this many threads, the caller's included."""
    if len(_workers) >= threads - 1:
        return
    serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(jit.load("runtime")("serve"))

    def work(member: int, workspace: np.ndarray) -> None:  # the argument keeps the workspace alive
        serve(_pool.ctypes.data, member)

    with _lock, contextlib.suppress(RuntimeError):  # if no thread can start, those there are do the work
        for member in range(len(_workers) + 1, threads):
            workspace = aligned_zeros(WORKSPACE_BYTES)
            lock = int(_pool[member, Mailbox._fields.index("lock")]) or _held_lock()
            _pool[member, : len(Mailbox._fields)] = Mailbox(0, lock, workspace.ctypes.data)
            worker = threading.Thread(target=work, args=(member, workspace), name=f"softmaxx-{member}", daemon=True)
            worker.start()
            _workers.append(worker)
            _pool[0, _WORKERS] = member


@atexit.register
def _stop_workers() -> None:
    with _lock:
        if _workers:
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(jit.load("runtime")("dismiss"))(_pool.ctypes.data)
        while _workers:
            _workers.pop().join()


def _before_fork() -> None:
    """Fork with no threads of ours: the child inherits nothing half done, and Python has no cause to warn."""
    _lock.acquire()
    _stop_workers()


def _after_fork_in_child() -> None:
    global count
    _pool[0, _BUSY] = 0
    count = _chosen_count or _default_count()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_after_fork_in_child)
