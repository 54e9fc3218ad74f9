"""Scalars and vectors whose operators emit LLVM instructions."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from softmaxx.cpu.compiler.isa import InstructionSet

# A 64-bit integer or a flag of a kernel: a plain number in @compiled code, a Value in traced code.
Int: TypeAlias = Any
Flag: TypeAlias = Any

BOOL, I32, I64, F32, F64 = (np.dtype(name) for name in ("bool", "int32", "int64", "float32", "float64"))
_FLOAT_TYPES = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}


class Emitter:
    """Where instructions go now. There is one, as compiling holds a lock."""

    builder: ir.IRBuilder
    isa: InstructionSet


emit = Emitter()


def llvm_type(dtype: np.dtype, lanes: int = 0) -> ir.Type:
    element = (
        _FLOAT_TYPES[dtype.itemsize] if dtype.kind == "f" else ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    )
    return ir.VectorType(element, lanes) if lanes else element


def _operator(on_floats: str, on_signed: str, on_unsigned: str = "", reflected: bool = False) -> Callable[..., Value]:
    def apply(self: Value, other: Value | float) -> Value:
        left, right = _alike(other, self) if reflected else _alike(self, other)
        name = {"f": on_floats, "u": on_unsigned or on_signed}.get(left.dtype.kind, on_signed)
        return left.holding(getattr(emit.builder, name)(left.ir, right.ir))

    return apply


def _comparison(symbol: str) -> Callable[..., Any]:
    def apply(self: Value, other: Value | float) -> Value:
        left, right = _alike(self, other)
        on_floats = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"f": on_floats, "i": "icmp_signed"}.get(left.dtype.kind, "icmp_unsigned")
        return Value(getattr(emit.builder, name)(symbol, left.ir, right.ir), BOOL, left.lanes)

    return apply


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A vector, or a scalar if `lanes` is 0. Scalars and Python numbers broadcast, as in NumPy."""

    ir: Any
    dtype: np.dtype
    lanes: int = 0

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", reflected=True)
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")  # of counts, never negative
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr", "lshr")
    __and__ = __rand__ = _operator("", "and_")
    __or__ = __ror__ = _operator("", "or_")
    __xor__ = _operator("", "xor")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known until the kernel runs; use where, when or @compiled")

    def __neg__(self) -> Value:
        return self.holding(emit.builder.fneg(self.ir)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self.holding(emit.builder.not_(self.ir))

    def __abs__(self) -> Value:
        return intrinsic("fabs", self)

    def holding(self, instruction: Any) -> Value:
        return Value(instruction, self.dtype, self.lanes)

    def full(self, number: float) -> Value:
        return constant(number, self.dtype, self.lanes)

    def to(self, dtype: np.dtype) -> Value:
        """Convert by value."""
        old, signed = self.dtype, self.dtype.kind == "i"
        if old == dtype:
            return self
        if old.kind == "f" and dtype.kind == "f":
            name = "fpext" if dtype.itemsize > old.itemsize else "fptrunc"
        elif dtype.kind == "f":
            name = "sitofp" if signed else "uitofp"
        elif old.kind == "f":
            name = "fptosi"
        else:
            name = "trunc" if dtype.itemsize < old.itemsize else "sext" if signed else "zext"
        return Value(getattr(emit.builder, name)(self.ir, llvm_type(dtype, self.lanes)), dtype, self.lanes)

    def view(self, dtype: np.dtype) -> Value:
        """The same bits as another type of the same size."""
        return Value(emit.builder.bitcast(self.ir, llvm_type(dtype, self.lanes)), dtype, self.lanes)

    @property
    def bits(self) -> Value:
        return self.view(np.dtype(f"i{self.dtype.itemsize}"))

    def broadcast(self, lanes: int) -> Value:
        """Repeat a scalar or a shorter vector."""
        if self.lanes == lanes:
            return self
        if self.lanes:
            return self.shuffle([lane % self.lanes for lane in range(lanes)])
        single = emit.builder.insert_element(llvm_type(self.dtype, 1)(ir.Undefined), self.ir, ir.IntType(32)(0))
        return Value(single, self.dtype, 1).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], second: Value | None = None) -> Value:
        """Pick lanes by number. Those of `second` are numbered after this vector's."""
        picked = emit.builder.shuffle_vector(self.ir, (self if second is None else second).ir, vector(lanes, I32).ir)
        return Value(picked, self.dtype, len(lanes))

    def lane(self, number: int) -> Value:
        return Value(emit.builder.extract_element(self.ir, ir.IntType(32)(number)), self.dtype)

    def split(self, parts: int) -> list[Value]:
        lanes = self.lanes // parts
        return [self.shuffle(range(part * lanes, (part + 1) * lanes)) for part in range(parts)]

    def mask(self) -> Value:
        """A bit for each lane that is True."""
        return Value(emit.builder.zext(emit.builder.bitcast(self.ir, ir.IntType(self.lanes)), llvm_type(I64)), I64)

    def count(self) -> Value:
        return intrinsic("ctpop", self.mask())

    def all(self) -> Value:
        packed = emit.builder.bitcast(self.ir, ir.IntType(self.lanes))
        return Value(emit.builder.icmp_signed("==", packed, packed.type(-1)), BOOL)


