"""Names a kernel and its compile-time options, for whichever device runs it."""

from collections.abc import Hashable
from typing import NamedTuple

LONGEST_PACKED_FOR_LOGS = 112  # their lanes hold more to merge
TOP_P_SLACK = 1 - 2.0**-50  # 0.07 * 100 is just over 7, yet 7 of 100 equal entries reach 0.07


class Kernel(NamedTuple):
    program: str  # a module of cpu.kernels
    options: Hashable = None
    flushes_subnormals: bool = False
    longest_packed: int = 63  # up to this length, transposing rows costs less than adding up each one's lanes
    cuts_rows: bool = True  # so that threads can share one
    is_elementwise: bool = False  # it has no rows, so any stretch of memory can serve as one
