"""Loads, stores, atomics and C calls on plain 64-bit addresses. Only `stream` assumes alignment."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from softmaxx.cpu.codegen import simd
from softmaxx.cpu.codegen.bridge import traced
from softmaxx.cpu.codegen.simd import I32, I64, Flag, Int, Value, as_value, call, emit, llvm_type
from softmaxx.cpu.records import LINE_BYTES, WORD

_ANY_ALIGNMENT = ir.IntType(32)(1)


def _pointer(address: Int, pointee: ir.Type) -> ir.Value:
    return emit.builder.inttoptr(as_value(address).ir, pointee.as_pointer())


def first_lanes(count: Int, lanes: int) -> Value:
    """True in the lanes below `count`, which is at most `lanes`."""
    return simd.vector(range(lanes), I32) < as_value(count).to(I32)


def _masks_are_free() -> bool:
    return emit.isa.name == "avx512"


def load(address: Int, dtype: np.dtype = I64, lanes: int = 0, count: Int = None) -> Value:
    """Adjacent elements. With a `count`, only so many are touched, and the other lanes are 0."""
    kind = llvm_type(dtype, lanes)
    pointer = _pointer(address, kind)
    if count is None:
        return Value(emit.builder.load(pointer, align=1), dtype, lanes)

    def masked() -> Value:
        name = f"llvm.masked.load.{simd.type_suffix(dtype, lanes)}.p0"
        return Value(call(name, kind, pointer, _ANY_ALIGNMENT, first_lanes(count, lanes).ir, kind(None)), dtype, lanes)

    return masked() if _masks_are_free() else simd.choose(count == lanes, lambda: load(address, dtype, lanes), masked)


def store(address: Int, value: Int, count: Int = None) -> None:
    value = as_value(value)
    pointer = _pointer(address, value.ir.type)
    if count is None:
        emit.builder.store(value.ir, pointer, align=1)
        return

    def masked() -> None:
        name = f"llvm.masked.store.{simd.type_suffix(value.dtype, value.lanes)}.p0"
        call(name, ir.VoidType(), value.ir, pointer, _ANY_ALIGNMENT, first_lanes(count, value.lanes).ir)

    if _masks_are_free():
        masked()
    else:
        simd.choose(count == value.lanes, lambda: store(address, value), masked)


def store_chosen(address: Int, value: Value, is_chosen: Value) -> None:
    """Store the chosen lanes next to each other. What follows them, up to a whole vector, is garbage."""
    if _masks_are_free():
        name = f"llvm.x86.avx512.mask.compress.{simd.type_suffix(value.dtype, value.lanes)}"
        store(address, value.holding(call(name, value.ir.type, value.ir, value.ir, is_chosen.ir)))
    elif emit.isa.name == "avx2":
        words = emit.builder.bitcast(value.ir, llvm_type(I32, 8))
        order = load(_compressing_orders(value.lanes) + 8 * is_chosen.mask(), np.dtype(np.uint8), 8).to(I32)
        store(address, Value(call("llvm.x86.avx2.permd", words.type, words, order.ir), I32, 8))
    else:
        for lane in range(value.lanes):
            store(address, value.lane(lane))
            address += is_chosen.lane(lane).to(I64) * value.dtype.itemsize


def _compressing_orders(lanes: int) -> Int:
    """The address of a table that gives, for each mask, the eight 32-bit words of a vector with the chosen first."""
    module, name = emit.builder.module, f"compressing_orders.{lanes}"
    if name not in module.globals:
        orders = (sorted(range(8), key=lambda word: not mask >> word * lanes // 8 & 1) for mask in range(1 << lanes))
        content = bytearray(itertools.chain.from_iterable(orders))
        table = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), len(content)), name)
        table.global_constant, table.initializer = True, table.value_type(content)
    return Value(emit.builder.ptrtoint(module.globals[name], llvm_type(I64)), I64)


def stream(address: Int, value: Value) -> None:
    """Store past the caches, which saves reading the line first. The address must be a multiple of the size.

    Other threads see it after this one's next atomic operation.
    """
    instruction = emit.builder.store(value.ir, _pointer(address, value.ir.type), value.lanes * value.dtype.itemsize)
    instruction.set_metadata("nontemporal", emit.builder.module.add_metadata([ir.IntType(32)(1)]))


def _lane_address(address: Int, stride: Int, lane: int, count: Int) -> Value:
    """Lanes past `count` fall on the last element, so that none needs a branch."""
    return address + stride * (lane if count is None else simd.minimum(lane, count - 1))


def gather(address: Int, stride: Int, dtype: np.dtype, lanes: int, count: Int = None) -> Value:
    """Elements `stride` bytes apart."""
    return _load_each([_lane_address(address, stride, lane, count) for lane in range(lanes)], dtype)


def gather_at(address: Int, offsets: Value, dtype: np.dtype) -> Value:
    """The elements at a vector of byte offsets."""
    return _load_each([address + offsets.lane(lane) for lane in range(offsets.lanes)], dtype)


def _load_each(addresses: Sequence[Int], dtype: np.dtype) -> Value:
    """Single loads: gather instructions are no faster, and often slower."""
    gathered = llvm_type(dtype, len(addresses))(ir.Undefined)
    for lane, address in enumerate(addresses):
        gathered = emit.builder.insert_element(gathered, load(address, dtype).ir, ir.IntType(32)(lane))
    return Value(gathered, dtype, len(addresses))


def scatter(address: Int, stride: Int, value: Value, count: Int = None) -> None:
    for lane in reversed(range(value.lanes)):  # the last element's own lane must land last
        store(_lane_address(address, stride, lane, count), value.lane(lane))


def prefetch(address: Int, to_write: bool = False) -> None:
    purpose, keep_close, data = (ir.IntType(32)(option) for option in (int(to_write), 3, 1))
    call("llvm.prefetch.p0", ir.VoidType(), _pointer(address, ir.IntType(8)), purpose, keep_close, data)


def on_stack(words: int) -> Value:
    """The address of space, on cache lines of its own, that lasts until the traced function returns."""
    with emit.builder.goto_entry_block():
        space = emit.builder.alloca(ir.ArrayType(llvm_type(I64), words + -words % (LINE_BYTES // WORD)))
    space.align = LINE_BYTES
    return Value(emit.builder.ptrtoint(space, llvm_type(I64)), I64)


@traced
def atomic_load(address: Int) -> Int:
    return Value(emit.builder.load_atomic(_pointer(address, llvm_type(I64)), "seq_cst", 8), I64)


@traced
def atomic_swap(address: Int, value: Int) -> Int:
    return Value(emit.builder.atomic_rmw("xchg", _pointer(address, llvm_type(I64)), as_value(value).ir, "seq_cst"), I64)


@traced
def atomic_add(address: Int, amount: Int) -> Int:
    """Returns the value from before."""
    return Value(emit.builder.atomic_rmw("add", _pointer(address, llvm_type(I64)), as_value(amount).ir, "seq_cst"), I64)


@traced
def compare_and_swap(address: Int, expected: Int, value: Int) -> Flag:
    outcome = emit.builder.cmpxchg(
        _pointer(address, llvm_type(I64)), as_value(expected).ir, as_value(value).ir, "seq_cst"
    )
    return Value(emit.builder.extract_value(outcome, 1), simd.BOOL)


@traced
def call_c(function: Int, *arguments: Int) -> Int:
    """Call a C function of integers or pointers by its address."""
    signature = ir.FunctionType(llvm_type(I64), [llvm_type(I64)] * len(arguments))
    return Value(emit.builder.call(_pointer(function, signature), [as_value(each).ir for each in arguments]), I64)


@dataclasses.dataclass(frozen=True)
class Record:
    """Words in memory, named by the fields of a NamedTuple class. Reading an attribute loads it."""

    layout: Any
    address: Int

    def address_of(self, name: str) -> Int:
        return self.address + WORD * self.layout._fields.index(name)

    def __getattr__(self, name: str) -> Int:
        if name not in self.layout._fields:
            raise AttributeError(name)
        return load(self.address_of(name))

    def set(self, **words: Int) -> None:
        for name, word in words.items():
            store(self.address_of(name), as_value(word).to(I64))

    def after(self, index: Int) -> Int:
        """The address of the word so many past the named ones."""
        return self.address + WORD * (len(self.layout._fields) + index)
