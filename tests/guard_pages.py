"""Arrays that lie hard against a page that no one may touch, so that a stray access ends the process."""

import ctypes
import mmap
import random

import numpy as np

from softmaxx.backends import plans
from softmaxx.backends.numpy import backend as on_numpy


def guarded(shape, dtype, strides, at_end):
    extent = sum((size - 1) * abs(step) for size, step in zip(shape, strides, strict=True)) + dtype.itemsize
    room = -(-extent // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    block[:] = 0xFF  # NaN, in any gap
    for page in 0, mmap.PAGESIZE + room:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + page), mmap.PAGESIZE, 0) == 0
    backwards = sum((size - 1) * -step for size, step in zip(shape, strides, strict=True) if step < 0)
    return np.ndarray(shape, dtype, block, mmap.PAGESIZE + (room - extent) * at_end + backwards, strides)


def guarded_results(monkeypatch):
    monkeypatch.setattr(plans, "PLANS", cache := {})
    monkeypatch.setattr(on_numpy, "PLANS", cache)
    monkeypatch.setattr(on_numpy, "allocator", lambda *layout: lambda: guarded(*layout, at_end=True))


class Mix(random.Random):
    def laid_out(self, values):
        values = np.asarray(values)
        order, strides, step = list(reversed(range(values.ndim))), [0] * values.ndim, values.itemsize
        if self.random() < 0.3:
            self.shuffle(order)
        for axis in order:
            strides[axis] = step * self.choice([1, 1, 1, 1, 1, 2, -1])
            step = abs(strides[axis]) * values.shape[axis]
        array = guarded(values.shape, values.dtype, strides, self.random() < 0.7)
        array[...] = values
        return array
