"""Finds the backend for an array. No framework is imported until the user has imported it."""

import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from numpy import ndarray

from softmaxx.backends.base import Backend
from softmaxx.backends.numpy.backend import BACKEND as NUMPY
from softmaxx.core.op import Op
from softmaxx.core.types import Axis, Operands
from softmaxx.interrupts import deferred_interrupt

if TYPE_CHECKING:
    from softmaxx.backends.labelled.alignment import Labelled

Function = TypeVar("Function", bound=Callable[..., object])

_ARRAY_CLASSES = [  # the user's module, a class in it, and our module for that
    ("torch", "Tensor", "torch.backend"),
    ("jax", "Array", "jax.backend"),
    ("dask.array", "Array", "dask"),
    ("pandas", "Series", "labelled.pandas"),
    ("pandas", "DataFrame", "labelled.pandas"),
    ("xarray", "DataArray", "labelled.xarray"),
    ("xarray", "Dataset", "labelled.xarray"),
]
_by_type: dict[type, Backend[Any]] = {}


def backend_of(x: object) -> Backend[Any]:
    if type(x) is ndarray:
        return NUMPY
    if (torch := sys.modules.get("torch")) is not None and torch.compiler.is_dynamo_compiling():
        from softmaxx.backends.torch.backend import BACKEND  # a traced cache would recompile the model as it filled

        return BACKEND if isinstance(x, torch.Tensor) else NUMPY
    return _by_type.get(type(x)) or _load(x)


def _load(x: object) -> Backend[Any]:
    owners = (
        ours for module, name, ours in _ARRAY_CLASSES if isinstance(x, getattr(sys.modules.get(module), name, ()))
    )
    with deferred_interrupt():
        module = importlib.import_module(f"softmaxx.backends.{next(owners, 'numpy.backend')}")
    return _by_type.setdefault(type(x), module.BACKEND)


def apply(
    op: Op,
    x: object,
    operands: Operands,
    *,
    axis: Axis = (),
    dtype: str | None = None,
    out: object = None,
    keepdims: bool = False,
    options: tuple[object, ...] | None = None,
) -> Any:
    """The op's result, or a tuple if it has several, as the same kind of array as x."""
    return backend_of(x).apply(op, x, operands, axis, dtype, out, keepdims, options)


def peek(array: object) -> Any:
    """See Backend.peek."""
    return backend_of(array).peek(array)


def labels_of(name: str, x: object) -> "Labelled | None":
    return backend_of(x).labels_of(name, x)


def unlabelled(name: str, x: object) -> Any:
    """The values of an array that has labels, and anything else as it is."""
    labelled = labels_of(name, x)
    return x if labelled is None else labelled.values


def untraced(function: Function) -> Function:
    """The function, in a form that torch.compile leaves out of its graph."""
    if "torch" not in sys.modules:
        return function
    from softmaxx.backends.torch import modes

    return modes.untraced(function)
