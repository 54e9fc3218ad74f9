"""Compiles the GPU kernels for a card that need not be there: `python tests/compile_for_gpu.py 90`.

Prints each kernel's registers and spilled bytes, and the widest load in it.
"""

import re
import subprocess
import sys
import tempfile
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

import softmaxx as smx
from softmaxx.backends.torch import cpu, gpu


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype)


def labels(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def with_options(function, x, *arguments, **options):
    return function(
        x, *arguments, temperature=blank(len(x)).fill_(2), where=blank(x.shape[1], dtype=torch.bool), **options
    )


BF16, F16, F64 = torch.bfloat16, torch.float16, torch.float64
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}
CALLS = {
    "operands that lie differently": lambda: smx.softmax(blank(1024, 4096), 0, bias=blank(1024, 1)),
    "short rows": lambda: smx.softmax(blank(100_000, 10)),
    "rows of 4096": lambda: smx.softmax(blank(1024, 4096)),
    "the longest resident rows": lambda: smx.softmax(blank(600, 32768)),
    "looped bfloat16": lambda: smx.softmax(blank(600, 65536, dtype=BF16), temperature=0.7),
    "split, with options": lambda: with_options(smx.log_softmax, blank(2, 128256, dtype=F16), bias=blank(1, dtype=F64)),
    "across, float64": lambda: smx.softmax_and_logsumexp(blank(8, 21, 64, 64, dtype=F64), 1),
    "two axes of integers": lambda: smx.logsumexp(labels(5, 6, 7), (0, 2), return_sign=True),
    "logsumexp backward": lambda: smx.logsumexp(blank(1, 1).requires_grad_()).backward(),
    "softmax_grad": lambda: smx.softmax_grad(blank(600, 16384), blank(600, 16384), temperature=2.0),
    "log_softmax_grad": lambda: smx.log_softmax_grad(blank(2, 50257, dtype=BF16), blank(2, 50257, dtype=BF16)),
    "cross_entropy": lambda: smx.cross_entropy(blank(600, 32000, dtype=BF16).requires_grad_(), labels(600)).backward(),
    "smoothed labels": lambda: with_options(
        smx.cross_entropy_and_grad, blank(2, 50257), labels(2), weight=blank(50257), label_smoothing=0.1
    ),
    "probabilities": lambda: smx.cross_entropy_and_grad(
        blank(600, 1000, dtype=F64), blank(600, 1000), reduction="none"
    ),
}


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    widths = [
        int(lanes or 1) * int(bits) for lanes, bits in re.findall(r"ld\.global(?:\.v(\d))?\.b(\d+)", kernel.asm["ptx"])
    ]
    registers, spilled = (re.search(rf"{name}:(\d+)", usage)[1] for name in ("REG", "STACK"))
    return f"{kernel.metadata.num_warps} warps, {registers} registers, {spilled} spilled, {max(widths)}-bit loads"


def main(capability):
    target, run = GPUTarget("cuda", capability, 32), triton.JITFunction.run
    card = types.SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(card)
    gpu.chip, cpu.prepare = lambda device: (132, SHARED_BYTES[capability]), lambda call, values: None

    def compile_only(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        assert kernel.metadata.shared <= SHARED_BYTES[capability], name
        print(f"{name}: {function.__name__}, {resources(kernel)}")

    triton.JITFunction.run = compile_only
    for name, call in CALLS.items():  # noqa: B007
        call()


if __name__ == "__main__":
    main(int(sys.argv[1]))
