"""What is fixed when a kernel is compiled. Sizes and strides are not: they are in the plan, which it reads."""

from typing import Literal, NamedTuple

import numpy as np

from softmaxx.core.iteration import Direction
from softmaxx.core.kernels import Kernel, MatrixKernel

KERNELS = "softmaxx.cpu.kernels"  # the module that the compiler asks for a variant's code

# How the lanes of one vector lie in memory.
Access = Literal["adjacent", "repeated", "strided"]

# The data fits the nearer caches; or the next rows or the next columns need prefetching; or the columns do, and the
# result is also written with non-temporal stores.
Traffic = Literal["cached", "rows ahead", "columns ahead", "streamed"]


class Operand(NamedTuple):
    name: str
    dtype: str  # NumPy's code, with byte order, or "bfloat16" or "swapped bfloat16"
    access: Access
    per_row: bool = False

    @staticmethod
    def of(name: str, dtype: np.dtype, size: int, stride: int, per_row: bool = False) -> "Operand":
        """`size` and `stride` are of the axis that vectors lie along."""
        code = dtype.str if dtype.kind in "fiub" else "bfloat16" if dtype.isnative else "swapped bfloat16"
        if size <= 1 or stride == dtype.itemsize:
            return Operand(name, code, "adjacent", per_row)
        return Operand(name, code, "strided" if stride else "repeated", per_row)


class Variant(NamedTuple):
    """Of a kernel on rows."""

    kernel: Kernel
    compute: str  # the type to compute in
    direction: Direction
    has_buffers: bool  # a copy of a tile fits in the workspace
    operands: tuple[Operand, ...]
    traffic: Traffic
    last_columns: int  # for packed rows: a power of two that covers the columns in their last vector
    is_ragged: bool = False  # the operand "bounds" is a dense, sorted list of the columns at which rows start and stop

    def has(self, name: str) -> bool:
        return any(operand.name == name for operand in self.operands)


class MatrixVariant(NamedTuple):
    kernel: MatrixKernel
    compute: str
    operands: tuple[tuple[Operand, int, int], ...]  # each with its position in the call and its number of axes
    width: int  # the row length of `kernel.unrolled`
