"""Penalties, bitmasks, draws without replacement and speculative sampling."""

import itertools

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from reference import logits

import softmaxx


def packed(allowed):
    padded = np.pad(allowed, [(0, 0)] * (allowed.ndim - 1) + [(0, -allowed.shape[-1] % 32)])
    return np.packbits(padded, -1, bitorder="little").view("<i4")


def by_transformers(x, history, allowed, bias, repetition, frequency, presence, top_k, top_p, min_p):
    """One row. transformers has no processor for the frequency and presence penalties."""
    transformers = pytest.importorskip("transformers")
    seen = torch.tensor(history[history >= 0])
    scores = transformers.RepetitionPenaltyLogitsProcessor(repetition)(seen[None], torch.tensor(x + bias)[None])
    counts = torch.bincount(seen, minlength=len(x))
    scores = torch.where(torch.tensor(allowed), scores - counts * frequency - (counts > 0) * presence, -inf)
    for warper in (
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = scores if getattr(warper, "top_p", 0) == 1 else warper(None, scores)
    return scores[0].numpy()


@given(
    st.sampled_from([1, 31, 64, 700, 5003]),
    st.sampled_from([0, 5, 2000]),
    st.sampled_from([(1.3, 0.25, 0.5), (0.6, 0.0, 0.0), (1.0, -0.5, 0.0), (1.0, 0.0, 9.0)]),
    st.sampled_from([(5, 1.0, 0.0), (40, 0.9, 0.02), (9999, 0.8, 0.0), (9999, 1.0, 0.05)]),
    st.integers(0, 99),
)
def test_against_transformers(classes, length, penalties, filters, seed):
    rng, x, bias = np.random.default_rng(seed), logits((3, classes), seed=seed), logits(classes, spread=1, seed=100)
    history = np.argsort(-x)[np.arange(3)[:, None], rng.zipf(1.3, (3, length)) % classes]  # the likely ones recur
    history[rng.random(history.shape) < 0.1], allowed = -1, rng.random(x.shape) < 0.7
    allowed[:, 0], before = True, x.copy()
    names = "repetition_penalty", "frequency_penalty", "presence_penalty", "top_k", "top_p", "min_p"
    options = dict(zip(names, penalties + filters, strict=True), bias=bias, history=history, bitmask=packed(allowed))
    found = softmaxx.filter_logits(x, **options)
    expected = [by_transformers(*rows, bias, *penalties, *filters) for rows in zip(x, history, allowed, strict=True)]
    assert_allclose(found, expected, 1e-6, 1e-5)
    assert_array_equal(
        *(softmaxx.sample(*each[:1], num_samples=9, rng=0, **each[1]) for each in ((x, options), (found, {})))
    )
    assert_array_equal(x, before)


def test_everything_for_each_row_on_each_backend(smx):
    x = np.float32([[2, -2, 1, 0], [2, -2, 1, nan]])
    options = dict(
        history=np.array([[0, 0, 1], [-1, 2, -1]]), bias=np.float32([0, 0, 1, 0]), bitmask=np.int32([[-1], [7]])
    )
    options |= dict(repetition_penalty=np.array([2, 4]), frequency_penalty=np.array([1, 0]), presence_penalty=0.5)
    assert_array_equal(smx.filter_logits(x, **options), [[-1.5, -5.5, 2, 0], [2, -2, 0, -inf]])
    assert_array_equal(smx.sample(x, top_k=1, rng=0, **options), [2, 0])


def test_histories_as_users_have_them():
    x, expected = np.ones((2, 3)), [[1, 0, 1]] * 2
    histories = [1], np.uint8([[1, 1]]), np.ma.array([1, 2], mask=[0, 1]), torch.tensor([[1, 1], [-1, -9]]).T
    for history in histories:
        assert_array_equal(softmaxx.filter_logits(x, history=history, presence_penalty=1), expected)
    assert_array_equal(softmaxx.filter_logits(x, history=[], presence_penalty=1), x)
    assert_array_equal(softmaxx.filter_logits(x, bitmask=[2**32 - 3]), [[1, -inf, 1]] * 2)


def test_a_compiled_server_step():
    def step(x, history, bitmask):
        return softmaxx.sample(x, top_k=1, history=history, bitmask=bitmask, repetition_penalty=9.0)

    compiled, x = (
        torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True),
        torch.tensor([[3.0, 2, 1]] * 2),
    )
    assert compiled(x, torch.tensor([[0, 0], [1, -1]]), torch.tensor([[7], [6]], dtype=torch.int32)).tolist() == [1, 2]
    with pytest.raises(ValueError, match="history holds 3"):
        compiled(x, torch.tensor([[0, 3], [1, -1]]), torch.tensor([[7], [6]], dtype=torch.int32))


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"history": [[0], [40]], "presence_penalty": 1}, ValueError, r"history holds 40 at index \(1, 0\)"),
        ({"history": np.uint64([2**64 - 1]), "presence_penalty": 1}, ValueError, "history holds"),
        ({"history": [0.5], "presence_penalty": 1}, TypeError, "row of integers"),
        ({"history": [[0]] * 3, "presence_penalty": 1}, ValueError, r"history has leading axes \(3,\)"),
        ({"presence_penalty": 1}, ValueError, "history is None"),
        ({"history": [0], "repetition_penalty": 0}, ValueError, "above 0"),
        ({"history": [0], "frequency_penalty": [1, inf]}, ValueError, "frequency_penalty holds inf"),
        ({"history": [0], "presence_penalty": nan}, ValueError, "finite"),
        ({"bitmask": np.int32([1])}, ValueError, "40 logits need 2"),
        ({"bitmask": np.uint8([1, 1])}, TypeError, "pass int32"),
        ({"bitmask": np.int32([[1, 0], [0, 256]])}, ValueError, "row 1 of logits is all -inf or dropped"),
        ({"bias": np.full(40, nan)}, ValueError, "holds NaN"),
        ({"top_k": 2, "num_samples": 3, "replace": False}, ValueError, "fewer than num_samples"),
        ({"num_samples": 41, "replace": False}, ValueError, "a row has 40 entries"),
    ],
)
def test_bad_arguments(convert, options, error, message):
    with pytest.raises(error, match=message):
        softmaxx.sample(convert(logits((2, 40))), **options)


