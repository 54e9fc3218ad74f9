"""Calls a CPU kernel from a compiled program, through XLA's foreign function interface."""

import functools
import uuid
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from softmaxx.backends import formulas, plans
from softmaxx.backends.base import Backend
from softmaxx.core.dtypes import numpy_dtype
from softmaxx.core.iteration import ArrayLayout
from softmaxx.core.layouts import c_strides
from softmaxx.core.op import Call
from softmaxx.cpu.runtime import threads

_in_programs: dict[object, plans.Plan | None] = {}  # never emptied, as a program may use a plan at any later time


@functools.cache
def _target() -> str:
    """Its name is this process's own: a program that holds our addresses must not load in another."""
    name = f"softmaxx_{uuid.uuid4().hex}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(threads.xla_handler()), platform="cpu")
    return name


def evaluate(backend: Backend[Array], call: Call, values: Sequence[Array | float]) -> Sequence[Array]:
    """JAX may have no 64-bit types, so such numbers come and go as pairs of words."""
    specs = [(name, shape, numpy_dtype(dtype)) for name, shape, dtype in formulas.specs_of(backend, call, values)]
    arrays = tuple(ArrayLayout(name, shape, c_strides(shape, dtype.itemsize), dtype) for name, shape, dtype in specs)
    if (key := (call, arrays, backend.default_float(), threads.ThreadConfig(threads.count))) not in _in_programs:
        _in_programs.setdefault(key, plans.plan_for_cpu(*key))
    if (plan := _in_programs[key]) is None or plan.launch is None:
        return formulas.evaluate(backend, call, values)
    operands = [np.array([each]).view(np.uint32) if type(each) is float else each for each in values]
    is_narrowed = [jax.dtypes.canonicalize_dtype(each.dtype) != each.dtype for each in plan.results]
    types = [
        jax.ShapeDtypeStruct((*each.shape, 2), np.int32) if narrowed else jax.ShapeDtypeStruct(each.shape, each.dtype)
        for each, narrowed in zip(plan.results, is_narrowed, strict=True)
    ]
    found = jax.ffi.ffi_call(_target(), types)(threads.xla_header(plan.launch).view(np.uint32), *operands)
    results = [each[..., 0] if narrowed else each for each, narrowed in zip(found, is_narrowed, strict=True)]
    return results[: len(call.op.returned)]
