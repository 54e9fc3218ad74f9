"""Keeps pickles opening when code moves. Classes and functions are stored under their public names, which stay."""

import sys
import types
from typing import Any

from softmaxx.cpu.runtime.threads import ThreadConfig
from softmaxx.ops.output_layers.huffman import Tree

_MOVED = {  # by public module, the modules that version 0.3.0's pickles name for its contents
    "softmaxx": """generation cpu.sparse ops.calibration ops.cross_entropy ops.distributions ops.gradients
        ops.hierarchical ops.information ops.linear_cross_entropy ops.logsumexp ops.noise ops.running ops.sampled
        ops.sampling ops.segments ops.softmax ops.token_stats ops.updates""",
    "softmaxx.activations": "ops.activations ops.linear ops.maxout ops.rbf",
}


def _alias(module: str, names: dict[str, object]) -> None:
    """Let pickle find `names` in that module of ours. One that still exists keeps its own names."""
    namespace = vars(sys.modules.setdefault(f"softmaxx.{module}", types.ModuleType(f"softmaxx.{module}")))
    namespace.update(names | namespace)


_alias("ops.huffman", {"Tree": Tree})
_alias("cpu.threads", {"Crew": ThreadConfig})


def store_under_public_names(namespace: dict[str, Any]) -> None:
    """For what a public module's `globals()` exports."""
    exported = {name: namespace[name] for name in namespace["__all__"]}
    for value in exported.values():
        if getattr(value, "__module__", "").startswith("softmaxx."):
            value.__module__ = namespace["__name__"]
    for module in _MOVED.get(namespace["__name__"], "").split():
        _alias(module, exported)
