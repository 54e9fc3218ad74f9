"""All that differs by instruction set: which one this process uses, what it can do, and its special instructions."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from softmaxx.cpu.compiler import dtypes
from softmaxx.cpu.compiler.ir import emit
from softmaxx.cpu.compiler.memory import constant_bytes, load, store
from softmaxx.cpu.compiler.values import F32, I32, I64, Value, call_text, intrinsic, join, promote, vector


class InstructionSet(NamedTuple):
    name: str
    vector_bytes: int
    has_fma: bool
    triple: str
    cpu: str
    features: str
    pairs_bfloat16: bool = False  # products of bfloat16 matrices use `dot_bfloat16`

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def registers(self) -> int:
        """How many vectors they hold."""
        return 32 if self.name in ("avx512", "neon") else 16

    @property
    def has_fast_masks(self) -> bool:
        """Whether a masked load or store costs no more than a whole one."""
        return self.name == "avx512"

    @property
    def has_scalef(self) -> bool:
        return self.name == "avx512"

    @property
    def converts_float16(self) -> bool:
        return self.name != "baseline"

    @property
    def has_avx512_bf16(self) -> bool:
        return "+avx512bf16" in self.features

    @property
    def function_attributes(self) -> str:
        """Without this, LLVM splits 512-bit vectors in two on Intel processors."""
        return '"prefer-vector-width"="512"'

    @property
    def relocation_model(self) -> str:
        return "static" if self.is_x86 else "default"


# Best first: name, vector bytes, FMA, the CPU features it needs, and the LLVM model with no more than those.
_CHOICES = [
    ("avx512", 64, True, {"avx512f", "avx512bw", "avx512dq", "avx512vl"}, "x86-64-v4"),
    ("avx2", 32, True, {"avx2", "fma", "f16c", "bmi2"}, "x86-64-v3"),
    ("neon", 16, True, {"neon"}, "generic"),
    ("baseline", 16, False, set(), "generic"),
]


@functools.cache
def current() -> InstructionSet:
    """This very processor's; or the one named by SOFTMAXX_ISA, whose code serves any processor that has it."""
    from llvmlite import binding

    triple, host = binding.get_process_triple(), binding.get_host_cpu_features()
    present = {feature for feature, enabled in host.items() if enabled}
    if triple.startswith(("aarch64", "arm64")):
        present.add("neon")  # part of the architecture, so not every system lists it
    usable = {
        name: InstructionSet(name, vector_bytes, has_fma, triple, model, "")
        for name, vector_bytes, has_fma, needs, model in _CHOICES
        if needs <= present
    }
    wanted = os.environ.get("SOFTMAXX_ISA")
    if not wanted:
        best = next(iter(usable.values()))._replace(cpu=binding.get_host_cpu_name(), features=host.flatten())
        # On AMD it has twice FMA's rate. It has not been timed on Intel.
        return best._replace(pairs_bfloat16=best.has_avx512_bf16 and best.cpu.startswith("znver"))
    if wanted not in usable:
        raise ValueError(f"SOFTMAXX_ISA={wanted!r} does not run on this processor; unset it or use one of {[*usable]}")
    return usable[wanted]


def lanes_of(dtype: np.dtype) -> int:
    """In one register of the program being traced."""
    return emit.isa.vector_bytes // dtype.itemsize


def fma(a: Value | float, b: Value | float, c: Value | float) -> Value:
    """a * b + c, rounded once where the processor can."""
    a, b, c = promote(a, b, c)
    return intrinsic("fma", a, b, c) if emit.isa.has_fma else a * b + c


