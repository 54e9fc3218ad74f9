"""The instruction sets that kernels are built for, and the one this process uses."""

import functools
import os
from typing import NamedTuple

import llvmlite.binding as llvm


class InstructionSet(NamedTuple):
    name: str
    vector_bytes: int
    has_fma: bool
    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def registers(self) -> int:
        return 32 if self.name in ("avx512", "neon") else 16

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


# Best first: name, vector bytes, FMA, the CPU features it needs, and the LLVM model with no more than those.
_CHOICES = [
    ("avx512", 64, True, {"avx512f", "avx512bw", "avx512dq", "avx512vl"}, "x86-64-v4"),
    ("avx2", 32, True, {"avx2", "fma", "f16c", "bmi2"}, "x86-64-v3"),
    ("neon", 16, True, {"neon"}, "generic"),
    ("baseline", 16, False, set(), "generic"),
]


@functools.cache
def current() -> InstructionSet:
    """This very processor's; or the one named by SOFTMAXX_ISA, whose code serves any processor that has it."""
    triple = llvm.get_process_triple()
    host = llvm.get_host_cpu_features()
    present = {feature for feature, enabled in host.items() if enabled}
    if triple.startswith(("aarch64", "arm64")):
        present.add("neon")  # part of the architecture, so not every system lists it
    usable = {
        name: InstructionSet(name, vector_bytes, has_fma, triple, model, "")
        for name, vector_bytes, has_fma, needs, model in _CHOICES
        if needs <= present
    }
    wanted = os.environ.get("SOFTMAXX_ISA")
    if not wanted:
        return next(iter(usable.values()))._replace(cpu=llvm.get_host_cpu_name(), features=host.flatten())
    if wanted not in usable:
        raise ValueError(f"SOFTMAXX_ISA={wanted!r} does not run on this processor; unset it or use one of {[*usable]}")
    return usable[wanted]
