"""The `softmaxx` command."""

import argparse
import importlib.metadata
import platform
import sys
from collections.abc import Sequence

import softmaxx
from softmaxx.cpu import isa, jit


def _info() -> str:
    target = isa.current()
    facts = {
        "softmaxx": softmaxx.__version__,
        "instruction set": f"{target.name} ({target.cpu})",
        "threads": softmaxx.get_num_threads(),
        "kernel cache": jit.cache_directory(),
        "python": platform.python_version(),
        **{package: importlib.metadata.version(package) for package in ("numpy", "numba", "llvmlite")},
    }
    return "\n".join(f"{name}: {value}" for name, value in facts.items())


def _hide_minus_sign(word: str) -> str:
    """argparse takes -1e3 and -inf for options, but not with a space in front."""
    try:
        float(word)
    except ValueError:
        return word
    return f" {word}" if word.startswith("-") else word


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="softmaxx",
        description="Print the softmax of some logits.",
        epilog="`softmaxx info` shows the instruction set, threads and versions.",
    )
    parser.add_argument("logits", type=float, nargs="+", metavar="logit")
    parser.add_argument("--temperature", type=float, default=1.0, help="divide the logits by this (default: 1)")
    parser.add_argument("--log", action="store_true", help="print log-probabilities")
    parser.add_argument("--version", action="version", version=softmaxx.__version__)
    try:
        if words == ["info"]:
            print(_info())
            return
        options = parser.parse_intermixed_args([_hide_minus_sign(word) for word in words])
        function = softmaxx.log_softmax if options.log else softmaxx.softmax
        print(*(f"{value:.8g}" for value in function(options.logits, temperature=options.temperature)))
    except ValueError as error:
        parser.error(str(error))
