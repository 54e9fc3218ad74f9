"""Binds a kernel on rows to a layout, once, so that each call with that layout costs next to nothing."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from softmaxx.core.iteration import Argument, Layout
from softmaxx.core.kernels import Kernel
from softmaxx.cpu.compiler import jit
from softmaxx.cpu.runtime.threads import ThreadConfig, bind_plan
from softmaxx.cpu.tiling.plans import CACHED_BYTES, Tiling, crowds_the_cache, divide
from softmaxx.cpu.tiling.variants import KERNELS, Operand, Traffic, Variant

STREAMED_BYTES = 32 << 20
STREAMED_LENGTH = 2048  # shorter rows would be mostly ends


def _operand(argument: Argument, position: int, layout: Layout) -> Operand:
    lanes = layout.kept[0] if argument.per_row or layout.direction == "across" else layout.reduced[0]
    return Operand.of(argument.name, argument.dtype, lanes.size, lanes.strides[position], argument.per_row)


def _needs_subnormals(operands: Sequence[Operand]) -> bool:
    """We promise bfloat16's subnormals, which are float32's. And a temperature can magnify one that a bias made."""
    names = {operand.name for operand in operands}
    return {"bias", "temperature"} <= names or any(operand.dtype.endswith("bfloat16") for operand in operands)


def _traffic(layout: Layout, tiling: Tiling, operands: Sequence[Operand], arguments: Sequence[Argument]) -> Traffic:
    entries = math.prod(size for size, _ in layout.kept + layout.reduced)
    size = entries * arguments[0].dtype.itemsize
    if layout.is_ragged or size <= CACHED_BYTES:
        return "cached"
    if layout.direction == "across" and tiling.blocks == 1:  # in a crowded cache, prefetching pays only from memory
        return "cached" if crowds_the_cache(layout) and size < STREAMED_BYTES else "rows ahead"
    if layout.direction == "packed":
        return "rows ahead"
    is_large = any(each.name == "out" and entries * each.dtype.itemsize >= STREAMED_BYTES for each in arguments)
    is_dense = all(operand.per_row or operand.access != "strided" for operand in operands)
    is_long = layout.direction == "along" and layout.reduced[0].size >= STREAMED_LENGTH
    return "streamed" if is_large and is_dense and is_long else "columns ahead"


def bind(
    kernel: Kernel, compute: np.dtype, layout: Layout, arguments: Sequence[Argument], threads: ThreadConfig
) -> Callable[..., None]:
    """Returns `launch(*operands)`, which takes a NumPy array, a float or an address for each of the arguments.

    None may be empty, except that ragged rows may have no entries at all.
    """
    lanes = jit.vector_bytes() // compute.itemsize
    schedule, tiling = divide(layout, lanes, compute.itemsize, threads.threads, kernel.splits_rows)
    operands = tuple(_operand(argument, position, layout) for position, argument in enumerate(arguments))
    variant = Variant(
        kernel=kernel,
        compute=compute.str,
        direction=layout.direction,
        has_buffers=tiling.buffer_bytes > 0,
        operands=operands,
        traffic=_traffic(layout, tiling, operands, arguments),
        last_columns=1 << ((layout.reduced[0].size - 1) % lanes).bit_length() if layout.direction == "packed" else 0,
        is_ragged=layout.is_ragged,
    )
    flushes_subnormals = kernel.flushes_subnormals and not _needs_subnormals(operands)
    schedule = schedule._replace(team=threads.team, flushes_subnormals=flushes_subnormals)
    dimensions = [layout.kept[0], layout.reduced[0], *layout.kept[1:], *layout.reduced[1:]]
    words = [*tiling, *(word for size, strides in dimensions for word in (size, *strides))]
    return bind_plan(jit.load(KERNELS, variant), schedule, words)
