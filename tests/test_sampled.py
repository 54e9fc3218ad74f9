"""The losses against noise, the noise itself, and the sparse update."""

import itertools
import weakref

import numpy as np
import pytest
import scipy.stats
import torch
from backends import Portable, as_array
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import FLOATS, logits, softmax, widen
from torch.nn import functional

import softmaxx as smx
from softmaxx import nn

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # from PyTorch 2.11, whatever it is told
NAMES = ["sampled_softmax_loss", "nce_loss", "negative_sampling_loss"]
NOISE, TARGET = smx.NoiseDistribution([9, 5, 1, 1, 3, 2, 8]), np.array([0, 6, -100, 2, 0])
OWN = np.array([[0, 1, 1], [3, 4, 5], [0, 0, 0], [6, 6, 2], [1, 4, 0]])


def parameters(width=21):
    return [logits(shape, np.float64, 0.5, seed=i) for i, shape in enumerate([(5, width), (7, width), 7])]


def by_definition(name, hidden, matrix, bias, negatives):
    """Each row's loss, from all the scores."""
    ids = torch.tensor(np.column_stack([TARGET.clip(0), np.broadcast_to(negatives, OWN.shape)]))
    scores = functional.linear(hidden, matrix, bias).gather(1, ids)
    corrected = scores - torch.tensor(3 * NOISE.probs).log()[ids]
    losses = {
        "sampled_softmax_loss": -corrected.log_softmax(1)[:, 0],
        "nce_loss": -corrected[:, 0].sigmoid().log() - (-corrected[:, 1:]).sigmoid().log().sum(1),
        "negative_sampling_loss": -scores[:, 0].sigmoid().log()
        - ((-scores).sigmoid().log() * (ids != ids[:, :1])).sum(1),
    }
    return losses[name] * torch.tensor(TARGET >= 0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("negatives", [OWN, OWN[0]], ids=["own", "shared"])
@pytest.mark.parametrize(("reduction", "share"), [("mean", 1 / 4), ("sum", 1), ("none", 1)])
def test_losses_and_gradients(name, negatives, reduction, share):
    hidden, matrix, bias = parameters()
    tensors = [torch.tensor(each, requires_grad=True) for each in (hidden, matrix, bias)]
    losses = by_definition(name, *tensors, negatives) * share
    expected = [
        as_array(each)
        for each in (losses if reduction == "none" else losses.sum(), *torch.autograd.grad(losses.sum(), tensors))
    ]
    hidden[2] = np.nan  # ignored
    loss, found = getattr(smx, f"{name}_and_grad")(
        hidden, matrix, TARGET, NOISE, negatives, linear_bias=bias, reduction=reduction
    )
    results = [[loss, found.hidden, found.weight.to_dense(), found.bias.to_dense()]]
    for sparse, by_formula in itertools.product([False, True], repeat=2):
        options = {"linear_bias": tensors[2], "reduction": reduction, "sparse": sparse}
        loss = getattr(smx, name)(*tensors[:2], TARGET, NOISE, negatives, **options)
        gradients = torch.autograd.grad(loss.sum(), tensors, create_graph=by_formula)
        assert [each.is_sparse for each in gradients] == [False, sparse, sparse]
        results.append([as_array(each.to_dense()) for each in (loss, *gradients)])
    for result in results:
        for ours, theirs in zip(result, expected, strict=True):
            assert_allclose(ours, theirs, 1e-11, 1e-14)


@pytest.mark.parametrize("name", NAMES)
def test_a_seed_draws_the_same_negatives_everywhere(name):
    hidden, matrix, _ = parameters()
    expected = getattr(smx, name)(hidden, matrix, TARGET, NOISE, NOISE.sample((4, 5), 1).T)
    for each in hidden, torch.tensor(hidden), torch.tensor(hidden).as_subclass(Portable):
        assert_allclose(float(getattr(smx, name)(each, matrix, TARGET, NOISE, 4, rng=1)), expected)


@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype(">f4")], ids=str)
def test_a_matrix_of_any_type_and_strides(dtype):
    hidden, matrix, _ = parameters()
    hidden, matrix = hidden.astype(np.float32), np.asfortranarray(matrix.astype(dtype))
    expected, gradients = smx.nce_loss_and_grad(hidden, matrix.astype(np.float64, "C"), TARGET, NOISE, OWN)
    loss, found = smx.nce_loss_and_grad(hidden, matrix, TARGET, NOISE, OWN)
    assert_allclose(loss, expected, 1e-5)
    assert_allclose(found.hidden, gradients.hidden, 1e-4, 1e-6)
    expected = widen(matrix) - 0.5 * gradients.weight.to_dense()
    smx.sgd_step(matrix, found.weight, 0.5)
    assert_allclose(widen(matrix), expected, 2**-8 if dtype.itemsize == 2 else 1e-5, 1e-6)


