"""The worker threads, and a parallel loop on them. No other file starts a thread.

They are native threads that never run Python, so an interrupt or a patched `threading` cannot leave them half made.

The caller works too. Each member has its own share of the indices, so that repeated calls find their data in
the same cache, and in a long loop then helps with the others'. A worker that is slow to wake is simply not waited for.

A loop may run on another library's OpenMP team instead. Its members then use the workers' workspaces.
"""

from typing import Any, NamedTuple

from softmaxx.cpu.codegen import simd
from softmaxx.cpu.codegen.bridge import address_of, compiled, traced
from softmaxx.cpu.codegen.memory import (
    Record,
    atomic_add,
    atomic_load,
    atomic_swap,
    call_c,
    compare_and_swap,
    on_stack,
    prefetch,
    store,
)
from softmaxx.cpu.codegen.simd import Flag, Int
from softmaxx.cpu.records import LINE_BYTES, MAILBOX_BYTES, WORKSPACE_BYTES, Mailbox, Pool

IDLE, ASLEEP, RUNNING, DISMISSED, GONE = range(5)  # any other state is the address of a loop on offer
SPINS = 4000  # about 0.1 ms: bridges the gap between calls in a loop, and wastes little otherwise
FOREVER, NAP_MICROSECONDS = -1, 50

pause, store_word, prefetch_words = traced(simd.pause), traced(store), traced(prefetch)


class Loop(NamedTuple):
    body: int  # body(context, index, workspace)
    close: int  # close(workspace), which each member calls last; 0 for none
    context: int
    indices: int
    members: int
    batch: int  # how many indices to claim at a time; 0 if shares are too short to be worth helping with
    flushes_subnormals: int
    team: int  # the size of the OpenMP team to run on; 0 for our own workers


class _Outing(NamedTuple):
    pool: int
    loop: int
    workspace: int  # the caller's


def parallel_for(pool: Record, workspace: Int, loop: Loop) -> None:
    record = Record(Loop, on_stack(len(loop)))
    record.set(**loop._asdict())
    call_c(pool.parallel_for, pool.address, record.address, workspace)


@traced
def _mailbox(pool: Record, member: Int) -> Record:
    return Record(Mailbox, pool.address + member * MAILBOX_BYTES)


@traced
def _next_index(pool: Record, member: Int) -> Int:
    """The address of a member's counter, far enough from the state that no prefetcher takes both."""
    return _mailbox(pool, member).address + MAILBOX_BYTES // 2


@traced
def _loop_at(address: Int) -> Record:
    return Record(Loop, address)


@traced
def _share_among(loop: Record, members: Int) -> None:
    loop.set(members=members, batch=simd.where(members == 1, 0, loop.batch))


@traced
def _in_float_mode(loop: Record, run: Any, *arguments: Any) -> None:
    with simd.float_mode(loop.flushes_subnormals):
        run(loop, *arguments)


@compiled
def _run_range(loop: Record, workspace: Int, start: Int, stop: Int) -> None:
    body, context = loop.body, loop.context
    for index in range(start, stop):
        call_c(body, context, index, workspace)


@compiled
def _run_share(loop: Record, workspace: Int, pool: Record, owner: Int) -> None:
    start, stop = loop.indices * owner // loop.members, loop.indices * (owner + 1) // loop.members
    if not loop.batch:
        _run_range(loop, workspace, start, stop)
        return
    while True:
        first = start + atomic_add(_next_index(pool, owner), loop.batch)
        if first >= stop:
            return
        _run_range(loop, workspace, first, first + loop.batch if first + loop.batch < stop else stop)


@compiled
def _take_part(loop: Record, workspace: Int, pool: Record, member: Int) -> None:
    for turn in range(loop.members if loop.batch else 1):
        _run_share(loop, workspace, pool, (member + turn) % loop.members)
    if member == 0:
        for absent in range(1, loop.members):
            state = _mailbox(pool, absent).address
            if atomic_load(state) == loop.address and compare_and_swap(state, loop.address, IDLE):
                _run_share(loop, workspace, pool, absent)
    if loop.close:
        call_c(loop.close, workspace)


@compiled
def _post(pool: Record, member: Int, state: Int) -> None:
    mailbox = _mailbox(pool, member)
    if atomic_swap(mailbox.address, state) == ASLEEP:
        call_c(pool.release_lock, mailbox.lock)


@compiled
def _wait(pool: Record, spins: Int) -> Int:
    """Spin at first, then nap: what we wait for may need this very core."""
    if spins < SPINS:
        pause()
    else:
        call_c(pool.acquire_lock, pool.held_lock, NAP_MICROSECONDS, 0)
    return spins + 1


@compiled
def _serve_team(outing: Record, loop: Record, pool: Record) -> None:
    """OpenMP may grant fewer threads than were asked for. Its counts are C ints."""
    member, granted = call_c(pool.openmp_member) & 0xFFFFFFFF, call_c(pool.openmp_members) & 0xFFFFFFFF
    workspace = _mailbox(pool, member).workspace if 0 < member < loop.members else outing.workspace
    while member < loop.members:
        _in_float_mode(loop, _take_part, workspace, pool, member)
        member += granted


def _team_main(address: Int) -> None:
    outing = Record(_Outing, address)
    _serve_team(outing, Record(Loop, outing.loop), Record(Pool, outing.pool))


