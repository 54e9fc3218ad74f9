"""Runs an Op on NumPy arrays."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from softmaxx.backends import formulas, integers, plans
from softmaxx.backends.base import Backend
from softmaxx.backends.inputs import as_array, real_array, unmask
from softmaxx.backends.numpy import sparse
from softmaxx.backends.numpy.buffers import allocator
from softmaxx.backends.plans import PLANS
from softmaxx.core.dtypes import float_type
from softmaxx.core.iteration import ArrayLayout
from softmaxx.core.kernels import MatrixKernel
from softmaxx.core.op import Call, Op, Role
from softmaxx.core.types import Axis, Operands, Shape
from softmaxx.cpu.runtime import threads
from softmaxx.cpu.runtime.threads import ThreadConfig
from softmaxx.cpu.tiling import matrices

# The op, axis, dtype, keepdims, options and threads; then the fields of an ArrayLayout for each array.
Key = tuple[Any, ...]

# (run, allocate). `run` takes the arrays and returns the results. It is None if they will not do as they are: one needs
# converting, or `out` must be filled by a copy. If there is an `allocate`, `run` instead fills an array from that.
Entry = tuple[Any, Callable[[], ndarray] | None]

_UNCONVERTED = ("", (), (), np.dtype(object))  # describes an operand that is no plain array of numbers yet
_FLOAT64 = np.dtype(np.float64)
_USUAL_TYPES = frozenset(map(np.dtype, ("float32", "float64", "int64")))
_OVERLAP_EFFORT: Any = 1000  # enough for NumPy to tell apart interleaved slices of one array


class NumpyBackend(Backend[Any]):
    """It also takes whatever NumPy makes an array of. Other backends make their own, with their own threads."""

    has_sparse_gradients = True

    def __init__(self, thread_config: ThreadConfig | None = None) -> None:
        self.threads = thread_config

    def apply(
        self,
        op: Op,
        x: Any,
        operands: Operands,
        axis: Axis = (),
        dtype: str | None = None,
        out: object = None,
        keepdims: bool = False,
        options: tuple[object, ...] | None = None,
    ) -> Any:
        # On small arrays this Python is most of the time, so plain arrays go by the shortest way.
        if out is None and type(x) is ndarray:
            key: Key = (
                op,
                axis,
                dtype,
                keepdims,
                options,
                self.threads or threads.count,
                "x",
                x.shape,
                x.strides,
                x.dtype,
            )
            if operands:
                for name, array in operands.items():
                    if type(array) is ndarray:
                        key += (name, array.shape, array.strides, array.dtype)
                    else:
                        key += (name, (), (), _FLOAT64) if type(array) is float else _UNCONVERTED
            run, allocate = PLANS.get(key) or _plan(key)
            if allocate is not None:
                result = allocate()
                if operands:
                    run(x, *operands.values(), result)
                else:
                    run(x, result)
                return result
            if run is not None:
                return run(x, *operands.values())
        return self._convert_and_apply(Call(op, ("x", *operands), axis, dtype, keepdims, options), x, operands, out)

    def _convert_and_apply(self, call: Call, x: object, operands: Operands, out: object) -> Any:
        op, _, axis, dtype, keepdims, options = call
        arrays = {"x": as_array(op.x_name, x)}
        for name, value in operands.items():
            arrays[name] = value if type(value) is ndarray and not value.dtype.hasobject else as_array(name, value)
        if (out is not None and type(out) is not ndarray) or any(type(each) is not ndarray for each in arrays.values()):
            return self._apply_to_subclasses(call, arrays, out)
        if out is not None:
            if not out.flags.writeable:
                raise ValueError("out is read-only; pass a writeable array, or leave it out")
            run = self._writer(op, axis, dtype, keepdims, options, arrays, out)
            if run is not None and not clobbers(out, arrays.values()):
                return run(*arrays.values(), out)
        if op.kernel is None:
            values: list[Any] = [
                operands[name] if type(operands.get(name)) is float else each for name, each in arrays.items()
            ]
            results = _unpacked((formulas.run_eager if op.eager else formulas.evaluate)(self, call, values))
        else:
            results = self.apply(op, arrays.pop("x"), arrays, axis, dtype, None, keepdims, options)
        if out is None:
            return results
        out[...] = results[0] if isinstance(results, tuple) else results
        return (out, *results[1:]) if isinstance(results, tuple) else out

    def _writer(
        self, op: Op, axis: Axis, dtype: str | None, keepdims: bool, options: object, arrays: Operands, out: ndarray
    ) -> Any:
        """A function of the arrays and `out`, or None if `out` must be filled by a copy."""
        key = (op, axis, dtype, keepdims, options, self.threads or threads.count, *_layouts(arrays, out))
        return (PLANS.get(key) or _plan(key))[0]

    def run_in_place(self, kernel: MatrixKernel, out: ndarray, **operands: ndarray | float) -> None:
        """Update `out` from plain operands that fit it and share no memory with it.

        A sparse gradient's shape changes from step to step, so its plans must be cheap to make: they skip Op's checks.
        """
        if not out.size:
            return
        config, arrays = self.threads or ThreadConfig(threads.count), _layouts(operands, out)
        if (launch := PLANS.get(key := (kernel, config, *arrays))) is None:
            launch = plans.remember(key, matrices.bind(kernel, _unflattened(arrays), config))
        launch(*operands.values(), out)

    def _apply_to_subclasses(self, call: Call, arrays: dict[str, ndarray], out: object) -> Any:
        op = call.op
        if out is not None and not isinstance(out, ndarray):
            raise TypeError(f"out is a {type(out).__name__}; pass a NumPy array")
        for name, array in arrays.items():
            if op.role(name) in (Role.PER_ROW, Role.LABELS, Role.PER_CLASS):
                _check_unmasked(name, array)
        plain, plain_out = unmask(arrays), None if out is None else np.asarray(out)
        found = self.apply(op, plain.pop("x"), plain, call.axis, call.dtype, plain_out, call.keepdims, call.options)
        results = list(found) if isinstance(found, tuple) else [found]
        if np.ma.isMaskedArray(arrays["x"]):
            for i, result in enumerate(op.returned):
                if result.shape == "entries" or (result.shape != "lists" and results[i].ndim):
                    results[i] = np.ma.MaskedArray(results[i])
        if out is not None:
            results[0] = out
        if op.results[0].shape == "entries" and np.ma.isMaskedArray(results[0]):
            results[0].mask = np.broadcast_to(plain.get("mask", False), results[0].shape)
        return tuple(results) if len(results) > 1 else results[0]

    def apply_to_groups(self, op: Op, x: object, segment_ids: object) -> ndarray:
        x, ids = real_array("x", x), as_array("segment_ids", segment_ids)
        if type(x) is ndarray:
            return super().apply_to_groups(op, x, ids)
        result = super().apply_to_groups(op, np.ma.filled(x.astype(float_type(x.dtype)), -np.inf), ids)
        return np.ma.MaskedArray(result, np.ma.getmaskarray(x).copy() if op.results[0].shape == "entries" else False)

    def _matmul_types(self, compute: str, result: str, like: ndarray) -> tuple[str, str]:
        return "float64" if compute == "float64" else "float32", result  # NumPy has no fast product of half types

    def asarray(self, name: str, value: object) -> ndarray:
        return as_array(name, value)

    def asarray_like(self, name: str, value: object, like: object) -> ndarray:
        return as_array(name, value)

    def as_matrix_operand(self, name: str, value: object, like: object) -> ndarray:
        if type(value) is ndarray and value.dtype in _USUAL_TYPES:
            return value
        _check_unmasked(name, array := real_array(name, value))
        return np.asarray(array)

    def peek(self, array: object) -> Any:
        return array

    def to_numpy(self, array: Any) -> Any:
        return array

    def take_rows(self, table: ndarray, ids: ndarray, is_sparse: bool = False) -> ndarray:
        return table.take(ids, 0) if table.flags.c_contiguous else table[ids]  # take would copy any other whole

    def contiguous(self, array: ndarray) -> ndarray:
        return np.ascontiguousarray(array)

    def segment_max(self, values: ndarray, ids: ndarray, count: int) -> ndarray:
        np.maximum.at(tops := np.full((count, *values.shape[1:]), -np.inf), ids, values)
        return tops

    def unpermute(self, values: ndarray, order: ndarray) -> ndarray:
        result = np.empty(values.shape, values.dtype)
        if values.size:  # NumPy moves a row several times faster as one item
            row = np.dtype((np.void, values.nbytes // len(values)))
            result.ravel().view(row)[order] = values.ravel().view(row)
        return result

    def sparse_gradient(self, shape: Shape, ids: ndarray, scales: ndarray, vectors: ndarray) -> sparse.SparseRows:
        return sparse.SparseRows(shape, self, ids, scales, vectors)

    def add_rows(self, matrix: object, gradient: object, factor: float) -> None:
        sparse.add_rows(self, matrix, gradient, factor)


BACKEND = NumpyBackend()


def _check_unmasked(name: str, array: ndarray) -> None:
    if type(array) is not ndarray and np.ma.is_masked(array):
        raise ValueError(f"{name} has masked entries; say what they stand for with `{name}.filled(...)`")


def _layouts(arrays: Mapping[str, Any], out: ndarray) -> Key:
    """The fields of each ArrayLayout in one tuple, which is the quickest to build and to hash."""
    key: Key = ()
    for name, array in arrays.items():
        key += (name, (), (), _FLOAT64) if type(array) is float else (name, array.shape, array.strides, array.dtype)
    return (*key, "out", out.shape, out.strides, out.dtype)


def _unflattened(fields: Key) -> list[ArrayLayout]:
    return [ArrayLayout(*fields[start : start + 4]) for start in range(0, len(fields), 4)]


def _plan(key: Key) -> Entry:
    op, axis, dtype, keepdims, options, config = key[:6]
    arrays, config = _unflattened(key[6:]), ThreadConfig(config) if type(config) is int else config
    inputs = [each for each in arrays if each.name != "out"]
    call, plan = Call(op, tuple(each.name for each in inputs), axis, dtype, keepdims, options), None
    if op.kernel is not None and not any(each.dtype.hasobject for each in inputs):
        plan = plans.plan_for_cpu(call, arrays, "float64", config)
    if plan is None:
        return plans.remember(key, (None, None))
    (launch, results), has_out = plans.with_own_scratch(call, plan), len(arrays) > len(inputs)
    launch = launch or functools.partial(_fill_empty, op)
    allocators = [allocator(shape, dtype, strides) for _, shape, strides, dtype in results[has_out:]]
    run = functools.partial(_allocate_and_launch, launch, allocators, has_out)
    if any(each.name in op.logits and each.dtype.kind in "iu" for each in inputs):
        return plans.remember(key, (functools.partial(_run_on_integers, NumpyBackend(config), call, run), None))
    is_lone_array = len(results) == 1 and not has_out and results[0].shape
    return plans.remember(key, (launch, allocators[0]) if is_lone_array else (run, None))


def _run_on_integers(backend: NumpyBackend, call: Call, run: Callable[..., Any], *arrays: ndarray) -> Any:
    values, out = arrays[: len(call.names)], arrays[len(call.names) :]
    if integers.may_round(backend, call, values):
        return integers.apply_shifted(backend, call, values, *out)
    return run(*arrays)


def _allocate_and_launch(
    launch: Callable[..., None], allocators: Sequence[Callable[[], ndarray]], has_out: bool, *arrays: ndarray
) -> Any:
    fresh = [allocate() for allocate in allocators]
    launch(*arrays, *fresh)
    results = [arrays[-1]] * has_out + [result if result.ndim else result[()] for result in fresh]
    return tuple(results) if len(results) > 1 else results[0]


def _unpacked(results: Sequence[ndarray]) -> Any:
    return tuple(each[()] for each in results) if len(results) > 1 else results[0][()]


def _fill_empty(op: Op, *arrays: ndarray) -> None:
    for result, array in zip(reversed(op.returned), reversed(arrays), strict=False):
        array.fill(result.empty or 0)


def clobbers(out: ndarray, inputs: Iterable[ndarray]) -> bool:
    """Kernels read an entry before they write the same entry, so only an exact alias is safe."""
    for array in inputs:
        overlaps = array is not out and np.may_share_memory(array, out, _OVERLAP_EFFORT)
        if overlaps and _place(array) != _place(out):
            return True
    return False


def _place(array: ndarray) -> tuple[int, Shape, Shape, int]:
    return array.ctypes.data, array.shape, array.strides, array.itemsize
