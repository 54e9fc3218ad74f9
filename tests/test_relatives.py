"""binary_cross_entropy, sparsemax, entmax15 and gumbel_softmax."""

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from reference import FLOATS, logits, sigmoid, softmax, softplus, ulp_error, widen

import softmaxx

POWERS = pytest.mark.parametrize(("name", "power"), [("sparsemax", 1), ("entmax15", 2)])


def test_binary_known_answers(smx):
    x, target = np.float32([-inf, inf, -20, inf]), np.array([0, 1, 0, 0])
    assert_allclose(smx.binary_cross_entropy(x, target, reduction="none"), [0, 0, 2.0611536e-9, inf], 3e-7)
    assert_allclose(smx.binary_cross_entropy_and_grad(x, target, reduction="sum")[1], [0, 0, 2.0611536e-9, 1], 3e-7)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_binary_with_weights(smx, reduction):
    x, target, weights = (
        logits((5, 4), np.float64),
        sigmoid(logits((5, 4), np.float64, seed=1)),
        np.arange(5.0)[:, None],
    )
    losses = weights * (np.arange(4) * target * softplus(-x) + (1 - target) * softplus(x))
    slopes = weights * ((1 - target) * sigmoid(x) - np.arange(4) * target * sigmoid(-x))
    x[0], target[0, 0], divisor = nan, -100, 40 if reduction == "mean" else 1  # a row of weight 0 may hold anything
    options = dict(pos_weight=np.arange(4), sample_weight=weights, reduction=reduction)
    loss, gradient = smx.binary_cross_entropy_and_grad(x, target, grad_scale=2.0, **options)
    assert_allclose(loss, losses if reduction == "none" else losses.sum() / divisor, 1e-13)
    assert_allclose(gradient, 2 * slopes / divisor, 1e-13)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_binary_accuracy(dtype, restore_threads):
    x, target = logits((300, 1001), dtype, 12), logits((300, 1001), seed=1) > 0
    exact = softplus(np.where(target, -1, 1) * widen(x))
    assert ulp_error(softmaxx.binary_cross_entropy(x, target, reduction="none"), exact) <= 4
    assert ulp_error(mean := softmaxx.binary_cross_entropy(x, target), exact.mean()) <= 4
    softmaxx.set_num_threads(1)
    assert softmaxx.binary_cross_entropy(x, target) == mean


def test_binary_of_masked_and_empty_arrays():
    assert_allclose(softmaxx.binary_cross_entropy(np.ma.array([0, nan], mask=[0, 1]), [1, 7]), np.log(2))
    assert softmaxx.binary_cross_entropy([], []) == 0
    assert_allclose(softmaxx.binary_cross_entropy(0, True), np.log(2))


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ([[1, 0], [0, -1]], {}, r"target is -1 at index \(1, 1\)"),
        ([1, 0], {}, "target has shape"),
        ([[1], [0]], {}, "target has shape"),
        ([[1, 0], [0, 1]], {"sample_weight": [1, 2]}, r"sample_weight\[:, None\]"),
        ([[1, 0], [0, 1]], {"pos_weight": nan}, "pos_weight holds nan"),
    ],
)
def test_binary_with_bad_arguments(convert, target, options, message):
    with pytest.raises(ValueError, match=message):
        softmaxx.binary_cross_entropy(convert([[0.0, 1.0], [2.0, 3.0]]), target, **options)


@pytest.mark.parametrize(
    ("x", "target"), [([0.3, -1.0], [1, 0]), ([[0.3], [-1.0]], [1, 0]), ([[0.3], [2.0]], [[1], [0]])]
)
def test_cross_entropy_points_to_the_binary_one(x, target):
    with pytest.raises(ValueError, match="binary_cross_entropy"):
        softmaxx.cross_entropy(x, target)


def entmax(x, power, axis=-1):
    """By bisection."""
    z = (widen(x) - widen(x).max(axis, keepdims=True)) / power
    low, high = -np.ones_like(z.max(axis, keepdims=True)), 0
    for _ in range(70):
        middle = (low + high) / 2
        is_low = (np.maximum(z - middle, 0) ** power).sum(axis, keepdims=True) > 1
        low, high = np.where(is_low, middle, low), np.where(is_low, high, middle)
    return np.maximum(z - low, 0) ** power


@POWERS
@given(
    st.sampled_from([(50, 1), (33, 7), (5, 130), (2, 20_000)]),
    st.sampled_from([0, 1e-3, 0.3, 5]),
    st.booleans(),
    st.integers(0, 9),
)
def test_entmax_against_bisection(name, power, shape, spread, is_across, seed):
    x, axis = logits(shape, spread=spread, seed=seed), -1
    x, axis = (x.T.copy(), 0) if is_across else (x, axis)
    p, exact = getattr(softmaxx, name)(x, axis), entmax(x, power, axis)
    assert (abs(p - exact) <= 4 * np.spacing(p.max(axis, keepdims=True))).all()
    assert softmaxx.is_distribution(p, axis)


