"""Keeps pickles opening when classes move. A public class is stored under its public name, which never changes."""

import sys
import types
from collections.abc import Mapping

from softmaxx.ops.decoding.generation import LogitsFilter
from softmaxx.ops.decoding.token_stats import TokenStats
from softmaxx.ops.output_layers.hierarchical import HierarchicalSoftmax
from softmaxx.ops.output_layers.huffman import Tree
from softmaxx.ops.output_layers.noise import NoiseDistribution

_MOVED = {  # the modules that version 0.3.0's pickles name
    "softmaxx.ops.hierarchical": HierarchicalSoftmax,
    "softmaxx.ops.huffman": Tree,
    "softmaxx.ops.noise": NoiseDistribution,
    "softmaxx.ops.token_stats": TokenStats,
    "softmaxx.generation": LogitsFilter,
}
for _name, _class in _MOVED.items():
    setattr(sys.modules.setdefault(_name, types.ModuleType(_name)), _class.__name__, _class)


def store_under_public_names(namespace: Mapping[str, object]) -> None:
    """For the classes of ours that a public module's `globals()` holds."""
    for value in namespace.values():
        if isinstance(value, type) and value.__module__.startswith("softmaxx."):
            value.__module__ = str(namespace["__name__"])