def constant(number: float, dtype: np.dtype = I64, lanes: int = 0) -> Value:
    if lanes:
        return vector([number] * lanes, dtype)
    return Value(llvm_type(dtype)(float(number) if dtype.kind == "f" else int(number)), dtype)


def vector(numbers: Sequence[float], dtype: np.dtype) -> Value:
    elements = [constant(number, dtype).ir for number in numbers]
    return Value(llvm_type(dtype, len(numbers))(elements), dtype, len(numbers))


def join(parts: Sequence[Value]) -> Value:
    """One long vector. Its registers take each instruction in turn, which hides latency: exp runs 1.4x faster."""
    if len(parts) == 1:
        return parts[0]
    lower, upper = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return lower.shuffle(range(2 * lower.lanes), upper)


def as_value(number: Any) -> Value:
    if isinstance(number, Value):
        return number
    return constant(number, BOOL if isinstance(number, bool) else I64 if isinstance(number, int) else F64)


def _alike(*operands: Value | float) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)] or [as_value(operands[0])]
    (dtype,) = {value.dtype for value in values}
    lanes = max(value.lanes for value in values)
    return [each.broadcast(lanes) if isinstance(each, Value) else constant(each, dtype, lanes) for each in operands]


def call(name: str, returns: ir.Type, *arguments: Any) -> Any:
    """Call an LLVM intrinsic, or a function of the running process."""
    module = emit.builder.module
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return emit.builder.call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


def type_suffix(dtype: np.dtype, lanes: int) -> str:
    return f"{f'v{lanes}' if lanes else ''}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"


def intrinsic(name: str, *operands: Value | float) -> Value:
    values = _alike(*operands)
    first = values[0]
    full_name = f"llvm.{name}.{type_suffix(first.dtype, first.lanes)}"
    return first.holding(call(full_name, first.ir.type, *(value.ir for value in values)))


