"""What is particular to the GPU kernels. The contract's tests reach them through the fixtures in conftest.py."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from backends import BACKENDS
from numpy.testing import assert_allclose
from reference import logits, ulp_error, widen
from torch.testing import assert_close

import softmaxx
from softmaxx.backends.torch import gpu as torch_gpu

pytest.importorskip("triton")
needs_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

# Resident, looped and split rows, and rows that lie side by side.
LAYOUTS = [((33, 10), 1), ((8, 33000), 1), ((1, 70001), 1), ((2, 1500, 40), 1)]


@pytest.fixture
def gpu(request, monkeypatch):
    if not torch.cuda.is_available():
        request.getfixturevalue("interpreted")
    monkeypatch.setattr(
        "softmaxx.backends.formulas.evaluate", lambda *arguments: pytest.fail("the formula ran, not a kernel")
    )
    return BACKENDS["gpu"]


@pytest.mark.parametrize("capability", [80, 86, 90])
def test_every_kernel_compiles(capability, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_for_gpu.py"), str(capability)]
    done = subprocess.run(
        command, env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("registers") >= 20
    assert "rows of 4096: sweep" in done.stdout


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_forward_and_backward_with_every_option(gpu, shape, axis):
    x, bias, upstream = (torch.tensor(logits(shape, np.float64, seed=seed)) for seed in range(3))
    keep, temperature = bias[0] > -4, 0.5 + x.amax(axis, keepdim=True).sigmoid()
    inputs = x.requires_grad_(), bias.requires_grad_()
    exact = torch.where(keep, (x + bias) / temperature, -torch.inf)
    options = {"bias": gpu.place(bias), "where": gpu.place(keep)}
    pairs = [
        (softmaxx.softmax(gpu.place(x), axis, temperature=gpu.place(temperature), **options), exact.softmax(axis)),
        (
            softmaxx.log_softmax(gpu.place(x), axis, temperature=gpu.place(temperature), **options),
            exact.log_softmax(axis),
        ),
        (
            softmaxx.logsumexp(gpu.place(x), axis, keepdims=True, **options),
            (x + bias).where(keep, -torch.inf).logsumexp(axis, True),
        ),
    ]
    for ours, theirs in pairs:
        assert_close(ours.cpu(), theirs, rtol=1e-11, atol=0)
        losses = ((each.cpu().where(keep, 0) * upstream).sum() for each in (ours, theirs))
        assert_close(*(torch.autograd.grad(loss, inputs, retain_graph=True) for loss in losses), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS[1:])
def test_smoothing_and_probabilities_merge_across_chunks(gpu, shape, axis):
    x = np.sort(logits(shape), axis)  # each chunk has a new top
    target = reference.softmax(logits(shape, seed=1), axis).astype(np.float32)
    losses = gpu.cross_entropy(x, target, axis, label_smoothing=0.25, reduction="none")
    assert ulp_error(losses, reference.cross_entropy(x, target, axis, label_smoothing=0.25)) <= 8


@pytest.mark.parametrize("dtype", reference.FLOATS, ids=str)
@pytest.mark.parametrize("gap", [3, 9])
def test_a_dominant_class_keeps_its_gradient(gpu, dtype, gap):
    x, upstream = np.array([0, -gap], dtype), np.array([1, 0], dtype)
    small = 1 / (1 + np.exp(gap))
    for name, expected in ("softmax", small * (1 - small)), ("log_softmax", small):
        gradient = getattr(gpu, f"{name}_grad")(getattr(gpu, name)(x), upstream)
        assert_allclose(
            widen(gradient).astype(float), [expected, -expected], rtol={2: 0.04, 4: 1e-6, 8: 1e-14}[x.itemsize]
        )


def test_any_strides_axes_and_types(gpu):
    x = logits((4, 6, 10, 5))
    whole = gpu.place(torch.from_numpy(x))
    for view, axis in (
        (whole[:, ::2, 1:], (0, 2)),
        (whole.permute(3, 1, 0, 2), None),
        (whole[:, :, 3], -1),
        (whole > 0, 1),
    ):
        assert_allclose(softmaxx.softmax(view, axis).cpu(), reference.softmax(view.cpu().numpy(), axis), rtol=1e-6)
    tensor = gpu.place(torch.from_numpy(x)).clone()
    assert softmaxx.softmax(tensor, out=tensor) is tensor
    assert_allclose(tensor.cpu(), reference.softmax(x), rtol=1e-6)


def test_offsets_have_64_bits(gpu):
    storage = torch.empty(2**31 + 16, dtype=torch.int8, device=gpu.place(torch.zeros(1)).device)  # never touched
    view = storage.as_strided((3, 2), (2**30, 1)).copy_(torch.tensor([[0, 1], [2, 0], [0, 3]]))
    for x, axis in (view, 1), (view, 0), (view[:, :1].T, 1):
        assert_close(softmaxx.logsumexp(x, axis), x.float().logsumexp(axis))


def test_a_bad_label_or_temperature_gives_nan_in_its_row(gpu, monkeypatch):
    monkeypatch.setattr("softmaxx.backends.torch.arrays.TensorArrays.peek", lambda backend, tensor: None)
    monkeypatch.setattr("softmaxx.backends.torch.assertions.assert_all", lambda is_valid, *rest: is_valid)
    x, labels = np.zeros((3, 4), np.float32), [2**40, 1, -1]
    losses, gradient = gpu.cross_entropy_and_grad(x, labels, reduction="none")
    assert np.isnan(losses).tolist() == np.isnan(gradient).all(1).tolist() == [True, False, True]
    assert np.isnan(gpu.cross_entropy(x, labels))
    assert np.isnan(gpu.softmax(x, temperature=[1.0, 0.0, 2.0])).all(1).tolist() == [False, True, False]


def test_compiled_code_calls_the_kernels(gpu):
    def loss(x, labels):
        return softmaxx.cross_entropy(softmaxx.log_softmax(x, temperature=2.0), labels)

    x, labels = gpu.place(torch.tensor(logits((5, 7)))).requires_grad_(), gpu.place(torch.arange(5))
    torch.compiler.reset()
    results = (
        torch.compile(loss, fullgraph=True, backend="aot_eager")(x, labels),
        torch.nn.functional.cross_entropy(x / 2, labels),
    )
    assert_close(*([each, *torch.autograd.grad(each, x)] for each in results))


def test_without_triton_there_are_no_kernels(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert torch_gpu.chip.__wrapped__(torch.device("cuda")) is None


@needs_a_card
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_nothing_waits_for_the_device(gpu):
    x, labels = torch.randn(64, 1000, device="cuda", requires_grad=True), torch.arange(64, device="cuda")
    temperature = torch.rand(64, device="cuda") + 1
    try:
        torch.cuda.set_sync_debug_mode("error")
        softmaxx.cross_entropy(softmaxx.log_softmax(x, temperature=temperature), labels).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


@needs_a_card
def test_autocast_gives_float32_as_in_pytorch():
    x = torch.randn(4, 5, device="cuda", dtype=torch.float16)
    with torch.autocast("cuda"):
        assert_close(softmaxx.softmax(x), x.softmax(-1))
