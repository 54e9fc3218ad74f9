"""Time the GPU kernels beside PyTorch and a copy on the device. Cells are microseconds."""

import argparse
import functools
import statistics
from pathlib import Path

import torch
from torch.nn import functional
from torch.utils.benchmark import Timer

import softmaxx
from benchmarks import report

ELEMENTS = 1 << 27  # many times any card's cache
SOFTMAX_SHAPES = [
    *((ELEMENTS // length, length) for length in (10, 128, 1000, 4096, 32768, 50257, 131072, 262144)),
    (1, 128256),
    (8, 128256),
]
LOSS_SHAPES = [(65536, 1000), (8192, 32000), (4096, 50257), (2048, 128256)]


def _microseconds(jobs):
    """The median of alternating rounds, each of which waits for the device."""
    timers = {name: Timer("job()", globals={"job": job}) for name, job in jobs.items()}
    rounds = [{name: timer.timeit(20).mean for name, timer in timers.items()} for _ in range(5)]
    return {name: statistics.median(each[name] for each in rounds) * 1e6 for name in jobs}


def _compiled(function):
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def _extra_megabytes(job):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    job()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def _logits(shape, dtype, device):
    return (3 * torch.randn(shape, device=device)).to(dtype)


def softmax_row(shape, dtype, device):
    x = _logits(shape, dtype, device)
    functions = {
        "softmaxx": softmaxx.softmax,
        "eager": torch.softmax,
        "compiled": _compiled(lambda x, axis: x.softmax(axis)),
    }
    times = _microseconds(
        {name: functools.partial(each, x, -1) for name, each in functions.items()} | {"copy": x.clone}
    )
    ratio = min(times["eager"], times["compiled"]) / times["softmaxx"]
    return {"ratio": f"**{ratio:.2f}**", "of copy": f"{times['copy'] / times['softmaxx']:.0%}", **times}


def loss_row(shape, dtype, device):
    x, labels = _logits(shape, dtype, device).requires_grad_(), torch.randint(shape[1], shape[:1], device=device)

    def step(loss):
        return torch.autograd.grad(loss(x, labels), x)

    losses = {
        "softmaxx": softmaxx.cross_entropy,
        "eager": functional.cross_entropy,
        "compiled": _compiled(functional.cross_entropy),
    }
    jobs = {name: functools.partial(step, loss) for name, loss in losses.items()}
    times = _microseconds(jobs | {"copy": x.detach().clone})
    ratios = {f"over {name}": f"**{times[name] / times['softmaxx']:.2f}**" for name in ("eager", "compiled")}
    return ratios | times | {f"MB, {name}": _extra_megabytes(jobs[name]) for name in ("softmaxx", "eager")}


def table(measure, shapes, device):
    cases = {
        f"{shape[0]} x {shape[1]}, {dtype}": measure(shape, getattr(torch, dtype), device)
        for dtype in ("float32", "bfloat16")
        for shape in shapes
    }
    head = ["case", *next(iter(cases.values()))]
    cells = ([each if isinstance(each, str) else f"{each:.0f}" for each in row.values()] for row in cases.values())
    return report.markdown(head, [[label, *row] for label, row in zip(cases, cells, strict=True)])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the tables in docs/gpu.md")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")
    text = (
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. Times are microseconds.\n\n"
        f"Softmax:\n\n{table(softmax_row, SOFTMAX_SHAPES, 'cuda')}\n\n"
        f"Cross-entropy with its backward pass:\n\n{table(loss_row, LOSS_SHAPES, 'cuda')}"
    )
    print(text)
    if options.write:
        report.replace_section(Path(__file__).parents[1] / "docs" / "gpu.md", "gpu", text)


if __name__ == "__main__":
    main()
