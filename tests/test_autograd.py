"""Gradients, torch.func and torch.compile, for every differentiable function."""

import numpy as np
import pytest
import torch
from backends import Portable
from numpy import inf, nan
from reference import logits
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import softmaxx as smx
from softmaxx import activations as act
from softmaxx import nn

LABELS, IDS, KEEP = torch.tensor([1, -100, 3]), torch.tensor([2, 0, 2]), torch.tensor([True, True, False, True])
NOISE, TREE = smx.NoiseDistribution([1, 2, 3]), nn.HierarchicalSoftmax([1, 2, 3, 9], 4)

# Functions of two 3 x 4 tensors. In those "by" something, a gradient comes from the formula.
FUNCTIONS = {
    "softmax": lambda x, y: smx.softmax(x, bias=y[0], where=KEEP, temperature=0.7),
    "softmax with a temperature": lambda x, y: smx.softmax(x, temperature=y[:, 0].exp()),
    "log_softmax with a scalar temperature": lambda x, y: smx.log_softmax(x, bias=y, temperature=y[0, 0].exp()),
    "cross_entropy with a temperature": lambda x, y: smx.cross_entropy(
        x, LABELS, where=KEEP, temperature=y[:, :1].exp()
    ),
    "log_softmax": lambda x, y: smx.log_softmax(x + y, 0),
    "logsumexp": lambda x, y: smx.logsumexp(x, 1, bias=y, where=KEEP),
    "logsumexp of all": lambda x, y: smx.logsumexp(x * y, keepdims=True, return_sign=True)[0],
    "logsumexp with weights": lambda x, y: smx.logsumexp(x[0], -1, b=y, return_sign=True)[0],
    "softmax_and_logsumexp": lambda x, y: torch.mul(*smx.softmax_and_logsumexp(x + y, 0, temperature=2.0)),
    "cross_entropy": lambda x, y: smx.cross_entropy(x * y, LABELS, where=KEEP, label_smoothing=0.1),
    "cross_entropy of each row": lambda x, y: smx.cross_entropy(x * y, LABELS, reduction="none"),
    "cross_entropy with both weights": lambda x, y: smx.cross_entropy(
        x, LABELS, weight=y[0].exp(), sample_weight=y[:, 0].exp()
    ),
    "cross_entropy with sample weights": lambda x, y: smx.cross_entropy(
        x, LABELS, weight=[1, 2, 3, 4], sample_weight=y[:, 0].exp()
    ),
    "cross_entropy with class weights": lambda x, y: (
        smx.cross_entropy(x.T, LABELS, 0, where=KEEP[:, None], weight=y[0].exp(), label_smoothing=0.1)
        + smx.cross_entropy(x, y.exp(), weight=y[1], sample_weight=IDS, temperature=0.7, reduction="none")
    ),
    "kl with a temperature": lambda x, y: smx.kl_from_logits(x, y, temperature=y[:, 0].exp()),
    "cross_entropy of probabilities": lambda x, y: smx.cross_entropy(
        x,
        y.exp(),
        temperature=y[0, 0].exp(),
        weight=IDS.new_tensor([1, 2, 3, 4]),
        sample_weight=IDS,
        label_smoothing=0.1,
    ),
    "attention": lambda x, y: torch.mul(
        *smx.attention(x, y, y[:, :3].exp(), causal=True, bias=y[0, :3], sinks=x[0, 0], return_logsumexp=True)
    ),
    "gated units": lambda x, y: smx.activations.swiglu(x, y) + smx.activations.geglu(y, x) + smx.activations.mish(x),
    "entmax": lambda x, y: smx.sparsemax(x, where=KEEP, temperature=y[:, 0].exp()) + smx.entmax15(x + y, 0),
    "binary_cross_entropy": lambda x, y: smx.binary_cross_entropy(x * y, KEEP.expand(3, 4), pos_weight=[1, 2, 3, 4]),
    "binary by its weights": lambda x, y: smx.binary_cross_entropy(x, y.sigmoid(), sample_weight=y[:, :1].exp()),
    "penalties": lambda x, y: smx.softmax(smx.filter_logits(x, bias=y[0], history=IDS, repetition_penalty=1.5)),
    "entropy": lambda x, y: smx.entropy_from_logits(x + y, where=KEEP),
    "kl": lambda x, y: smx.kl_from_logits(x, y, temperature=2.0),
    "distillation": lambda x, y: smx.distillation_loss(x, y, temperature=2.0),
    "filter_logits": lambda x, y: smx.softmax(smx.filter_logits(x + y, top_k=3, top_p=0.9, temperature=0.7)),
    "token_stats": lambda x, y: sum(each * i for i, each in enumerate(smx.token_stats(x * y, LABELS)[:3], 1)),
    "token_stats of the best": lambda x, y: smx.token_stats(x, top_k=2, temperature=y[:, 0].exp()).top_log_probs,
    "all of token_stats": lambda x, y: torch.cat(
        [each.flatten() for each in smx.token_stats(x + y, LABELS, top_k=3, where=KEEP) if each.is_floating_point()]
    ),
    "segment_softmax": lambda x, y: smx.segment_softmax(x + y, IDS),
    "segment_log_softmax": lambda x, y: smx.segment_log_softmax(x + y, IDS),
    "segment_logsumexp": lambda x, y: smx.segment_logsumexp(x + y, IDS)[::2],
    "elementwise": lambda x, y: act.tanh(act.softplus(x, 0.5) * act.log_sigmoid(y)) + act.relu(x) * act.sigmoid(y),
    "elementwise by its settings": lambda x, y: act.hard_tanh(act.softplus(x, y[0].exp()), y[1] - 9, y[2]),
    "maxout of linear": lambda x, y: act.maxout(act.linear(x, y, y[:, 0]), 3),
    "rbf": lambda x, y: act.rbf(x, y, 0.2),
    "linear_cross_entropy": lambda x, y: smx.linear_cross_entropy(x, y, IDS, linear_bias=y[:, 0]),
    "linear_cross_entropy by temperature": lambda x, y: smx.linear_cross_entropy(x, y, IDS, temperature=y[0, 0].exp()),
    "nce": lambda x, y: smx.nce_loss(x, y, IDS, NOISE, IDS[:2], linear_bias=y[:, 0]),
    "sampled_softmax": lambda x, y: smx.sampled_softmax_loss(x, y, IDS, NOISE, 1 + 0 * IDS[:, None], reduction="none"),
    "hierarchical": lambda x, y: torch.func.functional_call(TREE, {"weight": y}, (x, LABELS)),
}
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=list(FUNCTIONS))