@pytest.mark.parametrize("name", NAMES[:2])
def test_training_recovers_a_known_distribution(name):
    rng, truth = np.random.default_rng(0), softmax(logits((2, 7), spread=1))
    contexts, matrix = np.repeat(np.eye(2), 1000, 0), np.zeros((7, 2))
    for rate in np.geomspace(5, 0.05, 400):
        target = np.concatenate([rng.choice(7, 1000, p=each) for each in truth])
        smx.sgd_step(
            matrix, getattr(smx, f"{name}_and_grad")(contexts, matrix, target, NOISE, 3, rng=rng)[1].weight, rate
        )
    assert_allclose(np.exp(matrix.T) if name == "nce_loss" else softmax(matrix.T), truth, atol=0.005)


@given(st.lists(st.sampled_from([0, 0, 1, 1, 2, 7, 1e-9, 1e6]), min_size=1, max_size=40).filter(any))
def test_the_alias_table_holds_each_probability(counts):
    noise = smx.NoiseDistribution(counts, 1)
    own, aliases, size = noise._chances, noise._aliases, len(counts)
    assert_allclose(noise.probs, np.divide(counts, sum(counts)), 1e-13)
    assert_allclose((own + np.bincount(aliases.astype(int), 1 - own, size)) / size, noise.probs, 1e-12)


def test_draws(restore_threads):
    counts = np.arange(50.0)
    noise = smx.NoiseDistribution(counts)
    drawn = noise.sample(500_001, 0)
    assert (
        scipy.stats.chisquare(np.bincount(drawn)[1:], len(drawn) * (counts**0.75 / (counts**0.75).sum())[1:]).pvalue
        > 0.01
    )
    smx.set_num_threads(3)
    assert_array_equal(noise.sample(500_001, 0), drawn)
    assert_array_equal(smx.NoiseDistribution([0, 5, 1], 0).probs, [0, 0.5, 0.5])
    assert smx.NoiseDistribution([3]).sample((2, 2)).tolist() == [[0, 0], [0, 0]]


def test_the_update_adds_up_repeated_rows(restore_threads):
    rows, values = np.random.default_rng(0).zipf(1.5, 9000) % 300, logits((9000, 37))
    expected = np.zeros((300, 37), np.float32)
    np.add.at(expected, rows, values * np.float32(-0.5))
    for count in 1, 3:
        smx.set_num_threads(count)
        smx.sgd_step(matrix := np.zeros((300, 37), np.float32), (rows, values), 0.5)
        assert_array_equal(matrix, expected)
    half = np.ones(2, np.float16)
    smx.sgd_step(half, ([1] * 1000, [1e-4] * 1000), 1)
    assert_array_equal(half, np.float16([1, 0.9]))


def test_master_weights_keep_their_precision():
    hidden, matrix, _ = (each.astype(np.float32) for each in parameters())
    gradient = smx.nce_loss_and_grad(hidden, matrix, TARGET, NOISE, OWN)[1].weight
    smx.sgd_step(master := np.ones(matrix.shape), gradient, 1e-9)
    assert_allclose(1 - master, 1e-9 * gradient.to_dense(), 1e-4, 1e-15)
    assert not gradient.rows.flags.writeable


def test_autograd_lets_go_of_the_inputs():
    hidden, matrix, _ = (torch.tensor(each, requires_grad=True) for each in parameters())
    inner = hidden * 1
    loss, alive = smx.nce_loss(inner, matrix, TARGET, NOISE, 3), weakref.ref(inner)
    del inner
    first = torch.autograd.grad(loss, hidden, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, hidden), first)
    assert alive() is None


