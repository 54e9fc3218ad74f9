"""PyTorch may move or free a tensor's memory between our calls, and may resize our results."""

import pytest
import torch
from torch.testing import assert_close

import softmaxx as smx
from softmaxx import activations as act
from softmaxx import nn

CLASSES, TARGET = 3000, torch.tensor([5, -100, 2999, 0])
NOISE, TREE = smx.NoiseDistribution([1] * CLASSES), nn.HierarchicalSoftmax([1] * (CLASSES + 1), 8)

# Functions of hidden vectors, a matrix, a bias and ids.
LAYERS = {
    "tree": lambda h, w, b, ids: torch.func.functional_call(TREE, {"weight": w}, (h, TARGET)),
    "nce": lambda h, w, b, ids: smx.nce_loss(h, w, TARGET, NOISE, 3, linear_bias=b, rng=0),
    "shared negatives": lambda h, w, b, ids: smx.sampled_softmax_loss(h, w, TARGET.abs(), NOISE, ids, linear_bias=b),
    "sparse": lambda h, w, b, ids: smx.negative_sampling_loss(h, w, TARGET.abs(), NOISE, ids[:, None], sparse=True),
    "rbf": lambda h, w, b, ids: act.rbf(h, w, 0.1),
    "linear_cross_entropy": lambda h, w, b, ids: smx.linear_cross_entropy(h, w, ids, linear_bias=b, reduction="none"),
    "cross_entropy": lambda h, w, b, ids: smx.cross_entropy(h, ids, reduction="none"),
    "groups": lambda h, w, b, ids: smx.segment_logsumexp(h, ids),
}
every_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def inputs():
    generator = torch.Generator().manual_seed(0)
    floats = [torch.randn(shape, generator=generator).requires_grad_() for shape in [(4, 8), (CLASSES, 8), (CLASSES,)]]
    return [*floats, torch.tensor([3, 1, 4, 1])]


def gradients(result, tensors):
    return torch.autograd.grad(result.exp().sum(), tensors[:3], materialize_grads=True)


@every_layer
def test_inputs_may_move_before_the_backward_pass(layer):
    expected = gradients(layer(*(tensors := inputs())), tensors)
    result = layer(*(tensors := inputs()))
    old_memory = [tensor.data for tensor in tensors]
    for tensor, old in zip(tensors, old_memory, strict=True):
        tensor.data = old.clone()
        old.fill_(7)
    assert_close(gradients(result, tensors), expected)


@pytest.mark.parametrize("change", ["freed", "shrunk"])
def test_a_matrix_that_is_gone_by_the_backward_pass_raises(change):
    tensors = inputs()
    loss = LAYERS["nce"](*tensors)
    if change == "freed":
        tensors[1].untyped_storage().resize_(0)
    else:
        tensors[1].data = torch.zeros(2, 8)
    with pytest.raises(RuntimeError, match="since the forward pass"):
        loss.backward()


@every_layer
def test_results_gradients_and_inputs_can_be_resized(layer):
    result = layer(*(tensors := inputs()))
    for tensor in result, *tensors, *gradients(result, tensors):
        assert (tensor.coalesce().values() if tensor.is_sparse else tensor).untyped_storage().resizable()


def test_other_results_can_be_resized():
    hidden = inputs()[0].detach()
    for result in (
        *TREE.top_k(hidden, 2),
        TREE.sample(hidden),
        smx.sample(hidden),
        *act.rbf_grad(hidden, hidden[:, :4], hidden),
    ):
        assert result.untyped_storage().resizable()


def test_a_large_result_is_an_ordinary_tensor():
    result = smx.softmax(torch.zeros(3000, 3000))
    assert result._base is None
    assert_close(result.resize_(3001, 3000)[:3000].sum(1), torch.ones(3000))


def test_two_heads_train_under_fsdp(run_python, tmp_path):
    printed = run_python(
        f"""
        import copy, torch, softmaxx as smx
        from softmaxx import nn
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Shard, distribute_tensor

        torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
        mesh, noise = init_device_mesh("cpu", (1,)), smx.NoiseDistribution([1] * 50_000)
        hidden, target, negatives = torch.randn(4, 16, requires_grad=True), torch.arange(4), torch.arange(9, 14)

        class Heads(torch.nn.ModuleList):
            def forward(self, *inputs):
                return sum(head(*inputs) for head in self)

        plain = Heads([nn.NCELoss(16, noise, 5) for _ in range(2)])
        sharded = copy.deepcopy(plain)
        for module in *sharded, sharded:
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        found = []
        for model in plain, sharded:
            hidden.grad = None
            model(hidden, target, negatives).backward()
            found.append(hidden.grad)
        torch.testing.assert_close(*found)
        torch.testing.assert_close(sharded[0].linear.weight.grad.full_tensor(), plain[0].linear.weight.grad)

        logits, labels = (distribute_tensor(each, mesh, [Shard(0)]) for each in (hidden.detach(), target))
        for name, inputs in ("CrossEntropyLoss", (logits, labels)), ("Tanh", (logits,)):
            ours, theirs = (getattr(library, name)()(*inputs).full_tensor() for library in (nn, torch.nn))
            torch.testing.assert_close(ours, theirs)
        for function in (
            lambda x, y: smx.softmax(x, check_finite=True),
            lambda x, y: smx.cross_entropy(x, y),
            lambda x, y: smx.sample(x, top_p=0.9, rng=0),
        ):
            torch.testing.assert_close(function(logits, labels).full_tensor(), function(hidden.detach(), target))
        assert smx.is_distribution(smx.softmax(logits))
        torch.distributed.destroy_process_group()
        print("trained")
    """,
        GLOO_SOCKET_IFNAME="lo",
    )
    assert printed == "trained"