def inputs(*batch):
    return [torch.tensor(logits((*batch, 3, 4), np.float64, 1, seed=seed), requires_grad=True) for seed in (0, 1)]


def value_and_gradients(function, *tensors):
    result = function(*tensors)
    return result, *torch.autograd.grad(result.sin().sum(), tensors)


@every_function
def test_against_finite_differences(function):
    assert torch.autograd.gradcheck(function, inputs(), check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs(), fast_mode=True)


@every_function
def test_the_formula_agrees(function):
    portable = value_and_gradients(lambda x, y: function(x.as_subclass(Portable), y), *inputs())
    assert_close([each.as_subclass(torch.Tensor) for each in portable], value_and_gradients(function, *inputs()))


@every_function
def test_torch_func(function):
    def gradients(x, y):
        return torch.func.grad(lambda x, y: function(x, y).sin().sum(), (0, 1))(x, y)

    (x, y), (batch, _) = inputs(), inputs(2)
    assert_close(gradients(x, y), value_and_gradients(function, x, y)[1:])
    assert_close(torch.vmap(function, (1, None))(batch.movedim(0, 1), y)[1], function(batch[1], y))
    assert_close([each[1] for each in torch.vmap(gradients, (None, 0))(x, batch)], gradients(x, batch[1]))
    assert_close(torch.func.jacrev(function)(x, y), torch.func.jacfwd(function)(x, y))


@every_function
def test_compiles_as_one_graph(function):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_close(value_and_gradients(compiled, *inputs()), value_and_gradients(function, *inputs()))


def test_inductor_with_sizes_and_a_temperature_that_change(run_python):
    printed = run_python("""
        import softmaxx as smx, torch

        def loss(x, labels, temperature):
            return smx.cross_entropy(smx.log_softmax(x.T * 2), labels, temperature=temperature)

        compiled = torch.compile(loss, fullgraph=True, dynamic=True)
        for step in range(4):
            x, labels = torch.randn(7, 3 + step, requires_grad=True), torch.arange(3 + step)
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                results = [each(x, labels, 0.5 + step) for each in (compiled, loss)]
            torch.testing.assert_close(*([each, *torch.autograd.grad(each, x)] for each in results))
        print("agreed")
    """)
    assert printed == "agreed"


