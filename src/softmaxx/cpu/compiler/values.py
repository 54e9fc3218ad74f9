"""Scalars and vectors whose operators emit LLVM instructions."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from softmaxx.cpu.compiler.ir import emit

BOOL, I32, I64, F32, F64 = (np.dtype(name) for name in ("bool", "int32", "int64", "float32", "float64"))


@functools.cache
def llvm_type(dtype: np.dtype, lanes: int = 0) -> str:
    if lanes:
        return f"<{lanes} x {llvm_type(dtype)}>"
    if dtype.kind == "f":
        return {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def _operator(
    on_floats: str, on_signed: str, on_unsigned: str = "", is_reflected: bool = False
) -> Callable[[Value, Value | float], Value]:
    opcodes = {"f": on_floats, "i": on_signed}
    is_comparison = "cmp" in on_signed

    def apply(self: Value, other: Value | float) -> Value:
        left, right = promote(other, self) if is_reflected else promote(self, other)
        opcode = opcodes.get(left.dtype.kind, on_unsigned or on_signed)
        return Value(emit.pure(f"{opcode} {left}, {right.name}"), BOOL if is_comparison else left.dtype, left.lanes)

    return apply


class Value:
    """A vector, or a scalar if `lanes` is 0. Scalars and Python numbers broadcast, as in NumPy."""

    __slots__ = "dtype", "lanes", "name"

    def __init__(self, name: str, dtype: np.dtype, lanes: int = 0) -> None:
        self.name, self.dtype, self.lanes = name, dtype, lanes

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", is_reflected=True)
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")  # of counts, which are never negative
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr", "lshr")
    __and__ = __rand__ = _operator("", "and")
    __or__ = __ror__ = _operator("", "or")
    __xor__ = _operator("", "xor")
    __lt__, __le__ = _operator("fcmp olt", "icmp slt", "icmp ult"), _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__, __ge__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt"), _operator("fcmp oge", "icmp sge", "icmp uge")
    __eq__, __ne__ = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")  # type: ignore[assignment]

    def __str__(self) -> str:
        """As an operand in LLVM IR."""
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known until the kernel runs; use `where` or `when`")

    def __neg__(self) -> Value:
        return self.like(emit.pure(f"fneg {self}")) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return intrinsic("fabs", self)

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    def like(self, name: str) -> Value:
        """Another value of the same type."""
        return Value(name, self.dtype, self.lanes)

    def full(self, number: float) -> Value:
        return constant(number, self.dtype, self.lanes)

    def _cast(self, opcode: str, dtype: np.dtype) -> Value:
        return Value(emit.pure(f"{opcode} {self} to {llvm_type(dtype, self.lanes)}"), dtype, self.lanes)

    def to(self, dtype: np.dtype) -> Value:
        """Convert by value."""
        old, is_signed = self.dtype, self.dtype.kind == "i"
        if llvm_type(old) == llvm_type(dtype):
            return self.view(dtype)
        if old.kind == "f" and dtype.kind == "f":
            return self._cast("fpext" if dtype.itemsize > old.itemsize else "fptrunc", dtype)
        if dtype.kind == "f":
            return self._cast("sitofp" if is_signed else "uitofp", dtype)
        if old.kind == "f":
            return self._cast("fptosi", dtype)
        return self._cast("trunc" if dtype.itemsize < old.itemsize else "sext" if is_signed else "zext", dtype)

    def view(self, dtype: np.dtype) -> Value:
        """The same bits as another type. A vector keeps its size, so it may get more or fewer lanes."""
        if dtype.itemsize != self.dtype.itemsize:
            lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
            return Value(emit.pure(f"bitcast {self} to {llvm_type(dtype, lanes)}"), dtype, lanes)
        is_same = llvm_type(dtype) == llvm_type(self.dtype)
        return Value(self.name, dtype, self.lanes) if is_same else self._cast("bitcast", dtype)

    @property
    def bits(self) -> Value:
        return self.view(np.dtype(f"i{self.dtype.itemsize}"))

    def broadcast(self, lanes: int) -> Value:
        """Repeat a scalar or a shorter vector."""
        if self.lanes == lanes:
            return self
        if self.lanes:
            return self.shuffle([lane % self.lanes for lane in range(lanes)])
        if not self.name.startswith("%"):
            return Value(f"splat ({self})", self.dtype, lanes)
        return from_lanes([self]).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], second: Value | None = None) -> Value:
        """Pick lanes by number. Those of `second` are numbered after this vector's."""
        second = self.like("poison") if second is None else second
        return Value(emit.pure(f"shufflevector {self}, {second}, {vector(lanes, I32)}"), self.dtype, len(lanes))

    def lane(self, number: int) -> Value:
        return Value(emit.pure(f"extractelement {self}, i32 {number}"), self.dtype)

    def split(self, parts: int) -> list[Value]:
        lanes = self.lanes // parts
        return [self.shuffle(range(i * lanes, (i + 1) * lanes)) for i in range(parts)] if parts > 1 else [self]

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """One scalar from all the lanes, by halves."""
        return combine(*self.split(2)).reduce(combine) if self.lanes > 1 else self.lane(0)

    def _packed(self) -> str:
        return f"i{self.lanes} " + emit.pure(f"bitcast {self} to i{self.lanes}")

    def mask(self) -> Value:
        """A bit for each lane that is True."""
        return Value(emit.pure(f"zext {self._packed()} to i64"), I64)

    def count(self) -> Value:
        return intrinsic("ctpop", self.mask())

    def leading_zeros(self) -> Value:
        return self.like(emit.pure(call_text("ctlz", self.type, self, "i1 0")))

    def trailing_zeros(self) -> Value:
        return self.like(emit.pure(call_text("cttz", self.type, self, "i1 0")))

    def all(self) -> Value:
        return Value(emit.pure(f"icmp eq {self._packed()}, -1"), BOOL)


