"""What earlier releases stored must open, whole. The files in stored/ are theirs: never remake one."""

import operator
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import softmaxx as smx
from softmaxx import nn

STORED = Path(__file__).with_name("stored")
COUNTS = [40, 3, 7, 9, 1]


def every_module(counts):
    """The modules of version 0.3.0, with the settings that they were stored with."""
    noise, weight = smx.NoiseDistribution(COUNTS, power=0.5), torch.rand(5)
    activations = [
        *(nn.Softmax(0), nn.LogSoftmax(-1), nn.Linear(5, 2), nn.ReLU(), nn.Hardtanh(-0.5, 0.25), nn.Sigmoid()),
        *(nn.LogSigmoid(), nn.Tanh(), nn.Softplus(2.0), nn.Abs(), nn.Step(0.5), nn.StochasticBinary()),
        *(nn.Maxout(2, 0), nn.RBF(5, 3, gamma=torch.rand(3))),
    ]
    losses = [
        nn.CrossEntropyLoss(weight, label_smoothing=0.1),
        nn.DistillationLoss(2.0, "sum"),
        nn.LinearCrossEntropyLoss(5, 5, bias=True, weight=weight, ignore_index=2),
        nn.SampledSoftmaxLoss(5, noise, 3),
        nn.NCELoss(5, noise, 3, bias=True),
        nn.NegativeSamplingLoss(5, noise, 3, sparse=True, reduction="none"),
        nn.HierarchicalSoftmax(counts, 5, reduction="sum"),
    ]
    return torch.nn.ModuleDict({type(module).__name__: module for module in activations + losses}).eval()


def outputs(model):
    x, target, negatives = torch.linspace(-2, 2, 20).reshape(4, 5), torch.tensor([0, 2, 4, 1]), torch.tensor([1, 3, 0])
    more = dict.fromkeys(["CrossEntropyLoss", "LinearCrossEntropyLoss", "HierarchicalSoftmax"], (target,))
    more |= dict.fromkeys(["SampledSoftmaxLoss", "NCELoss", "NegativeSamplingLoss"], (target, negatives))
    more |= {"DistillationLoss": (x.flip(1),)}
    return {name: module(x, *more.get(name, ())).detach().numpy() for name, module in model.items()}


def assert_gives_the_stored_outputs(model):
    found = outputs(model)
    with np.load(STORED / "outputs_0.3.0.npz") as stored:
        assert set(found) == set(stored)
        for name, expected in stored.items():
            assert_allclose(found[name], expected, rtol=1e-5, atol=1e-7, err_msg=name)


def test_a_state_dict_loads():
    model = every_module(counts=[1] * 5)  # another tree, which the stored one must replace
    model.load_state_dict(torch.load(STORED / "state_dict_0.3.0.pt"))
    assert_gives_the_stored_outputs(model)


def test_a_pickled_model_opens():
    model = torch.load(STORED / "model_0.3.0.pt", weights_only=False)
    assert [name for name, module in model.items() if not isinstance(module, getattr(nn, name))] == []
    assert_gives_the_stored_outputs(model)
    assert model["NCELoss"](torch.ones(2, 5), torch.tensor([0, 1])).isfinite()  # draws from the stored noise


@pytest.mark.parametrize("state", ["fresh", "used"])  # a layer that has been called may hold more
def test_pickled_layers_open(state):
    tree, noise = pickle.loads((STORED / "layers_0.3.0.pickle").read_bytes())[state]
    assert isinstance(tree, smx.HierarchicalSoftmax) and isinstance(noise, smx.NoiseDistribution)
    with np.load(STORED / "layer_outputs_0.3.0.npz") as stored:
        assert_allclose(tree.log_probs([1.0, -2.0]), stored["log_probs"], 1e-6)
        assert_allclose(tree.loss([[1.0, -2.0]], [3]), -stored["log_probs"][3], 1e-6)
        assert_array_equal(tree.top_k([1.0, -2.0], 5)[0], np.argsort(-stored["log_probs"]))
    assert_allclose(noise.probs, np.sqrt(COUNTS) / np.sqrt(COUNTS).sum())
    assert_array_equal(noise.sample(50, rng=0), smx.NoiseDistribution(COUNTS, power=0.5).sample(50, rng=0))


def test_pickled_functions_and_gradients_open():
    functions, gradients = pickle.loads((STORED / "functions_0.3.0.pickle").read_bytes())
    assert len(functions) > 50
    for name, function in functions.items():
        assert function is operator.attrgetter(name)(smx)
    for each in gradients, pickle.loads(pickle.dumps(gradients)):
        assert_allclose(each.weight.to_dense(), [[0.5, 1], [0, 0]])
        assert each.weight.rows.tolist() == [0]


def test_a_tree_file_of_version_1_opens():
    layer = smx.HierarchicalSoftmax.load(STORED / "hierarchical_v1.npz")
    assert_allclose(np.exp(layer.log_probs([1.0])), [9 / 16, 1 / 4, 3 / 16], 1e-6)
