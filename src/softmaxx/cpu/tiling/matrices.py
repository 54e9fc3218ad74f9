"""Binds a kernel on whole matrices to the shapes and strides of its arrays."""

from collections.abc import Callable, Sequence

from softmaxx.core.iteration import ArrayLayout
from softmaxx.core.kernels import MatrixKernel
from softmaxx.cpu.compiler import jit
from softmaxx.cpu.runtime.structs import MAX_OPERANDS, Schedule
from softmaxx.cpu.runtime.threads import ThreadConfig, bind_plan
from softmaxx.cpu.tiling.variants import KERNELS, MatrixVariant, Operand

_COST_PER_THREAD = 1 << 15  # less work than this does not repay waking a worker


def bind(kernel: MatrixKernel, arrays: Sequence[ArrayLayout], threads: ThreadConfig) -> Callable[..., None]:
    """Returns `launch(*operands)`, which takes a NumPy array, a float or an address for each of `arrays`."""
    assert len(arrays) <= MAX_OPERANDS
    kernel, arrays = kernel.specialise(arrays)
    operands, shapes = [], {}
    words: list[int] = []
    for position, (name, shape, strides, dtype) in enumerate(arrays):
        if name in kernel.operands:
            size, stride = (shape[-1], strides[-1]) if shape else (1, 0)
            operands.append((Operand.of(name, dtype, size, stride), position, len(shape)))
            words += (*shape, *strides)
            shapes[name] = shape
    x = next(array for array in arrays if array.name == "x")
    width = shapes[kernel.unrolled][-1] if kernel.unrolled else 0
    variant = MatrixVariant(kernel, "f8" if x.dtype.itemsize == 8 else "f4", tuple(operands), width)
    worthwhile = max(1, min(threads.threads, kernel.cost(shapes) // _COST_PER_THREAD))
    tasks = kernel.tasks(shapes, worthwhile)
    count = max(1, min(tasks, worthwhile))
    schedule = Schedule(
        tasks=tasks,
        threads=count,
        max_threads=count,
        batch=tasks > count,
        team=threads.team,
        flushes_subnormals=kernel.flushes_subnormals,
    )
    return bind_plan(jit.load(KERNELS, variant), schedule, words)
