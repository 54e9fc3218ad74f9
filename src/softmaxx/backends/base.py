"""The interface of a backend. The defaults suit any array that acts as NumPy's does."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from softmaxx.backends import groups
from softmaxx.backends.inputs import generator
from softmaxx.core.dtypes import FLOATS, compute_type, dtype_name, numpy_dtype
from softmaxx.core.op import Op
from softmaxx.core.types import Array, Axis, Operands, Rng, Shape
from softmaxx.core.validation import raise_unless

if TYPE_CHECKING:
    from pandas import Index

    from softmaxx.backends.labelled.alignment import Labelled

T = TypeVar("T", bound=Array)


class Backend(abc.ABC, Generic[T]):
    """`name` is always an argument's name, for error messages, and `like` an array that gives the device."""

    xp: ModuleType = np  # use only what NumPy, PyTorch and JAX spell alike; the rest has methods here
    has_labels = False
    has_sparse_gradients = False
    has_tape = False  # autograd records each call as it runs, as in PyTorch

    # Running ops

    @abc.abstractmethod
    def apply(
        self,
        op: Op,
        x: T,
        operands: Operands,
        axis: Axis = (),
        dtype: str | None = None,
        out: object = None,
        keepdims: bool = False,
        options: tuple[object, ...] | None = None,
    ) -> Any:
        """The op's result, or a tuple if it has several. `operands` are those besides x."""

    def apply_to_groups(self, op: Op, x: T, segment_ids: object) -> Any:
        """The op's one result, where a row is the entries along axis 0 that have the same id."""
        return groups.apply(self, op, x, segment_ids)

    # Types

    def dtype_of(self, array: T) -> str:
        return dtype_name(array.dtype)

    def parse_dtype(self, dtype: Any) -> str | None:
        """The name of a type as the user gave it, or None if it is no type."""
        try:
            return dtype if isinstance(dtype, str) and dtype in FLOATS else dtype_name(np.dtype(dtype))
        except (TypeError, ValueError, SyntaxError):
            return None

    def default_float(self) -> str:
        """The type of a result for integers."""
        return "float64"

    def has_float64(self, like: T) -> bool:
        return True

    def cast(self, array: Any, dtype: str) -> T:
        """To this type, or the widest like it that the device has."""
        return array.astype(numpy_dtype(dtype), copy=False)

    def promote_for_matmul(self, x: T, *others: T | None) -> tuple[list[Any], str]:
        """The arrays in the type that their product runs in, and the type of the result, which follows x."""
        result = own if (own := self.dtype_of(x)) in FLOATS else self.default_float()
        types = [self.dtype_of(each) for each in others if each is not None and each.dtype != x.dtype]
        floats = [each for each in types if each in FLOATS and each != result]
        compute, result = self._matmul_types(compute_type(result, *floats) if floats else result, result, x)
        if compute == own and not types:
            return [x, *others], result
        return [each if each is None else self.cast(each, compute) for each in (x, *others)], result

    def autocast_type(self, like: T) -> str | None:
        """The type that products are being cast to, if any."""
        return None

    def _matmul_types(self, compute: str, result: str, like: T) -> tuple[str, str]:
        return compute, result

    # Conversion

    @abc.abstractmethod
    def asarray(self, name: str, value: object) -> Any:
        """An array of this kind as it is. Anything else becomes NumPy's, whose values can be checked with no wait."""

    @abc.abstractmethod
    def asarray_like(self, name: str, value: object, like: T) -> T | float:
        """An array of this kind. A Python float may stay one."""

    def as_matrix_operand(self, name: str, value: object, like: T) -> T:
        """A real array of this kind, which shares the value's memory if it can: a call may touch only a few rows."""
        raise TypeError(
            f"{name} is a lazy array, which functions of a matrix do not take; call this through map_blocks"
        )

    def from_host(self, array: np.ndarray, like: T) -> T:
        """The same for an array that we have just made, and so need not check or copy."""
        return self.as_matrix_operand("an array", array, like)

    def constant(self, table: np.ndarray, like: T) -> T:
        """A table that never changes, so that it is copied to a device only once."""
        return self.as_matrix_operand("a table", table, like)

    def labels_of(self, name: str, array: T) -> Labelled | None:
        return None

    def classes_of(self, array: T, axis: int) -> Index | None:
        """The labels along an axis."""
        return None

    def map_values(self, function: Callable[[Any], Any], array: T) -> T:
        """function(array), for a function that keeps the shape. It sees no labels, and the result gets them back."""
        return function(array)

    # Looking at values

    def peek(self, array: T) -> Any:
        """The values as NumPy's array or a number, if looking costs no wait and ends no trace. Otherwise None."""
        return None

    def to_numpy(self, array: T) -> np.ndarray | None:
        """The values, after any wait. None while they do not exist, as in a trace."""
        return np.asarray(array)

    def is_deferred(self, array: T) -> bool:
        """Whether it is traced or lazy, so that only `assert_all` can check its values."""
        return False

    def assert_all(self, is_valid: T, values: T, message: str, is_required: bool = False) -> T:
        """`is_valid`, once it is found to be all True. Otherwise ValueError: see validation.raise_unless.

        A deferred array is checked when it is computed, so the result must be used. Where a check would wait for a
        device, or cannot run, there is none; unless it `is_required`, and then it waits, or raises that it cannot.
        """
        raise_unless(np.asarray(is_valid), np.asarray(values), message)
        return is_valid

    # Random numbers

    def uniforms(self, shape: Shape, rng: Rng, like: T) -> Any:
        """Random float64 numbers from 0 up to 1. With shape (), that is a seed for the next two methods."""
        return generator(rng).random(shape)

    def random_words(self, shape: Shape, rng: Rng, like: T) -> T:
        """The same numbers as int32, from 0 up to 2**31."""
        return self.cast(self.uniforms(shape, rng, like) * 2.0**31, "int32")

    def hashed_uniforms(self, seed: T, places: T, stride: int = 1, offsets: T | int = 0) -> T:
        """The numbers from 0 up to 1 that kernels draw for the places `places * stride + offsets`."""
        raise NotImplementedError

    def hashed_integers(self, seed: T, places: T, count: int) -> T:
        """The same numbers times `count`, rounded down."""
        raise NotImplementedError

    # Array functions that frameworks spell differently

    def shape_of(self, array: T) -> Shape:
        return tuple(array.shape)

    def has_fixed_shape(self, array: T) -> bool:
        """If not, the graph that is being made serves many shapes, so no loop may depend on them."""
        return all(isinstance(size, int) for size in array.shape)

    def reshape(self, array: Any, shape: Shape) -> T:
        return array if tuple(array.shape) == shape else array.reshape(shape)

    def contiguous(self, array: T) -> T:
        """In C order, as a kernel's lists must be."""
        return array

    def broadcast_to(self, array: T, shape: Shape) -> T:
        return array if self.shape_of(array) == shape else self.xp.broadcast_to(array, shape)

    def arange(self, count: int, like: T) -> T:
        return self.xp.arange(count)

    def amax(self, values: Any, axes: Shape) -> T:
        """It keeps the axes."""
        return values.max(axis=axes, keepdims=True)

    def erfc(self, array: T) -> T:
        raise NotImplementedError

    def stop_gradient(self, array: T) -> T:
        return array

    def vjp(self, function: Callable[..., tuple[T, ...]], inputs: Sequence[T], upstream: tuple[T, ...]) -> Sequence[T]:
        """The gradients of the inputs, by autodiff."""
        raise NotImplementedError

    def native_formula(self, op: Op) -> Callable[..., T] | None:
        """A formula for an op with one result that is built on the framework's own operator, and so is faster."""
        return None

    def fused_attention(self, like: T) -> Callable[..., T] | None:
        """The framework's own, with PyTorch's signature, if it should serve this array in place of a formula."""
        return None

    def linear(self, x: Any, weight: T, bias: T | None) -> T:
        product = x @ weight.T
        if bias is not None:
            product += bias
        return product

    def take_rows(self, table: Any, ids: T, is_sparse: bool = False) -> T:
        """table[ids]. `is_sparse` asks for a sparse gradient."""
        return table[ids]

    def take_along_rows(self, values: T, indices: T) -> T:
        return self.xp.take_along_axis(values, indices, -1)

    def searchsorted(self, rising: T, targets: T) -> T:
        """How many of each row's rising values are at most each of its targets."""
        return self.xp.searchsorted(rising, targets, "right")

    def segment_sum(self, values: T, ids: T, count: int) -> T:
        raise NotImplementedError

    def segment_max(self, values: T, ids: T, count: int) -> T:
        raise NotImplementedError

    def count_segments(self, ids: T) -> int:
        """One more than the largest id, for ids that `peek` cannot see."""
        raise TypeError("segment_ids is traced, so the result has no known length; pass ids that are a constant")

    def unpermute(self, values: T, order: T) -> T:
        """The array of which `values` is take_rows(array, order)."""
        return self.segment_sum(values, order, values.shape[0])

    def map_tiles(self, function: Callable[[Any], T], like: T, tile_rows: int) -> T:
        """function(index of a tile of `like`'s rows) for each tile, joined. Autodiff keeps none of its temporaries."""
        starts = range(0, max(1, like.shape[0]), tile_rows)
        return self.xp.concatenate([function(slice(start, start + tile_rows)) for start in starts])

    # Sparse gradients

    def sparse_gradient(self, shape: Shape, ids: T, scales: T, vectors: T) -> object:
        """Zeros, plus scales[k, n] * vectors[n] in row ids[k, n]."""
        raise NotImplementedError

    def add_rows(self, matrix: T, gradient: object, factor: float) -> None:
        """matrix += factor * gradient, in place, for any gradient that `sgd_step` takes."""
        raise TypeError(f"matrix is a {type(matrix).__name__}, which cannot be changed in place; pass a NumPy array")
