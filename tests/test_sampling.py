import numpy as np
import pytest
import reference
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from reference import FLOATS, logits, widen

import softmaxx


def kept_by_sorting(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, min_keep=1, margin=0.0):
    """A `margin` moves the thresholds, to allow for rounding."""
    order = np.argsort(-widen(row), kind="stable")[
        : 1 if temperature == 0 else max(top_k, min_keep) if top_k > 0 else None
    ]
    order = order[widen(row)[order] > -inf]
    p = reference.softmax(row[order], 0, temperature or 1.0)
    count = len(p) if top_p == 1 else 1 + (np.cumsum(p) < top_p * (1 + margin)).sum()
    kept = np.zeros(len(row), bool)
    kept[order[:count][p[:count] >= min_p * (1 - margin) * p[0]]] = True
    kept[order[:min_keep]] = True
    return kept


def assert_kept_sets(smx, x, **options):
    result = smx.filter_logits(x, **options)
    assert result.dtype == (np.float32 if x.itemsize == 2 else x.dtype)
    margin = 1e-14 if x.itemsize == 8 else 1e-6
    for i, (row, is_kept) in enumerate(zip(x, widen(result) > -inf, strict=True)):
        own = {name: value[i] if np.ndim(value) else value for name, value in options.items()}
        fewest, most = (kept_by_sorting(row, **own, margin=each) for each in (-margin, margin))
        assert (fewest <= is_kept).all()
        assert (is_kept <= most).all()
        assert reference.ulp_error(result[i][is_kept], widen(row)[is_kept] / (own.get("temperature") or 1)) <= 1


