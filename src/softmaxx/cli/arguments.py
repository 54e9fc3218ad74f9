"""Reads the command line, and reports errors in one line."""

import argparse
import importlib.metadata
import os
import platform
import re
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import softmaxx
from softmaxx.cli import text
from softmaxx.core.dtypes import FLOATS
from softmaxx.cpu.compiler import isa, jit
from softmaxx.files import written_whole


def _info() -> str:
    target = isa.current()
    facts = {
        "softmaxx": softmaxx.__version__,
        "instruction set": f"{target.name} ({target.cpu})",
        "threads": softmaxx.get_num_threads(),
        "kernel cache": jit.cache_directory(),
        "python": platform.python_version(),
        **{package: importlib.metadata.version(package) for package in ("numpy", "llvmlite")},
    }
    return "\n".join(f"{name}: {value}" for name, value in facts.items())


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


def _options(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "softmaxx",
        description="Print the softmax of some logits, or write that of a .npy file of any size.",
        epilog="`softmaxx info` shows the instruction set, threads and versions. `softmaxx warmup` compiles ahead.",
    )
    parser.add_argument("logits", nargs="*", help="numbers, or one .npy file (default: standard input, a row a line)")
    parser.add_argument("-o", "--output", type=Path, help="the .npy file to write; it may be the input")
    parser.add_argument("--axis", type=int, help="the axis to normalise (default: -1)")
    parser.add_argument("--temperature", type=float, default=1.0, help="divide the logits by this (default: 1)")
    parser.add_argument("--log", action="store_true", help="give log-probabilities")
    parser.add_argument("--comma", choices=text.COMMAS, help="what a comma between digits is, where that is unclear")
    parser.add_argument("--dtype", choices=["bfloat16"], help="the type in a .npy file whose header says V2")
    parser.add_argument("--version", action="version", version=softmaxx.__version__)
    # argparse takes -1e3, -inf and -1,2 for options, but not with a space in front.
    is_negative = re.compile(r"-(?:[\d.\N{INFINITY}]|inf|nan)(?!.*\.npy$)", re.IGNORECASE).match
    options = parser.parse_intermixed_args([f" {word}" if is_negative(word) else word for word in words])
    if not options.logits and sys.stdin and sys.stdin.isatty():
        parser.error("logits are required: pass numbers, pipe them in, or name a .npy file")
    return options


def _is_path(word: str) -> bool:
    if re.fullmatch(r"[-+\d.,]+", word):
        return False
    return os.path.exists(word) or bool(re.search(r"\.(?![eE]\d)[A-Za-z]\w*$", word))


def _text(words: list[str]) -> str:
    if words not in ([], ["-"]):
        return " ".join(words)
    try:
        return "".join(line.decode() for line in sys.stdin.buffer) if sys.stdin else ""
    except UnicodeDecodeError:
        raise ValueError("standard input is not UTF-8 text; convert it, or pass a .npy file by its path") from None


def _in_memory(logits: np.ndarray | list[list[float]], options: argparse.Namespace) -> None:
    function = softmaxx.log_softmax if options.log else softmaxx.softmax
    if isinstance(logits, list):
        if options.axis not in (None, -1) or options.output is not None:
            raise ValueError("the rows differ in length or depth, so they make no array for --axis or -o")
        rows = [function(row, temperature=options.temperature) for row in logits]
    else:
        axis = -1 if options.axis is None else options.axis
        result = function(np.atleast_1d(logits).astype(np.float64), axis, temperature=options.temperature)
        if options.output is not None:
            from softmaxx.cli import streaming

            streaming.check_name(options.output)
            with written_whole(options.output) as file:
                np.save(file, result)
            return
        rows = list(result.reshape(-1, result.shape[-1])) if result.size else []
    for row in rows:
        print(" ".join(f"{value:.8g}" for value in row.tolist()))


def _softmax(words: Sequence[str]) -> None:
    options = _options(words)
    if len(options.logits) == 1 and _is_path(*options.logits):
        from softmaxx.cli import streaming  # a few numbers need not wait for the progress bar's import

        path, is_bfloat16 = Path(*options.logits), options.dtype is not None
        if options.output is None:
            _in_memory(streaming.load(path, is_bfloat16), options)
        else:
            axis = -1 if options.axis is None else options.axis
            streaming.convert(path, options.output, axis, options.temperature, options.log, is_bfloat16)
        return
    if options.dtype is not None:
        raise ValueError("--dtype goes with one .npy file of logits")
    logits = text.read(_text(options.logits), options.comma)
    if options.axis is None and isinstance(logits, np.ndarray) and logits.shape[-1] == 1 < logits.size:
        raise ValueError("each row has one number; add --axis 0 for the softmax of the column, or --axis -1 for rows")
    _in_memory(logits, options)


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    if argv is None:
        for stop in signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM):
            if signal.getsignal(stop) == signal.SIG_DFL:  # then a half-written file is cleared away
                signal.signal(stop, signal.default_int_handler)
        if sys.platform != "win32":
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` ends it quietly, as it does any filter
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
