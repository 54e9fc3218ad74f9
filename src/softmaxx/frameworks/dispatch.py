"""Finds the module for a kind of array. No framework is imported until the user has imported it.

Each module has `apply`, `apply_to_groups`, `peek`, `to_numpy`, `dtype_name` and the array namespace `xp`.
"""

import importlib
import sys
from typing import Any

from softmaxx.frameworks import numpy

_ARRAY_CLASSES = {"torch": "Tensor"}  # by package, which is also the name of our module for it
_known: dict[type, Any] = {}


def framework_of(kind: type) -> Any:
    framework = _known.get(kind)
    if framework is None:
        framework = numpy
        for package, name in _ARRAY_CLASSES.items():
            if issubclass(kind, getattr(sys.modules.get(package), name, ())):
                framework = importlib.import_module(f"softmaxx.frameworks.{package}")
        _known[kind] = framework
    return framework


# What torch.compiler.assume_constant_result does, without importing PyTorch. Otherwise it would trace the cache,
# and compile the user's model again once that had filled.
framework_of._dynamo_marked_constant = True  # type: ignore[attr-defined]
