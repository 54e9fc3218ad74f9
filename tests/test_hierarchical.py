"""HierarchicalSoftmax, against a plain walk of its tree."""

import heapq
import io
import itertools
import os

import numpy as np
import pytest
import scipy.stats
import torch
from backends import Portable, as_array
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import FLOATS, logits, softmax

import softmaxx as smx
from softmaxx import nn

COUNTS = [40, 3, 0, 9, 9, 1, 22, 0, 5]
some_counts = st.lists(st.sampled_from([0, 1, 1, 2, 3, 50, 1e6]), min_size=1, max_size=30).filter(any)


def trained(counts=COUNTS, dtype=np.float64):
    layer = smx.HierarchicalSoftmax(counts, 19, dtype)
    layer.weight[:] = logits(layer.weight.shape, spread=0.3, seed=1)
    return layer, logits((4, 19), np.float64, 1)


def walked(layer, hidden):
    probs = np.ones((len(hidden), layer.num_classes))

    def descend(node, p):
        if node >= 0:
            probs[:, node] = p
            return
        for sign, child in zip((1, -1), layer._tree.children[~node], strict=True):
            descend(child, p / (1 + np.exp(sign * hidden @ layer.weight[~node])))

    descend(~0 if layer.num_classes > 1 else 0, 1.0)
    return probs


@given(some_counts)
def test_the_code_is_as_short_as_huffmans(counts):
    depths = -smx.HierarchicalSoftmax(counts, 1).log_probs([0.0]) / np.log(2)
    heap, shortest = sorted(counts), 0
    while len(heap) > 1:
        heapq.heappush(heap, merged := heapq.heappop(heap) + heapq.heappop(heap))
        shortest += merged
    assert_allclose(depths @ counts, shortest)


@given(some_counts, st.integers(1, 30))
def test_every_method_agrees_with_the_walk(counts, k):
    (layer, hidden), k = trained(counts), min(k, len(counts))
    logs, target = np.log(walked(layer, hidden)), np.arange(4) * 7 % len(counts)
    for each in hidden, torch.tensor(hidden), torch.tensor(hidden).as_subclass(Portable):
        assert_allclose(np.asarray(layer.log_probs(each)), logs, 1e-12)
        assert_allclose(np.asarray(layer.log_prob(each, target)), logs[range(4), target], 1e-12)
        ids, best = map(np.asarray, layer.top_k(each, k))
        assert_array_equal(ids, np.argsort(-logs, stable=True)[:, :k])
        assert_allclose(best, np.take_along_axis(logs, ids, 1), 1e-12)
    assert_allclose(np.exp(logs).sum(1), 1)


def test_ties_and_many_zero_counts():
    layer = smx.HierarchicalSoftmax([0] * 4096 + [1], 2)
    ids, logs = layer.top_k([1.0, 1.0], 4)
    assert ids.tolist() == [4096, 0, 1, 2]
    assert_allclose(logs, -np.log(2) * np.array([1, 13, 13, 13]))


def test_gradients_against_finite_differences():
    (layer, hidden), target = trained(), [2, 0, -100, 6]
    _, found = layer.loss_and_grad(hidden, target)
    for array, gradient in (hidden, found.hidden), (layer.weight, found.weight.to_dense()):
        step = 1e-6 * logits(array.shape, np.float64, seed=5)
        array += step
        above = layer.loss(hidden, target)
        array -= 2 * step
        assert_allclose((above - layer.loss(hidden, target)) / 2, (gradient * step).sum(), 1e-6)
        array += step
    assert layer.loss_and_grad(hidden[0], 0)[1].weight.rows.tolist() == [0]


def test_sampling():
    layer, hidden = trained()
    drawn = layer.sample(hidden, 50_000, rng=0)
    for row, probs in zip(drawn, walked(layer, hidden), strict=True):
        assert scipy.stats.chisquare(np.bincount(row, minlength=9), 50_000 * probs).pvalue > 0.001
    assert layer.sample(hidden).shape == (4,)
    assert smx.HierarchicalSoftmax([5], 2).sample([1.0, 2.0]) == 0


