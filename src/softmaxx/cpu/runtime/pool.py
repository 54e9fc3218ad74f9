"""The worker threads, and a parallel loop on them. No other file starts a thread.

They are native threads that never run Python, so an interrupt or a patched `threading` cannot leave them half made.

The caller is thread 0, and works too. Each thread has its own range of the indices, so that repeated calls find their
data in the same cache, and in a long loop it then steals from the others. The caller takes over the range of a worker
that is slow to wake.

A loop may run on another library's OpenMP team instead. Its threads then use the workers' workspaces.
"""

from collections.abc import Callable
from typing import NamedTuple

from softmaxx.cpu.compiler.control import Exports, Variable, choose, for_range, function_address, loop, when
from softmaxx.cpu.compiler.isa import float_mode, pause
from softmaxx.cpu.compiler.memory import (
    Struct,
    atomic_add,
    atomic_load,
    atomic_swap,
    call_c,
    compare_and_swap,
    prefetch,
    store,
)
from softmaxx.cpu.compiler.values import Int, Value, constant, minimum, where
from softmaxx.cpu.runtime.structs import MAILBOX_BYTES, Mailbox, Pool
from softmaxx.cpu.runtime.workspaces import new_workspace

_IDLE, _ASLEEP, _RUNNING, _STOPPING, _STOPPED = range(5)  # any other state is the address of a Job on offer
_SPINS = 4000  # about 0.1 ms: bridges the gap between calls in a loop, and wastes little otherwise
_FOREVER, _NAP_MICROSECONDS = -1, 50


class Job(NamedTuple):
    """A parallel loop. The fields from `threads` on are as in a Schedule."""

    pool: int
    workspace: int  # the caller's
    body: int  # body(context, index, workspace)
    context: int
    indices: int
    threads: int
    drain: int
    batch: int
    flushes_subnormals: int
    team: int


def parallel_for(schedule: Struct, pool: Value, **fields: Int) -> None:
    """`fields` are those of a Job that the schedule does not give."""
    modes = {name: getattr(schedule, name) for name in ("batch", "flushes_subnormals", "team")}
    call_c(Struct(Pool, pool).parallel_for, Struct.on_stack(Job, 0, pool=pool, **modes, **fields).address)


def _mailbox(pool: Struct, thread: Value) -> Struct:
    return Struct(Mailbox, pool.address + thread * MAILBOX_BYTES)


def _counter(pool: Struct, thread: Value) -> Value:
    """The address of how much of a thread's range is claimed. No prefetcher takes both it and the state."""
    return _mailbox(pool, thread).address + MAILBOX_BYTES // 2


def _try_lock(pool: Struct) -> Value:
    return compare_and_swap(pool.address_of("busy"), 0, 1)


def _unlock(pool: Struct) -> None:
    atomic_swap(pool.address_of("busy"), 0)


def _post(pool: Struct, thread: Value, state: Int) -> None:
    mailbox = _mailbox(pool, thread)
    with when(atomic_swap(mailbox.address, state) == _ASLEEP):
        call_c(pool.release_lock, mailbox.lock)


def _nap(pool: Struct) -> None:
    call_c(pool.acquire_lock, pool.held_lock, _NAP_MICROSECONDS, 0)


def _wait_until(pool: Struct, is_done: Callable[[], Value], spins: int = _SPINS) -> None:
    """Spin at first, then nap: what we wait for may need this very core."""
    turns = Variable(constant(0))
    with loop() as break_if:
        break_if(is_done())
        choose(turns.value < spins, pause, lambda: _nap(pool))
        turns.value += 1


def _run_range(job_address: Value, owner: Value, workspace: Value) -> None:
    """Runs what is left of one thread's range."""
    job = Struct(Job, job_address)
    start, stop = job.indices * owner // job.threads, job.indices * (owner + 1) // job.threads
    body, context, batch = job.body, job.context, job.batch
    with loop() as break_if:
        counter = _counter(Struct(Pool, job.pool), owner)
        first = choose(batch == 0, lambda: start, lambda: start + atomic_add(counter, batch))
        for index in for_range(first, where(batch == 0, stop, minimum(first + batch, stop))):
            call_c(body, context, index, workspace)
        break_if((batch == 0) | (first + batch >= stop))


def _take_part(job_address: Value, thread: Value, workspace: Value) -> None:
    job, run_range = Struct(Job, job_address), function_address(_run_range)
    with float_mode(job.flushes_subnormals):
        for turn in for_range(0, where(job.batch != 0, job.threads, 1)):
            call_c(run_range, job_address, (thread + turn) % job.threads, workspace)
        for late in for_range(1, where(thread == 0, job.threads, 0)):
            state = _mailbox(Struct(Pool, job.pool), late).address
            with when(atomic_load(state) == job_address), when(compare_and_swap(state, job_address, _IDLE)):
                call_c(run_range, job_address, late, workspace)
        with when(job.drain != 0):
            call_c(job.drain, workspace)


