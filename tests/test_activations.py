"""The activations, against their definitions in a wider float."""

import numpy as np
import pytest
import torch
from backends import Portable, as_array
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from reference import CURVES, FLOATS, HAS_A_FLAT_POINT, as_tensor, logits, sigmoid, ulp_error, widen

import softmaxx as smx
from softmaxx import activations, nn

every_curve = pytest.mark.parametrize(("name", "settings", "definition", "derivative"), CURVES)


def functions(name, settings):
    value, grad = getattr(activations, name), getattr(activations, f"{name}_grad")
    return lambda x: value(x, **settings), lambda x, *more: grad(x, *more, **({} if name == "step" else settings))


def everywhere(dtype):
    """For a half type, every number that it has."""
    if dtype.itemsize == 2:
        bits = np.arange(2**16, dtype=np.uint16)
        return bits[bits & 0x7FFF <= np.array(inf, dtype).view(np.uint16)].view(dtype)
    tails = np.geomspace(np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max / 2, 999)
    spreads = [logits(20_000, dtype, spread, seed=i) for i, spread in enumerate((0.3, 3, 50, 400))]
    return np.concatenate([*spreads, tails, -tails, [0, 0.5, -2, inf, -inf]]).astype(dtype)


@every_curve
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_accuracy(name, settings, definition, derivative, dtype):
    (value, grad), x = functions(name, settings), everywhere(dtype)
    x = x[::23] if (name, settings, dtype) == ("gelu", {}, np.float64) else x  # mpmath is slow
    exact = widen(x)
    slope = derivative(exact).astype(exact.dtype)
    scale = np.maximum(abs(slope), 0.25 * ((name in HAS_A_FLAT_POINT) & (exact > -3) & (exact < 0)))
    assert value(x).dtype == grad(x).dtype == dtype
    assert ulp_error(value(x), definition(exact).astype(exact.dtype)) <= (4 if dtype.itemsize > 2 else 1)
    assert ulp_error(grad(x), slope, scale) <= (8 if dtype.itemsize > 2 else 1)
    x[1] = nan
    assert np.isnan(widen(value(x)[1])) and np.isnan(widen(grad(x)[1]))


@every_curve
@pytest.mark.parametrize("kind", [torch.Tensor, Portable])
def test_tensors_and_autograd(name, settings, definition, derivative, kind):
    x = np.array([-inf, -800, -2, -0.3, 0, 0.5, 3, 800, inf])
    tensor, upstream = torch.tensor(x, requires_grad=True), logits(9, np.float64)
    result = functions(name, settings)[0](tensor.as_subclass(kind))
    (gradient,) = torch.autograd.grad(result, tensor, torch.tensor(upstream))
    tolerance = 1e-14 if kind is torch.Tensor else 1e-7  # PyTorch's hardsigmoid has a float32 slope
    assert_allclose(as_array(result), definition(x), tolerance)
    assert_allclose(as_array(gradient), derivative(x) * upstream, tolerance, 1e-300)


def test_known_answers():
    assert activations.sigmoid(np.float32(17.844)) <= 1
    assert_allclose(activations.sigmoid(np.float32(-18)), 1.5229979e-8, 3e-7)
    assert_allclose(activations.tanh_grad(np.float32(10)), 8.2446145e-9, 3e-7)
    assert_allclose(activations.gelu(np.float32(-6)), -5.9195259e-9, 3e-7)
    assert (activations.silu(-inf), activations.gelu(inf), activations.leaky_relu(-inf, 0)) == (0, inf, 0)
    assert activations.softplus(21.0) == 21.000000000758256
    assert np.signbit(activations.tanh(-0.0))
    assert_array_equal(activations.abs(np.int8([-128, 3])), [128.0, 3.0], strict=True)
    assert_array_equal(activations.relu_grad([-1.0, 1.0], inf), [0, inf])
    assert_array_equal(activations.step([[1.0, 1.0], [3.0, 3.0]], [1, 2]), [[1, 0], [1, 1]])
    assert activations.sigmoid(np.ma.array([0.0, 1.0], mask=[0, 1])).tolist() == [0.5, None]
    assert activations.tanh(np.empty((3, 0))).shape == (3, 0)


@given(st.lists(st.sampled_from([1, 2, 3, 17, 70]), max_size=3), st.randoms(use_true_random=False))
def test_strides_and_out_change_no_bit(shape, random):
    def laid_out(values):
        steps = tuple(slice(None, None, random.choice([1, -1, 2])) for _ in shape)
        block = np.full(
            [size * abs(at.step) for size, at in zip(shape, steps, strict=True)], 7, "f4", random.choice("CF")
        )
        block[(*steps, ...)] = values
        return block[(*steps, ...)]

    x, upstream = np.asarray(logits(shape)), np.asarray(logits(shape, seed=1))
    strided, out = laid_out(x), laid_out(0)
    assert activations.sigmoid_grad(strided, laid_out(upstream), out=out) is out
    assert_array_equal(out, activations.sigmoid_grad(x, upstream))
    assert_array_equal(activations.stochastic_binary(strided, 1, out=strided), activations.stochastic_binary(x, 1))


