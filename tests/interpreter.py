"""Sends CPU tensors to the GPU kernels, in Triton's interpreter.

Where the interpreter's arithmetic differs from a GPU's, it is put right: fma rounds once, bfloat16 rounds to
nearest, and exp2 flushes subnormals and is off by 2 ULP. Its bookkeeping, which is most of its time, is cached.
"""

import contextlib
import functools
import math
import warnings

import numpy as np
import triton.language as tl
from reference import BFLOAT16, widen
from triton.language import core
from triton.runtime import interpreter

from softmaxx.backends import plans
from softmaxx.backends.torch import cpu, gpu
from softmaxx.gpu import calls

CHIP = 1, 227 << 10  # so few multiprocessors that small batches fill the chip, and lone rows still split
_cast, _numpy_type = interpreter.InterpreterBuilder.cast_impl, functools.cache(interpreter._get_np_dtype)
_init_block_type_slowly, _block_types = core.block_type.__init__, {}


def _fma(builder, a, b, c):
    return interpreter.TensorHandle(
        (widen(a.data) * widen(b.data) + widen(c.data)).astype(c.data.dtype), c.dtype.scalar
    )


def _exp2(builder, x):
    exact = np.exp2(x.data)
    rough = np.where(x.data == np.round(x.data), exact, exact * (1 + 2 * np.finfo(exact.dtype).eps))
    return interpreter.TensorHandle(np.where(rough < np.finfo(exact.dtype).tiny, 0, rough), x.dtype.scalar)


def _splat(builder, kind, x):
    """The interpreter gives a comparison's result the type of its operands."""
    dtype = x.data.dtype if x.data.dtype == bool else interpreter._get_np_dtype(x.dtype)
    return interpreter.TensorHandle(np.full(kind.shape, x.data.flat[0], dtype), x.dtype.scalar)


def _cast_to_nearest(builder, source, kind):
    if kind.scalar == tl.bfloat16:
        return interpreter.TensorHandle(source.data.astype(BFLOAT16).view(np.uint16), kind.scalar)
    if source.dtype.scalar == tl.bfloat16:
        source = interpreter.TensorHandle(source.data.view(BFLOAT16).astype(np.float32), tl.float32)
    return _cast(builder, source, kind)


@functools.cache
def _constant_shape(shape):
    return core.tuple([core.constexpr(size) for size in shape]), core.constexpr(math.prod(shape))


def _init_tensor(tensor, handle, kind):
    tensor.handle, tensor.type, tensor.dtype = handle, kind, kind.scalar
    tensor.shape, tensor.numel = _constant_shape(tuple(kind.shape) if kind.is_block() else ())


def _init_block_type(kind, element, shape):
    key = element.name, *map(int, shape)
    if key not in _block_types:
        _init_block_type_slowly(kind, element, shape)
        _block_types[key] = vars(kind).copy()
    vars(kind).update(_block_types[key])


def _cache_bookkeeping(monkeypatch):
    monkeypatch.setattr(core.tensor, "__init__", _init_tensor)
    monkeypatch.setattr(core.block_type, "__init__", _init_block_type)
    monkeypatch.setattr(
        interpreter, "_get_np_dtype", lambda kind: _numpy_type(tl.uint64 if kind.scalar.is_ptr() else kind.scalar)
    )
    # Without `debug`, Triton computes its overflow checks and then drops them.
    monkeypatch.setattr(
        interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False)
    )
    interpreter._patch_lang(_cache_bookkeeping)  # once, rather than in every call of a jitted function
    monkeypatch.setattr(interpreter, "_patch_lang", lambda function: interpreter._LangPatchScope())


@contextlib.contextmanager
def as_a_gpu(monkeypatch):
    methods = {"create_fma": _fma, "create_exp2": _exp2, "create_splat": _splat, "cast_impl": _cast_to_nearest}
    for name, method in methods.items():
        monkeypatch.setattr(interpreter.InterpreterBuilder, name, method)
    _cache_bookkeeping(monkeypatch)
    monkeypatch.setattr(calls, "BYTES_PER_WARP", 1 << 17)  # taller tiles, since each program takes milliseconds
    monkeypatch.setattr(gpu, "chip", lambda device: CHIP)
    monkeypatch.setattr(cpu, "prepare", lambda call, values: None)
    plans.PLANS.clear()
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN slice")
        yield
