"""Reads the command line, and reports errors in one line."""

import argparse
import importlib.metadata
import platform
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import softmaxx
from softmaxx.cpu import isa, jit
from softmaxx.frameworks.shapes import FLOATS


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


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _warmup(words: Sequence[str]) -> None:
    from softmaxx.cli import warmup

    parser = argparse.ArgumentParser("softmaxx warmup", description="Compile the common kernels into the cache.")
    parser.add_argument("--function", nargs="+", choices=warmup.CALLS, default=[*warmup.CALLS], help="default: all")
    parser.add_argument("--dtype", nargs="+", choices=FLOATS, default=["float32"], help="default: float32")
    options = parser.parse_args(words)
    folder = jit.cache_directory()
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()  # any other call goes on without a cache, but this one would be in vain
    warmup.warm_up(options.function, options.dtype)
    print(f"{len([*folder.glob('*.gz')])} kernels are in {folder}")


def _softmax(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "softmaxx",
        description="Print the softmax of some logits, or write that of a .npy file of any size.",
        epilog="`softmaxx info` shows the instruction set, threads and versions. `softmaxx warmup` compiles ahead.",
    )
    parser.add_argument("logits", nargs="+", help="numbers, or one .npy file")
    parser.add_argument("-o", "--output", type=Path, help="the .npy file to write; it may be the input")
    parser.add_argument("--axis", type=int, default=-1, help="of the file's array (default: -1)")
    parser.add_argument("--temperature", type=float, default=1.0, help="divide the logits by this (default: 1)")
    parser.add_argument("--log", action="store_true", help="give log-probabilities")
    parser.add_argument("--version", action="version", version=softmaxx.__version__)
    # argparse takes -1e3 and -inf for options, but not with a space in front.
    options = parser.parse_intermixed_args(
        [f" {word}" if word[:1] == "-" and _number(word) is not None else word for word in words]
    )
    logits = [_number(word) for word in options.logits]
    if options.output is not None:
        if len(logits) > 1:
            raise ValueError("--output goes with one .npy file of logits")
        from softmaxx.cli import streaming  # a few numbers need not wait for the progress bar's import

        streaming.convert(Path(*options.logits), options.output, options.axis, options.temperature, options.log)
    elif None in logits:
        raise ValueError(f"{options.logits[logits.index(None)]} is not a number; for a file, add -o OUTPUT.npy")
    else:
        function = softmaxx.log_softmax if options.log else softmaxx.softmax
        print(*(f"{value:.8g}" for value in function(logits, options.axis, temperature=options.temperature)))


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    if argv is None:
        for stop in signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM):
            if signal.getsignal(stop) == signal.SIG_DFL:  # then a half-written file is cleared away
                signal.signal(stop, signal.default_int_handler)
    try:
        if words == ["info"]:
            print(_info())
        elif words[:1] == ["warmup"]:
            _warmup(words[1:])
        else:
            _softmax(words)
    except (ValueError, TypeError, OSError) as error:
        print(f"softmaxx: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("softmaxx: interrupted", file=sys.stderr)
        sys.exit(130)
