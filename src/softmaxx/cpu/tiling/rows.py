"""Binds a kernel to a layout, once, so that each call with that layout costs next to nothing."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from softmaxx.core.iteration import Argument, Layout
from softmaxx.core.kernels import Kernel
from softmaxx.cpu.compiler import jit
from softmaxx.cpu.records import WORD, Access, Operand, Plan, Traffic, Variant
from softmaxx.cpu.runtime import threads
from softmaxx.cpu.tiling import plans

STREAMED_BYTES = 32 << 20
STREAMED_LENGTH = 2048  # shorter rows would be mostly ends


def type_code(dtype: np.dtype) -> str:
    if dtype.kind in "fiub":
        return dtype.str
    return "bfloat16" if dtype.isnative else "swapped bfloat16"


def _operand(argument: Argument, position: int, layout: Layout) -> Operand:
    lanes = layout.kept[0] if argument.per_row or layout.direction == "across" else layout.reduced[0]
    stride = lanes.strides[position] if lanes.size > 1 else argument.dtype.itemsize
    access: Access = "adjacent" if stride == argument.dtype.itemsize else "strided" if stride else "repeated"
    return Operand(argument.name, type_code(argument.dtype), access, argument.per_row)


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
    kernel: Kernel, compute: np.dtype, layout: Layout, arguments: Sequence[Argument], crew: threads.ThreadConfig
) -> Callable[..., None]:
    """A function of the arguments, none of which may be empty. Each is a NumPy array, a float or an address."""
    lanes = jit.vector_bytes() // compute.itemsize
    plan = plans.divide(layout, lanes, compute.itemsize, crew.threads, kernel.cuts_rows)
    operands = tuple(_operand(argument, position, layout) for position, argument in enumerate(arguments))
    last_columns = 1 << ((layout.reduced[0].size - 1) % lanes).bit_length() if layout.direction == "packed" else 0
    traffic = _traffic(layout, plan, operands, arguments)
    variant = Variant(
        kernel.options, compute.str, layout.direction, plan.stash_bytes > 0, operands, traffic, last_columns
    )
    address_of = jit.load(kernel.program, variant)
    plan = plan._replace(
        run_tile=address_of("run_tile"),
        close=address_of("close"),
        prologue=address_of("prologue"),
        epilogue=address_of("epilogue"),
        team=crew.team,
        flushes_subnormals=kernel.flushes_subnormals and not _needs_subnormals(arguments),
    )
    dimensions = [layout.kept[0], layout.reduced[0], *layout.kept[1:], *layout.reduced[1:]]
    return _launcher_of([*plan, *(word for size, strides in dimensions for word in (size, *strides))])


@functools.cache
def bind_shares(program: str, variant: Hashable, crew: threads.ThreadConfig) -> Callable[..., None]:
    """For a kernel that walks its operands itself, and takes plain integers too. Each thread runs one share of it."""
    plan = Plan(*[0] * len(Plan._fields))._replace(
        run_tile=jit.load(program, variant)("run_share"),
        team=crew.team,
        releases_gil=1,
        tile_threads=crew.threads,
        tiles=crew.threads,
    )
    return _launcher_of(plan)


def _launcher_of(numbers: Sequence[int]) -> Callable[..., None]:
    words = threads.aligned_zeros(WORD * len(numbers))
    words[:] = numbers
    return functools.partial(threads.launcher(), words)
