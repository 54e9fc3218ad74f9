"""linear_cross_entropy, against PyTorch's loss of the whole logits."""

import tracemalloc

import numpy as np
import pytest
import torch
from backends import Portable
from reference import logits
from torch.nn import functional
from torch.testing import assert_close

import softmaxx as smx
from softmaxx import nn
from softmaxx.ops.output_layers import linear_cross_entropy as module

TARGET = torch.tensor([3, -100, 0, 10, 3, 7, 1, -100, 2, 2])
WEIGHT = torch.linspace(0.1, 2, 11, dtype=torch.float64)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(module, "TILE_ROWS", 4)
    monkeypatch.setattr(module, "TILE_ENTRIES", 20)


def parameters(dtype=torch.float64):
    shapes = (10, 5), (11, 5), 11
    return [
        torch.tensor(logits(shape, np.float64, 1, seed=i)).to(dtype).requires_grad_() for i, shape in enumerate(shapes)
    ]


def with_gradients(loss, inputs):
    return [each.as_subclass(torch.Tensor) for each in (loss, *torch.autograd.grad(loss.sin().sum(), inputs))]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "target", [TARGET, torch.tensor(logits((10, 11), np.float64)).softmax(1)], ids=["labels", "soft"]
)
def test_against_pytorch(reduction, target):
    hidden, matrix, bias = inputs = parameters()
    options, temperature = {"weight": WEIGHT, "label_smoothing": 0.1, "reduction": reduction}, WEIGHT[:10]

    def theirs():
        return functional.cross_entropy(functional.linear(*inputs) / temperature[:, None], target, **options)

    for kind in torch.Tensor, Portable:
        ours = smx.linear_cross_entropy(
            hidden.as_subclass(kind), matrix, target, linear_bias=bias, temperature=temperature, **options
        )
        assert_close(with_gradients(ours, inputs), with_gradients(theirs(), inputs))
    h, w, b = (each.detach().numpy() for each in inputs)
    loss, gradients = smx.linear_cross_entropy_and_grad(
        h, w, target.numpy(), linear_bias=b, temperature=temperature.numpy(), **options | {"weight": WEIGHT.numpy()}
    )
    assert_close(
        [torch.tensor(each) for each in (loss, *gradients)], [theirs(), *torch.autograd.grad(theirs().sum(), inputs)]
    )


def test_batch_shapes_and_ignored_rows():
    hidden, matrix, _ = (each.detach().numpy() for each in parameters())
    each = smx.cross_entropy(hidden @ matrix.T, TARGET.numpy(), reduction="none")
    hidden[1] = np.nan
    losses, gradients = smx.linear_cross_entropy_and_grad(
        hidden.reshape(2, 5, 5), matrix, TARGET.reshape(2, 5).tolist(), reduction="none"
    )
    assert_close(losses, each.reshape(2, 5))
    assert np.isfinite(gradients.weight).all() and not gradients.hidden[0, 1].any() and gradients.bias is None
    assert_close(smx.linear_cross_entropy(hidden[0], matrix, 3), each[0])
    assert smx.linear_cross_entropy(hidden[:0], matrix, []) == smx.linear_cross_entropy(hidden[1], matrix, -100) == 0
    assert smx.linear_cross_entropy(hidden[0], matrix[:1], 0) == 0


def test_a_second_backward_pass_and_a_compiled_one():
    hidden, matrix, _ = parameters()
    loss = smx.linear_cross_entropy(hidden, matrix, TARGET) * 3
    first, second = (torch.autograd.grad(loss, (hidden, matrix), retain_graph=True) for _ in range(2))
    compiled = torch.compile(smx.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    assert_close(first, second)
    assert_close(first, torch.autograd.grad(compiled(hidden, matrix, TARGET) * 3, (hidden, matrix)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_and_autocast(dtype):
    inputs = parameters(torch.float32)[:2]
    expected = with_gradients(functional.cross_entropy(functional.linear(*inputs), TARGET), inputs)
    with torch.autocast("cpu", dtype):
        loss = smx.linear_cross_entropy(*inputs, TARGET)
    for found, exact in zip(with_gradients(loss, inputs), expected, strict=True):
        assert_close(found, exact, atol=min(0.03, 0.03 * exact.abs().max().item()), rtol=0.03)


def test_the_logits_are_never_whole():
    hidden, matrix = logits((400, 4)), logits((5000, 4))
    smx.linear_cross_entropy_and_grad(hidden, matrix, np.arange(400))
    tracemalloc.start()
    smx.linear_cross_entropy_and_grad(hidden, matrix, np.arange(400))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * 5000 * 4 / 10


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyLoss"), reason="this PyTorch has none to compare with")
def test_the_module_stands_in_for_pytorchs():
    options = {"bias": True, "weight": WEIGHT, "dtype": torch.float64}
    ours, theirs = nn.LinearCrossEntropyLoss(5, 11, **options), torch.nn.LinearCrossEntropyLoss(5, 11, **options)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(parameters()[0], TARGET), theirs(parameters()[0], TARGET))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target": [0, 3]}, r"target is 3 at index \(1,\)"),
        ({"target": [0]}, "target has shape"),
        ({"target": [0.0, 1.0]}, "target has dtype float64"),
        ({"linear_weight": np.ones((4, 3))}, r"linear_weight has \(4, 3\)"),
        ({"linear_weight": np.ones((0, 4))}, "needs a row for each class"),
        ({"linear_bias": [1.0]}, "linear_bias has shape"),
        ({"weight": [1.0]}, "weight has shape"),
        ({"temperature": [1.0, 2, 3]}, "temperature has shape"),
        ({"reduction": "max"}, "reduction is 'max'"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        smx.linear_cross_entropy(
            **{"hidden": np.ones((2, 4)), "linear_weight": np.ones((3, 4)), "target": [0, 1]} | changes
        )
