"""The softmax of a .npy file, a block at a time, so that its size does not matter.

Files are read and written plainly. With a memory map, a full disk would kill the process, not raise.
"""

import dataclasses
import itertools
import math
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np
from numpy import ndarray
from numpy.lib import format as npy
from tqdm import tqdm

from softmaxx.backends.dispatch import apply
from softmaxx.core import shapes
from softmaxx.core.dtypes import check_real, dtype_name, float_type, numpy_dtype
from softmaxx.core.op import Op
from softmaxx.files import written_whole
from softmaxx.ops import checks
from softmaxx.ops.softmax.forward import LOG_SOFTMAX, SOFTMAX

BLOCK_ENTRIES = 1 << 22
MOST_PRINTED = 10_000
SHORTEST_PART = 64  # of a row that is cut; its summary takes as much room as 6 entries

Block = tuple[range, range, range]


@dataclasses.dataclass(frozen=True)
class _Stored:
    """An array in a file, seen as (outer, length, inner) with its rows along the middle."""

    file: BinaryIO
    offset: int
    shape: tuple[int, int, int]
    dtype: np.dtype

    def _stretches(self, block: Block, values: ndarray) -> Iterator[ndarray]:
        """Seeks to each contiguous stretch of a block, and yields the bytes that go with it."""
        (outer, part, inner), (_, length, width) = block, self.shape
        starts = [(outer[0], part[0])] if len(inner) == width else list(itertools.product(outer, part))
        for (slab, step), stretch in zip(starts, values.reshape(len(starts), -1), strict=True):
            self.file.seek(self.offset + ((slab * length + step) * width + inner[0]) * self.dtype.itemsize)
            yield stretch.view(np.uint8)

    def read(self, block: Block) -> ndarray:
        values = np.empty(tuple(map(len, block)), self.dtype)
        for stretch in self._stretches(block, values):
            if self.file.readinto(stretch) != len(stretch):  # type: ignore[attr-defined]
                raise ValueError(f"{self.file.name} was cut off while it was being read")
        return values

    def write(self, block: Block, values: ndarray) -> None:
        for stretch in self._stretches(block, np.ascontiguousarray(values)):
            self.file.write(stretch.data)


def _cuts(size: int, most: int) -> list[range]:
    return [range(start, min(start + most, size)) for start in range(0, size, most)]