Int: TypeAlias = Value | int  # an int64 scalar, which may be known when compiling


def _literal(number: float, dtype: np.dtype) -> str:
    if dtype.kind != "f":
        return str(int(number))
    return "0x" + struct.pack(">d", ctypes.c_float(number).value if dtype == F32 else number).hex()


def constant(number: float, dtype: np.dtype = I64, lanes: int = 0) -> Value:
    return Value(_literal(number, dtype), dtype).broadcast(lanes)


def vector(numbers: Sequence[float], dtype: np.dtype) -> Value:
    return _vector(tuple(numbers), dtype)


@functools.cache
def _vector(numbers: tuple[float, ...], dtype: np.dtype) -> Value:
    elements = ", ".join(f"{llvm_type(dtype)} {_literal(number, dtype)}" for number in numbers)
    return Value(f"<{elements}>", dtype, len(numbers))


def from_lanes(scalars: Sequence[Value]) -> Value:
    built = Value("poison", scalars[0].dtype, len(scalars))
    for lane, scalar in enumerate(scalars):
        built = built.like(emit.pure(f"insertelement {built}, {scalar}, i32 {lane}"))
    return built


def join(parts: Sequence[Value]) -> Value:
    """One long vector. Its registers take each instruction in turn, which hides latency: exp runs 1.4x faster."""
    if len(parts) == 1:
        return parts[0]
    lower, upper = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return lower.shuffle(range(2 * lower.lanes), upper)


def as_value(number: Value | float) -> Value:
    if isinstance(number, Value):
        return number
    return constant(number, BOOL if isinstance(number, bool) else I64 if isinstance(number, int) else F64)


def promote(*operands: Value | float) -> list[Value]:
    """To one number of lanes. The Values must have the same type, which Python numbers then take."""
    traced = [operand for operand in operands if isinstance(operand, Value)] or [as_value(operands[0])]
    dtype, lanes = traced[0].dtype, 0
    for each in traced:
        assert each.dtype == dtype, f"{each.dtype} meets {dtype}; convert one with `to`"
        lanes = max(lanes, each.lanes)
    return [each.broadcast(lanes) if isinstance(each, Value) else constant(each, dtype, lanes) for each in operands]


def call_text(name: str, returns: str, *arguments: Value | str) -> str:
    """A call of an LLVM intrinsic. The parser declares it, and works out which overload is meant."""
    return f"call {returns} @llvm.{name}({', '.join(map(str, arguments))})"


def intrinsic(name: str, *operands: Value | float) -> Value:
    """One whose operands and result all have the same type."""
    first, *others = promote(*operands)
    return first.like(emit.pure(call_text(name, first.type, first, *others)))


def where(condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
    yes, no = promote(chosen, otherwise)
    lanes = max(condition.lanes, yes.lanes)
    yes, no = yes.broadcast(lanes), no.broadcast(lanes)
    return yes.like(emit.pure(f"select {condition.broadcast(lanes) if condition.lanes else condition}, {yes}, {no}"))


def maximum(first: Value | float, second: Value | float) -> Value:
    """`second` if either is NaN, which makes it one x86 instruction."""
    first, second = promote(first, second)
    return where(first > second, first, second)


def minimum(first: Value | float, second: Value | float) -> Value:
    """`second` if either is NaN."""
    first, second = promote(first, second)
    return where(first < second, first, second)


def clip(value: Value, bound: float) -> Value:
    return maximum(-bound, minimum(bound, value))


def first_lanes(count: Int | None, lanes: int) -> Value:
    """True in the lanes below `count`, which is at most `lanes`. None stands for all."""
    return constant(True, BOOL, lanes) if count is None else vector(range(lanes), I32) < as_value(count).to(I32)


def lanes_from_bits(bits: Value, lanes: int) -> Value:
    """True in lane i if bit i is set."""
    low = bits.name if 8 * bits.dtype.itemsize == lanes else emit.pure(f"trunc {bits} to i{lanes}")
    return Value(emit.pure(f"bitcast i{lanes} {low} to {llvm_type(BOOL, lanes)}"), BOOL, lanes)


def transpose(vectors: Sequence[Value]) -> list[Value]:
    """Transpose a square of lanes by swapping ever smaller blocks."""
    square, size = list(vectors), len(vectors)
    block = size // 2
    while block:
        for upper in (i for i in range(size) if not i & block):
            a, b = square[upper], square[upper + block]
            square[upper] = a.shuffle([size + j - block if j & block else j for j in range(size)], b)
            square[upper + block] = a.shuffle([size + j if j & block else j + block for j in range(size)], b)
        block //= 2
    return square
