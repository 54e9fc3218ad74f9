"""Runs a plan on its operands. Every way in, from Python or from XLA, ends here."""

from softmaxx.cpu.compiler.control import Exports, for_range, when
from softmaxx.cpu.compiler.isa import float_mode
from softmaxx.cpu.compiler.memory import Struct, call_c
from softmaxx.cpu.compiler.values import Value
from softmaxx.cpu.runtime.pool import parallel_for
from softmaxx.cpu.runtime.structs import MAX_OPERANDS, Arguments, Pool, Schedule
from softmaxx.cpu.runtime.workspaces import callers_workspace


def new_arguments(plan: Value, pool: Value) -> Struct:
    """The caller fills in the operands' addresses."""
    return Struct.on_stack(Arguments, MAX_OPERANDS, plan=plan, pool=pool)


def run_plan(arguments: Struct) -> None:
    """Needs no GIL. On one thread it does not touch the pool's code, so small calls never have to compile that."""
    schedule = Struct(Schedule, arguments.plan, is_constant=True)
    with callers_workspace(arguments) as workspace:
        with when(schedule.prologue != 0):
            call_c(schedule.prologue, arguments.address, workspace)
        with when(schedule.threads == 1), float_mode(schedule.flushes_subnormals):
            for task in for_range(0, schedule.tasks):
                call_c(schedule.run_task, arguments.address, task, workspace)
            with when(schedule.drain != 0):
                call_c(schedule.drain, workspace)
        with when(schedule.threads > 1):
            parallel_for(
                schedule,
                arguments.pool,
                workspace=workspace,
                body=schedule.run_task,
                context=arguments.address,
                indices=schedule.tasks,
                threads=schedule.threads,
                drain=schedule.drain,
            )
        with when(schedule.epilogue != 0):
            call_c(schedule.epilogue, arguments.address, workspace)


def start_workers_for(plan: Value, pool: Value) -> None:
    """Needs the GIL."""
    schedule = Struct(Schedule, plan)
    with when(schedule.max_threads > 1):
        call_c(Struct(Pool, pool).start_workers, pool, schedule.max_threads, schedule.team)


def exports(variant: None) -> Exports:
    """For plain ctypes, which fills in the Arguments itself."""
    return {
        "start_workers_for": start_workers_for,
        "run_plan": lambda arguments: run_plan(Struct(Arguments, arguments)),
    }
