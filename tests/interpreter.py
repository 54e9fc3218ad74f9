"""Sends CPU tensors to the GPU kernels, in Triton's interpreter.

Where the interpreter's arithmetic differs from a GPU's, it is put right: fma rounds once, bfloat16 rounds to
nearest, and exp2 flushes subnormals and is off by 2 ULP.
"""

import contextlib
import warnings

import numpy as np
import triton.language as tl
from reference import BFLOAT16, widen
from triton.runtime import interpreter

from softmaxx.backends import plans
from softmaxx.backends.torch import cpu, gpu
from softmaxx.gpu import calls

CHIP = 1, 227 << 10  # so few multiprocessors that small batches fill the chip, and lone rows still split
_cast, _call_slowly = interpreter.InterpreterBuilder.cast_impl, interpreter.InterpretedFunction.__call__


def _fma(builder, a, b, c):
    return interpreter.TensorHandle(
        (widen(a.data) * widen(b.data) + widen(c.data)).astype(c.data.dtype), c.dtype.scalar
    )


def _exp2(builder, x):
    exact = np.exp2(x.data)
    rough = np.where(x.data == np.round(x.data), exact, exact * (1 + 2 * np.finfo(exact.dtype).eps))
    return interpreter.TensorHandle(np.where(rough < np.finfo(exact.dtype).tiny, 0, rough), x.dtype.scalar)


def _cast_to_nearest(builder, source, kind):
    if kind.scalar == tl.bfloat16:
        return interpreter.TensorHandle(source.data.astype(BFLOAT16).view(np.uint16), kind.scalar)
    if source.dtype.scalar == tl.bfloat16:
        source = interpreter.TensorHandle(source.data.view(BFLOAT16).astype(np.float32), tl.float32)
    return _cast(builder, source, kind)


def _call(function, *arguments, **options):
    """The launch has already set Triton up for our functions. Doing so again in each call is most of the time."""
    is_ours = function.fn.__module__.startswith("softmaxx")
    return function.rewrite()(*arguments, **options) if is_ours else _call_slowly(function, *arguments, **options)


@contextlib.contextmanager
def as_a_gpu(monkeypatch):
    for name, method in {"create_fma": _fma, "create_exp2": _exp2, "cast_impl": _cast_to_nearest}.items():
        monkeypatch.setattr(interpreter.InterpreterBuilder, name, method)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", _call)
    monkeypatch.setattr(calls, "BYTES_PER_WARP", 1 << 17)  # taller tiles, since each program takes milliseconds
    monkeypatch.setattr(gpu, "chip", lambda device: CHIP)
    monkeypatch.setattr(cpu, "prepare", lambda call, values: None)
    plans.PLANS.clear()
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN slice")
        yield
