"""The description of a primitive, from which every backend runs, differentiates, batches and compiles it."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from softmaxx.core.kernels import Kernel
from softmaxx.core.types import Array, Axis, Shape


class Role(enum.Enum):
    """How an operand of an op on rows relates to the first one, x."""

    BROADCAST = enum.auto()  # to x's shape
    WIDENING = enum.auto()  # broadcasts with x, and may have the larger shape
    MATCHING = enum.auto()  # has x's shape, and takes part in type promotion
    PROBABILITIES = enum.auto()  # floats in x's shape
    PER_ROW = enum.auto()  # a scalar, or one number a row
    LABELS = enum.auto()  # one integer a row
    PER_CLASS = enum.auto()  # one number for each place along the axis
    LISTS = enum.auto()  # for each row, a dense list along the last axis, whose length sets that of such results
    ROW_DATA = enum.auto()  # the same, of any length; rows may share one
    SEED = enum.auto()  # one random float64, which stands for an independent one at each entry
    BOUNDS = enum.auto()  # cuts axis 0 of a 2-D x into ragged rows: row g is x[bounds[g] : bounds[g + 1]]


class Result(NamedTuple):
    """For an op on rows, `shape` is "entries", "rows", "lists" (several numbers a row) or "total"."""

    name: str
    shape: str
    dtype: Literal["input", "loss", "float64", "index"] = "input"  # a loss is never of a half type
    empty: float | None = None  # the value where there is nothing to add up; None if a row needs an entry
    is_scratch: bool = False  # only the kernel needs it, so it is not returned
    follows_x: bool = False  # for an op on matrices: its axes, but for the last, have the same order in memory as x's


_ROW_SHAPES = "entries", "rows", "lists", "total"
OUT = Result("out", "entries")
OPS: dict[str, Op] = {}

# Any op on rows may get these. The backends add them: a masked array's mask, and the bounds of ragged groups.
_ADDED_BY_BACKENDS = {"x": Role.BROADCAST, "mask": Role.BROADCAST, "bounds": Role.BOUNDS}


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """A primitive on rows, ragged groups or matrices. Its first operand is always called x.

    Attributes:
        operands: For an op on rows, the Role of each operand but x. For an op on matrices, the dimensions of each, as
            in einsum: {"x": "n d", "centers": "k d"}, with "..." for any. Its results' shapes are written the same way,
            and may also name an integer option, or an operand for its whole shape. A first "*" stands for leading axes
            that broadcast. An operand that starts with "~" broadcasts to its dimensions. A call passes only the
            operands that it has, and none is called "out".
        formula: `formula(context, x, **operands)` gives the results from plain array functions: see
            backends/formulas.py. It serves devices with no kernel, and autodiff of it every gradient with no VJP.
        kernel: Machine code for the same results.
        eager: For an op on matrices, in place of a kernel: a function like the formula, which only ever sees real
            arrays that need no gradient. So it can work in place, and loop as the sizes require. Nothing checks its
            operands or converts its results.
        options: The NamedTuple class of a call's static settings, which must be literals. The formula sees them, but
            the kernel does not: its compile-time settings are its own fields.
        vjps: By operand, `vjp(backward, *gradients of the results)`: see backends/vjp.py. It gives that operand's
            gradient, before any broadcasting is undone; or a dict of several, by name. A result's gradient has the
            shape that the caller got, so pass a row's to `backward.apply` as a PER_ROW operand, which lines it up.
        saves: By operand, the operands and results that its VJP reads. The default is every operand.
        fused_vjps: For a total, by the operands whose gradients are needed: an op that gives those times
            "grad_scale" and then the total, for less than the cost of two passes.
        logits: The operands that only a softmax reads, so that shifting a row changes no result but "logsumexp".
        chunked: How it works on rows that are cut into chunks, as in Dask.
    """

    name: str
    operands: Mapping[str, Role | str]
    results: tuple[Result, ...] = (OUT,)
    _: dataclasses.KW_ONLY
    formula: Callable[..., Sequence[Array]] | None = None  # None if only NumPy arrays come to it
    kernel: Kernel | None = None
    eager: Callable[..., Sequence[Array]] | None = None
    options: Callable[..., tuple[object, ...]] | None = None
    vjps: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    saves: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    fused_vjps: Mapping[tuple[str, ...], Op] = dataclasses.field(default_factory=dict)
    logits: tuple[str, ...] = ()
    chunked: Chunked | None = None
    check: Callable[[Mapping[str, Any]], None] | None = None  # raises if the dimensions, by name, do not go together
    x_name: str = "x"  # in error messages
    computes_in_float64: bool = False
    autocasts: bool = False  # under CUDA autocast it gives float32, as its counterpart in PyTorch does
    mixes_rows: bool = False  # one row's results depend on other rows, as in a mean
    is_composite: bool = False  # its formula only combines other ops' results, so it is as quick and as accurate

    def __post_init__(self) -> None:
        assert OPS.setdefault(self.name, self) is self, f"there are two ops called {self.name}"
        for name, shape, *_ in self.results:
            assert self.is_on_matrices or shape in _ROW_SHAPES, f"{name} has shape {shape!r}; use one of {_ROW_SHAPES}"

    def __reduce__(self) -> tuple[Callable[[str], Op], tuple[str]]:
        return _op_named, (self.name,)

    def role(self, name: str) -> Role | str:
        role = self.operands.get(name, _ADDED_BY_BACKENDS.get(name))
        assert role is not None, f"the op {self.name} has no operand {name!r}; declare it"
        return role

    @property
    def is_on_matrices(self) -> bool:
        return "x" in self.operands

    @property
    def has_leading_axes(self) -> bool:
        return str(self.operands.get("x")).startswith("*")

    @property
    def returned(self) -> list[Result]:
        return [result for result in self.results if not result.is_scratch]


def _op_named(name: str) -> Op:
    return OPS[name]


class Call(NamedTuple):
    """All of one use of an op but its operands' values, which are arrays or floats."""

    op: Op
    names: tuple[str, ...]  # of the operands, from x on
    axis: Axis
    dtype: str | None  # of the results; None to follow x
    keepdims: bool
    options: tuple[object, ...] | None

    def saved_names(self, needed: Iterable[str]) -> tuple[str, ...]:
        """The operands and results that the VJPs of these operands read."""
        read = {"bounds", *(each for name in needed for each in self.op.saves.get(name, self.names))}
        return tuple(name for name in (*self.names, *(each.name for each in self.op.returned)) if name in read)


class Chunked(Protocol):
    """An online softmax over chunks that never meet. The methods take NumPy arrays of x's rank."""

    summarise: Op  # of the op's operands
    write: Op  # of those and a "chunk_weight" for each row: gives a chunk's entries
    record: np.dtype  # of a summary

    def pack(self, *results: np.ndarray | float) -> np.ndarray:
        """Summaries, from the results of `summarise` and the temperature."""

    def merge(self, summaries: np.ndarray, axis: Shape, keepdims: bool) -> np.ndarray: ...

    def chunk_weight(self, own: np.ndarray, whole: np.ndarray) -> np.ndarray: ...

    def row_result(self, whole: np.ndarray, name: str, dtype: str) -> np.ndarray: ...
