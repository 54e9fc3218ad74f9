"""Binds a kernel to a layout, once, so that each call with that layout costs next to nothing."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from softmaxx.core.iteration import Argument, Layout
from softmaxx.core.kernels import Kernel
from softmaxx.cpu.compiler import jit
from softmaxx.cpu.records import WORD, Plan
from softmaxx.cpu.runtime.threads import ThreadConfig, aligned_zeros, launcher
from softmaxx.cpu.tiling import plans
from softmaxx.cpu.tiling.variants import KERNELS, Operand, Traffic, Variant

STREAMED_BYTES = 32 << 20
STREAMED_LENGTH = 2048  # shorter rows would be mostly ends


def _operand(argument: Argument, position: int, layout: Layout) -> Operand:
    lanes = layout.kept[0] if argument.per_row or layout.direction == "across" else layout.reduced[0]
    return Operand.of(argument.name, argument.dtype, lanes.size, lanes.strides[position], argument.per_row)


def _needs_subnormals(arguments: Sequence[Argument]) -> bool:
    """bfloat16 promises its own, which are float32's. A temperature can magnify one that adding a bias made."""
    names = {argument.name for argument in arguments}
    return {"bias", "temperature"} <= names or any(argument.dtype.name == "bfloat16" for argument in arguments)


def _traffic(layout: Layout, plan: Plan, operands: Sequence[Operand], arguments: Sequence[Argument]) -> Traffic:
    entries = math.prod(size for size, _ in layout.kept + layout.reduced)
    size = entries * arguments[0].dtype.itemsize
    if layout.is_ragged or size <= plans.CACHED_BYTES:
        return "cached"
    if layout.direction == "across" and plan.blocks == 1:  # in a crowded cache, prefetching pays only from memory
        return "cached" if plans.crowds_the_cache(layout) and size < STREAMED_BYTES else "rows ahead"
    if layout.direction == "packed":
        return "rows ahead"
    is_large = any(each.name == "out" and entries * each.dtype.itemsize >= STREAMED_BYTES for each in arguments)
    is_dense = all(operand.per_row or operand.access != "strided" for operand in operands)
    is_long = layout.direction == "along" and layout.reduced[0].size >= STREAMED_LENGTH
    return "streamed" if is_large and is_dense and is_long else "columns ahead"


def bind(
    kernel: Kernel, compute: np.dtype, layout: Layout, arguments: Sequence[Argument], threads: ThreadConfig
) -> Callable[..., None]:
    """A function of the arguments, none of which may be empty. Each is a NumPy array, a float or an address."""
    lanes = jit.vector_bytes() // compute.itemsize
    plan = plans.divide(layout, lanes, compute.itemsize, threads.threads, kernel.splits_rows)
    operands = tuple(_operand(argument, position, layout) for position, argument in enumerate(arguments))
    last_columns = 1 << ((layout.reduced[0].size - 1) % lanes).bit_length() if layout.direction == "packed" else 0
    traffic = _traffic(layout, plan, operands, arguments)
    variant = Variant(
        kernel, compute.str, layout.direction, plan.stash_bytes > 0, operands, traffic, last_columns, layout.is_ragged
    )
    address_of = jit.load(KERNELS, variant)
    plan = plan._replace(
        run_tile=address_of("run_tile"),
        close=address_of("close"),
        prologue=address_of("prologue"),
        epilogue=address_of("epilogue"),
        team=threads.team,
        flushes_subnormals=kernel.flushes_subnormals and not _needs_subnormals(arguments),
    )
    dimensions = [layout.kept[0], layout.reduced[0], *layout.kept[1:], *layout.reduced[1:]]
    return _launcher_of([*plan, *(word for size, strides in dimensions for word in (size, *strides))])


def _launcher_of(numbers: Sequence[int]) -> Callable[..., None]:
    words = aligned_zeros(WORD * len(numbers))
    words[:] = numbers
    return functools.partial(launcher(), words)
