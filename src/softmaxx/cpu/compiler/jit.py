"""Machine code on demand: from the disk cache if it is there, else from the compiler.

A program is a module with a function `exports(variant)`, which names the Python functions to trace.
"""

import contextlib
import functools
import hashlib
import importlib
import os
import threading
import zlib
from collections.abc import Callable, Hashable
from pathlib import Path

from softmaxx.cpu.compiler import isa
from softmaxx.cpu.compiler.control import trace
from softmaxx.interrupts import deferred_interrupt

# Guards every use of LLVM. Held across a fork, or a child could inherit a compiler that is stuck half way.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

_GZIP = 31  # zlib's code for that format


def cache_directory() -> Path:
    if chosen := os.environ.get("SOFTMAXX_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return Path(platformdirs.user_cache_dir("softmaxx"))


@functools.cache
def vector_bytes() -> int:
    with deferred_interrupt(), _lock:
        return isa.current().vector_bytes


def compile_program(program: str, variant: Hashable, target: isa.InstructionSet) -> bytes:
    from softmaxx.cpu.compiler import llvm

    with _lock:
        module = importlib.import_module(program)
        return llvm.compile_ir(trace(lambda: module.exports(variant), target), target)


@functools.cache
def load(program: str, variant: Hashable = None) -> Callable[[str], int]:
    """Returns a lookup from function name to address, which gives 0 for one that is absent."""
    with deferred_interrupt(), _lock:
        from softmaxx.cpu.compiler import llvm

        target = isa.current()
        key = hashlib.sha256(repr((program, variant, target, llvm.VERSION, _SOURCE_HASH)).encode()).digest()
        path = cache_directory() / f"{key.hex()[:32]}.gz"
        code = _read(path, key)
        if code is None:
            code = compile_program(program, variant, target)
            if _SOURCE_HASH and _source_stamps() == _SOURCE_STAMPS:  # an upgrade may have replaced files since import
                _write(path, key + code)
        find = llvm.link(code, target)

    @functools.cache
    def address_of(name: str) -> int:
        with _lock:
            return find(name)

    return address_of


def _source_stamps() -> dict[str, tuple[int, int, int]]:
    """Each source file, with what shows cheaply that it has changed."""
    stamps = {}
    for folder, _, names in os.walk(Path(__file__).parents[2]):
        for path in (os.path.join(folder, name) for name in names if name.endswith(".py")):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                stamps[path] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamps


def _source_hash() -> str | None:
    """Of the whole package, since an op's own code can be traced into a kernel. None if it has no source files."""
    digest = hashlib.sha256()
    for path in sorted(_SOURCE_STAMPS):
        with open(path, "rb", buffering=0) as file:
            digest.update(file.read())
    return digest.hexdigest() if _SOURCE_STAMPS else None


_SOURCE_STAMPS = _source_stamps()
_SOURCE_HASH = _source_hash()


def _read(path: Path, key: bytes) -> bytes | None:
    """gzip's checksum catches a damaged file, and the leading key one that holds another kernel."""
    try:
        content = zlib.decompress(path.read_bytes(), _GZIP)
    except (OSError, zlib.error):
        return None
    return content.removeprefix(key) if content.startswith(key) else None


def _write(path: Path, content: bytes) -> None:
    """By renaming, so that another process never sees half a file."""
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    with contextlib.suppress(OSError):  # with nowhere to write, the next process compiles again
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(zlib.compress(content, wbits=_GZIP))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
