"""What is particular to JAX. The `smx` fixture runs the contract on it, eagerly and under jit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from reference import logits

import softmaxx as smx
from softmaxx import activations as act
from softmaxx.ops.output_layers import linear_cross_entropy

LABELS, IDS, KEEP = np.array([1, -100, 3]), np.array([2, 0, 2]), np.array([True, True, False, True])
NOISE = smx.NoiseDistribution([1, 2, 3])

FUNCTIONS = {  # of two 3 x 4 arrays
    "softmax": lambda x, y: smx.softmax(x + y, where=KEEP, temperature=0.7),
    "by a bias and a temperature": lambda x, y: smx.log_softmax(x, 0, bias=y, temperature=jnp.exp(y[0])),
    "logsumexp": lambda x, y: smx.logsumexp(x * y, 1),
    "cross_entropy": lambda x, y: smx.cross_entropy(x * y, LABELS, weight=[1, 2, 3, 4], label_smoothing=0.1),
    "distillation": lambda x, y: smx.distillation_loss(x, y, temperature=2.0),
    "token_stats": lambda x, y: smx.token_stats(x + y, top_k=2).top_log_probs,
    "filter_logits": lambda x, y: smx.softmax(smx.filter_logits(x + y, top_k=3)),
    "segments": lambda x, y: smx.segment_softmax(x, IDS)[::2] * smx.segment_logsumexp(y, IDS)[::2],
    "activations": lambda x, y: act.maxout(act.tanh(x) * act.softplus(y, 0.5), 2) + act.rbf(x, y[:2], 0.2),
    "linear_cross_entropy": lambda x, y: smx.linear_cross_entropy(x, y, IDS, linear_bias=y[:, 0]),
    "attention": lambda x, y: smx.attention(x, y, x * y, window=(1, 0), bias=y[0, :3], softcap=2.0, dropout=0.2, rng=0),
    "relatives": lambda x, y: (
        smx.entmax15(act.geglu(x, y))
        + smx.sparsemax(x, 0)
        + smx.gumbel_softmax(y, rng=0)
        + smx.binary_cross_entropy(x, y > 0)
    ),
    "nce": lambda x, y: smx.nce_loss(x, y, IDS, NOISE, IDS[:2], linear_bias=y[:, 0]),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=list(FUNCTIONS))
def test_transforms(function, monkeypatch):
    monkeypatch.setattr(linear_cross_entropy, "TILE_ROWS", 2)
    monkeypatch.setattr(linear_cross_entropy, "TILE_ENTRIES", 1)
    batch, y = logits((2, 3, 4), np.float64, 1), logits((3, 4), np.float64, 1, seed=1)
    expected = function(batch[1], y)
    narrow = [jnp.asarray(each, jnp.float32) for each in (batch, y)]
    eager = function(narrow[0][1], narrow[1])
    assert isinstance(eager, jax.Array) and eager.dtype == np.float32
    assert_allclose(eager, expected, 1e-4, 1e-6)
    assert_allclose(jax.jit(jax.vmap(function, (0, None)))(*narrow)[1], expected, 1e-4, 1e-6)
    portable = jax.export.export(jax.jit(function))(narrow[0][1], narrow[1])
    assert "softmaxx_" not in portable.mlir_module()
    assert_allclose(portable.call(narrow[0][1], narrow[1]), expected, 1e-4, 1e-6)
    with jax.enable_x64(True):
        check_grads(jax.jit(function), (batch[1], y), 2)


def test_jit_runs_the_kernels():
    x = logits((70, 3001))
    assert_array_equal(jax.jit(smx.log_softmax)(x), smx.log_softmax(x))
    assert_array_equal(jax.vmap(smx.log_softmax)(jnp.asarray(x)), smx.log_softmax(x))
    assert smx.softmax(jnp.arange(3)).dtype == smx.softmax(jnp.arange(3), temperature=0.5).dtype == np.float32


def test_gradients_of_special_rows():
    x = jnp.array([[0, -20, -inf], [-inf, -inf, -inf], [inf, 1, 0], [nan, 0, 0]])
    gradient = jax.jit(jax.grad(lambda x: smx.cross_entropy(x, [0] * 4, reduction="sum")))(x)
    assert_allclose(gradient, [[-2.0611536e-9, 2.0611536e-9, 0], [0] * 3, [0] * 3, [nan] * 3], 1e-6)
    assert_allclose(jax.grad(lambda x: smx.softmax(x)[:, 1].sum())(x)[1:], gradient[1:])
    assert_allclose(jax.grad(lambda x: smx.logsumexp(x, 1).sum())(x)[1:3], [[0, 0, 0], [1, 0, 0]])


CHECKED = {  # of a 2 x 3 array and a number above 0
    "temperature": lambda x, t: smx.cross_entropy(x, [0, 2], temperature=t),
    "check_finite": lambda x, t: smx.softmax(x * t, check_finite=True)[0, 0],
    "linear": lambda x, t: smx.linear_cross_entropy(x, x, [0, 1], temperature=t),
    "gamma and beta": lambda x, t: act.softplus(act.rbf(x, x / 2, t), t).sum(),
}


@pytest.mark.parametrize("function", CHECKED.values(), ids=CHECKED)
def test_eager_derivatives_by_a_checked_value(function):
    x = logits((2, 3), np.float64, 1)
    expected = (function(x, 0.5001) - function(x, 0.4999)) / 0.0002
    assert_allclose(jax.grad(function, 1)(jnp.asarray(x), 0.5), expected, 1e-3)
    assert_allclose(jax.jacfwd(function, 1)(jnp.asarray(x), 0.5), expected, 1e-3)
    with pytest.raises(ValueError, match="finite"):
        jax.grad(function, 1)(jnp.asarray(x), nan)


def test_the_gradient_of_a_trees_best_classes():
    tree, x = smx.HierarchicalSoftmax([1, 2, 3], 3), jnp.asarray(logits((2, 3)))
    tree.weight[:] = logits((2, 3), spread=0.3, seed=1)
    expected = jax.grad(lambda x: tree.log_probs(x).max(-1).sum())(x)
    for transform in jax.grad, lambda function: jax.jit(jax.grad(function)):
        assert_allclose(transform(lambda x: tree.top_k(x, 1)[1].sum())(x), expected, 1e-5)


def test_bad_labels():
    with pytest.raises(ValueError, match="target is 2"):
        smx.cross_entropy(jnp.zeros((1, 2)), jnp.array([2]))
    with pytest.raises(ValueError, match="target is 4294967296"):
        smx.cross_entropy(jnp.zeros((1, 2)), [2**32])


def test_draws_take_a_key():
    x, key = jnp.log(jnp.array([0.1, 0.2, 0.7])), jax.random.key(0)
    drawn = jax.jit(lambda key: smx.sample(x, num_samples=20_000, rng=key))(key)
    assert_allclose(np.bincount(drawn) / 20_000, [0.1, 0.2, 0.7], atol=0.01)
    assert abs(jax.jit(act.stochastic_binary)(jnp.zeros(20_000), key).mean() - 0.5) < 0.01
    assert len(set(jax.vmap(lambda key: smx.sample(x, rng=key))(jax.random.split(key, 99)).tolist())) == 3
    assert_array_equal(smx.sample(x, num_samples=9, rng=1), smx.sample(np.asarray(x), num_samples=9, rng=1))
    assert jax.vmap(act.stochastic_binary, (None, 0))(x, jax.random.split(key, 4)).shape == (4, 3)
    with pytest.raises(TypeError, match="pass a key"):
        jax.jit(lambda temperature: smx.sample(x, temperature=temperature))(0.5)


TREE = smx.HierarchicalSoftmax(np.arange(1, 41), 4)
TREE.weight[:] = logits((39, 4), spread=0.1)
DRAWING = {
    "sample": lambda x, key: smx.sample(x, top_p=0.99, num_samples=9, rng=key),
    "stochastic_binary": act.stochastic_binary,
    "nce_loss": lambda x, key: smx.nce_loss(x, x[:3], np.arange(30) % 3, NOISE, 5, reduction="none", rng=key),
    "tree": lambda x, key: TREE.sample(x, 9, key),
}


@pytest.mark.parametrize("has_x64", [False, True])
@pytest.mark.parametrize("draw", DRAWING.values(), ids=list(DRAWING))
def test_a_key_draws_the_same_traced_or_not(draw, has_x64):
    with jax.enable_x64(has_x64):
        x, keys = jnp.asarray(logits((30, 4), spread=1)), jax.random.split(jax.random.key(0))
        expected = draw(x, keys[1])
        assert_allclose(jax.jit(draw)(x, keys[1]), expected, 1e-5)
        assert_allclose(jax.jit(jax.vmap(draw, (None, 0)))(x, keys)[1], expected, 1e-5)
        assert not np.allclose(draw(x, keys[0]), expected)


def test_several_devices(run_python):
    printed = run_python(
        """
        import jax, numpy as np, softmaxx as smx

        x, ids = np.arange(24, dtype="f4").reshape(4, 6) / 9, np.array([2, 0, 2, 1])
        noise, tree = smx.NoiseDistribution([1, 2, 3]), smx.HierarchicalSoftmax([1, 2, 3], 6)
        functions = [
            lambda x: smx.sample(x, top_p=0.9, num_samples=5, return_log_prob=True, rng=[1, 2, 3, 4])[1],
            lambda x: smx.token_stats(x, ids, top_k=2).top_log_probs,
            lambda x: smx.cross_entropy(x, ids, weight=[1.0] * 6),
            lambda x: smx.activations.stochastic_binary(x - 1, 1),
            lambda x: smx.segment_softmax(x, ids),
            lambda x: smx.nce_loss(x, np.ones((3, 6), "f4"), ids, noise, 2, rng=0) + tree.loss(x, ids),
            lambda x: tree.sample(x, rng=0),
        ]
        for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
            mesh = jax.make_mesh((2,), ("rows",), (kind,))
            result = jax.jit(smx.softmax)(jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows"))))
            print(np.allclose(result, smx.softmax(x)), result.sharding.spec[0])
        for spec in jax.P("rows"), jax.P(None, "rows"):
            found = jax.jit(lambda x: [each(x) for each in functions])(jax.device_put(x, jax.NamedSharding(mesh, spec)))
            for result, function in zip(found, functions):
                np.testing.assert_allclose(result, function(x), 1e-5)
        """,
        JAX_NUM_CPU_DEVICES="2",
    )
    assert printed.split() == ["True", "rows"] * 2


def test_rbf_with_a_gamma_beyond_float32():
    x, centers = jnp.zeros((1, 1)), jnp.array([[0], [1e-20]])
    for function in act.rbf, jax.jit(act.rbf, static_argnums=2):
        assert_allclose(function(x, centers, 1e39), [[1, np.exp(-0.1)]], 1e-6)