@traced
def _run_on_team(pool: Record, loop: Record, workspace: Int) -> None:
    """The whole team comes, even if few have work: asking for fewer would make OpenMP end the rest."""
    outing = Record(_Outing, on_stack(len(_Outing._fields)))
    outing.set(pool=pool.address, loop=loop.address, workspace=workspace)
    call_c(pool.openmp_parallel, address_of(_team_main, words=1), outing.address, loop.team, 0)


@compiled
def _run_on_workers(pool: Record, loop: Record, workspace: Int) -> None:
    members = loop.members
    for member in range(1, members):
        _post(pool, member, loop.address)
    _in_float_mode(loop, _take_part, workspace, pool, 0)
    for member in range(1, members):
        state, spins = _mailbox(pool, member).address, 0
        while atomic_load(state) == RUNNING:
            spins = _wait(pool, spins)


@compiled
def _parallel_for(pool: Record, loop: Record, workspace: Int) -> None:
    members = 1
    has_pool = loop.members > 1 and compare_and_swap(pool.address, 0, 1)  # another thread's call may have it
    if has_pool:
        helpers = pool.equipped if loop.team else pool.workers
        members = loop.members if loop.members <= helpers else helpers + 1
    _share_among(loop, members)
    if loop.batch:
        for member in range(members):
            store_word(_next_index(pool, member), 0)
    if loop.team and members > 1:
        _run_on_team(pool, loop, workspace)
    else:
        _run_on_workers(pool, loop, workspace)
    if has_pool:
        atomic_swap(pool.address, 0)


@compiled
def _serve(pool: Record, member: Int) -> None:
    mailbox, spins = _mailbox(pool, member), 0
    while True:
        state = atomic_load(mailbox.address)
        if state == DISMISSED:
            atomic_swap(mailbox.address, GONE)
            return
        if state != IDLE:
            prefetch_words(state)
            if compare_and_swap(mailbox.address, state, RUNNING):
                _in_float_mode(_loop_at(state), _take_part, mailbox.workspace, pool, member)
                atomic_swap(mailbox.address, IDLE)
            spins = 0
        elif spins < SPINS:
            spins = _wait(pool, spins)
        elif compare_and_swap(mailbox.address, IDLE, ASLEEP):
            call_c(pool.acquire_lock, mailbox.lock, FOREVER, 0)
            spins = 0


def _worker_main(mailbox_address: Int) -> None:
    mailbox = Record(Mailbox, mailbox_address)
    _serve(Record(Pool, mailbox.pool), mailbox.member)


@traced
def new_workspace(pool: Record) -> Int:
    """Aligned, with a spare line in front of it, and never freed. It is 0 if memory runs out."""
    block = call_c(pool.allocate_zeros, WORKSPACE_BYTES + 2 * LINE_BYTES, 1)
    return simd.where(block == 0, 0, (block + 2 * LINE_BYTES - 1) & -LINE_BYTES)


@traced
def _equip_next(pool: Record) -> Flag:
    mailbox = _mailbox(pool, pool.equipped + 1)
    mailbox.set(workspace=new_workspace(pool))
    pool.set(equipped=pool.equipped + (mailbox.workspace != 0).to(simd.I64))
    return mailbox.workspace != 0


@traced
def _start_worker(pool: Record, member: Int) -> Flag:
    mailbox = _mailbox(pool, member)
    with simd.when(mailbox.lock == 0):
        mailbox.set(lock=call_c(pool.allocate_lock))

    def start() -> Flag:
        call_c(pool.acquire_lock, mailbox.lock, 0, 0)  # held from now on, save to wake the worker
        mailbox.set(state=IDLE, pool=pool.address, member=member)
        return call_c(pool.start_thread, address_of(_worker_main, words=1), mailbox.address) != -1

    return simd.choose((member <= pool.equipped) & (mailbox.lock != 0), start, lambda: simd.as_value(False))


@traced
def _set_workers(pool: Record, workers: Int) -> None:
    pool.set(workers=workers)


@compiled
def hire(pool: Record, members: Int, team: Int) -> None:
    """Needs the GIL. If a thread cannot start, those there are do the work."""
    if (pool.equipped if team else pool.workers) + 1 < members and compare_and_swap(pool.address, 0, 1):
        while pool.equipped + 1 < members and _equip_next(pool):
            pass
        while not team and pool.workers + 1 < members and _start_worker(pool, pool.workers + 1):
            _set_workers(pool, pool.workers + 1)
        atomic_swap(pool.address, 0)


@compiled
def _dismiss(pool: Record) -> None:
    spins = 0
    while not compare_and_swap(pool.address, 0, 1):
        spins = _wait(pool, spins)
    for member in range(1, pool.workers + 1):
        _post(pool, member, DISMISSED)
    for member in range(1, pool.workers + 1):
        while atomic_load(_mailbox(pool, member).address) != GONE:
            _wait(pool, SPINS)
    _wait(pool, SPINS)  # lets the system finish removing them
    _set_workers(pool, 0)
    atomic_swap(pool.address, 0)


EXPORTS = {
    "parallel_for": lambda pool, loop, workspace: _parallel_for(Record(Pool, pool), _loop_at(loop), workspace),
    "hire": lambda pool, members: hire(Record(Pool, pool), members, 0),
    "dismiss": lambda pool: _dismiss(Record(Pool, pool)),
}
