"""One module for each kind of array. Each runs any `Op` through its `apply`, and knows none by name."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from softmaxx.core.kernels import Kernel

Axis = int | tuple[int, ...] | None
Shape = tuple[int, ...]


class Role(enum.Enum):
    """How an input relates to the first one, x."""

    BROADCAST = enum.auto()  # to x's shape
    WIDENING = enum.auto()  # broadcasts with x, and may have the larger shape
    MATCHING = enum.auto()  # has x's shape, and as much say in the precision
    PROBABILITIES = enum.auto()  # floats in x's shape
    PER_ROW = enum.auto()  # a scalar, or one number a row
    LABELS = enum.auto()  # one integer a row
    PER_CLASS = enum.auto()  # one number for each place along the axis
    LISTS = enum.auto()  # for each row, a dense list along the last axis, whose length sets that of such results
    SEED = enum.auto()  # one random float64, which stands for an independent one at each entry


class Result(NamedTuple):
    name: str
    extent: Literal["entries", "rows", "lists", "total"]  # a number for each entry, one or several a row, or one in all
    empty: float | None = None  # the value where there is nothing to add up; None if a row needs an entry
    is_loss: bool = False  # it is never of a half type
    is_wide: bool = False  # it is float64
    is_index: bool = False  # it is int64, and a formula that is being differentiated is handed it by name
    is_scratch: bool = False  # only the CPU kernel needs it, so it is not returned


OUT = Result("out", "entries")

# derivative(run, saved, *gradients of the results) gives an input's gradient, before any broadcasting is undone.
# `run(op, x, others)` applies another op along the same axes, and `run.gradient_of(name)` gives another input's
# gradient. `saved` holds inputs and results by name.
Derivative = Callable[..., Any]

OPS: dict[str, "Op"] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """A primitive that works on the rows of its first input, x.

    `formula(rows, x, **others)` gives the same results from plain array functions: see `formulas.Rows`. It serves
    devices that have no kernel, and every derivative that `derivatives` lacks.
    """

    name: str
    kernel: Kernel  # an op that only a derivative runs may have NotImplemented, and then always uses its formula
    formula: Callable[..., Any]
    results: tuple[Result, ...] = (OUT,)
    roles: Mapping[str, Role] = dataclasses.field(default_factory=dict)  # BROADCAST, if not listed
    derivatives: Mapping[str, Derivative] = dataclasses.field(default_factory=dict)
    saves: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)  # what each reads; else the inputs
    with_gradient: "Op | None" = None  # for a total: gives its gradient times "grad_scale", then the total itself
    x_name: str = "x"  # in error messages
    computes_in_float64: bool = False
    autocasts: bool = False  # under CUDA autocast it gives float32, as its counterpart in PyTorch does
    mixes_rows: bool = False  # one row's results depend on other rows, as in a mean
    is_composite: bool = False  # its formula only combines other ops' results, so it is as quick and as accurate
    in_parts: "InParts | None" = None

    def __post_init__(self) -> None:
        assert OPS.setdefault(self.name, self) is self

    def __reduce__(self) -> tuple[Any, ...]:
        return _op_named, (self.name,)

    def role(self, name: str) -> Role:
        return self.roles.get(name, Role.BROADCAST)

    @property
    def returned(self) -> list[Result]:
        return [result for result in self.results if not result.is_scratch]


def _op_named(name: str) -> Op:
    return OPS[name]


class InParts(Protocol):
    """How an op works on rows that are cut into parts, which never meet. The methods take NumPy arrays of x's rank."""

    summarise: Op  # of the op's inputs
    write: Op  # of those and a "share" for each row: gives a part's entries
    record: Any  # the dtype of a summary

    def pack(self, *results: Any) -> Any:
        """Summaries, from the results of `summarise` and the temperature."""

    def merge(self, parts: Any, axis: Shape, keepdims: bool) -> Any: ...

    def share(self, part: Any, whole: Any) -> Any: ...

    def of_rows(self, whole: Any, name: str, dtype: str) -> Any:
        """The result of this name."""


PullBack = Callable[..., Sequence[Any]]


class Routine(NamedTuple):
    """A function of whole matrices, with one result. Its inputs are arrays or None, and it may take settings by name.

    `forward(crew, needs, *inputs)` returns the result and a PullBack. That takes the result's gradient, once, and
    gives those of the first `differentiable` inputs, or None where `needs` is False. `formula(tools, *inputs)` gives
    the result from plain array functions and `formulas.Tools`, for everything else that an Op's formula is for.

    A PullBack for NumPy is also handed those inputs again. It must keep no view of any input: one of a tensor's memory
    may be stale by then.
    """

    forward: Callable[..., tuple[Any, PullBack]]
    formula: Callable[..., Any]
    differentiable: int
    is_for_numpy: bool = True  # if not, `forward` takes tensors as they are, on any device
