"""Applies any function entry by entry. It is traced into the kernel, with VectorMaths as its first argument."""

from __future__ import annotations

from collections.abc import Callable

from softmaxx.core import splitmix
from softmaxx.core.kernels import Elementwise
from softmaxx.cpu.compiler.control import Exports, Variable
from softmaxx.cpu.compiler.memory import WORD, load
from softmaxx.cpu.compiler.values import F64, I64, Value, first_lanes, join, vector, where
from softmaxx.cpu.kernels.activations.maths import VectorMaths
from softmaxx.cpu.tiling.context import Context, tile_function
from softmaxx.cpu.tiling.pieces import Piece, Run
from softmaxx.cpu.tiling.sweeps import PlainSum, reduce_rows, write_rows
from softmaxx.cpu.tiling.variants import Variant
from softmaxx.cpu.tiling.views import Position


def _uniforms(piece: Piece, at: Position) -> Value:
    """A function of the seed and the entry's place in C order, so it depends on neither strides nor threads.

    The seed's strides are those of a C-contiguous array. They are never followed: they only give that place.
    """
    ctx, view = piece.ctx, piece.views["seed"]
    seed_address = ctx.views(ctx.arguments)["seed"].address
    steps = vector(range(ctx.lanes), I64) * (view.column_stride // WORD)
    return splitmix.uniforms(load(seed_address, F64), (view.address_of(at) - seed_address) // WORD + steps, I64, F64)


def _evaluator(piece: Piece, row: Value) -> Callable[[Run], list[list[Value]]]:
    """Gives a run's vectors for each of the function's results."""
    ctx, kernel = piece.ctx, piece.ctx.kernel(Elementwise)
    views = {name: view for name, view in piece.views.items() if name not in ("seed", "mask", "out", "second", "sum")}
    start = Position(row, 0, None, False)
    constants = {
        name: view.load(start).to(ctx.dtype) for name, view in views.items() if view.operand.access == "repeated"
    }

    def read(name: str, at: Position) -> Value:
        piece.prefetch(views[name], at)
        return constants[name] if name in constants else views[name].load(at).to(ctx.dtype)

    def results(run: Run) -> list[list[Value]]:
        inputs = {name: join([read(name, at) for at in run]) for name in views}
        if ctx.has("seed"):
            inputs["seed"] = join([_uniforms(piece, at) for at in run])
        found = kernel.function(VectorMaths(ctx.dtype, ctx.tolerance()), **inputs)
        outputs = found if isinstance(found, tuple) else (found,)
        if ctx.has("mask"):
            outputs = tuple(where(join([piece.views["mask"].load(at) for at in run]), 0.0, each) for each in outputs)
        return [each.split(len(run)) for each in outputs]

    return results


def _write(piece: Piece, row: Value) -> Callable[[Run], list[Value]]:
    evaluate = _evaluator(piece, row)

    def results(run: Run) -> list[Value]:
        first, *others = evaluate(run)
        for at, second in zip(run, others[0], strict=True) if others else ():
            piece.views["second"].store(at, second)
        return first

    return results


def _accumulate(piece: Piece, row: Value, summary: Variable[PlainSum]) -> None:
    evaluate, lanes = _evaluator(piece, row), piece.ctx.lanes
    for run in piece.for_runs(row):
        terms = zip(run, evaluate(run)[0], strict=True)
        summary.value = summary.value.plus([where(first_lanes(at.count, lanes), each, 0.0) for at, each in terms])


def _run(ctx: Context) -> None:
    if ctx.has("out"):
        write_rows(ctx, _write)
        return
    sums = reduce_rows(ctx, PlainSum, _accumulate)
    for row in ctx.for_rows():
        ctx.store_per_row("sum", row, sums(row).total.value())


def exports(variant: Variant) -> Exports:
    return {"run_task": tile_function(variant, lambda views, at, dtype: (), _run)}
