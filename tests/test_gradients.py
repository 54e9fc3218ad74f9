import numpy as np
import pytest
import reference
import torch
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from reference import FLOATS, logits, ulp_error, widen

import softmaxx as smx

PAIRS = [(smx.softmax, smx.softmax_grad), (smx.log_softmax, smx.log_softmax_grad)]


@pytest.mark.parametrize(("forward", "backward"), PAIRS)
@pytest.mark.parametrize(("shape", "axis"), [((30, 7), 1), ((4, 9000), 1), ((300, 21), 0)])
def test_against_pytorch(forward, backward, shape, axis):
    x, gradient = logits(shape, np.float64), logits(shape, np.float64, seed=1)
    tensor = torch.tensor(x, requires_grad=True)
    getattr(torch, forward.__name__)(tensor / 0.7, axis).backward(torch.from_numpy(gradient))
    result = backward(forward(x, axis, temperature=0.7), gradient, axis, temperature=0.7)
    assert_allclose(result, tensor.grad.numpy(), rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_type(dtype):
    x, gradient = logits((20, 100), dtype), logits((20, 100), dtype, seed=1)
    p, log_p, g = smx.softmax(x), smx.log_softmax(x), widen(gradient)
    mean = (widen(p) * g).sum(1, keepdims=True) / widen(p).sum(1, keepdims=True)
    assert ulp_error(smx.softmax_grad(p, gradient), widen(p) * (g - mean)) <= reference.bound(dtype)
    spread = np.exp(widen(log_p)) * g.sum(1, keepdims=True)
    assert ulp_error(smx.log_softmax_grad(log_p, gradient), g - spread, abs(g) + abs(spread)) <= reference.bound(dtype)


@pytest.mark.parametrize(("forward", "backward"), PAIRS)
@pytest.mark.parametrize(("dtype", "gap"), [(np.float32, 20), (np.float64, 50)])
def test_a_dominant_class_does_not_cancel(forward, backward, dtype, gap):
    result = backward(forward(np.array([0, -gap], dtype)), np.array([1, 0], dtype))
    assert_allclose(result, np.array([1, -1]) * np.exp(-gap), rtol=1e-6)


@pytest.mark.parametrize(("forward", "backward"), PAIRS)
def test_special_rows(forward, backward):
    x = np.array([[nan, 0, 0], [inf, inf, 0], [-inf, -inf, -inf], [inf, 0, 0], [0, 0, -inf]])
    gradient = np.array([[1, 2, 3], [1, 2, 3], [1, inf, nan], [1, 2, 3], [1, 1, nan]])
    assert_array_equal(backward(forward(x), gradient), [[nan] * 3] * 2 + [[0] * 3] * 3)
    masked = backward(forward(np.ma.array([0, 0, 9], mask=[0, 0, 1])), [1, 1, 5])
    assert masked.tolist() == [0, 0, None]


def test_shapes_must_match():
    with pytest.raises(ValueError, match=r"grad_output has shape \(3,\)"):
        smx.softmax_grad(np.ones((2, 3)) / 3, np.ones(3))


def test_a_small_temperature_lifts_small_products():
    result = smx.softmax_grad(np.float32([1, 1e-30]), np.float32([0, 1e-9]), temperature=1e-4)
    assert_allclose(result[1], 1e-35, rtol=1e-6)
    assert_array_equal(smx.softmax_grad([1.0, 0], [1.0, 2], temperature=1e-310), [0, 0])


def test_long_rows_do_not_drift():
    gradient, log_p = np.full(1_000_000, 0.1), np.full(1_000_000, -np.log(1e6))
    gradient[0] = 0
    exact = -np.exp(widen(log_p[:1])) * widen(gradient).sum()
    assert ulp_error(smx.log_softmax_grad(log_p, gradient)[:1], exact) <= 8


def test_a_wider_gradient_is_not_rounded_first():
    assert_array_equal(smx.softmax_grad(np.float32([0.5, 0.5]), [1e9, 1e9 + 1]), np.float32([-0.25, 0.25]), strict=True)


def test_gradients_near_the_end_of_the_range_do_not_overflow():
    found = smx.softmax_grad(np.float32([0.9, 0.1]), np.float32([3e38, -3e38]))
    np.testing.assert_allclose(found, [5.4e37, -5.4e37], 1e-6)