@POWERS
def test_entmax_with_options_and_special_rows(smx, name, power):
    x, keep = logits((6, 5), np.float64, 1), np.arange(5) != 3
    x[:, 3], x[0, 0], x[1], x[2, 1], x[3, :2] = nan, nan, -inf, inf, inf
    expected = np.zeros((6, 5))
    expected[[0, 3]], expected[2, 1], expected[4:, keep] = nan, 1, entmax(x[4:, keep] / 0.7, power)
    assert_allclose(getattr(smx, name)(x, temperature=0.7, where=keep), expected, atol=1e-15)
    upstream = np.where(expected == 0, nan, logits((6, 5), np.float64, seed=1))
    slopes = np.where(expected == 0, 0, np.sqrt(expected) if power == 2 else 1 + 0 * expected)
    weighted = slopes * np.nan_to_num(upstream)
    gradient = weighted - slopes * weighted.sum(1, keepdims=True) / np.maximum(slopes.sum(1, keepdims=True), 1)
    assert_allclose(getattr(smx, f"{name}_grad")(expected, upstream, temperature=0.7), gradient / 0.7, atol=1e-14)


def test_gumbel_softmax_draws_from_the_softmax():
    x, keep = np.tile(np.float32([0, 1, 9, -2, 2.5]), (100_000, 1)), np.arange(5) != 2
    options = dict(temperature=0.5, where=keep, rng=0)
    hard, soft = (softmaxx.gumbel_softmax(x, hard=each, **options) for each in (True, False))
    assert_array_equal(hard, np.eye(5)[soft.argmax(1)])
    expected = len(x) * softmax(x[0, keep].astype(float)).astype(float)
    assert scipy.stats.chisquare(hard.sum(0, float)[keep], expected).pvalue > 0.001
    log_odds = 0.5 * (np.log(soft[:, 1]) - np.log(soft[:, 0]))
    assert scipy.stats.kstest(log_odds, scipy.stats.logistic(1).cdf).pvalue > 0.001


def test_gumbel_softmax_has_derivatives_and_compiles():
    x = torch.tensor(logits((3, 4), np.float64), requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda each: softmaxx.gumbel_softmax(each, temperature=0.7, rng=0), x)
    compiled = torch.compile(softmaxx.gumbel_softmax, backend="aot_eager", fullgraph=True)
    assert compiled(x, hard=True).sum(1).tolist() == [1, 1, 1]


@pytest.mark.parametrize("offset", [np.float32(-1e9), np.int64(2**60)])
def test_gumbel_noise_survives_a_large_offset(offset):
    counts = softmaxx.gumbel_softmax(np.full((3000, 3), offset), hard=True, rng=0).sum(0, float)
    assert scipy.stats.chisquare(counts).pvalue > 0.001


def test_a_wide_support_still_sums_to_one():
    assert abs(softmaxx.sparsemax(np.r_[0.9, np.zeros(20_000)].astype("f4")).sum(dtype=float) - 1) < 1e-6


@pytest.mark.parametrize("name", ["dask", "jit"])
def test_a_deferred_bad_target_raises_unless_its_weight_is_0(name):
    from backends import BACKENDS

    x, target, loss = np.zeros((2, 2)), np.array([[1, 0], [2, 0]]), BACKENDS[name].binary_cross_entropy
    assert_allclose(loss(x, target, sample_weight=np.array([[1], [0]])), np.log(2))
    with pytest.raises(Exception, match="target is 2"):
        loss(x, target, sample_weight=np.array([[0], [1]]))
    with pytest.raises(ValueError, match="target has shape"):
        loss(x[:, :1], target[:1, :1])


def test_gumbel_softmax_on_each_backend(smx):
    x = np.float32([[0, 50, -inf], [-inf, -inf, -inf], [nan, 0, 0]])
    assert_array_equal(smx.gumbel_softmax(x, hard=True, rng=0), [[0, 1, 0], [0, 0, 0], [nan] * 3])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_straight_through_gradient(dtype):
    x, upstream = (torch.tensor(logits((4, 5), seed=seed), dtype=dtype, requires_grad=True) for seed in (0, 1))
    hard = softmaxx.gumbel_softmax(x, 0, hard=True, rng=3)
    assert hard.dtype == dtype and hard.sum(0).tolist() == [1] * 5
    expected = softmaxx.gumbel_softmax_grad(x, upstream, 0, rng=3)
    torch.testing.assert_close(
        torch.autograd.grad(hard, x, upstream)[0], expected, atol=8 * torch.finfo(dtype).eps, rtol=0
    )