def residual(a: Value | float, b: Value | float, c: Value | float) -> Value:
    """a * b - c for a c near the product, accurate on every processor."""
    a, b, c = promote(a, b, c)
    if emit.isa.has_fma:
        return fma(a, b, -c)
    upper_half = -1 << (np.finfo(a.dtype).nmant // 2 + 1)  # products of halves are exact
    a_high, b_high = ((factor.bits & upper_half).view(a.dtype) for factor in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return a_high * b_high - c + a_high * b_low + a_low * b_high + a_low * b_low


def _x86(name: str, like: Value, *arguments: Value | str) -> Value:
    return like.like(emit.pure(call_text(f"x86.{name}", like.type, *arguments)))


def to_bfloat16(value: Value) -> Value:
    """The bits of the nearest bfloat16, for one or two registers of float32. Subnormals may become 0."""
    if not emit.isa.has_avx512_bf16:
        return dtypes.encode(value, "bfloat16")
    halves, kind = value.split(value.lanes // 16)[::-1], f"<{value.lanes} x bfloat>"
    name = "cvtne2ps2bf16" if len(halves) == 2 else "cvtneps2bf16"
    rounded = emit.pure(call_text(f"x86.avx512bf16.{name}.512", kind, *halves))
    return Value(emit.pure(f"bitcast {kind} {rounded} to <{value.lanes} x i16>"), np.dtype(np.uint16), value.lanes)


def dot_bfloat16(a: Value, b: Value, c: Value) -> Value:
    """c + a[0] * b[0] + a[1] * b[1] in each lane, where a lane of a and of b is an int32 that holds two bfloat16."""
    a, b = promote(a, b)
    if not emit.isa.has_avx512_bf16:
        upper = fma((a & -0x10000).view(F32), (b & -0x10000).view(F32), c)
        return fma((a << 16).view(F32), (b << 16).view(F32), upper)
    pairs = ["<32 x bfloat> " + emit.pure(f"bitcast {each} to <32 x bfloat>") for each in (a, b)]
    return _x86("avx512bf16.dpbf16ps.512", c, c, *pairs)


def table_size(dtype: np.dtype) -> int:
    """How many entries `lookup` can hold in registers."""
    return {("avx512", 4): 16, ("avx512", 8): 16, ("avx2", 4): 8}.get((emit.isa.name, dtype.itemsize), 1)


def lookup(table: Sequence[int], index: Value) -> Value:
    """table[index % len(table)] in each lane."""
    if len(table) == 1:
        return index.full(table[0])
    if (registers := index.lanes // lanes_of(index.dtype)) > 1:
        return join([lookup(table, part) for part in index.split(registers)])
    if index.dtype == I64:
        return _x86("avx512.vpermi2var.q.512", index, vector(table[:8], I64), index, vector(table[8:], I64))
    return _x86("avx512.permvar.si.512" if index.lanes == 16 else "avx2.permd", index, vector(table, I32), index)


def scalef(value: Value, exponent: Value) -> Value:
    """value * 2**exponent for a whole exponent. An infinite exponent gives 0 or inf, even if the value is NaN."""
    if (registers := value.lanes // lanes_of(value.dtype)) > 1:
        return join(list(map(scalef, value.split(registers), exponent.split(registers))))
    name = f"avx512.mask.scalef.p{'s' if value.dtype == F32 else 'd'}.512"
    every_lane, current_rounding = f"i{value.lanes} -1", "i32 4"
    return _x86(name, value, value, exponent, value, every_lane, current_rounding)


def compress_store(address: Value, value: Value, is_chosen: Value) -> None:
    """Store the chosen lanes next to each other. What follows them, up to a whole vector, is garbage."""
    if emit.isa.name == "avx512":
        store(address, _x86("avx512.mask.compress", value, value, value, is_chosen))
    elif emit.isa.name == "avx2":
        orders = constant_bytes(f"compress_orders.{value.lanes}", _compress_orders(value.lanes))
        order = load(orders + 8 * is_chosen.mask(), np.dtype(np.uint8), 8).to(I32)
        store(address, _x86("avx2.permd", order, order.like(emit.pure(f"bitcast {value} to {order.type}")), order))
    else:
        for lane in range(value.lanes):
            store(address, value.lane(lane))
            address += is_chosen.lane(lane).to(I64) * value.dtype.itemsize


@functools.cache
def _compress_orders(lanes: int) -> bytes:
    """For each mask, the eight 32-bit words of a vector, with those of the chosen lanes first."""
    orders = (sorted(range(8), key=lambda word: not mask >> word * lanes // 8 & 1) for mask in range(1 << lanes))
    return b"".join(map(bytes, orders))


@contextlib.contextmanager
def float_mode(flushes_subnormals: Value) -> Iterator[None]:
    """Give every thread the same x86 rounding state, and restore the caller's after.

    Producing a subnormal can cost an x86 core over a hundred cycles; Arm cores pay nothing.
    """
    if not emit.isa.is_x86:
        yield
        return
    saved, wanted = (f"ptr {emit.alloca('i32')}" for _ in range(2))
    emit.line(f"store {0x1F80 | flushes_subnormals.to(I32) << 15}, {wanted}")
    emit.line(call_text("x86.sse.stmxcsr", "void", saved))
    emit.line(call_text("x86.sse.ldmxcsr", "void", wanted))
    yield
    emit.line(call_text("x86.sse.ldmxcsr", "void", saved))


def pause() -> None:
    """Tell the core that this is a spin loop."""
    if emit.isa.is_x86:
        emit.line(call_text("x86.sse2.pause", "void"))
    elif emit.isa.name == "neon":
        emit.line(call_text("aarch64.isb", "void", "i32 15"))
