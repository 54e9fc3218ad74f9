"""Attention under PyTorch's and JAX's transforms, on other devices, and as a drop-in."""

import inspect

import attention_reference as reference
import numpy as np
import pytest
import torch
from backends import Portable
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from test_attention import assert_close, inputs
from torch.nn import functional
from torch.testing import assert_close as assert_tensors_close

import softmaxx as smx
from softmaxx.backends.torch.backend import BACKEND
from softmaxx.nn import functional as ours
from softmaxx.ops.attention import formula


def tensors(*arguments, **sizes):
    return [torch.tensor(each, requires_grad=True) for each in inputs(*arguments, **sizes)]


@pytest.mark.parametrize("length", [2, 13])
def test_gradcheck_with_every_option(length):
    query, key, value, _ = tensors(length, 5, key_heads=1, width=2, dtype="float64", batch=(2,))
    bias, sinks, scale = (torch.full(shape, 0.3, dtype=float, requires_grad=True) for shape in ((2, 1, 5), (2,), ()))
    options = dict(window=(3, 1), offset=[2, -1], where=np.arange(5) != 1, softcap=2.0, dropout=0.3, rng=0)

    def function(query, key, value, bias, sinks, scale):
        return smx.attention(
            query, key[0], value, bias=bias, sinks=sinks, scale=scale, return_logsumexp=True, **options
        )

    assert torch.autograd.gradcheck(function, (query, key, value, bias, sinks, scale))


def test_the_formula_in_tiles_has_the_kernels_gradients(monkeypatch):
    monkeypatch.setattr(formula, "_TILE_ENTRIES", 500)
    arrays, where = inputs(20, 30, heads=4), np.random.default_rng(0).random((20, 30)) < 0.2
    where[:, 3], where[5] = False, False
    expected = reference.attention(*arrays, where=where)
    arrays[1][:, 3], arrays[2][:, 3], arrays[0][:, 5] = nan, inf, nan
    *leaves, upstream = (torch.tensor(each, requires_grad=True) for each in arrays)
    found = smx.attention(*(each.as_subclass(Portable) for each in leaves), where=where, return_logsumexp=True)
    found += torch.autograd.grad(found[0], leaves, upstream)
    assert_close([each.detach().numpy() for each in found], expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "offset": 0},
        {"window": (4, 2), "offset": np.array([9, -6])},
        {
            "where": np.arange(30) < np.array([0, 25])[:, None, None, None],
            "bias": np.linspace(0, 3, 120).reshape(4, 1, 30),
        },
    ],
    ids=["plain", "causal", "window", "padded"],
)
def test_other_devices_use_pytorchs_fused_attention(options, monkeypatch):
    arrays, calls = inputs(20, 30, heads=4, batch=(2,)), []
    expected, kept = reference.attention(*arrays, **options), reference.kept_scores((2, 4, 20, 30), **options)

    def fused(*arguments, **settings):
        calls.append(settings)
        return functional.scaled_dot_product_attention(*arguments, **settings)

    monkeypatch.setattr(BACKEND, "fused_attention", lambda like: fused)
    *leaves, upstream = (torch.tensor(each, requires_grad=True) for each in arrays)
    out = smx.attention(*leaves, **options)
    found = [each.detach().numpy() for each in (out, *torch.autograd.grad(out, leaves, upstream))]
    assert_close([found[0], None, *found[1:]], [expected[0], None, *expected[2:5]])

    arrays[2][:, 0, 12], arrays[2][:, 1, 27], arrays[0][:, :, 1] = nan, nan, nan
    is_spoiled = np.concatenate([kept[:, :2, :, 12], kept[:, 2:, :, 27]], 1) | (kept.any(-1) & (np.arange(20) == 1))
    out = smx.attention(*map(torch.tensor, arrays[:3]), **options)
    assert_allclose(out, np.where(is_spoiled[..., None], nan, expected[0]), atol=1e-5)
    assert len(calls) == 2