def _team_main(job_address: Value) -> None:
    """OpenMP may grant fewer threads than were asked for. Its counts are C ints."""
    job = Struct(Job, job_address)
    pool = Struct(Pool, job.pool)
    own, granted = call_c(pool.openmp_thread_number) & 0xFFFFFFFF, call_c(pool.openmp_thread_count) & 0xFFFFFFFF
    for thread in for_range(own, job.threads, granted):
        workspace = where(own == 0, job.workspace, _mailbox(pool, own).workspace)
        call_c(function_address(_take_part), job_address, thread, workspace)


def _parallel_for(job_address: Value) -> None:
    job = Struct(Job, job_address)
    pool = Struct(Pool, job.pool)
    has_pool = _try_lock(pool)  # if another call has it, this one runs alone
    helpers = where(job.team != 0, pool.worker_workspaces, pool.workers)
    threads = where(has_pool, minimum(job.threads, helpers + 1), 1)
    job.set(threads=threads, batch=where(threads == 1, 0, job.batch))
    for thread in for_range(0, where(job.batch != 0, threads, 0)):
        store(_counter(pool, thread), 0)
    uses_team = (job.team != 0) & (threads > 1)
    with when(uses_team):  # ask for all of it, even if few have work: asking for fewer makes OpenMP end the rest
        call_c(pool.openmp_parallel, function_address(_team_main), job_address, job.team, 0)
    with when(~uses_team):
        for thread in for_range(1, threads):
            _post(pool, thread, job_address)
        call_c(function_address(_take_part), job_address, 0, job.workspace)
        for thread in for_range(1, threads):
            _wait_until(pool, lambda: atomic_load(_mailbox(pool, thread).address) != _RUNNING)  # noqa: B023
    with when(has_pool):
        _unlock(pool)


def _worker_main(mailbox_address: Value) -> None:
    mailbox, spins = Struct(Mailbox, mailbox_address), Variable(constant(0))
    with loop() as break_if:
        state = atomic_load(mailbox.address)
        break_if(state == _STOPPING)
        with when(state != _IDLE):
            prefetch(state)
            with when(compare_and_swap(mailbox.address, state, _RUNNING)):
                call_c(function_address(_take_part), state, mailbox.thread, mailbox.workspace)
                atomic_swap(mailbox.address, _IDLE)
            spins.value = constant(0)
        with when(state == _IDLE):
            pause()
            spins.value += 1
            with when(spins.value > _SPINS), when(compare_and_swap(mailbox.address, _IDLE, _ASLEEP)):
                call_c(Struct(Pool, mailbox.pool).acquire_lock, mailbox.lock, _FOREVER, 0)
                spins.value = constant(0)
    atomic_swap(mailbox.address, _STOPPED)


def _start_workers(pool_address: Value, threads: Value, team: Value) -> None:
    """Needs the GIL. If a thread cannot start, those there are do the work. A team needs only workspaces."""
    pool = Struct(Pool, pool_address)
    with when(where(team != 0, pool.worker_workspaces, pool.workers) + 1 < threads), when(_try_lock(pool)):
        with loop() as break_if:
            thread = pool.worker_workspaces + 1
            break_if(thread >= threads)
            workspace = new_workspace(pool)
            break_if(workspace == 0)
            _mailbox(pool, thread).set(workspace=workspace)
            pool.set(worker_workspaces=thread)
        with loop() as break_if:
            thread = pool.workers + 1
            break_if((team != 0) | (thread >= threads) | (thread > pool.worker_workspaces))
            mailbox = _mailbox(pool, thread)
            with when(mailbox.lock == 0):
                mailbox.set(lock=call_c(pool.allocate_lock))
            break_if(mailbox.lock == 0)
            call_c(pool.acquire_lock, mailbox.lock, 0, 0)  # held from now on, except to wake the worker
            mailbox.set(state=_IDLE, pool=pool_address, thread=thread)
            break_if(call_c(pool.start_thread, function_address(_worker_main), mailbox.address) == -1)
            pool.set(workers=thread)
        _unlock(pool)


def _stop_workers(pool_address: Value) -> None:
    pool = Struct(Pool, pool_address)
    _wait_until(pool, lambda: _try_lock(pool))
    for thread in for_range(1, pool.workers + 1):
        _post(pool, thread, _STOPPING)
    for thread in for_range(1, pool.workers + 1):
        _wait_until(pool, lambda: atomic_load(_mailbox(pool, thread).address) == _STOPPED, spins=0)  # noqa: B023
    _nap(pool)  # lets the system finish removing them
    pool.set(workers=0)
    _unlock(pool)


def exports(variant: None) -> Exports:
    return {"parallel_for": _parallel_for, "start_workers": _start_workers, "stop_workers": _stop_workers}
