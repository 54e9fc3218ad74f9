"""The modules take whatever their parents in torch.nn take, and the functions run on any device."""

import shutil
import types

import numpy as np
import pytest
import torch
from backends import Portable
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import softmaxx as smx
from softmaxx import activations as act
from softmaxx import nn
from softmaxx.backends.torch import gpu

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")

X, LABELS, NOISE = torch.linspace(-3, 3, 12).reshape(3, 4), torch.tensor([0, 3, 1]), smx.NoiseDistribution([4, 3, 2, 1])
MODULES = [("Softmax", -1), ("LogSoftmax", -1), ("Sigmoid",), ("LogSigmoid",), ("Tanh",), ("Softplus", 2.0)]
MODULES += [("GELU", "tanh"), ("SiLU",), ("Mish",), ("ELU", 0.5), ("SELU",), ("LeakyReLU", 0.2), ("Softsign",)]
MODULES += [("Hardsigmoid",), ("Hardswish",)]
KINDS = {
    "jagged": lambda: torch.nested.nested_tensor([X[:1], X[1:]], layout=torch.jagged),
    "nested": lambda: torch.nested.nested_tensor([X[:1], X[1:]]),
    "complex": lambda: torch.complex(X, X),
    "sparse": lambda: X.to_sparse(),
    "quantised": lambda: torch.quantize_per_tensor(X, 0.1, 64, torch.quint8),
    "masked": lambda: torch.masked.masked_tensor(X, X > -2),
    "no columns": lambda: X[:, :0],
    "no rows": lambda: X[:0],
    "scalar": lambda: X[0, 0],
}


def pair(name, *arguments):
    return getattr(nn, name)(*arguments), getattr(torch.nn, name)(*arguments)


def plain(tensor):
    if isinstance(tensor, torch.masked.MaskedTensor):
        return tensor.to_tensor(0)
    return tensor.unbind() if tensor.is_nested else tensor


@pytest.mark.parametrize("kind", KINDS)
def test_any_tensor_that_the_parent_takes(kind):
    compared = 0
    for ours, theirs in (pair(*module) for module in MODULES):
        try:
            expected = theirs(KINDS[kind]())
        except (RuntimeError, TypeError):
            continue
        assert_close(plain(ours(KINDS[kind]())), plain(expected))
        compared += 1
    assert compared


@pytest.mark.parametrize("settings", [(-2.0, 20.0), (1.0, 0.5)])
def test_any_softplus_that_the_parent_takes(settings):
    assert_close(*(module(X) for module in pair("Softplus", *settings)))


def test_any_ignore_index(place):
    loss = nn.CrossEntropyLoss(ignore_index=2**63 - 1)(place(X), place(torch.tensor([0, 2**63 - 1, 1])))
    assert_close(loss.item(), torch.nn.functional.cross_entropy(X[::2], torch.tensor([0, 1])).item())


def test_quantisation_and_fusion():
    model = torch.nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Softmax(-1)).eval()
    assert type(torch.ao.quantization.quantize_dynamic(model)[0]) is torch.ao.nn.quantized.dynamic.Linear
    assert_close(torch.ao.quantization.fuse_modules(model, ["0", "1"])(X), model(X))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_torchscript():
    for module in *MODULES, ("CrossEntropyLoss",):
        (ours, theirs), inputs = pair(*module), (X, LABELS) if module[0] == "CrossEntropyLoss" else (X,)
        assert_close(torch.jit.script(ours)(*inputs), theirs(*inputs))


def test_fx_traces_the_output_layers():
    tree = nn.HierarchicalSoftmax([4, 3, 2, 1], 4)
    torch.nn.init.normal_(tree.weight)
    for module in nn.LinearCrossEntropyLoss(4, 4, bias=True), nn.NCELoss(4, NOISE, 2), tree:
        traced, results = torch.fx.symbolic_trace(module), []
        for each in module, traced:
            torch.manual_seed(0)
            results.append((loss := each(X, LABELS), torch.autograd.grad(loss, [*each.parameters()])))
        assert_close(*results)


class WithoutFloat64(TorchDispatchMode):
    """Makes the meta device act as Apple's does."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        results = operator(*arguments, **(options or {}))
        for tensor in tree_leaves(results):
            assert not (isinstance(tensor, torch.Tensor) and tensor.is_meta and tensor.dtype == torch.float64), operator
        return results


WITHOUT_FLOAT64 = {
    "sample": lambda x, y: smx.sample(x, top_p=0.9, min_p=0.1, return_log_prob=True)[1],
    "seeded sample": lambda x, y: smx.sample(x, temperature=[1.0, 0.5, 2.0], return_log_prob=True, rng=0)[1],
    "filter_logits": lambda x, y: smx.filter_logits(x, top_p=0.9),
    "stochastic_binary": lambda x, y: act.stochastic_binary(x) + act.stochastic_binary(x, torch.Generator()),
    "softplus": lambda x, y: act.softplus(x, 2.0),
    "rbf": lambda x, y: act.rbf(x, np.ones((2, 4)), [1.0, 2.0]) + act.rbf_grad(x, x[:, :3], x)[0].sum(),
    "logsumexp": lambda x, y: smx.logsumexp(x, b=[1.0, 2, 3, 4], bias=torch.tensor(1.0, dtype=torch.float64)),
    "cross_entropy": lambda x, y: smx.cross_entropy(x, y, weight=[1.0, 2, 3, 4], temperature=1e-40),
    "linear_cross_entropy": lambda x, y: smx.linear_cross_entropy(x, x.T @ x, y, temperature=2.0),
    "nce_loss": lambda x, y: smx.nce_loss(x, x.T @ x, y, NOISE, 2),
    "negative_sampling_loss": lambda x, y: smx.negative_sampling_loss(x, x.T @ x, y, NOISE, 2, rng=0),
    "tree": lambda x, y: (tree := nn.HierarchicalSoftmax([1] * 4, 4, device="meta"))(x, tree.sample(x)),
}


@pytest.mark.parametrize("function", WITHOUT_FLOAT64.values(), ids=WITHOUT_FLOAT64)
def test_a_device_without_float64(function):
    x = X.to("meta").requires_grad_()
    with WithoutFloat64():
        result = function(x, LABELS.to("meta"))
        result.sum().backward()
    assert (result.device, result.dtype, x.grad.shape) == (x.device, torch.float32, x.shape)


def test_cuda_without_a_c_compiler_gets_the_formula(monkeypatch):
    card = types.SimpleNamespace(major=9, multi_processor_count=132, shared_memory_per_block_optin=1 << 17)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert gpu.chip.__wrapped__(torch.device("cuda")) is None


@pytest.mark.parametrize("axis", [0, -1, (0,), [-1]])
def test_a_scalar_is_a_row_of_one(axis):
    assert smx.logsumexp(torch.tensor(1.0), axis) == smx.logsumexp(1.0, axis) == 1


@pytest.mark.parametrize(
    ("temperature", "expected"), [(1e-50, [0.5, 0.5, 0.0]), (1e39, [0.344253, 0.344253, 0.311493])]
)
def test_the_formula_takes_a_temperature_beyond_float32(temperature, expected):
    result = smx.softmax(torch.tensor([0, 0, -1e38]).as_subclass(Portable), temperature=temperature)
    assert_close(result.tolist(), expected, rtol=1e-5, atol=0)