@pytest.mark.parametrize("options", [{}, {"causal": True, "dropout": 0.1}, {"softcap": 3.0}])
def test_a_device_is_never_waited_for(options):
    query = torch.empty(2, 4, 20, 8, device="meta", dtype=torch.bfloat16)
    out = smx.attention(query, query, query, where=torch.empty(20, dtype=bool, device="meta"), **options)
    assert (out.shape, out.dtype, out.device) == (query.shape, query.dtype, query.device)


def test_autocast_follows_pytorch():
    *leaves, upstream = tensors(20, 30)
    with torch.autocast("cpu"):
        out, expected = smx.attention(*leaves), functional.scaled_dot_product_attention(*leaves)
    assert_tensors_close(out, expected, atol=0.02, rtol=0.02)
    assert torch.autograd.grad(out, leaves, upstream.bfloat16())[1].dtype == torch.float32


def test_one_graph_serves_every_length():
    def function(query, key, value):
        offset = key.shape[-2] - query.shape[-2]
        return smx.attention(query.transpose(1, 2).contiguous().transpose(1, 2), key, value, causal=True, offset=offset)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", dynamic=True, fullgraph=True)
    for step, (length, keys) in enumerate([(20, 30), (45, 45), (70, 133)]):
        *leaves, upstream = tensors(length, keys, batch=(3,))
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            found = compiled(*leaves)
        expected = function(*leaves)
        for pair in zip(
            *((each, *torch.autograd.grad(each, leaves, upstream)) for each in (found, expected)), strict=True
        ):
            assert torch.equal(*pair)


def test_jax_runs_the_kernels_under_jit_vmap_and_grad():
    jax = pytest.importorskip("jax")
    (query, key, value, upstream), bias = inputs(20, 30, batch=(3,)), np.linspace(0, 1, 30, dtype=np.float32)
    keys = jax.random.split(jax.random.key(0), 3)

    def loss(query, key, bias, upstream, offset, rng):
        return (
            smx.attention(query, key, value[0], bias=bias, causal=True, offset=offset, dropout=0.2, rng=rng) * upstream
        ).sum()

    gradients = jax.grad(loss, (0, 1, 2))
    mapped = jax.jit(jax.vmap(gradients, (0, None, None, 0, 0, 0)))
    arguments = query, key[0], bias, upstream, np.array([0, 5, 10]), keys
    assert "dot_general" not in mapped.lower(*arguments).as_text()
    options = dict(bias=bias, causal=True, offset=5, dropout=0.2, rng=keys[1])
    expected = smx.attention_grad(jax.numpy.asarray(query[1]), key[0], value[0], upstream[1], **options)
    for found, own in zip(mapped(*arguments), (expected.query, expected.key, expected.bias), strict=True):
        assert_array_equal(found[1], own)


@pytest.mark.parametrize("name", [name for name in ours.__all__ if inspect.isfunction(getattr(functional, name, None))])
def test_functional_has_pytorchs_signatures(name):
    def parameters(module):
        return [
            (each.name, each.kind, each.default)
            for each in inspect.signature(getattr(module, name)).parameters.values()
        ]

    assert parameters(ours) == parameters(functional)


