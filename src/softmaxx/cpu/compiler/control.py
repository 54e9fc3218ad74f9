"""Branches, loops, variables and functions in traced code.

The Python body of a loop or branch runs once, to emit its instructions. So a Python name that it assigns is of no
use afterwards, and `break` and `return` must not leave it. Keep what changes in a `Variable`.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Generic, TypeAlias, TypeVar

from softmaxx.cpu.compiler import trees
from softmaxx.cpu.compiler.ir import emit
from softmaxx.cpu.compiler.values import I64, Int, Value, as_value

if TYPE_CHECKING:
    from softmaxx.cpu.compiler.isa import InstructionSet

T = TypeVar("T")
Body: TypeAlias = Callable[..., Int | None]  # traces a C function that takes int64s and returns one
Exports: TypeAlias = dict[str, Body]


class Variable(Generic[T]):
    """Holds a Value or a tree of them. LLVM keeps it in registers."""

    def __init__(self, initial: T) -> None:
        self._slots = trees.map_leaves(lambda leaf: leaf.like(emit.alloca(leaf.type)), initial)
        self.value = initial

    @property
    def value(self) -> T:
        return trees.map_leaves(lambda at: at.like(emit.instruction(f"load {at.type}, ptr {at.name}")), self._slots)

    @value.setter
    def value(self, tree: T) -> None:
        def assign(slot: Value, leaf: Value) -> None:
            assert leaf.type == slot.type, f"a Variable of {slot.type} cannot hold {leaf.type}"
            emit.line(f"store {leaf}, ptr {slot.name}")

        trees.map_leaves(assign, self._slots, tree)


def _labels(count: int) -> list[str]:
    return [emit.new_name("b") for _ in range(count)]


@contextlib.contextmanager
def _block(label: str, following: str) -> Iterator[None]:
    emit.line(f"{label}:")
    with emit.scope():
        yield
    emit.line(f"br label %{following}")


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    """`if condition:`"""
    body, done = _labels(2)
    emit.line(f"br {condition}, label %{body}, label %{done}")
    with _block(body, done):
        yield
    emit.line(f"{done}:")


def choose(condition: Value, usual: Callable[[], T], rare: Callable[[], T]) -> T:
    """`usual() if condition else rare()`"""
    yes, no, done = _labels(3)
    emit.line(f'br {condition}, label %{yes}, label %{no}, !prof !{{!"branch_weights", i32 99, i32 1}}')
    with _block(yes, done):
        result = Variable(usual())
    with _block(no, done):
        result.value = rare()
    emit.line(f"{done}:")
    return result.value


@contextlib.contextmanager
def loop() -> Iterator[Callable[[Value], None]]:
    """`while True:`. It gives `break_if(condition)`."""
    head, done = _labels(2)

    def break_if(condition: Value) -> None:
        (rest,) = _labels(1)
        emit.line(f"br {condition}, label %{done}, label %{rest}\n{rest}:")

    emit.line(f"br label %{head}")
    with _block(head, head):
        yield break_if
    emit.line(f"{done}:")


def for_range(start: Int, stop: Int, step: Int = 1) -> Iterator[Value]:
    """`range(start, stop, step)`, for a step above 0."""
    counter = Variable(as_value(start))
    with when(as_value(start) < stop), loop() as break_if:
        index = counter.value
        yield index
        counter.value = following = index + step
        break_if(following >= stop)


def for_vectors(start: Int, stop: Int, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """The index and lane count of each vector. The body is traced for whole ones, with None, and then for the last."""
    whole = stop - (as_value(stop) - start) % lanes
    for index in for_range(start, whole, lanes):
        yield index, None
    with when(whole < stop):
        yield whole, stop - whole


def _define(name: str, body: Body, linkage: str) -> None:
    parameters = [Value(f"%{each}", I64) for each in inspect.signature(body).parameters]
    signature = f"i64 @{name}({', '.join(map(str, parameters))})"
    with emit.function(name, f"define {linkage} {signature} nounwind {emit.isa.function_attributes}"):
        result = body(*parameters)
        emit.line(f"ret {as_value(0 if result is None else result)}")


def function_address(body: Body) -> Value:
    """Traces `body` into a C function of its own, once. It cannot use the Values of the function around it."""
    if body not in emit.function_names:
        emit.function_names[body] = emit.new_name("function")
        _define(emit.function_names[body], body, "internal")
    return Value(emit.pure(f"ptrtoint ptr @{emit.function_names[body]} to i64"), I64)


def trace(exports: Callable[[], Exports], isa: "InstructionSet") -> str:
    """The IR of a program."""
    emit.start_program(isa)
    for name, body in exports().items():
        _define(name, body, "")
    return "\n".join(emit.definitions.values())