def test_inductor_with_draws_and_sparse_gradients(run_python):
    printed = run_python("""
        import softmaxx as smx, torch

        noise, matrix = smx.NoiseDistribution(range(1, 8)), torch.randn(7, 5, requires_grad=True)
        hidden, target = torch.randn(4, 5), torch.tensor([1, -100, 3, 1])

        def loss(negatives, sparse):
            return smx.nce_loss(hidden, matrix, target, noise, negatives(), rng=0, sparse=sparse)

        for negatives, sparse in (lambda: 3, False), (lambda: noise.sample(3, 0), True):
            found = [torch.autograd.grad(each(negatives, sparse), matrix)[0] for each in (loss, torch.compile(loss))]
            print(torch.allclose(*(each.to_dense() for each in found), atol=1e-6))
    """)
    assert printed.split() == ["True"] * 2


def test_sparse_rows():
    hidden, matrix, _ = parameters()
    gradient = smx.nce_loss_and_grad(hidden, matrix, TARGET, NOISE, np.ones((5, 2), int))[1].weight
    dense = gradient.to_dense()
    hidden[:] = 0
    rows, values = gradient
    assert rows.tolist() == [0, 1, 2, 6]
    assert_array_equal(values, dense[rows])
    values.clip(-0.01, 0.01, out=values)
    smx.sgd_step(updated := np.zeros_like(matrix), gradient, -1)
    assert_array_equal(updated, dense.clip(-0.01, 0.01))


@pytest.mark.parametrize("kind", [nn.SampledSoftmaxLoss, nn.NCELoss, nn.NegativeSamplingLoss])
def test_modules_and_the_update_on_tensors(kind):
    module = kind(21, NOISE, 3, bias=True, sparse=True, dtype=torch.float64)
    module(torch.tensor(parameters()[0]), torch.tensor(TARGET)).backward()
    for parameter in module.parameters():
        expected, version = parameter.detach() - 0.1 * parameter.grad.to_dense(), parameter._version
        smx.sgd_step(parameter, parameter.grad, 0.1)
        torch.testing.assert_close(parameter.detach(), expected)
        assert parameter.grad.is_sparse and parameter._version > version


def test_one_class_and_no_rows():
    noise, one = smx.NoiseDistribution([4]), np.zeros((1, 2))
    assert_allclose(smx.sampled_softmax_loss(one, one, [0], noise, 3), np.log(4))
    assert_allclose(smx.negative_sampling_loss(one[0], one, 0, noise, 3), np.log(2))
    loss, gradients = smx.nce_loss_and_grad(one[:0], one, [], noise, 3)
    assert loss == gradients.weight.rows.size == 0


def loss_with(**changes):
    hidden, matrix, _ = parameters()
    return smx.nce_loss(
        **{"hidden": hidden, "linear_weight": matrix, "target": TARGET, "noise": NOISE, "negatives": 2} | changes
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: smx.NoiseDistribution([1, -1]), "counts is -1.0 at index 1"),
        (lambda: smx.NoiseDistribution([0, 0]), "counts is all 0"),
        (lambda: smx.NoiseDistribution([]), "counts has shape"),
        (lambda: smx.NoiseDistribution([1], np.nan), "power is nan"),
        (lambda: loss_with(target=[0, 1, 2, 7, 0]), r"target is 7 at index \(3,\)"),
        (lambda: loss_with(target=[0]), "target has shape"),
        (lambda: loss_with(negatives=[1, -1]), "negatives is -1"),
        (lambda: loss_with(negatives=OWN.T), "negatives has shape"),
        (lambda: loss_with(negatives=0), "negatives gives 0"),
        (lambda: loss_with(negatives=2.5), "negatives is 2.5"),
        (lambda: loss_with(noise=[1] * 7), "pass a NoiseDistribution"),
        (lambda: loss_with(noise=smx.NoiseDistribution([1])), "noise has 1 classes"),
        (lambda: loss_with(noise=smx.NoiseDistribution([0] + [1] * 6)), "class 0 has a count of 0"),
        (lambda: smx.sgd_step(np.ones(2), ([2], [1.0]), 1), "rows is 2"),
        (lambda: smx.sgd_step(np.ones((2, 3)), ([1], [1.0]), 1), "values has shape"),
        (lambda: smx.sgd_step(np.broadcast_to(1.0, 2), ([1], [1.0]), 1), "read-only"),
        (lambda: smx.sgd_step([1.0], ([0], [1.0]), 1), "matrix is a list"),
        (lambda: smx.sgd_step(np.ones(2), ([1], [1.0]), np.inf), "learning_rate is inf"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
