"""Loads, stores, atomics and C calls on plain 64-bit addresses. Only `stream` assumes alignment."""

from typing import NamedTuple

import numpy as np

from softmaxx.cpu.compiler.control import choose
from softmaxx.cpu.compiler.ir import emit
from softmaxx.cpu.compiler.values import (
    BOOL,
    I32,
    I64,
    Int,
    Value,
    as_value,
    call_text,
    constant,
    first_lanes,
    from_lanes,
    lanes_from_bits,
    llvm_type,
    minimum,
)

WORD = 8
LINE_BYTES = 128  # two cache lines, which some processors fetch as a pair


def pointer(address: Int) -> str:
    return "ptr " + emit.pure(f"inttoptr {as_value(address)} to ptr")


def load(address: Int, dtype: np.dtype = I64, lanes: int = 0, count: Value | None = None) -> Value:
    """Adjacent elements. With a `count`, only so many are touched, and the other lanes are 0."""
    kind, at = llvm_type(dtype, lanes), pointer(address)
    if count is None:
        return Value(emit.instruction(f"load {kind}, {at}, align 1"), dtype, lanes)

    def masked() -> Value:
        text = call_text("masked.load", kind, at, first_lanes(count, lanes), constant(0, dtype, lanes))
        return Value(emit.instruction(text), dtype, lanes)

    return masked() if emit.isa.has_fast_masks else choose(count == lanes, lambda: load(address, dtype, lanes), masked)


def load_bits(address: Value, index: Value, lanes: int) -> Value:
    """A vector of booleans from a little-endian bitmap. `index` is a multiple of `lanes`."""
    bits = load(address + (index >> 3), np.dtype(f"u{max(1, lanes // 8)}"))
    return lanes_from_bits(bits if lanes >= 8 else bits >> (index & 7).to(bits.dtype), lanes)


def load_expanded(address: Value, dtype: np.dtype, is_chosen: Value) -> Value:
    """Adjacent elements, spread over the chosen lanes. The others are 0."""
    zeros = constant(0, dtype, is_chosen.lanes)
    return zeros.like(emit.instruction(call_text("masked.expandload", zeros.type, pointer(address), is_chosen, zeros)))


def load_constant(address: Int) -> Value:
    """A word that does not change during the call, so one load serves for all."""
    return Value(emit.pure(f"load i64, {pointer(address)}"), I64)


def store(address: Int, value: Int, count: Value | None = None) -> None:
    stored, at = as_value(value), pointer(address)
    if count is not None and count.name.isdecimal():
        # LLVM 22 writes too many bytes for a masked store of one constant lane that it has merged with a truncation.
        stored, count = stored.shuffle(range(int(count.name))), None
    if count is None:
        emit.line(f"store {stored}, {at}, align 1")
        return

    def masked() -> None:
        emit.line(call_text("masked.store", "void", stored, at, first_lanes(count, stored.lanes)))

    if emit.isa.has_fast_masks:
        masked()
    else:
        choose(count == stored.lanes, lambda: store(address, stored), masked)


def stream(address: Int, value: Value) -> None:
    """A non-temporal store, which saves reading the cache line first. The address must be a multiple of the size.

    Other threads see it after this one's next atomic operation.
    """
    size = value.lanes * value.dtype.itemsize
    emit.line(f"store {value}, {pointer(address)}, align {size}, !nontemporal !{{i32 1}}")


def _lane_address(address: Value, stride: Int, lane: int, count: Value | None) -> Value:
    """Lanes past `count` fall on the last element, so that none needs a branch."""
    return address + stride * (lane if count is None else minimum(lane, count - 1))


def gather(address: Value, stride: Int, dtype: np.dtype, lanes: int, count: Value | None = None) -> Value:
    """Elements `stride` bytes apart. It uses single loads: gather instructions are no faster, and often slower."""
    return from_lanes([load(_lane_address(address, stride, lane, count), dtype) for lane in range(lanes)])


def gather_at(address: Value, offsets: Value, dtype: np.dtype) -> Value:
    """The elements at a vector of byte offsets."""
    return from_lanes([load(address + offsets.lane(lane), dtype) for lane in range(offsets.lanes)])


def scatter(address: Value, stride: Int, value: Value, count: Value | None = None) -> None:
    for lane in reversed(range(value.lanes)):  # the last element's own lane must land last
        store(_lane_address(address, stride, lane, count), value.lane(lane))


def prefetch(address: Int, to_write: bool = False) -> None:
    into_all_caches, is_data = "i32 3", "i32 1"
    emit.line(call_text("prefetch", "void", pointer(address), constant(to_write, I32), into_all_caches, is_data))


def on_stack(words: int) -> Value:
    """The address of space, on cache lines of its own, that lasts until the traced function returns."""
    space = emit.alloca(f"[{words + -words % (LINE_BYTES // WORD)} x i64], align {LINE_BYTES}")
    return Value(emit.pure(f"ptrtoint ptr {space} to i64"), I64)


def constant_bytes(name: str, content: bytes) -> Value:
    """The address of read-only data in the program."""
    escaped = "".join(f"\\{byte:02x}" for byte in content)
    emit.definitions[name] = f'@{name} = internal constant [{len(content)} x i8] c"{escaped}"'
    return Value(emit.pure(f"ptrtoint ptr @{name} to i64"), I64)


def atomic_load(address: Int) -> Value:
    return Value(emit.instruction(f"load atomic i64, {pointer(address)} seq_cst, align 8"), I64)


def atomic_swap(address: Int, value: Int) -> Value:
    return Value(emit.instruction(f"atomicrmw xchg {pointer(address)}, {as_value(value)} seq_cst"), I64)


def atomic_add(address: Int, amount: Int) -> Value:
    """Returns the value from before."""
    return Value(emit.instruction(f"atomicrmw add {pointer(address)}, {as_value(amount)} seq_cst"), I64)


def compare_and_swap(address: Int, expected: Int, value: Int) -> Value:
    outcome = emit.instruction(f"cmpxchg {pointer(address)}, {as_value(expected)}, {as_value(value)} seq_cst seq_cst")
    return Value(emit.instruction(f"extractvalue {{i64, i1}} {outcome}, 1"), BOOL)


def call_c(function: Int, *arguments: Int) -> Value:
    """Call a C function of integers or pointers by its address."""
    listed = ", ".join(str(as_value(each)) for each in arguments)
    return Value(emit.instruction(f"call i64 {pointer(function).removeprefix('ptr ')}({listed})"), I64)


class Struct:
    """Words in memory, named by the fields of a NamedTuple class. Reading an attribute loads it."""

    def __init__(self, layout: type[NamedTuple], address: Value, is_constant: bool = False) -> None:
        self._names, self.address, self._load = layout._fields, address, load_constant if is_constant else load

    @staticmethod
    def on_stack(layout: type[NamedTuple], extra_words: int = 0, **words: Int) -> "Struct":
        made = Struct(layout, on_stack(len(layout._fields) + extra_words))
        made.set(**words)
        return made

    def address_of(self, name: str) -> Value:
        return self.address + WORD * self._names.index(name)

    def __getattr__(self, name: str) -> Value:
        if name not in self._names:
            raise AttributeError(name)
        return self._load(self.address_of(name))

    def set(self, **words: Int) -> None:
        for name, word in words.items():
            store(self.address_of(name), as_value(word).to(I64))

    def after(self, index: Int = 0) -> Value:
        """The address of the word so many past the named ones."""
        return self.address + WORD * (len(self._names) + index)
