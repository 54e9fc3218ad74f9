"""Allocates results. The memory of a very large one is reused once the user is done with it.

malloc hands such blocks back to the system, and faulting fresh pages in takes longer than a softmax.
"""

import collections
import contextlib
import functools
import math
import mmap
import weakref
from collections.abc import Callable

import numpy as np

_LARGE_BYTES = 32 << 20  # glibc reuses anything smaller by itself
_HUGE_PAGE_BYTES = 2 << 20
_MADV_FREE = getattr(mmap, "MADV_FREE", 8)  # Pythons built for old Linux kernels lack the name
_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=1)


def is_large(size: int) -> bool:
    return size >= _LARGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE")


def allocator(shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...]) -> Callable[[], np.ndarray]:
    """A function that returns a new dense array with these strides."""
    size = math.prod(shape) * dtype.itemsize
    if is_large(size):
        return lambda: np.ndarray(shape, dtype, _large_block(size), strides=strides)
    spanning = [stride for size, stride in zip(shape, strides, strict=True) if size > 1]
    if 0 in shape or spanning == sorted(spanning, reverse=True):
        return functools.partial(np.empty, shape, dtype)
    return lambda: np.ndarray(shape, dtype, strides=strides)


def _large_block(size: int) -> np.ndarray:
    """Bytes whose pages are kept once they and every view of them are gone."""
    rounded = math.ceil(size / _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES
    pages = _take_spare(rounded) or _map_pages(rounded)
    block = np.frombuffer(pages, np.uint8, size)
    weakref.finalize(block, _keep_spare, pages).atexit = False
    return block


def _take_spare(size: int) -> mmap.mmap | None:
    with contextlib.suppress(IndexError):
        pages = _spare.pop()
        if size <= len(pages) <= 1.25 * size:
            return pages
    return None


def _map_pages(size: int) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size:,} bytes for the result") from error
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _keep_spare(pages: mmap.mmap) -> None:
    with contextlib.suppress(OSError):
        pages.madvise(_MADV_FREE)  # the system takes them back whenever it needs memory
        _spare.append(pages)
