import numpy as np
import pytest
import reference
import torch
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from reference import BFLOAT16, logits, ulp_error, widen

import softmaxx


@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [
        ((3, 70, 40), "C", np.float64),
        ((2, 50021), "C", np.float32),
        ((2, 50021), "C", BFLOAT16),
        ((30, 500), "F", np.float32),
    ],
    ids=str,
)
def test_against_a_sort(shape, order, dtype):
    x = np.asarray(np.round(logits(shape), 1).astype(dtype), order=order)
    target = np.random.default_rng(0).integers(shape[-1], size=shape[:-1])
    logs = reference.log_softmax(x, -1, 0.7)
    for top_k in 1, 7, shape[-1]:
        stats = softmaxx.token_stats(x, target, top_k=top_k, temperature=0.7)
        assert_array_equal(stats.top_ids, np.argsort(-widen(x), stable=True)[..., :top_k], strict=True)
        assert ulp_error(stats.top_log_probs, np.take_along_axis(logs, stats.top_ids, -1)) <= 8
    assert stats.log_prob.dtype == stats.top_log_probs.dtype == (np.float64 if dtype == np.float64 else np.float32)
    assert ulp_error(stats.log_prob, -reference.cross_entropy(x, target, -1, 0.7)) <= 8
    assert ulp_error(stats.entropy, -(np.exp(logs) * logs).sum(-1)) <= 8
    assert ulp_error(stats.logsumexp, reference.logsumexp(x, -1, 0.7)) <= 8


def test_special_rows(smx):
    x = np.float32([[-inf, 0, -inf], [-inf] * 3, [0, 1, inf], [inf, inf, 0], [0, 0, -inf], [0, nan, inf]])
    log_prob, entropy, total, ids, logs = smx.token_stats(x, [0, 1, 2, 0, -100, 0], top_k=2)
    assert_array_equal(log_prob, [-inf, -inf, 0, nan, 0, nan])
    assert_allclose(entropy, [0, 0, 0, nan, np.log(2), nan], rtol=1e-6)
    assert_allclose(total, [0, -inf, inf, inf, np.log(2), nan], rtol=1e-6)
    assert_array_equal(ids[[0, 1, 3, 4]], [[1, 0], [0, 1], [0, 1], [0, 1]])
    assert_allclose(logs, [[0, -inf], [-inf, -inf], [0, -inf], [nan, nan], [-np.log(2)] * 2, [nan, nan]], rtol=1e-6)


def test_what_is_not_asked_for_is_none():
    assert softmaxx.token_stats([0.0, 0.0]) == pytest.approx((None, np.log(2), np.log(2), None, None))


def test_bad_arguments():
    with pytest.raises(ValueError, match="top_k is 3"):
        softmaxx.token_stats([0, 0], top_k=3)
    with pytest.raises(ValueError, match=r"target is 2 at index \(1,\)"):
        softmaxx.token_stats([[0, 0]] * 2, [0, 2])


@pytest.mark.parametrize(("shape", "top_k"), [((70, 64), 8), ((5, 300), 3), ((3, 20_000), 5), ((4, 1), 1)])
@pytest.mark.parametrize("order", "CF")
def test_a_router_and_its_gradient(shape, top_k, order):
    x, keep = np.asarray(logits(shape, np.float64).round(1), order=order), np.arange(shape[1]) % 5 != 2
    tensor, upstream = torch.tensor(x, requires_grad=True), torch.tensor(logits((shape[0], top_k), np.float64))
    stats = softmaxx.token_stats(tensor, top_k=top_k, where=keep, temperature=0.7)
    logs = torch.where(torch.tensor(keep), tensor / 0.7, -np.inf).log_softmax(-1)
    assert torch.equal(stats.top_ids, logs.argsort(descending=True, stable=True)[:, :top_k])
    found = [
        (each, *torch.autograd.grad(each, tensor, upstream))
        for each in (stats.top_log_probs, logs.gather(1, stats.top_ids))
    ]
    torch.testing.assert_close(*found)


def test_a_dominant_top_entry_keeps_its_gradient():
    x = torch.tensor([[0.0, -30.0, -np.inf]], requires_grad=True)
    (gradient,) = torch.autograd.grad(softmaxx.token_stats(x, top_k=3).top_log_probs, x, torch.tensor([[1.0, 0, 5]]))
    np.testing.assert_allclose(gradient, [[np.exp(-30), -np.exp(-30), 0]], 1e-6)