@pytest.mark.parametrize("shape", [(70, 7), (5, 300), (2, 40_000)])
@pytest.mark.parametrize("order", "CF")
def test_min_p_alone_keeps_what_the_general_kernel_does(shape, order):
    x = np.asarray(logits(shape).round(1), order=order)
    min_p, x[0, 1] = np.exp(-np.linspace(0, 2, len(x)).round(1)), inf
    assert_array_equal(
        softmaxx.filter_logits(x, min_p=min_p), softmaxx.filter_logits(x, min_p=min_p, min_keep=[1] * len(x))
    )
    for bad, cause in (nan, "NaN"), (inf, "more than once"):
        x[0, 2] = bad
        with pytest.raises(ValueError, match=cause):
            softmaxx.filter_logits(x, min_p=0.1)


def test_draws_without_replacement_fit_plackett_luce():
    x, count = np.tile(np.float32([1, 0, -9, 2, -1]), (50_000, 1)), 50_000
    ids, logs = softmaxx.sample(x, temperature=2, top_k=4, num_samples=3, replace=False, return_log_prob=True, rng=0)
    p = softmaxx.softmax(softmaxx.filter_logits(x[0].astype(float), temperature=2, top_k=4))
    orders = list(itertools.permutations([0, 1, 3, 4], 3))
    expected = [count * p[a] * p[b] / (1 - p[a]) * p[c] / (1 - p[a] - p[b]) for a, b, c in orders]
    assert scipy.stats.chisquare([(ids == order).all(1).sum() for order in orders], expected).pvalue > 0.001
    assert_allclose(np.exp(logs), p[ids], 1e-6)


@pytest.mark.parametrize("low", [-1e9, np.finfo("f4").min])
def test_draws_far_below_the_top_are_still_random(low):
    ids = softmaxx.sample(np.tile(np.float32([0, low, low, low]), (3000, 1)), num_samples=2, replace=False, rng=0)
    assert scipy.stats.chisquare(np.bincount(ids[:, 1])[1:]).pvalue > 0.001
    assert softmaxx.sample(np.float32([1, 2, 3]), temperature=1e-40, num_samples=3, replace=False).tolist() == [2, 1, 0]