X, LABELS = torch.linspace(-3, 3, 24).reshape(4, 6).sin(), torch.tensor([0, 3, -100, 1])
QUERY, KEY, VALUE, _ = map(torch.tensor, inputs(20, 30, heads=4, batch=(2,)))
MASK = torch.arange(600).reshape(20, 30) % 7 > 1
CALLS = {
    "softmax": lambda f: f.softmax(X, 0, dtype=torch.float64) + f.log_softmax(X, dim=-1),
    "activations": lambda f: f.sigmoid(X) + f.logsigmoid(X) + f.tanh(X) + f.softplus(X, 2) + f.relu(X) + f.hardtanh(X),
    "rectifiers": lambda f: f.gelu(X) + f.silu(X) + f.mish(X) + f.elu(X, 2.0) + f.selu(X) + f.leaky_relu(X, 0.3),
    "hard ones": lambda f: f.softsign(X) + f.hardsigmoid(X) + f.hardswish(X) + f.gumbel_softmax(X * 1e5, hard=True),
    "binary": lambda f: f.binary_cross_entropy_with_logits(X, X.cos(), X[0].exp(), pos_weight=X[1].exp()),
    "cross_entropy": lambda f: f.cross_entropy(X, LABELS, X[0].exp(), reduction="none", label_smoothing=0.1),
    "linear_cross_entropy": lambda f: f.linear_cross_entropy(X, X.cos(), LABELS, linear_bias=X[:, 0]),
    "linear_cross_entropy of probabilities": lambda f: f.linear_cross_entropy(X, X.cos(), X[:, :4].softmax(1)),
    "causal": lambda f: f.scaled_dot_product_attention(QUERY, KEY, VALUE, is_causal=True, scale=0.2, enable_gqa=True),
    "mask": lambda f: f.scaled_dot_product_attention(QUERY[0, :2], KEY[0], VALUE[0], MASK),
    "additive mask": lambda f: f.scaled_dot_product_attention(QUERY, KEY[:, :1], VALUE[:, :1], MASK.float().log()),
    "one query head": lambda f: f.scaled_dot_product_attention(QUERY[:, :1], KEY, VALUE),
}


@pytest.mark.parametrize("name", CALLS)
def test_functional_gives_pytorchs_results(name):
    if name.startswith("linear_") and not hasattr(functional, "linear_cross_entropy"):
        pytest.skip("this PyTorch has no such function")
    assert_tensors_close(CALLS[name](ours), CALLS[name](functional), atol=1e-5, rtol=1e-5)


def test_functional_leaves_the_rest_to_pytorch():
    from torch.nn.attention.bias import causal_lower_right

    arguments = QUERY[:, :2], KEY, VALUE, causal_lower_right(20, 30)
    assert_tensors_close(
        ours.scaled_dot_product_attention(*arguments), smx.attention(*arguments[:3], causal=True, offset=10)
    )
    with pytest.raises(RuntimeError):
        ours.scaled_dot_product_attention(QUERY, KEY, VALUE)  # grouped heads, without enable_gqa


def test_any_other_name_in_functional_is_pytorchs():
    assert ours.dropout is functional.dropout
    assert ours.cross_entropy(X, LABELS, reduce=0).shape == (4,)


@pytest.mark.parametrize(
    "function",
    [lambda x: smx.attention(x, x, x), lambda x: smx.linear_cross_entropy(x, x, LABELS)],
    ids=["attention", "linear_cross_entropy"],
)
def test_checkpointing_of_functions_of_matrices(function):
    x = X.clone().requires_grad_()
    found = torch.utils.checkpoint.checkpoint(function, x, use_reentrant=False)
    assert_tensors_close(*(torch.autograd.grad(each.sum(), x) for each in (found, function(x))))


def test_export_with_dynamic_lengths():
    class Model(torch.nn.Module):
        def forward(self, query, key):
            return smx.attention(query, key, key, causal=True, offset=key.shape[-2] - query.shape[-2])

    sizes = [{2: torch.export.Dim(name, max=8192)} for name in "LS"]
    exported = torch.export.export(Model(), (QUERY, KEY), dynamic_shapes=sizes).module()
    arrays = QUERY[:, :, :5].contiguous(), KEY[:, :, :9].contiguous()
    assert_tensors_close(exported(*arrays), Model()(*arrays))


def test_a_query_with_no_key_spoils_no_gradient():
    query, key, value, upstream = (each.detach() for each in tensors(3, 4))
    query[:, 0], upstream[:, 0] = nan, nan
    sinks, scale = (torch.ones(shape, requires_grad=True) for shape in ((2,), ()))
    out = smx.attention(query, key, value, causal=True, offset=-1, sinks=sinks, scale=scale)
    assert all(each.isfinite().all() for each in torch.autograd.grad(out, (sinks, scale), upstream))
