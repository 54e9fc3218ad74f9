"""A check that runs eagerly on the CPU also runs under compilation, transforms and lazy evaluation."""

import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import xarray as xr
from numpy import inf, nan
from numpy.testing import assert_allclose

import softmaxx as smx
from softmaxx import activations as act

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)
MATRIX, LABELS, NOISE = X.T @ X, np.array([0, 3, 1]), smx.NoiseDistribution([0, 3, 2, 1])
TREE = smx.HierarchicalSoftmax([4, 3, 2, 1], 4)
TREE.weight[:] = X


def spoiled(good, value):
    bad = np.array(good)
    bad.flat[-1] = value
    return np.array(good), bad


CASES = {  # a function of x and one more array; a good and a bad value of that; the error
    "check_finite": (lambda x, y: smx.softmax(y, check_finite=True), *spoiled(X, nan), "x is nan"),
    "its bias": (lambda x, y: smx.log_softmax(x, bias=y, check_finite=True), *spoiled(X, inf), "bias is inf"),
    "temperature": (lambda x, y: smx.softmax(x, temperature=y), *spoiled(abs(X[:, 0]), 0), "temperature holds 0"),
    "label": (smx.cross_entropy, *spoiled(LABELS, 4), "target is 4"),
    "its gradient": (lambda x, y: smx.cross_entropy_and_grad(x, y)[1], *spoiled([0, -100, 1], -1), "target is -1"),
    "token": (lambda x, y: smx.token_stats(x, y).log_prob, *spoiled(LABELS, 4), "target is 4"),
    "top_p": (lambda x, y: smx.filter_logits(x, top_p=y), *spoiled(np.float32([0.5] * 3), 2), "top_p holds 2"),
    "filter": (lambda x, y: smx.filter_logits(y, top_k=2), *spoiled(X, nan), "NaN"),
    "bounds": (lambda x, y: act.hard_tanh(x, y, 1.0), *spoiled(X[0], 2), "above high"),
    "draw": (lambda x, y: smx.sample(y, temperature=0, rng=seed_for(y)), *spoiled(X, nan), "NaN"),
}
OF_MATRICES = {
    "segment": (smx.segment_softmax, *spoiled(LABELS, -1), "segment_ids holds -1"),
    "layer": (lambda x, y: smx.linear_cross_entropy(x, x.T @ x, y), *spoiled(LABELS, 4), "target is 4"),
    "noise": (lambda x, y: smx.nce_loss(x, x.T @ x, y, NOISE, y[:1]), *spoiled([1, -100, 2], 0), "count of 0"),
    "tree": (lambda x, y: TREE.top_k(y, 2)[0], *spoiled(X, nan), "NaN"),
}


def seed_for(x):
    """torch.compile takes only PyTorch's default."""
    return None if isinstance(x, torch.Tensor) else 0


def compiled(function, *arrays):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")(*map(torch.tensor, arrays))


def vmapped(function, *arrays):
    return torch.vmap(function, randomness="same")(*(torch.tensor(each[None]) for each in arrays))[0]


def jitted(function, *arrays):
    return jax.jit(function)(*arrays)


def jax_vmapped(function, *arrays):
    return jax.vmap(function)(*(jnp.asarray(each[None]) for each in arrays))[0]


def lazily(function, *arrays):
    return function(*(da.from_array(each, 2) for each in arrays)).compute()


def assert_checked(way, function, good, bad, message):
    assert_allclose(way(function, X, good), function(X, good), 1e-5, 1e-6)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        np.asarray(way(function, X, bad))


@pytest.mark.parametrize("way", [compiled, vmapped, jitted, jax_vmapped, lazily])
@pytest.mark.parametrize("name", CASES)
def test_bad_values_raise(way, name):
    assert_checked(way, *CASES[name])


@pytest.mark.parametrize("way", [compiled, vmapped, jitted])
@pytest.mark.parametrize("name", OF_MATRICES)
def test_bad_ids_raise(way, name):
    assert_checked(way, *OF_MATRICES[name])


def test_a_gradient_alone_keeps_the_check():
    with pytest.raises(jax.errors.JaxRuntimeError, match="target is 4"):
        np.asarray(jax.jit(jax.grad(smx.cross_entropy))(X, LABELS + 1))
    with pytest.raises(ValueError, match="target is 4"):
        torch.func.grad(smx.cross_entropy)(torch.tensor(X), torch.tensor(LABELS + 1))


def test_labelled_lazy_arrays():
    x = xr.DataArray(X, dims=("row", "class")).chunk(2)
    with pytest.raises(ValueError, match=r"target is 4 at index \(1,\)"):
        smx.cross_entropy(x, xr.DataArray(LABELS + 1, dims="row").chunk(1)).compute()
    with pytest.raises(ValueError, match="nothing to draw"):
        smx.sample(x.where(x < 1)).compute()


def test_an_exported_program_says_that_it_cannot_check():
    with pytest.raises(ValueError, match="check_finite cannot run"):
        jax.export.export(jax.jit(lambda x: smx.softmax(x, check_finite=True)))(X)