@pytest.mark.parametrize(
    ("op", "names", "others"),
    [
        ("softmax", "x temperature", [torch.tensor(0.7, dtype=torch.float64)]),
        ("logsumexp", "x", []),
        ("cross_entropy_of_labels_mean", "x target ignore_index", [LABELS, torch.tensor(-100.0)]),
        ("divergence_by_student_none", "x teacher", inputs()[1:]),
    ],
)
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # from opcheck itself
def test_opcheck(op, names, others):
    x = inputs()[0].detach().T.contiguous().T.requires_grad_()
    smx.softmax(x)  # the first tensor registers the operator
    torch.library.opcheck(
        torch.ops.softmaxx.apply, ([x, *others], str((op, tuple(names.split()), -1, None, False, None)))
    )


class Model(torch.nn.Module):
    def forward(self, x):
        return smx.softmax(x)


@pytest.mark.filterwarnings("ignore:.*the trace")
def test_traced_graphs_hold_only_pytorchs_operators():
    x, y = (each.detach() for each in inputs())
    for _ in range(2):
        smx.softmax(x)  # so that its layout is known
    assert_close(make_fx(Model())(x)(y), y.softmax(1))
    modules = [torch.export.export(Model(), (x,)).module()]
    if hasattr(torch.jit, "trace"):  # gone in PyTorch 2.16
        modules.append(torch.jit.trace(Model(), x))
    for module in modules:
        assert_close(module(y), y.softmax(1))
        assert "softmaxx::" not in str(module.graph)
        assert "ops.softmaxx" not in str(module.graph)


def test_gradients_of_special_rows(place):
    x = torch.tensor([[nan, 0, 0], [-inf, -inf, -inf], [inf, 0, 0], [0, 0, -inf]], requires_grad=True)
    upstream = torch.tensor([[1, 2, 3], [1, inf, nan], [1, 2, 3], [1, 1, nan]])
    for function in smx.softmax, smx.log_softmax:
        (gradient,) = torch.autograd.grad(function(place(x)), x, place(upstream))
        assert_close(gradient, torch.tensor([[nan] * 3] + [[0] * 3] * 3), equal_nan=True)
    (gradient,) = torch.autograd.grad(smx.logsumexp(place(x), 1), x, place(torch.ones(4)))
    assert_close(gradient, torch.tensor([[nan] * 3, [0, 0, 0], [1, 0, 0], [0.5, 0.5, 0]]), equal_nan=True)
    (gradient,) = torch.autograd.grad(smx.cross_entropy(place(x), [-100, 0, 0, 0], reduction="sum"), x)
    assert_close(gradient, torch.tensor([[0, 0, 0]] * 3 + [[-0.5, 0.5, 0]]))


def test_large_logits_and_long_half_rows(place):
    x = torch.full((1, 4), -1e9, requires_grad=True)
    assert_close(torch.autograd.grad(smx.logsumexp(place(x), 1).sum(), x)[0], torch.full((1, 4), 0.25))
    zeros = place(torch.zeros(1, 70_000, dtype=torch.float16))
    assert smx.logsumexp(zeros, 1).item() == -smx.log_softmax(zeros)[0, 0].item() == 11.15625


def test_a_changing_loss_scale_gives_the_same_bits_as_a_steady_one():
    x, labels = torch.tensor(logits((30, 200), np.float16), requires_grad=True), torch.arange(30)
    for scale in 1, 1, 1024, 1024, 1024, 0.3, 1024, 1:
        (gradient,) = torch.autograd.grad(smx.cross_entropy(x, labels) * scale, x)
        expected = smx.cross_entropy_and_grad(x.detach(), labels, grad_scale=torch.tensor(scale).item())[1]
        assert torch.equal(gradient, expected)


def test_only_one_gradient_is_made_ahead_of_time():
    x = inputs()[0]
    for _ in range(3):
        losses = [smx.cross_entropy(x, LABELS) for _ in range(4)]
        ahead = [loss.grad_fn.early is not None for loss in losses]
        (gradient,) = torch.autograd.grad(sum(losses), x)
        assert_close(gradient, 4 * smx.cross_entropy_and_grad(x.detach(), LABELS)[1])
    assert ahead == [True, False, False, False]


def test_backward_twice_and_after_a_change():
    x = inputs()[0]
    for _ in range(3):
        loss = smx.cross_entropy(x, LABELS)
        first = torch.autograd.grad(loss, x, retain_graph=True)[0].mul_(2)
        assert_close(torch.autograd.grad(loss, x)[0] * 2, first)
    scores = x * 1
    loss = smx.cross_entropy(scores, LABELS)
    scores.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["softmax", "cross_entropy", "cross_entropy with both weights"])
