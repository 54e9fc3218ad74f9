import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from reference import FLOATS, logits, ulp_error, widen

import softmaxx

LAYOUTS = [((301, 10), 1), ((3, 20011), 1), ((3, 21, 100), 1)]
CASES = [*((layout, np.float32) for layout in LAYOUTS), *((LAYOUTS[1], dtype) for dtype in FLOATS[1::2])]


def assert_close_in_each_row(result, exact, axis):
    """To within some ULP of the row's largest entry."""
    scale = np.broadcast_to(abs(exact).max(axis, keepdims=True), exact.shape)
    assert ulp_error(result, exact, scale) <= (1 if result.itemsize == 2 else 64)


@pytest.mark.parametrize(("layout", "dtype"), CASES, ids=str)
def test_entropy_and_its_gradient(layout, dtype):
    shape, axis = layout
    for spread, offset in [(1, 0), (10, -100), (30, 0), (10, 3e4)]:
        x = logits(shape, dtype, spread, offset)
        logs = reference.log_softmax(x, axis, 0.7)
        exact = -(np.exp(logs) * logs).sum(axis, keepdims=True)
        gaps = (widen(x).max(axis, keepdims=True) - widen(x)) / 0.7
        entropy, gradient = softmaxx.entropy_from_logits_and_grad(x, axis, temperature=0.7, grad_scale=2)
        assert ulp_error(entropy, exact.squeeze(axis)) <= 8
        assert_close_in_each_row(
            gradient, 2 * np.exp(logs) * (gaps - (np.exp(logs) * gaps).sum(axis, keepdims=True)) / 0.7, axis
        )


def exact_divergence(p_logits, q_logits, axis=-1, temperature=1.0):
    log_p, log_q = (reference.log_softmax(each, axis, temperature) for each in (p_logits, q_logits))
    p, u = np.exp(log_p), log_q - log_p
    divergence = (p * (np.expm1(u) - u)).sum(axis, keepdims=True)
    return divergence.squeeze(axis), p * (-u - divergence) / temperature, p * np.expm1(u) / temperature


@pytest.mark.parametrize(("layout", "dtype"), CASES, ids=str)
def test_divergence_and_its_gradients(layout, dtype):
    shape, axis = layout
    for spread, offset in [(1, 0), (3, 1000), (10, 0), (3, 3e4)]:
        p_logits, q_logits = logits(shape, dtype, spread), logits(shape, dtype, spread, offset, seed=1)
        divergence, by_p, by_q = softmaxx.kl_from_logits_and_grad(p_logits, q_logits, axis, temperature=1.3)
        exact = exact_divergence(p_logits, q_logits, axis, 1.3)
        assert ulp_error(divergence, exact[0]) <= 64
        assert_allclose(
            widen(by_p), exact[1], rtol=0, atol=float(abs(exact[1]).max()) * (1e-2 if by_p.itemsize == 2 else 1e-5)
        )
        assert_close_in_each_row(by_q, exact[2], axis)


@pytest.mark.parametrize(("spread", "offset"), [(0.1, 0), (3, 0), (3, 100), (20, 0)])
@pytest.mark.parametrize("length", [10, 5000])
def test_close_rows_keep_their_divergence(length, spread, offset):
    p_logits = logits((50, length), spread=spread, offset=offset)
    q_logits = p_logits + logits(p_logits.shape, spread=1e-3, seed=1)
    assert_allclose(softmaxx.kl_from_logits(p_logits, q_logits), exact_divergence(p_logits, q_logits)[0], rtol=1e-2)
    assert not softmaxx.kl_from_logits(p_logits, p_logits).any()


@given(st.integers(0, 1000), st.sampled_from([1e-6, 1.0, 100.0, 1e30]), st.sampled_from([0.0, 1e-6, 1.0]))
def test_never_negative(seed, spread, difference):
    x = logits((20, 10), spread=spread, seed=seed)
    entropy = softmaxx.entropy_from_logits(x)
    assert ((entropy >= 0) & (entropy <= np.log(10) * (1 + 1e-6))).all()
    assert (softmaxx.kl_from_logits(x, x + logits(x.shape, spread=difference * spread)) >= 0).all()