def test_training_recovers_a_known_distribution():
    rng, truth, layer = np.random.default_rng(0), softmax(logits((2, 9), spread=1)), smx.HierarchicalSoftmax(COUNTS, 2)
    for rate in np.geomspace(10, 0.1, 300):
        target = np.concatenate([rng.choice(9, 1000, p=each) for each in truth])
        smx.sgd_step(layer.weight, layer.loss_and_grad(np.repeat(np.eye(2), 1000, 0), target)[1].weight, rate)
    assert_allclose(np.exp(layer.log_probs(np.eye(2))), truth, atol=0.005)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_saving_and_loading(tmp_path, dtype):
    layer, hidden = trained(dtype=dtype)
    layer.save(tmp_path / "layer")
    loaded = smx.HierarchicalSoftmax.load(tmp_path / "layer")
    assert loaded.weight.dtype == dtype
    assert_array_equal(loaded.log_probs(hidden), layer.log_probs(hidden))


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    (path := tmp_path / "layer.npz").write_bytes(b"old")

    def fail(descriptor):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        trained()[0].save(path)
    assert [*tmp_path.iterdir()] == [path] and path.read_bytes() == b"old"


def test_bad_files(tmp_path):
    trained()[0].save(path := tmp_path / "layer.npz")
    whole, stored = path.read_bytes(), dict(np.load(io.BytesIO(path.read_bytes())))
    for content in b"", whole[:-40], whole[:700] + b"?" + whole[701:]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="does not load"):
            smx.HierarchicalSoftmax.load(path)
    for changes, message in [
        ({"version": 2}, "newer softmaxx"),
        ({"children": stored["children"][::-1]}, "tree is damaged"),
        ({"weight": stored["weight"][1:]}, "weight has 7 rows"),
        ({"weight": np.array([{}])}, "pickle"),
    ]:
        np.savez(path, **stored | changes)
        with pytest.raises(ValueError, match=message):
            smx.HierarchicalSoftmax.load(path)


def flipped(content, places):
    for place, bit in itertools.product(places, range(8)):
        yield content[:place] + bytes([content[place] ^ 1 << bit]) + content[place + 1 :]


@pytest.mark.parametrize("dim", [1, 1000])  # zipfile reads a small member whole, and so checks it unasked
def test_a_damaged_file_never_gives_other_weights(tmp_path, dim):
    layer = smx.HierarchicalSoftmax([3, 1, 2], dim)
    layer.weight[:] = logits(layer.weight.shape)
    layer.save(path := tmp_path / "layer.npz")
    whole = path.read_bytes()
    places = range(len(whole)) if dim == 1 else range(start := whole.rindex(b"NUMPY"), start + 128)
    with path.open("r+b", buffering=0) as file:
        for content in *flipped(whole, places), *(whole[:length] for length in places):
            file.seek(0)
            file.truncate(file.write(content))
            try:
                loaded = smx.HierarchicalSoftmax.load(path)
            except ValueError as error:
                assert "does not load" in str(error)
            else:  # the bit was in a field that nothing reads, such as a date
                assert dim == 1 and len(content) == len(whole)
                assert_array_equal(loaded.weight, layer.weight, strict=True)
                assert_array_equal(loaded._tree.children, layer._tree.children)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # PyTorch 2.11 says so even when told to skip them
def test_the_module_loads_with_its_tree(tmp_path):
    layer, hidden = trained()
    saved, loaded = (nn.HierarchicalSoftmax(each, 19, sparse=True, dtype=torch.float64) for each in (COUNTS, [1] * 9))
    saved.weight.data = torch.tensor(layer.weight)
    torch.save(saved.state_dict(), tmp_path / "state")
    loaded.load_state_dict(torch.load(tmp_path / "state"))
    loaded(torch.tensor(hidden), torch.arange(4)).backward()
    assert loaded.weight.grad.is_sparse
    assert_allclose(as_array(loaded.weight.grad.to_dense()), layer.loss_and_grad(hidden, range(4))[1].weight.to_dense())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, hidden: smx.HierarchicalSoftmax([1, np.inf], 3), "counts is inf"),
        (lambda layer, hidden: smx.HierarchicalSoftmax([1, 2], 0), "dim is 0"),
        (lambda layer, hidden: layer.loss(hidden, [0, 1, 2, 9]), "target is 9"),
        (lambda layer, hidden: layer.loss(hidden[:, 1:], [0] * 4), "hidden has shape"),
        (lambda layer, hidden: layer.top_k(hidden, 10), "k is 10"),
        (lambda layer, hidden: layer.top_k(hidden * [[1], [np.nan], [1], [1]], 9), "row 1 of hidden"),
        (lambda layer, hidden: layer.sample(hidden * np.nan), "row 0 of hidden"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(*trained())


def test_each_row_can_have_its_own_seed():
    layer, hidden = smx.HierarchicalSoftmax([1] * 500, 2), np.ones((3, 2))
    assert layer.sample(hidden, 4, [7, 8, 7]).tolist() == [layer.sample(hidden[0], 4, i).tolist() for i in (7, 8, 7)]
