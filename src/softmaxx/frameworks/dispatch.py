"""Finds the module for a kind of array. No framework is imported until the user has imported it.

Each module has the array namespace `xp` and the public functions of numpy.py.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from softmaxx.interrupts import deferred_interrupt

_ARRAY_CLASSES = [  # the user's module, a class in it, and our module for that
    ("torch", "Tensor", "torch"),
    ("jax", "Array", "jax"),
    ("jax.core", "Tracer", "jax"),
    ("dask.array", "Array", "dask"),
    ("pandas", "Series", "pandas"),
    ("pandas", "DataFrame", "pandas"),
    ("xarray", "DataArray", "xarray"),
    ("xarray", "Dataset", "xarray"),
]
_known: dict[type, str] = {}


def _module_name(kind: type) -> str:
    if kind not in _known:
        owners = (
            ours
            for module, name, ours in _ARRAY_CLASSES
            if issubclass(kind, getattr(sys.modules.get(module), name, ()))
        )
        with deferred_interrupt():
            _known[kind] = importlib.import_module(f"softmaxx.frameworks.{next(owners, 'numpy')}").__name__
    return _known[kind]


# What torch.compiler.assume_constant_result does, without importing PyTorch. Otherwise it would trace the cache,
# and compile the user's model again once that had filled.
_module_name._dynamo_marked_constant = True  # type: ignore[attr-defined]


def framework_of(kind: type) -> Any:
    return sys.modules[_module_name(kind)]


def labels_of(name: str, x: Any) -> Any:
    """A labelled.Labelled for an array that has labels, and None for any other."""
    take_apart = getattr(framework_of(type(x)), "take_apart", None)
    return take_apart and take_apart(name, x)


def unlabelled(name: str, x: Any) -> Any:
    """The values of an array that has labels, and anything else as it is."""
    labelled = labels_of(name, x)
    return x if labelled is None else labelled.values


def on_values(function: Callable[[Any], Any], x: Any) -> Any:
    """function(x) for a function that keeps the shape. It sees no labels, and the result gets x's."""
    framework = framework_of(type(x))
    return framework.with_values(x, function(framework.entries(x))) if hasattr(framework, "entries") else function(x)


def untraced(function: Any) -> Any:
    """A function of NumPy arrays that torch.compile will call as it is."""
    return sys.modules["torch"].compiler.disable(function) if "torch._dynamo" in sys.modules else function
