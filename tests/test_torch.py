"""Tensors as inputs: types, memory, threads and the modules."""

import numpy as np
import pytest
import torch
from backends import as_array
from numpy.testing import assert_array_equal
from reference import FLOATS, as_tensor, logits
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import softmaxx as smx
import softmaxx.nn


def tensor(shape, dtype=np.float32, seed=0):
    return as_tensor(logits(shape, dtype, seed=seed))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_same_bits_and_layout_as_numpy(dtype):
    x = logits((3, 21, 1100), dtype)
    for array in x, x.transpose(1, 0, 2):
        for _ in range(3):  # the last call takes the shortest way
            result, expected = as_array(smx.softmax(as_tensor(array), 1)), smx.softmax(array, 1)
            assert_array_equal(result, expected, strict=True)
            assert result.strides == expected.strides


def test_result_types():
    counts = torch.tensor([1, 3], dtype=torch.uint8)
    assert_close(smx.softmax(counts), torch.tensor([0.11920292, 0.88079708]))
    torch.set_default_dtype(torch.float64)
    try:
        assert smx.softmax(counts).dtype == smx.segment_softmax(counts, [0, 0]).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert smx.softmax(torch.zeros(2, dtype=torch.float16), dtype=torch.float32).dtype == torch.float32
    assert smx.logsumexp(torch.zeros(2, 0), 1).tolist() == [-np.inf] * 2
    assert smx.softmax(torch.tensor(5.0)) == 1
    assert smx.is_distribution(smx.softmax(tensor((4, 5)).requires_grad_()))


def test_other_arguments_may_be_plain():
    x = tensor((2, 3))
    result = smx.softmax(x, temperature=[1, 2], bias=np.arange(3.0)[::-1], where=[True, True, False])
    assert_close(result[:, :2], ((x + torch.tensor([2, 1, 0])) / torch.tensor([[1], [2]]))[:, :2].softmax(1))


def test_tensors_whose_memory_is_not_their_value():
    x = tensor((2, 3))
    negated = torch.complex(x, x).conj().imag
    for _ in range(2):
        smx.softmax(torch.complex(x, x).imag)  # the same layout, so that it is known
        smx.softmax(torch.eye(2))
    assert_close(smx.softmax(negated), (-x).softmax(1))
    assert_close(smx.softmax(torch._efficientzerotensor((2, 2))), torch.full((2, 2), 0.5))


def test_a_device_without_kernels():
    x, labels = torch.empty(4, 5, dtype=torch.float16, device="meta"), torch.empty(4, dtype=torch.int64, device="meta")
    probabilities, loss = smx.softmax(x, where=[True] * 5, temperature=x[:, 0]), smx.cross_entropy(x, labels)
    assert (probabilities.device, probabilities.shape, probabilities.dtype) == (x.device, x.shape, x.dtype)
    assert (loss.device, loss.shape, loss.dtype) == (x.device, (), torch.float32)


def test_values_on_the_host_are_checked_whatever_the_device():
    x = torch.empty(2, 5, device="meta")
    for temperature in 0, np.float32(-1), [1.0, 0.0]:
        with pytest.raises(ValueError, match="temperature holds"):
            smx.softmax(x, temperature=temperature)
    with pytest.raises(ValueError, match="target is 99"):
        smx.cross_entropy(x, [0, 99])
    assert smx.sample(x, top_p=0.9, top_k=[1, 2], num_samples=3).shape == (2, 3)