def awkward_rows(length, dtype):
    normal, places = logits(length), np.arange(length)
    spaced = -(1.5 ** (places % (25 if dtype == np.float16 else 200)))
    padded = np.where(places % 3, normal, -inf)
    padded[0] = 0
    rows = normal, normal / 100, np.round(normal), np.sort(normal), -np.sort(normal), 0 * normal, spaced, padded
    return np.array([*rows, normal + 3000, np.where(places < 2, normal, -6e4)]).astype(dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("length", [1, 13, 1000, 20011])
def test_kept_sets(smx, length, dtype):
    x = awkward_rows(length, dtype)
    for options in [
        {"top_k": 1},
        {"top_k": 50},
        {"top_k": 999},
        {"top_p": 0.9},
        {"min_p": 0.05},
        {"top_k": 2, "top_p": 0.01, "min_p": 0.9, "min_keep": 5},
        {"temperature": 0.7, "top_k": 500, "top_p": 0.95, "min_p": 0.001},
    ]:
        assert_kept_sets(smx, x, **options)


@given(st.integers(0, 10_000), st.integers(2, 700), st.sampled_from(["C", "F"]))
def test_kept_sets_with_options_for_each_row(seed, length, order):
    rng = np.random.default_rng(seed)
    x = np.asarray(np.round(logits((6, length), seed=seed), rng.integers(3)), order=order)
    options = {
        "temperature": rng.choice([0, 0.3, 1, 5], 6),
        "top_k": rng.choice([-1, 0, 1, 7, length - 1, 10**9], 6),
        "top_p": rng.choice([0, 0.3, 0.99, 1], 6),
        "min_p": rng.choice([0, 0.2, 1], 6),
        "min_keep": rng.choice([1, 2, 9, 10**9], 6),
    }
    assert_kept_sets(softmaxx, x, **options)
    ids = softmaxx.sample(x, **options, num_samples=20, rng=seed)
    assert (np.take_along_axis(softmaxx.filter_logits(x, **options), ids, 1) > -inf).all()


@pytest.mark.parametrize(("length", "top_p", "count"), [(50_000, 0.75, 37_500), (100, 0.07, 7), (10, 0.1, 1)])
def test_top_p_does_not_drift(smx, length, top_p, count):
    assert_array_equal(
        smx.filter_logits(np.full(length, 0.3, np.float32), top_p=top_p) > -inf, np.arange(length) < count
    )


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_draws_invert_the_cumulative_sum(smx, dtype):
    x, options = logits((3, 3001), dtype), {"temperature": 1.3, "top_p": 0.97}
    ids, log_probs = smx.sample(x, **options, num_samples=50, return_log_prob=True, rng=7)
    uniforms = np.random.default_rng(7).random((3, 50))
    for row, drawn, logs, numbers in zip(x, ids, log_probs, uniforms, strict=True):
        exact = reference.log_softmax(np.where(kept_by_sorting(row, **options), row, -inf), 0, 1.3)
        assert_array_equal(drawn, np.searchsorted(np.cumsum(np.exp(exact)), numbers, "right"))
        assert_allclose(logs, exact[drawn].astype(float), rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_goodness_of_fit_with_the_far_tail(dtype):
    x = np.r_[logits(20, spread=1), np.full(100_000, -17)].astype(dtype)  # each of the tail is 1e-9 likely
    p, draws = reference.softmax(x).astype(float), 2_000_000
    bins = np.r_[np.arange(20), 20 + np.arange(100_000) // 25_000]
    counts = np.bincount(bins[softmaxx.sample(x, num_samples=draws, rng=1)])
    assert counts[20:].min() > 30
    assert scipy.stats.chisquare(counts, np.bincount(bins, p) * draws).pvalue > 0.001


def test_known_answers(smx):
    lone = np.full(100_000, -inf, np.float16)
    lone[777] = -3
    assert (smx.sample(lone, num_samples=1000, rng=0) == 777).all()
    assert abs(smx.sample(np.float32([1e9, 1e9]), num_samples=10_000, rng=0).mean() - 0.5) < 0.02
    assert smx.sample([1.0, 5, 5, 2], temperature=0, rng=0) == 1
    assert smx.sample([0, inf, 1e300], return_log_prob=True, rng=0) == (1, 0)
    assert smx.sample([nan, 0.0], where=[False, True], rng=0) == 1
    assert smx.sample(np.zeros((0, 3)), rng=0).shape == (0,)
    assert_allclose(smx.sample(np.float32([0, -20]), return_log_prob=True, rng=0)[1], -2.0611536e-9, rtol=3e-7)
    assert_array_equal(smx.softmax(smx.filter_logits(np.float16([7, 8]), temperature=1e-4)), [0, 1])


@pytest.mark.parametrize("number", [0.0, 1 - 2.0**-53])
def test_the_ends_of_the_uniforms_land_on_possible_entries(monkeypatch, number):
    monkeypatch.setattr(
        "softmaxx.backends.base.Backend.uniforms", lambda backend, shape, rng, like: np.full(shape, number)
    )
    x = np.full((50, 300), -inf, np.float32)
    x[:, 70:200] = logits((50, 130), spread=1)
    assert (softmaxx.sample(x) == (199 if number else 70)).all()


def test_a_seed_gives_the_same_draws_at_any_thread_count_and_in_any_layout(restore_threads):
    x, draws = logits((5, 7, 3000)), []
    for count, array in (1, x), (3, x), (3, np.asfortranarray(x)), (2, torch.from_numpy(x)):
        softmaxx.set_num_threads(count)
        draws.append(np.asarray(softmaxx.sample(array, top_p=0.9, rng=3)))
    assert all(np.array_equal(each, draws[0]) for each in draws)
    assert len(np.unique(draws[0])) > 20


def test_tensors_follow_pytorchs_seeds():
    x, draws = torch.zeros(100, 1000), []
    for _ in range(2):
        torch.manual_seed(5)
        draws += softmaxx.sample(x), softmaxx.sample(x, rng=torch.Generator().manual_seed(6))
    torch.manual_seed(5)
    draws.append(torch.compile(softmaxx.sample, fullgraph=True, backend="aot_eager")(x))
    assert [torch.equal(draws[0], each) for each in draws] == [True, False, True, False, True]
    assert torch.equal(draws[1], draws[3])


def test_the_log_probability_has_the_gradient_of_the_token_that_was_drawn():
    x = torch.tensor(logits((4, 30), np.float64), requires_grad=True)
    ids, log_probs = softmaxx.sample(x, top_k=10, return_log_prob=True, rng=0)
    expected = x.where(x >= x.topk(10).values[:, -1:], -inf).log_softmax(1)[range(4), ids]
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (log_probs, expected)))


def test_each_row_can_have_its_own_seed(smx):
    x = np.zeros((4, 2, 1000), np.float32)
    assert len(set(smx.sample(x[:, 0], rng=(7, 7, 7, 7)))) == 1
    assert len(set(smx.sample(x[:, 0], rng=np.full(4, 7)))) == 1
    seeds = 1, (2, 3), 4, 1
    rows = [softmaxx.sample(x[0], num_samples=3, rng=each) for each in seeds]
    assert_array_equal(smx.sample(x, num_samples=3, rng=seeds), rows)
    with pytest.raises(ValueError, match="rng has 3 entries"):
        smx.sample(x, rng=(1, 2, 3))
    with pytest.raises(TypeError, match="does not take one for each row"):
        softmaxx.activations.stochastic_binary(x, rng=(1, 2, 3, 4))


def test_half_types_are_not_rounded_again(smx):
    filtered = smx.filter_logits(np.array([20, 20.125], reference.BFLOAT16), temperature=0.3)
    assert_allclose(softmaxx.softmax(filtered)[0], 1 / (1 + np.exp(0.125 / 0.3)), 1e-5)


def test_the_gradient_keeps_what_min_p_kept():
    x = torch.tensor([4.0, 3.0]).log().requires_grad_()
    result = softmaxx.filter_logits(x, min_p=0.75)
    assert torch.equal(torch.autograd.grad(result, x, torch.ones(2))[0] == 1, result > -inf)


def test_the_ends_of_the_range():
    assert softmaxx.sample([-inf, inf], temperature=1e308, min_p=0.1) == 1
    assert_array_equal(softmaxx.filter_logits([1e308, -1.7e308], temperature=1e308, min_p=0.1), [1, -inf])
    _, log_probs = softmaxx.sample([1e308, -1e308], temperature=1e308, num_samples=99, return_log_prob=True, rng=0)
    assert_allclose(np.unique(log_probs), reference.log_softmax(np.array([-1.0, 1.0])).astype(float), rtol=1e-14)


def test_logits_processors():
    scores = torch.tensor(logits((3, 200), spread=1))
    assert torch.equal(softmaxx.LogitsFilter(top_p=0.5)(None, scores), softmaxx.filter_logits(scores, top_p=0.5))


@pytest.mark.parametrize("function", [softmaxx.sample, softmaxx.filter_logits])
@pytest.mark.parametrize("wrap", [np.float32, torch.tensor])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"logits": [[0, 1], [0, nan]], "temperature": 0}, ValueError, "row 1 of logits holds NaN"),
        ({"logits": [[0, 1], [-inf, -inf]], "top_p": 0.5}, ValueError, "row 1 of logits is all -inf or dropped"),
        ({"where": [False, False]}, ValueError, "row 0 of logits is all -inf or dropped"),
        ({"logits": [inf, inf]}, ValueError, r"logits holds \+inf more than once"),
        ({"logits": [[]]}, ValueError, "empty"),
        ({"logits": 1.0}, ValueError, "needs a last axis"),
        ({"temperature": -1}, ValueError, "temperature holds -1"),
        ({"top_k": -2}, ValueError, "top_k holds -2"),
        ({"min_keep": 0}, ValueError, "min_keep holds 0"),
        ({"top_k": 2.5}, ValueError, "top_k holds 2.5"),
        ({"top_k": [1, 2, 3]}, ValueError, "top_k has shape"),
        ({"top_p": [0.5, 1.5]}, ValueError, "top_p holds 1.5"),
        ({"min_p": nan}, ValueError, "min_p holds nan"),
        ({"top_p": "high"}, TypeError, "top_p has dtype"),
    ],
)
def test_bad_arguments(function, wrap, options, error, message):
    with pytest.raises(error, match=message):
        function(**options | {"logits": wrap(options.get("logits", [[0.0, 1], [2, 3]]))})


def test_bad_draws():
    with pytest.raises(ValueError, match="num_samples is 0"):
        softmaxx.sample([0], num_samples=0)
    with pytest.raises(TypeError, match="rng is"):
        softmaxx.sample([0], rng=torch.Generator())