def _row_groups(outer: int, length: int, inner: int) -> Iterator[list[Block]]:
    """The blocks of each group of whole rows."""
    width = min(inner, max(1, BLOCK_ENTRIES // min(length, SHORTEST_PART)))
    slabs = max(1, BLOCK_ENTRIES // (length * inner))
    for some, columns in itertools.product(_cuts(outer, slabs), _cuts(inner, width)):
        yield [(some, part, columns) for part in _cuts(length, BLOCK_ENTRIES // width)]


def _results(op: Op, source: _Stored, blocks: list[Block], options: dict[str, Any], progress: Any) -> Iterator[ndarray]:
    def run(op: Op, values: ndarray, **more: ndarray) -> Any:
        return apply(op, values, options | more, axis=1, keepdims=True)

    if len(blocks) == 1:
        yield run(op, source.read(blocks[0]))
        progress.update(math.prod(map(len, blocks[0])))
        return
    chunked, whole = op.chunked, None
    assert chunked is not None

    def summaries() -> Iterator[tuple[ndarray, ndarray]]:
        for values in map(source.read, blocks):
            yield values, chunked.pack(*run(chunked.summarise, values), options.get("temperature", 1.0))
            progress.update(values.size / 2)

    for _, own in summaries():
        whole = own if whole is None else chunked.merge(np.concatenate([whole, own], 1), (1,), True)
    assert whole is not None
    for values, own in summaries():
        yield run(chunked.write, values, chunk_weight=chunked.chunk_weight(own, whole))


def _entry_type(path: Path, stored: np.dtype, is_bfloat16: bool) -> np.dtype:
    if stored.hasobject:
        raise ValueError(f"{path} holds pickled objects; save an array of numbers")
    if stored == np.dtype("V2"):  # what numpy.save makes of bfloat16
        if not is_bfloat16:
            raise ValueError(f"{path} does not name its 2-byte type (V2); if it is bfloat16, add --dtype bfloat16")
        return numpy_dtype("bfloat16")
    if is_bfloat16:
        raise ValueError(f"{path} holds {stored}; leave out --dtype, which is for a file whose header says V2")
    check_real(str(path), dtype_name(stored))
    return stored


def _header(path: Path, is_bfloat16: bool) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """The shape, whether it is in Fortran's order, the type, and where the data starts."""
    if not path.is_file():
        raise ValueError(f"{path} is not a file; pass the path of a .npy file, or pipe numbers in")
    with path.open("rb") as file:
        if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
            raise ValueError(
                f"{path} is no .npy file, the only format that softmaxx reads; save it with numpy.save, "
                f"or pipe in a text table of numbers: softmaxx < {shlex.quote(str(path))}"
            )
        file.seek(0)
        try:
            read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, is_fortran, dtype = read(file)
        except (ValueError, TypeError, SyntaxError, TokenError) as error:
            problem = "is cut off" if str(error).startswith("EOF") else "has a header that NumPy cannot read"
            raise ValueError(f"{path} {problem}") from None
        dtype = _entry_type(path, dtype, is_bfloat16)
        extra = path.stat().st_size - file.tell() - math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or extra < 0:
            raise ValueError(f"{path} is cut off: it is too short for its shape, {shape}")
        if extra:
            raise ValueError(f"{path} has {extra} bytes after its array, perhaps another array; save one array a file")
        return shape, is_fortran, dtype, file.tell()


def load(path: Path, is_bfloat16: bool) -> ndarray:
    """The array of a file that is small enough to print."""
    shape, is_fortran, dtype, offset = _header(path, is_bfloat16)
    if (size := math.prod(shape)) > MOST_PRINTED:
        raise ValueError(f"{path} has {size:,} entries, and at most {MOST_PRINTED:,} are printed; add -o OUTPUT.npy")
    return np.fromfile(path, dtype, size, offset=offset).reshape(shape, order="F" if is_fortran else "C")


def check_name(output: Path) -> None:
    """That neither it nor the file that it links to is named as another format is."""
    for name in output.name, os.path.basename(os.path.realpath(output)):
        if name == "-" or ("." in name and not name.lower().endswith(".npy")):
            raise ValueError(f"-o writes only the .npy format, so name a .npy file, not {name}; for text, leave out -o")


def convert(path: Path, output: Path, axis: int, temperature: float, gives_logs: bool, is_bfloat16: bool) -> None:
    shape, is_fortran, dtype, offset = _header(path, is_bfloat16)
    options = checks.positive("temperature", temperature, None)
    if os.path.realpath(output) != os.path.realpath(path):  # the input is a .npy file, whatever its name
        check_name(output)
    sizes = shape or (1,)
    (axis,) = shapes.resolve_axes(axis, sizes)
    if not sizes[axis]:
        raise ValueError(f"{path} has shape {shape}, so its rows along axis {axis} are empty")
    before, after = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :])
    folded = (after, sizes[axis], before) if is_fortran else (before, sizes[axis], after)
    header = {"descr": npy.dtype_to_descr(float_type(dtype)), "fortran_order": is_fortran, "shape": shape}
    with (
        written_whole(output) as written,
        path.open("rb") as read,
        tqdm(total=math.prod(shape), unit=" entries", unit_scale=True, disable=None) as progress,
    ):
        npy.write_array_header_1_0(written, header)
        source, target = (
            _Stored(read, offset, folded, dtype),
            _Stored(written, written.tell(), folded, float_type(dtype)),
        )
        for blocks in _row_groups(*folded) if math.prod(folded) else ():
            results = _results(LOG_SOFTMAX if gives_logs else SOFTMAX, source, blocks, options, progress)
            for block, values in zip(blocks, results, strict=True):
                target.write(block, values)