def test_checkpointing(name):
    def checkpointed(x, y):
        return checkpoint(FUNCTIONS[name], x, y, use_reentrant=False)

    assert_close(value_and_gradients(checkpointed, *inputs()), value_and_gradients(FUNCTIONS[name], *inputs()))


def test_a_small_model_trains_to_the_same_loss():
    features = torch.tensor(logits((256, 16), spread=1))
    labels = (features @ torch.tensor(logits((16, 10), seed=1))).argmax(1)

    def train(softmax, cross_entropy):
        torch.manual_seed(0)
        gate, head = torch.nn.Linear(16, 16), torch.nn.Linear(16, 10)
        optimiser = torch.optim.SGD([*gate.parameters(), *head.parameters()], lr=1)
        for _ in range(150):
            loss = cross_entropy(head(features * (1 + softmax(gate(features), 1))), labels, label_smoothing=0.05)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        return loss.item()

    ours = train(smx.softmax, smx.cross_entropy)
    assert ours == pytest.approx(train(torch.softmax, functional.cross_entropy), rel=1e-4)
    assert ours < 0.8


@pytest.mark.parametrize("learns_temperature", [False, True])
def test_special_rows_whichever_way_the_gradient_comes(place, learns_temperature):
    temperature = torch.tensor(1.0, requires_grad=learns_temperature)
    x = torch.tensor([[0, inf, 1], [inf, inf, 1], [-inf, inf, 1]], requires_grad=True)
    loss = smx.cross_entropy(place(x), [0, 0, 0], temperature=temperature, reduction="sum")
    assert_close(torch.autograd.grad(loss, x)[0], torch.tensor([[-1, 1, 0], [nan] * 3, [0] * 3]), equal_nan=True)

    x, aim = torch.zeros(2, 2, requires_grad=True), torch.tensor([[1, 0], [nan, nan]])
    for loss_of in smx.distillation_loss, smx.cross_entropy:
        loss = loss_of(place(x), place(aim), temperature=temperature, sample_weight=[1, 0])
        gradients = torch.autograd.grad(loss, [x, temperature][: 1 + learns_temperature])
        assert gradients[0][1].tolist() == [0, 0]
        assert all(each.isfinite().all() for each in gradients)


def test_empty_rows_have_empty_gradients(place):
    x = torch.zeros(3, 0, requires_grad=True)
    assert torch.autograd.grad(smx.logsumexp(place(x), 1).sum(), x)[0].shape == (3, 0)


def test_saved_tensor_hooks():
    function, expected = (
        FUNCTIONS["cross_entropy with both weights"],
        value_and_gradients(FUNCTIONS["cross_entropy with both weights"], *inputs()),
    )
    with torch.autograd.graph.save_on_cpu():
        assert_close(value_and_gradients(function, *inputs()), expected)
        for _ in range(3):
            loss = smx.cross_entropy(inputs()[0], LABELS)
            assert loss.grad_fn.early is None  # no gradient is held where the hooks cannot see it
            loss.backward()


def test_plain_arguments_compile():
    def function(x):
        weights = smx.softmax(x, temperature=np.sqrt(x.shape[-1]), where=[True, True, False, True])
        return smx.cross_entropy(weights, [0, 1, 3], weight=np.arange(4.0), temperature=[1.0, 2.0, 3.0])

    x = inputs()[0]
    assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x))
    assert_close(torch.func.functionalize(function)(x), function(x))


@pytest.mark.parametrize(
    ("x", "b", "by_x", "by_b"),
    [
        ([0, 0, nan, inf], [1, 3, 0, 0], [0.25, 0.75, 0, 0], [0.25, 0.25, 0, 0]),
        ([0, 0], [1e60, 1e60], [0.5, 0.5], [5e-61, 5e-61]),
        ([1, 2], [1, -1], [0, 0], [0, 0]),
    ],
)
def test_gradients_of_awkward_weights(x, b, by_x, by_b):
    inputs = [
        torch.tensor(each, dtype=dtype, requires_grad=True) for each, dtype in ((x, torch.float32), (b, torch.float64))
    ]
    for found, expected in zip(
        torch.autograd.grad(smx.logsumexp(inputs[0], b=inputs[1]), inputs), (by_x, by_b), strict=True
    ):
        np.testing.assert_allclose(found.numpy(), expected, 1e-6)


def test_a_sample_weight_of_0_on_a_faulty_row_gets_no_gradient():
    weights = torch.tensor([1.0, 0], requires_grad=True)
    smx.cross_entropy(torch.tensor([[1, 2], [nan, 0]]), [0, 0], sample_weight=weights).backward()
    assert_close(weights.grad, torch.zeros(2))
