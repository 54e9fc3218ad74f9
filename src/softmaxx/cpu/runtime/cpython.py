"""The way in from Python, and the only file that knows CPython's C API and how it and NumPy lay out their objects.

ctypes alone takes longer than a small softmax, so `launch` is a builtin function that reads its operands' memory
directly. That layout is private, so it is first checked on real objects. If it differs, ctypes does the job.
"""

import contextlib
import ctypes
import math
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from softmaxx.cpu.compiler import jit
from softmaxx.cpu.compiler.control import Exports, choose, for_range, when
from softmaxx.cpu.compiler.memory import WORD, Struct, call_c, load, store
from softmaxx.cpu.compiler.values import Value, constant, where
from softmaxx.cpu.runtime.launcher import new_arguments, run_plan, start_workers_for
from softmaxx.cpu.runtime.structs import Arguments, Schedule

_METH_FASTCALL = 0x80

# A float or an int must be of exactly that type. An int is an address.
_Operand: TypeAlias = np.ndarray | float | int


class ObjectLayout(NamedTuple):
    """Offsets in bytes."""

    type: int
    array_data: int
    float_value: int


class _Closure(NamedTuple):
    """What the builtin gets as its `self`."""

    pool: int
    none: int
    float_type: int
    int_type: int
    PyEval_SaveThread: int
    PyEval_RestoreThread: int
    PyErr_NoMemory: int
    PyLong_AsVoidPtr: int
    Py_NewRef: int


EXPECTED_LAYOUT = ObjectLayout(object.__basicsize__ - WORD, object.__basicsize__, object.__basicsize__)


def c_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def _api(name: str, returns: type | None, *parameters: type) -> Callable[..., Any]:
    """Our own prototype, since other users of ctypes.pythonapi set its functions' types as they please."""
    return ctypes.PYFUNCTYPE(returns, *parameters)(c_address(ctypes.pythonapi, name))


def keep_forever(value: object) -> None:
    _api("Py_IncRef", None, ctypes.py_object)(value)


def system_services() -> dict[str, int]:
    """The fields of a Pool that give it threads, locks and memory on any system."""
    functions = {
        "start_thread": "PyThread_start_new_thread",
        "allocate_lock": "PyThread_allocate_lock",
        "acquire_lock": "PyThread_acquire_lock_timed",
        "release_lock": "PyThread_release_lock",
        "malloc": "PyMem_RawMalloc",
        "calloc": "PyMem_RawCalloc",
        "free": "PyMem_RawFree",
    }
    lock = _api("PyThread_allocate_lock", ctypes.c_void_p)()
    _api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
    return {"held_lock": lock} | {field: c_address(ctypes.pythonapi, name) for field, name in functions.items()}


def has_layout(layout: ObjectLayout) -> bool:
    """It reads only inside the objects, and follows no pointer."""

    def holds(value: object, offset: int, content: bytes) -> bool:
        return 0 <= offset <= type(value).__basicsize__ - WORD and ctypes.string_at(id(value) + offset, WORD) == content

    array, number = np.zeros(3)[1:], math.pi
    return (
        sys.implementation.name == "cpython"  # where `id` is an address
        and all(holds(each, layout.type, struct.pack("P", id(type(each)))) for each in (array, number, 1 << 40))
        and holds(array, layout.array_data, struct.pack("P", array.ctypes.data))
        and holds(number, layout.float_value, struct.pack("d", number))
    )


def exports(layout: ObjectLayout) -> Exports:
    def data_of(closure: Struct, operand: Value) -> Value:
        kind = load(operand + layout.type)
        return choose(
            kind != closure.int_type,
            lambda: where(kind == closure.float_type, operand + layout.float_value, load(operand + layout.array_data)),
            lambda: call_c(closure.PyLong_AsVoidPtr, operand),
        )

    def launch(closure_array: Value, objects: Value, count: Value) -> Value:
        """A fast-call function of a plan and its operands."""
        closure = Struct(_Closure, load(closure_array + layout.array_data))
        plan = load(load(objects) + layout.array_data)
        arguments, releases_gil = new_arguments(plan, closure.pool), Struct(Schedule, plan).releases_gil != 0
        for i in for_range(1, count):
            store(arguments.after(i - 1), data_of(closure, load(objects + WORD * i)))
        start_workers_for(plan, closure.pool)
        thread_state = choose(~releases_gil, lambda: constant(0), lambda: call_c(closure.PyEval_SaveThread))
        run_plan(arguments)
        with when(releases_gil):
            call_c(closure.PyEval_RestoreThread, thread_state)
        succeeded = arguments.lacks_memory == 0
        return choose(
            succeeded, lambda: call_c(closure.Py_NewRef, closure.none), lambda: call_c(closure.PyErr_NoMemory)
        )

    return {"launch": launch}


def _builtin_launcher(pool: int) -> Callable[..., None]:
    new_builtin = _api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    functions = [c_address(ctypes.pythonapi, name) for name in _Closure._fields if name.startswith("Py")]
    closure = np.array([pool, id(None), id(float), id(int), *functions], np.uint64)
    name = ctypes.create_string_buffer(b"launch")
    entry = jit.load(__name__, EXPECTED_LAYOUT)("launch")
    method = (ctypes.c_uint64 * 4)(ctypes.addressof(name), entry, _METH_FASTCALL, 0)  # a PyMethodDef
    keep_forever((name, method))
    return new_builtin(method, closure, None)


def _ctypes_launcher(pool: int) -> Callable[..., None]:
    address_of = jit.load("softmaxx.cpu.runtime.launcher")
    start_workers = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address_of("start_workers_for"))
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address_of("run_plan"))  # this kind releases the GIL

    def launch(plan: np.ndarray, *operands: _Operand) -> None:
        held = [np.array(each) if isinstance(each, float) else each for each in operands]
        addresses = (each if isinstance(each, int) else each.ctypes.data for each in held)
        words = np.array([*Arguments(plan.ctypes.data, pool, 0, 0), *addresses], np.uint64)
        start_workers(plan.ctypes.data, pool)
        run(words.ctypes.data)
        if words[Arguments._fields.index("lacks_memory")]:
            raise MemoryError

    return launch


def make_launcher(pool: int) -> Callable[..., None]:
    """`launch(plan, *operands)`"""
    if has_layout(EXPECTED_LAYOUT):
        with contextlib.suppress(AttributeError):  # a function of the C API is gone
            return _builtin_launcher(pool)
    return _ctypes_launcher(pool)
