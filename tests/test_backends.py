"""Every op reaches its kernels under compilation, and no private interface of a framework is needed."""

import functools
import inspect

import jax
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose
from reference import logits
from torch.testing import assert_close

import softmaxx as smx
from softmaxx import activations as act
from softmaxx.backends import formulas

MATRIX, NOISE = logits((7, 4), np.float64, 1), smx.NoiseDistribution(np.arange(1, 8))
TREE = smx.HierarchicalSoftmax(np.arange(1, 8), 4, np.float64)
TREE.weight[:] = MATRIX[:6]
LAYERS = {  # of vectors, a matrix and ids
    "rbf": lambda x, w, ids: act.rbf(x, w, 0.1),
    "nce": lambda x, w, ids: smx.nce_loss(x, w, ids, NOISE, 0 * ids[:, None] + 1, linear_bias=w[:, 0]),
    "sampled softmax": lambda x, w, ids: smx.sampled_softmax_loss(x, w, ids, NOISE, 6 - ids[:, None], reduction="none"),
    "tree": lambda x, w, ids: TREE.loss(x, ids) * w[0, 0] + TREE.top_k((x > 0) * 1.0, 2)[1].sum(),
    "segment_softmax": lambda x, w, ids: smx.segment_softmax(x, ids) * w[0],
    "segment_log_softmax": lambda x, w, ids: smx.segment_log_softmax(x, ids) * w[0],
    "linear_cross_entropy": lambda x, w, ids: smx.linear_cross_entropy(x, w, ids, linear_bias=w[:, 0]),
}
every_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


@pytest.fixture
def no_formula(monkeypatch):
    evaluate = formulas.evaluate

    def refuse(backend, call, *arguments, **indices):
        assert call.op.kernel is None, f"the formula of {call.op.name} ran"
        return evaluate(backend, call, *arguments, **indices)

    monkeypatch.setattr(formulas, "evaluate", refuse)


def arguments(rows):
    return logits((rows, 4), np.float64, 1, seed=rows), MATRIX, np.arange(rows) * 3 % 7


def value_and_gradients(layer, x, w, ids):
    x, w = torch.tensor(x, requires_grad=True), torch.tensor(w, requires_grad=True)
    total = layer(x, w, torch.tensor(ids)).sin().sum()
    return total.detach(), *torch.autograd.grad(total, (x, w))


@every_layer
def test_one_graph_of_kernels_serves_every_batch_size(layer, no_formula):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in 9, 11, 17, 3000:
        with torch.compiler.set_stance("default" if rows == 9 else "fail_on_recompile"):
            found = value_and_gradients(compiled, *arguments(rows))
        assert_close(found, value_and_gradients(layer, *arguments(rows)))


@pytest.mark.parametrize("dynamic", [True, None])
def test_a_float_that_changes_under_compile(dynamic):
    def annealed(x, w, ids, t):
        loss = smx.linear_cross_entropy(x, w, ids, temperature=t, label_smoothing=t / 4)
        return loss + act.softplus(act.rbf(x, w, t), t) + smx.sample(x, temperature=t, top_p=t / 1e6)[:, None]

    torch.compiler.reset()
    compiled = torch.compile(annealed, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for t in 0.5, 0.7:
        found = [value_and_gradients(functools.partial(each, t=t), *arguments(9)) for each in (compiled, annealed)]
        assert_close(*found)


@every_layer
def test_jit_reaches_the_kernels(layer, no_formula):
    with jax.enable_x64(True):
        function = jax.value_and_grad(lambda *each: jax.numpy.sin(layer(*each)).sum(), (0, 1))
        value, gradients = jax.jit(function)(*arguments(9))
    for found, expected in zip((value, *gradients), value_and_gradients(layer, *arguments(9)), strict=True):
        assert_allclose(found, expected, 1e-9, 1e-12)


def test_without_the_private_interfaces_of_pytorch_and_jax(run_python):
    """They are hidden only while our backends load, since the frameworks need them too."""
    printed = run_python("""
        import contextlib, re, sys, types, unittest.mock
        from pathlib import Path
        import jax, numpy as np, torch, softmaxx as smx

        source = (Path(smx.__file__).parent / "backends/torch/private.py").read_text()
        with contextlib.ExitStack() as stack:
            for path in re.findall(r'_find\\(\\s*"([\\w.]+)"', source):
                owner, _, name = f"torch.{path}".rpartition(".")
                stack.enter_context(unittest.mock.patch.dict(vars(eval(owner))))
                vars(eval(owner)).pop(name)
            stack.enter_context(unittest.mock.patch.dict(sys.modules, {"jax.interpreters.ad": types.ModuleType("ad")}))
            import softmaxx.backends.torch.private as on_torch, softmaxx.backends.jax.private as on_jax
        sys.modules |= {each.__name__: each for each in (on_torch, on_jax)}
        print(on_torch.LIBRARY, on_jax.HAS_PRIMITIVES)

        x, labels = np.linspace(-1, 1, 6, dtype="f4").reshape(2, 3), np.array([0, 2])
        expected, tensor = smx.cross_entropy_and_grad(x, labels)[1], torch.tensor(x, requires_grad=True)
        smx.cross_entropy(tensor, torch.tensor(labels)).backward()
        by_transform = torch.func.grad(smx.cross_entropy)(tensor, torch.tensor(labels)).detach()
        for found in tensor.grad, by_transform, jax.jit(jax.grad(smx.cross_entropy))(x, labels):
            np.testing.assert_allclose(np.asarray(found), expected, 1e-5)
        smx.nce_loss(tensor, tensor, [0, 1], smx.NoiseDistribution([1, 2]), 2, sparse=True).backward()
        print(smx.is_distribution(smx.softmax(tensor)), smx.is_distribution(smx.softmax(jax.numpy.asarray(x))))
    """)
    assert printed.split() == ["None", "False", "True", "True"]


def hiding(kind, private):
    """A subclass that hides an attribute from us, but not from its own library."""

    def find(self, name):
        if name == private and inspect.currentframe().f_back.f_globals["__name__"].startswith("softmaxx"):
            raise AttributeError(name)
        return kind.__getattribute__(self, name)

    def refuse(self, name):
        raise AttributeError(name)

    return type(kind.__name__, (kind,), {"__getattribute__": find, "__getattr__": refuse, "__slots__": ()})


def test_without_the_private_interfaces_of_pandas_and_xarray():
    assert_allclose(smx.logsumexp(hiding(pd.DataFrame, "_mgr")(MATRIX), 1), smx.logsumexp(MATRIX, 1))
    parts = MATRIX, {"row": np.arange(7) * 2, "class": [*"abcd"]}
    hidden = hiding(xr.DataArray, "_replace_maybe_drop_dims")(*parts)
    xr.testing.assert_identical(smx.logsumexp(hidden, "class"), smx.logsumexp(xr.DataArray(*parts), "class"))