def where(condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
    yes, no = _alike(chosen, otherwise)
    lanes = max(condition.lanes, yes.lanes)
    yes, no = yes.broadcast(lanes), no.broadcast(lanes)
    condition = condition.broadcast(lanes) if condition.lanes else condition
    return yes.holding(emit.builder.select(condition.ir, yes.ir, no.ir))


def maximum(first: Value | float, second: Value | float) -> Value:
    """`second` if either is NaN, which makes it one x86 instruction."""
    first, second = _alike(first, second)
    return where(first > second, first, second)


def minimum(first: Value | float, second: Value | float) -> Value:
    """`second` if either is NaN."""
    first, second = _alike(first, second)
    return where(first < second, first, second)


def clip(value: Value, bound: float) -> Value:
    return maximum(-bound, minimum(bound, value))


def fma(a: Value | float, b: Value | float, c: Value | float) -> Value:
    """a * b + c, rounded once where the processor can."""
    a, b, c = _alike(a, b, c)
    return intrinsic("fma", a, b, c) if emit.isa.has_fma else a * b + c


def residual(a: Value | float, b: Value | float, c: Value | float) -> Value:
    """a * b - c for a c near the product, accurate on every processor."""
    a, b, c = _alike(a, b, c)
    if emit.isa.has_fma:
        return fma(a, b, -c)
    upper_half = -1 << (np.finfo(a.dtype).nmant // 2 + 1)  # products of halves are exact
    a_high, b_high = ((factor.bits & upper_half).view(a.dtype) for factor in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return a_high * b_high - c + a_high * b_low + a_low * b_high + a_low * b_low


def table_size(dtype: np.dtype) -> int:
    """How many entries `lookup` can hold in registers."""
    return {("avx512", 4): 16, ("avx512", 8): 16, ("avx2", 4): 8}.get((emit.isa.name, dtype.itemsize), 1)


def lookup(table: Sequence[int], index: Value) -> Value:
    """table[index % len(table)] in each lane."""
    if len(table) == 1:
        return index.full(table[0])
    registers = index.lanes * index.dtype.itemsize // emit.isa.vector_bytes
    if registers > 1:
        return join([lookup(table, part) for part in index.split(registers)])
    if index.dtype == I64:
        low, high = vector(table[:8], I64), vector(table[8:], I64)
        return index.holding(call("llvm.x86.avx512.vpermi2var.q.512", index.ir.type, low.ir, index.ir, high.ir))
    name = "llvm.x86.avx512.permvar.si.512" if index.lanes == 16 else "llvm.x86.avx2.permd"
    return index.holding(call(name, index.ir.type, vector(table, I32).ir, index.ir))


def has_scalef() -> bool:
    return emit.isa.name == "avx512"


def scalef(value: Value, exponent: Value) -> Value:
    """value * 2**exponent for a whole exponent. An infinite exponent gives 0 or inf, even if the value is NaN."""
    registers = value.lanes * value.dtype.itemsize // emit.isa.vector_bytes
    if registers > 1:
        return join(list(map(scalef, value.split(registers), exponent.split(registers))))
    name = f"llvm.x86.avx512.mask.scalef.p{'s' if value.dtype == F32 else 'd'}.512"
    every_lane, current_rounding = ir.IntType(value.lanes)(-1), ir.IntType(32)(4)
    return value.holding(call(name, value.ir.type, value.ir, exponent.ir, value.ir, every_lane, current_rounding))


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


def when(condition: Value) -> contextlib.AbstractContextManager[Any]:
    """Guard the stores and calls in a `with` block."""
    return emit.builder.if_then(condition.ir)


def choose(condition: Value, usual: Callable[[], Any], rare: Callable[[], Any]) -> Any:
    """Run one of two functions, which both return a Value, a list of them or None."""
    builder, outcomes = emit.builder, []
    with builder.if_else(condition.ir, likely=True) as branches:
        for branch, compute in zip(branches, (usual, rare), strict=True):
            with branch:
                outcomes.append((compute(), builder.block))
    (first, first_block), (second, second_block) = outcomes

    def merge(a: Value, b: Value) -> Value:
        merged = builder.phi(a.ir.type)
        merged.add_incoming(a.ir, first_block)
        merged.add_incoming(b.ir, second_block)
        return a.holding(merged)

    if isinstance(first, list):
        return list(map(merge, first, second))
    return None if first is None else merge(first, second)


@contextlib.contextmanager
def float_mode(flush_subnormals: Int) -> Iterator[None]:
    """Give every thread the same x86 rounding state, and restore the caller's after.

    Producing a subnormal can cost an x86 core over a hundred cycles; Arm cores pay nothing.
    """
    if not emit.isa.is_x86:
        yield
        return
    builder, word = emit.builder, ir.IntType(32)
    with builder.goto_entry_block():
        saved, wanted = builder.alloca(word), builder.alloca(word)
    builder.store((0x1F80 | flush_subnormals.to(I32) << 15).ir, wanted)
    call("llvm.x86.sse.stmxcsr", ir.VoidType(), saved)
    call("llvm.x86.sse.ldmxcsr", ir.VoidType(), wanted)
    yield
    call("llvm.x86.sse.ldmxcsr", ir.VoidType(), saved)


def pause() -> None:
    """Tell the core that this is a spin loop."""
    if emit.isa.is_x86:
        call("llvm.x86.sse2.pause", ir.VoidType())
    elif emit.isa.name == "neon":
        call("llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))