def test_special_rows_of_entropy(smx):
    x = np.float32([[nan, 0, 0], [inf, inf, 0], [-inf] * 3, [inf, 0, 0], [0, 0, -inf], [0, 0, -3e38]])
    entropy, gradient = smx.entropy_from_logits_and_grad(x, temperature=0.5)
    assert_allclose(entropy, [nan, nan, 0, 0, np.log(2), np.log(2)], rtol=1e-6)
    assert_allclose(gradient, [[nan] * 3] * 2 + [[0] * 3] * 4, atol=1e-7)


@pytest.mark.parametrize(
    ("p_logits", "q_logits", "expected", "by_q"),
    [
        ([nan, 0, 0], [0, 0, 0], nan, [nan] * 3),
        ([-inf] * 3, [inf, inf, 0], nan, [nan] * 3),
        ([-inf] * 3, [0, 0, 0], 0, [0] * 3),
        ([0, 0, -inf], [5, 5, -inf], 0, [0] * 3),
        ([0, 0, -3e38], [5, 5, -3e38], 0, [0] * 3),
        ([0, -inf, -inf], [0, 0, -inf], np.log(2), [-0.5, 0.5, 0]),
        ([inf, 0, 0], [0, 0, -inf], np.log(2), [-0.5, 0.5, 0]),
        ([0, 0, -500], [0, 0, -inf], inf, [0] * 3),
        ([0, 0, 0], [inf, 0, 0], inf, [0] * 3),
        ([inf, 0, 0], [inf, 1, 0], 0, [0] * 3),
    ],
)
def test_special_rows_of_divergence(smx, p_logits, q_logits, expected, by_q):
    results = smx.kl_from_logits_and_grad(np.float32([p_logits] * 2), np.float32([q_logits] * 2), temperature=1.3)
    assert_allclose(results[0], [expected] * 2, rtol=1e-6)
    assert_allclose(results[1], [np.multiply(by_q, 0)] * 2, atol=1e-7)
    assert_allclose(results[2] * 1.3, [by_q] * 2, rtol=1e-6)


def test_where_applies_to_both(smx):
    p_logits, q_logits, keep = logits((9, 8), np.float64), logits((9, 8), np.float64, seed=1), np.arange(8) % 3 > 0
    expected = exact_divergence(p_logits[:, keep], q_logits[:, keep])[0].astype(float)
    p_logits[:, ~keep] = q_logits[:, ~keep] = nan
    assert_allclose(smx.kl_from_logits(p_logits, q_logits, where=keep), expected, rtol=1e-12)
    assert_allclose(smx.entropy_from_logits(np.zeros(8), where=keep), np.log(5), rtol=1e-14)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_distillation_matches_pytorch(smx, reduction):
    student, teacher = logits((4, 5, 300), np.float64), logits((4, 5, 300), np.float64, seed=1)
    weights, tensor = np.arange(20.0).reshape(4, 5), torch.tensor(student, requires_grad=True)
    terms = torch.nn.functional.kl_div(
        (tensor / 3).log_softmax(-1), torch.tensor(teacher / 3).softmax(-1), reduction="none"
    )
    expected = 9 * terms.sum(-1) * torch.tensor(weights)
    expected = expected.sum() / weights.sum() if reduction == "mean" else expected
    expected.sum().backward()
    student[0, 0] = teacher[0, 0] = nan  # its weight is 0
    loss, gradient = smx.distillation_loss_and_grad(
        student, teacher, temperature=3, sample_weight=weights, reduction=reduction
    )
    assert_allclose(loss, expected.detach(), rtol=1e-12)
    assert_allclose(gradient, tensor.grad, rtol=1e-9, atol=1e-16)


def test_a_row_too_long_for_the_cache():
    student, teacher = logits((1, 300_001)), logits((1, 300_001), seed=1)
    loss, gradient = softmaxx.distillation_loss_and_grad(student, teacher)
    exact = exact_divergence(teacher, student)
    assert ulp_error(loss, exact[0][0]) <= 16
    assert_close_in_each_row(gradient, exact[2], 1)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"teacher has shape \(3,\); it needs that of student, \(2, 3\)"):
        softmaxx.distillation_loss(np.zeros((2, 3)), np.zeros(3))
    with pytest.raises(ValueError, match="reduction is 'batchmean'"):
        softmaxx.distillation_loss([0], [0], reduction="batchmean")
    with pytest.raises(ValueError, match=r"logits has shape \(2, 0\)"):
        softmaxx.entropy_from_logits(np.zeros((2, 0)))
    assert_array_equal(softmaxx.entropy_from_logits(np.zeros((0, 2))), [])
