"""One module for each kind of array. Each runs any `Op` through its `apply`, and knows none by name."""

import dataclasses

from softmaxx.cpu.calls import Kernel

Axis = int | tuple[int, ...] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """A primitive that works on the rows of its first input, `x`. Other inputs broadcast against that."""

    kernel: Kernel
    writes_elements: bool = True  # its first result has x's shape
    row_results: tuple[tuple[str, float], ...] = ()  # one number a row: the name, and the value for an empty row
    row_inputs: tuple[str, ...] = ()  # a scalar, or one number a row
    widening_inputs: tuple[str, ...] = ()  # may have a larger shape than x
    matching_inputs: tuple[str, ...] = ()  # must have exactly x's shape
    computes_in_float64: bool = False