def test_a_large_result_and_any_thread_count(restore_threads):
    x = logits(9_000_001)
    smx.set_num_threads(1)
    alone = activations.stochastic_binary(x, 3)
    smx.set_num_threads(3)
    assert_array_equal(activations.stochastic_binary(x, 3), alone)
    assert_array_equal(activations.relu(x), np.maximum(x, 0))


@pytest.mark.parametrize(("unit", "name", "settings"), [("swiglu", "silu", ()), ("geglu", "gelu", ("tanh",))])
@pytest.mark.parametrize("shape", [(7, 66), (2100, 8200)], ids=["small", "streamed"])
def test_gated_units_of_the_halves_of_one_array(unit, name, settings, shape):
    gate, x = np.split(np.resize(logits(9973), shape), 2, -1)
    value, slope = (
        getattr(activations, name)(gate, *settings),
        getattr(activations, f"{name}_grad")(gate, 1.0, *settings),
    )
    assert_array_equal(getattr(activations, unit)(gate, x, *settings), value * x)
    of_gate, of_x = getattr(activations, f"{unit}_grad")(gate, x, x[0], *settings)
    assert_array_equal(of_gate, x[0] * (slope * x))
    assert_array_equal(of_x, x[0] * value)


def test_a_gated_unit_saves_only_its_inputs():
    gate, x = (torch.ones(3, requires_grad=True) for _ in range(2))
    assert [each.data_ptr() for each in activations.swiglu(gate, x).grad_fn.saved_tensors] == [
        gate.data_ptr(),
        x.data_ptr(),
    ]
    with pytest.raises(ValueError, match=r"x has shape \(2,\); it needs that of gate"):
        activations.geglu(gate, x[:2])
    with pytest.raises(ValueError, match="approximate is True"):
        activations.gelu(x, True)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("name", ["SiLU", "Mish", "ELU", "SELU", "LeakyReLU", "Hardsigmoid", "Hardswish"])
def test_modules_in_place(name, needs_gradient):
    found = []
    for module in nn, torch.nn:
        leaf = torch.linspace(-5, 5, 12, requires_grad=needs_gradient)
        x = leaf * 1
        assert getattr(module, name)(inplace=True)(x) is x
        found.append([x, *(torch.autograd.grad(x.sum(), leaf) if needs_gradient else ())])
    torch.testing.assert_close(*found)


def test_stochastic_binary():
    x = np.tile([-inf, -6, -1, 0, 2, inf], (200_000, 1))
    draws, p = activations.stochastic_binary(x, 0), sigmoid(x[0])
    assert set(np.unique(draws)) == {0, 1}
    assert (abs(draws.mean(0) - p) <= 4 * np.sqrt(p * (1 - p) / len(x))).all()
    assert abs(np.corrcoef(draws[1:, 3], draws[:-1, 3])[0, 1]) < 0.01
    assert (draws != activations.stochastic_binary(x, 1)).any()
    assert np.isnan(activations.stochastic_binary(nan))
    for kind in torch.Tensor, Portable:
        tensor = torch.tensor(x[:50], requires_grad=True)
        result = activations.stochastic_binary(tensor.as_subclass(kind), 0)
        assert_array_equal(as_array(result), draws[:50])
        assert_allclose(
            as_array(torch.autograd.grad(result.sum(), tensor)[0]), activations.stochastic_binary_grad(x[:50])
        )


@pytest.mark.parametrize(
    ("shape", "pieces", "axis"),
    [((70, 12), 2, -1), ((3, 15, 40), 5, 1), ((400,), 200, 0), ((2, 3), 1, 1), ((9, 24), 8, 1)],
)
def test_maxout(shape, pieces, axis):
    x = logits(shape).round()  # with ties
    tensor = torch.tensor(x, requires_grad=True)
    expected = tensor.unflatten(axis, (-1, pieces)).amax(axis % x.ndim + 1)
    upstream, out = logits(expected.shape, seed=1), np.empty(expected.shape, "f4")
    assert activations.maxout(x, pieces, axis, out=out) is out
    assert_array_equal(out, as_array(expected))
    gradient = as_array(torch.autograd.grad(expected, tensor, torch.tensor(upstream))[0])
    assert_allclose(activations.maxout_grad(x, upstream, pieces, axis), gradient, 1e-6)