def test_out():
    x = tensor((5, 200))
    expected, version = smx.softmax(x), x._version
    assert smx.softmax(x, out=x) is x
    assert torch.equal(x, expected)
    assert x._version > version
    expected = smx.softmax(x[:-1])
    assert torch.equal(smx.softmax(x[:-1], out=x[1:]), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": torch.zeros(2, dtype=torch.complex64)}, TypeError, "x has dtype complex64"),
        ({"x": torch.eye(2).to_sparse()}, TypeError, "x is a sparse"),
        ({"x": [0.0], "bias": torch.zeros(1, requires_grad=True)}, TypeError, "bias does not convert to NumPy"),
        ({"where": torch.ones(3)}, TypeError, "where has dtype float32"),
        ({"bias": torch.ones(3, device="meta")}, ValueError, "bias is on meta"),
        ({"bias": torch.ones(2)}, ValueError, r"bias has shape \(2,\)"),
        ({"axis": 2}, np.exceptions.AxisError, "axis 2"),
        ({"temperature": torch.tensor([1.0, 0.0])}, ValueError, "temperature holds 0"),
        ({"dtype": torch.int32}, TypeError, "dtype is torch.int32"),
        ({"x": torch.tensor([0, np.inf]), "check_finite": True}, ValueError, r"x is inf at index \(1,\)"),
        ({"out": np.zeros((2, 3))}, TypeError, "out is a ndarray"),
        ({"out": torch.zeros(3).expand(2, 3)}, ValueError, "share memory"),
        ({"out": torch.zeros(2, 3, dtype=torch.float64)}, TypeError, "out has dtype float64"),
        ({"out": torch.zeros(2, 3, requires_grad=True)}, ValueError, "out cannot record the gradient"),
        ({"out": torch.zeros(2, 3), "bias": torch.zeros(3, requires_grad=True)}, ValueError, "out cannot record"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        smx.softmax(**{"x": torch.zeros(2, 3)} | options)


def test_a_bad_label_raises():
    x, labels = tensor((2, 3)).requires_grad_(), torch.tensor([0, 3])
    with pytest.raises(ValueError, match=r"target is 3 at index \(1,\)"):
        smx.cross_entropy(x, labels)
    with FlopCounterMode(display=False), pytest.raises(ValueError, match="target is 3"):
        smx.cross_entropy(x, labels)


def test_autocast():
    layer, x, labels = torch.nn.Linear(8, 5), tensor((4, 8)), torch.arange(4)
    with torch.autocast("cpu"):
        scores = layer(x)
        assert_close(smx.softmax(scores), scores.softmax(1))
        losses = smx.cross_entropy(scores, labels), torch.nn.functional.cross_entropy(scores, labels)
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, layer.weight, retain_graph=True) for loss in losses), rtol=0.02, atol=0.01)


@pytest.mark.filterwarnings("ignore:Implicit dimension choice")
@pytest.mark.parametrize("shape", [(5,), (4, 5), (4, 5, 6)])
def test_modules_replace_pytorchs(shape):
    x, weight = tensor(shape, np.float64), torch.arange(1.0, 6.0).double()
    labels = torch.arange(x.numel() // 5).reshape(shape[:1] + shape[2:] if len(shape) > 1 else ()) % 5
    for name, arguments, inputs in [
        ("Softmax", (), [x]),
        ("LogSoftmax", (-1,), [x]),
        ("CrossEntropyLoss", (weight, None, 2, None, "sum", 0.1), [x, labels]),
    ]:
        ours, theirs = getattr(softmaxx.nn, name)(*arguments), getattr(torch.nn, name)(*arguments)
        ours.load_state_dict(theirs.state_dict())
        assert_close(ours(*inputs), theirs(*inputs))
    assert softmaxx.nn.DistillationLoss(2.0)(x, -x) == smx.distillation_loss(x, -x, temperature=2.0)


def test_modules_give_contiguous_results_and_trace():
    model, x = torch.nn.Sequential(softmaxx.nn.Softmax(1)), tensor((4, 5)).T
    assert model(x).is_contiguous()
    assert_close(torch.fx.symbolic_trace(model)(x), x.softmax(1))


def test_a_fork_while_another_thread_is_in_a_call(run_python):
    printed = run_python("""
        import os, threading, torch, softmaxx as smx

        large, small = torch.randn(4000, 1000), torch.randn(400, 1000)
        expected, _ = smx.softmax(small, temperature=2.0), smx.softmax(large)
        done = threading.Event()
        def keep_busy():
            while not done.is_set():
                smx.softmax(large)
        threading.Thread(target=keep_busy).start()
        statuses = set()
        for _ in range(40):
            if not os.fork():
                os._exit(not torch.equal(smx.softmax(small, temperature=2.0), expected))
            statuses.add(os.wait()[1])
        done.set()
        print(statuses)
    """)
    assert printed == "{0}"


def test_threads_forks_and_data_loaders(run_python):
    printed = run_python("""
        import multiprocessing, os, torch, softmaxx as smx
        from torch.utils.data import DataLoader

        x = torch.randn(300, 1000)
        def thread_count():
            return len(os.listdir("/proc/self/task")) if os.path.exists("/proc/self/task") else 0
        def agrees(_):
            return torch.equal(smx.softmax(x), expected) and torch.allclose(x.softmax(1), expected)

        torch.set_num_threads(1)
        smx.softmax(x[:2])
        before, expected = thread_count(), smx.softmax(x)
        print(thread_count() == before)
        torch.set_num_threads(3)
        print(agrees(0), torch.get_num_threads())
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map(agrees, [0]))
        print(list(DataLoader(range(2), num_workers=1, collate_fn=agrees, multiprocessing_context="fork")))
        print(agrees(0))
    """)
    assert printed.split("\n") == ["True", "True 3", "[True]", "[True, True]", "True"]


def test_numpy_users_never_import_torch(run_python):
    assert (
        run_python("import sys, softmaxx; softmaxx.cross_entropy([0, 0], 1); print('torch' in sys.modules)") == "False"
    )
