"""Machine code on demand: from the disk cache if it is there, else from the compiler."""

import contextlib
import functools
import gzip
import hashlib
import importlib
import logging  # noqa: F401 (its fork hook must run after ours, since the compiler logs)
import os
import tempfile
import threading
import zlib
from collections.abc import Callable, Hashable
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from softmaxx.cpu.compiler import isa
from softmaxx.interrupts import deferred_interrupt

# Guards every use of LLVM. Held across a fork, or a child could inherit a compiler that is stuck half way.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def cache_directory() -> Path:
    return Path(os.environ.get("SOFTMAXX_CACHE_DIR") or platformdirs.user_cache_dir("softmaxx"))


def vector_bytes() -> int:
    with _lock:
        return isa.current().vector_bytes


def target_machine(target: isa.InstructionSet) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="static" if target.is_x86 else "default", jit=True
    )


def compile_program(program: str, variant: Hashable, target: isa.InstructionSet) -> bytes:
    """Object code for the functions that `exports(variant)` names in the module kernels.`program`."""
    from softmaxx.cpu.codegen import bridge

    source = importlib.import_module(program)
    return bridge.build(lambda: source.exports(variant), target, target_machine(target))


@functools.cache
def load(program: str, variant: Hashable = None) -> Callable[[str], int]:
    """Make a program callable. Returns a lookup from function name to address."""
    with deferred_interrupt(), _lock:
        target = isa.current()
        key = hashlib.sha256(repr((program, variant, target, llvmlite.__version__, _SOURCE_HASH)).encode())
        path = cache_directory() / f"{key.hexdigest()[:32]}.gz"
        code = _read(path, key.digest())
        if code is None:
            code = compile_program(program, variant, target)
            if _SOURCE_HASH and _source_hash() == _SOURCE_HASH:  # an upgrade may have replaced the files since import
                _write(path, key.digest() + code)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(target))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        engine.close = lambda: None  # never unmapped: a daemon thread may be in the code while Python exits

    @functools.cache
    def address_of(name: str) -> int:
        with _lock:
            return engine.get_function_address(name)

    return address_of


def _source_hash() -> str | None:
    """Of the whole package, since an op's own code can be inlined into a kernel. None if it has no source files."""
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest() if sources else None


_SOURCE_HASH = _source_hash()


def _read(path: Path, key: bytes) -> bytes | None:
    """gzip's checksum catches a damaged file, and the leading key one that holds another kernel."""
    try:
        content = gzip.decompress(path.read_bytes())
    except (OSError, EOFError, zlib.error):
        return None
    return content.removeprefix(key) if content.startswith(key) else None


def _write(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):  # with nowhere to write, the next process compiles again
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(gzip.compress(content))
            draft.replace(path)
