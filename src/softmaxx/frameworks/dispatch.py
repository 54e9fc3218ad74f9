"""Finds the module for a kind of array. No framework is imported until the user has imported it.

Each module has the array namespace `xp` and the public functions of numpy.py.
"""

import importlib
import sys
from typing import Any

_ARRAY_CLASSES = {"torch": "Tensor"}  # by package, which is also the name of our module for it
_known: dict[type, str] = {}


def _module_name(kind: type) -> str:
    if kind not in _known:
        owner = "numpy"
        for package, name in _ARRAY_CLASSES.items():
            if issubclass(kind, getattr(sys.modules.get(package), name, ())):
                owner = package
        _known[kind] = importlib.import_module(f"softmaxx.frameworks.{owner}").__name__
    return _known[kind]


# What torch.compiler.assume_constant_result does, without importing PyTorch. Otherwise it would trace the cache,
# and compile the user's model again once that had filled.
_module_name._dynamo_marked_constant = True  # type: ignore[attr-defined]


def framework_of(kind: type) -> Any:
    return sys.modules[_module_name(kind)]