def test_maxout_of_special_values():
    x = [1, nan, nan, 1, -inf, -inf, inf, 0]
    assert_array_equal(activations.maxout(x, 2), [nan, nan, -inf, inf])
    assert_array_equal(activations.maxout_grad(x, 1.0, 2), [nan, nan, nan, nan, 0, 0, 1, 0])
    assert activations.maxout(np.ma.array([1.0, 9.0], mask=[0, 1]), 2).tolist() == [1]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_linear_and_rbf(dtype):
    x, weight, bias = (logits(shape, dtype, 0.4, seed=i) for i, shape in enumerate([(3, 23, 7), (37, 7), 37]))
    tolerance, out = {2: 2**-7, 4: 1e-5, 8: 1e-13}[dtype.itemsize], np.empty((3, 23, 37), dtype)
    expected = widen(x) @ widen(weight).T + widen(bias)
    assert_allclose(widen(activations.linear(x, weight, bias, out=out)), expected, tolerance, tolerance)
    expected = np.exp(-0.7 * ((widen(x)[..., None, :] - widen(weight)) ** 2).sum(-1))
    for result in activations.rbf(x, weight, 0.7), as_array(activations.rbf(as_tensor(x), weight, 0.7)):
        assert result.dtype == dtype
        assert_allclose(widen(result), expected, tolerance)


def test_rbf_far_from_the_origin():
    centers = np.float32([[1e4, 1e4], [1e4 + 1, 1e4]])
    x = np.float32([[1e4, 1e4], [inf, 0]])
    assert_allclose(activations.rbf(x, centers), [[1, np.exp(-1)], [0, 0]], 2e-7)
    of_x, _, of_gamma = activations.rbf_grad(x, np.ones((2, 2)), centers)
    assert_allclose(of_x, [[2 * np.exp(-1), 0], [0, 0]], 1e-6)
    assert_allclose(of_gamma, -np.exp(-1), 1e-6)
    assert_allclose(activations.rbf_grad(np.float32([0.3]), [1, 1], np.float32([[0], [1e8]]))[0], -0.54835874, 1e-6)


@pytest.mark.parametrize("name", ["linear", "rbf"])
def test_gradients_of_parameters(name):
    arrays = [abs(logits(shape, np.float64, 0.5, seed=i)) for i, shape in enumerate([(2, 3, 4), (5, 4), 5, (2, 3, 5)])]
    x, w, b, upstream = (torch.tensor(each, requires_grad=True) for each in arrays)
    result = x @ w.T + b if name == "linear" else torch.exp(-b * torch.cdist(x, w) ** 2)
    found = getattr(activations, f"{name}_grad")(arrays[0], arrays[3], *arrays[1:3])
    for ours, theirs in zip(found, torch.autograd.grad(result, (x, w, b), upstream), strict=True):
        assert_allclose(ours, theirs.numpy(), 1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: activations.softplus([1.0], 0), "beta holds 0"),
        (lambda: activations.hard_tanh([1.0], 2, 1), "low is 2.0 and high is 1.0"),
        (lambda: activations.step([1.0], nan), "threshold holds nan"),
        (lambda: activations.maxout([1.0, 2, 3], 2), "pieces is 2"),
        (lambda: activations.maxout([1.0, 2], 2, 1), "axis 1 is out of bounds"),
        (lambda: activations.linear(np.ones(3), np.ones((3, 2))), r"weight has \(3, 2\)"),
        (lambda: activations.linear(np.ones(2), np.ones((3, 2)), [1]), "bias has shape"),
        (lambda: activations.rbf(np.ones(2), np.ones((3, 2)), [1, 2]), "gamma has shape"),
        (lambda: activations.relu(np.ones(2), out=np.ones(3)), "out has shape"),
        (lambda: activations.relu_grad(np.ones(2), np.ones(3)), "grad_output has shape"),
        (lambda: activations.tanh([1j]), "complex"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Linear", (4, 3)),
        ("ReLU", (True,)),
        ("Hardtanh", (-2, 3, True)),
        ("Sigmoid", ()),
        ("LogSigmoid", ()),
        ("Tanh", ()),
        ("Softplus", (2,)),
    ],
)
def test_modules_stand_in_for_pytorchs(name, arguments):
    ours, theirs = getattr(nn, name)(*arguments), getattr(torch.nn, name)(*arguments)
    ours.load_state_dict(theirs.state_dict())
    x = torch.tensor(logits((5, 4)), requires_grad=True)
    results = [module(x + 0) for module in (torch.fx.symbolic_trace(ours), theirs)]
    torch.testing.assert_close(*[(each, torch.autograd.grad(each.sum(), x)) for each in results])


def test_the_other_modules():
    x, rbf = torch.tensor([[-1.0, 2.0, 0.5, 0.0]]), nn.RBF(4, 3, 0.1)
    assert torch.nn.Sequential(nn.Abs(), nn.Maxout(2), nn.Step(1.0))(x).tolist() == [[1, 0]]
    torch.testing.assert_close(rbf(x), torch.exp(-0.1 * torch.cdist(x, rbf.centers) ** 2))
    torch.testing.assert_close(nn.StochasticBinary().eval()(x), x.sigmoid())
    assert set(nn.StochasticBinary()(torch.zeros(99)).tolist()) == {0, 1}


@pytest.mark.parametrize("gamma", [1e39, [1e39, 1e39]], ids=str)
def test_rbf_with_a_gamma_beyond_float32(gamma):
    result = activations.rbf(np.float32([[0.0]]), np.float32([[0.0], [1e-20]]), gamma)
    np.testing.assert_allclose(result, [[1, np.exp(-0.1)]], 1e-6)