def test_verify_draft_compiles_and_takes_a_scalar_tensor():
    target = torch.tensor(logits((2, 4, 20)))
    arguments = target[:, :3], target[:, :3].argmax(-1), target
    compiled = torch.compile(softmaxx.verify_draft, backend="aot_eager", fullgraph=True, dynamic=True)
    assert compiled(*arguments)[0].tolist() == [3, 3]
    assert softmaxx.verify_draft(*arguments, top_p=torch.tensor(0.9))[0].tolist() == [3, 3]


def test_without_replacement_on_each_backend(smx):
    x = logits((3, 50), np.float64)
    x[0] = -1000 * np.arange(50)  # far beyond what exp can tell apart
    expected = softmaxx.sample(x, num_samples=20, replace=False, rng=1)
    assert_array_equal(expected[0], np.arange(20))
    assert_array_equal(smx.sample(x, num_samples=20, replace=False, rng=1), expected)


@pytest.mark.parametrize("options", [{"temperature": 0.8}, {"top_k": 3, "temperature": 2}], ids=["plain", "filtered"])
def test_verified_tokens_follow_the_target(options):
    """Each model is a Markov chain. The target finishes any sequence that stops short of three tokens."""
    draft, target, count, rng = (
        logits((4, 4), spread=1),
        logits((4, 4), spread=1, seed=1),
        60_000,
        np.random.default_rng(0),
    )
    tokens = np.zeros((count, 4), int)
    for i in 1, 2:
        tokens[:, i] = softmaxx.sample(draft[tokens[:, i - 1]], rng=rng, **options)
    accepted, following = softmaxx.verify_draft(
        draft[tokens[:, :2]], tokens[:, 1:3], target[tokens[:, :3]], rng=rng, **options
    )
    assert set(accepted) == {0, 1, 2}
    tokens[np.arange(count), accepted + 1] = following
    for i in 2, 3:
        tokens[:, i] = np.where(
            accepted + 1 < i, softmaxx.sample(target[tokens[:, i - 1]], rng=rng, **options), tokens[:, i]
        )
    p = softmaxx.softmax(softmaxx.filter_logits(target.astype(float), **options))
    expected = (p[0, :, None, None] * p[:, :, None] * p).ravel() * count
    observed = np.bincount(tokens[:, 1:] @ [16, 4, 1], minlength=64)
    assert not observed[expected == 0].any()
    assert scipy.stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 0.001


@pytest.mark.parametrize("name", ["tensors", "formula", "jax", "jit"])
@pytest.mark.parametrize("options", [{}, {"top_p": np.linspace(0.5, 1, 8)}], ids=["plain", "filtered"])
def test_verify_draft_on_each_backend(name, options):
    from backends import BACKENDS

    draft, target = logits((8, 3, 20), np.float64, 1), logits((8, 4, 20), np.float64, 1, seed=1)
    found = BACKENDS[name].verify_draft(draft, draft.argmax(-1), target, rng=0, **options)
    assert_array_equal(found, softmaxx.verify_draft(draft, draft.argmax(-1), target, rng=0, **options))


def test_verify_draft_at_its_edges():
    target = logits((4, 20))
    tokens = target.argmax(-1)
    assert softmaxx.verify_draft(target[:3], tokens[:3], target, rng=0)[0] == 3
    assert softmaxx.verify_draft(target[:0], tokens[:0], target[:1], temperature=0) == (0, tokens[0])
    draft = np.vstack([target[0], -target[1], target[2]])
    assert softmaxx.verify_draft(draft, draft.argmax(-1), target, temperature=0) == (1, tokens[1])
    for arguments, message in [
        ((draft, tokens[:3], target[:3]), "one more row"),
        ((draft, tokens, target), r"they need \(..., K, V\)"),
        ((draft, [0, 20, 0], target), "draft_tokens is 20"),
        ((np.where(np.arange(20), draft, -inf), [1, 0, 1], target), r"index \(1,\) has no chance"),
        ((draft, tokens[:3], target * nan), "target_logits holds NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            softmaxx.verify_draft(*arguments)
