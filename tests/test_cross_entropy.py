import tracemalloc

import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from reference import FLOATS, logits, ulp_error, widen

import softmaxx

LAYOUTS = [((301, 10), 1), ((37, 131), 1), ((3, 20011), 1), ((3, 21, 1100), 1)]


def labels_for(x, axis, seed=0):
    """The top class for about half of the rows."""
    rng, top = np.random.default_rng(seed), widen(x).argmax(axis)
    return np.where(rng.random(top.shape) < 0.5, top, rng.integers(x.shape[axis], size=top.shape))


def exact_gradient(x, labels, axis, temperature=1.0):
    p, index = reference.softmax(x, axis, temperature), np.expand_dims(labels, axis)
    np.put_along_axis(p, index, 0, axis)
    np.put_along_axis(p, index, -p.sum(axis, keepdims=True), axis)
    return p / temperature


def assert_accurate(smx, x, axis, temperature=1.0):
    labels = labels_for(x, axis)
    options = {"axis": axis, "temperature": temperature, "reduction": "none"}
    losses, gradient = smx.cross_entropy_and_grad(x, labels, **options)
    assert (losses.dtype, gradient.dtype) == (np.float64 if x.itemsize == 8 else np.float32, x.dtype)
    assert ulp_error(losses, reference.cross_entropy(x, labels, axis, temperature)) <= 8
    exact = exact_gradient(x, labels, axis, temperature)
    has_underflowed = abs(exact * temperature) < float(np.finfo(losses.dtype).smallest_subnormal)  # p - onehot itself
    assert ulp_error(gradient, np.where(has_underflowed & (temperature < 1e-9), widen(gradient), exact)) <= (
        16 if x.itemsize > 2 else 1
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_accuracy_at_any_spread_and_offset(kernels, shape, axis, dtype):
    for spread, offset in [(0.01, 0), (3, 0), (10, -100), (40, 0), (300, 0), (5, 2835), (10, 3e4)]:
        assert_accurate(kernels, logits(shape, dtype, spread, offset), axis)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_accuracy_at_any_temperature(kernels, dtype):
    for temperature in [0.03, 0.7, 11.0, 1e-6, 1e9, 1e-25, 1e30]:
        for spread, offset in [(5, 0), (30, 100), (5, -1e4)]:
            x = logits((37, 131), dtype, spread * temperature, offset * temperature)
            assert_accurate(kernels, x, 1, temperature)


def test_known_answers(smx):
    assert_allclose(smx.cross_entropy(np.zeros(250, np.float32), np.array(7)), 5.5214609, rtol=2e-7)
    assert_allclose(smx.cross_entropy(np.float32([0, 0, -inf]), [1.0, 0.0, 0.0]), 0.69314718, rtol=2e-7)
    assert_allclose(smx.cross_entropy(np.float32([[0, -20]]), [0]), 2.0611536e-9, rtol=3e-7)
    assert smx.cross_entropy([[1, 2]], [-100]) == 0
    assert smx.cross_entropy(np.zeros((0, 3)), np.zeros(0, int)) == 0


@pytest.mark.parametrize("target", [[0], [[1.0, 0.0]]])
def test_a_dominant_class_does_not_cancel(smx, target):
    _, gradient = smx.cross_entropy_and_grad(np.float32([[0, -20]]), target)
    assert_allclose(gradient, [[-2.0611536e-9, 2.0611536e-9]], rtol=3e-7)


def assert_like_pytorch(smx, x, target, axis, **options):
    tensor = torch.tensor(x, requires_grad=True)
    theirs = {name: torch.tensor(value) if name == "weight" else value for name, value in options.items()}
    scores, aim = (tensor / theirs.pop("temperature", 1)).movedim(axis, 1), torch.tensor(target)
    expected = torch.nn.functional.cross_entropy(scores, aim.movedim(axis, 1) if aim.ndim == x.ndim else aim, **theirs)
    (expected.sum() * 3).backward()
    loss, gradient = smx.cross_entropy_and_grad(x, target, axis, grad_scale=3, **options)
    assert_allclose(loss, expected.detach(), rtol=1e-12)
    assert_allclose(gradient, tensor.grad, rtol=1e-9, atol=1e-15)
    return loss


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(("shape", "axis"), [((70, 9), 1), ((2, 5, 9001), 2), ((3, 7, 50), 1)])
def test_every_option_matches_pytorch(smx, shape, axis, soft, reduction):
    x = logits(shape, np.float64)
    target = abs(logits(shape, np.float64, seed=1)) / shape[axis] if soft else labels_for(x, axis)
    options = {"weight": abs(logits(shape[axis], np.float64, seed=2)), "label_smoothing": 0.2, "temperature": 0.7}
    if not soft:
        target.flat[::3], options["ignore_index"] = 4, 4
    assert_like_pytorch(smx, x, target, axis, reduction=reduction, **options)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 1.0}, {"weight": np.arange(200.0)}], ids=str)
def test_each_option_alone_matches_pytorch(smx, soft, options):
    x = logits((30, 200), np.float64)
    target = reference.softmax(logits(x.shape, seed=1)) if soft else labels_for(x, 1)
    loss = assert_like_pytorch(smx, x, target, 1, **options)
    assert smx.cross_entropy(x, target, **options) == loss


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("length", [3, 300])
def test_special_rows(smx, length, smoothing):
    starts = [[nan, 0, 0], [inf, inf, 0], [0, 1, -inf], [-inf] * 3, [nan, inf, 0], [nan, inf, 0], [0, 0, -inf]]
    x = np.full((len(starts), length), -inf, np.float32)
    x[:, :3] = starts
    options = {"sample_weight": [1, 1, 1, 1, 1, 0, 2], "label_smoothing": smoothing, "reduction": "none"}
    losses, gradient = smx.cross_entropy_and_grad(x, [1, 2, 2, 0, -100, 0, 0], **options)
    assert_allclose(losses, [nan, nan, inf, inf, 0, 0, 2 * np.log(2)], rtol=1e-6)
    assert np.isnan(gradient[:2]).all()
    assert not gradient[2:6].any()
    assert_allclose(gradient[6, :2], np.array([-1, 1]) * (1 - smoothing), rtol=1e-6)
    assert not gradient[6, 2:].any()


def test_one_infinite_logit_gives_the_limit(smx):
    losses, gradient = smx.cross_entropy_and_grad(np.float32([[inf, 0], [inf, 0]]), [0, 1], reduction="none")
    assert_array_equal(losses, [0, inf])
    assert_array_equal(gradient, [[0, 0], [1, -1]])


def test_target_mass_on_a_dropped_class(smx):
    losses, gradient = smx.cross_entropy_and_grad(
        [[0, 0, nan]] * 2, [[0.5, 0, 0.5], [1, 0, 0]], where=[True, True, False], reduction="none"
    )
    assert_allclose(losses, [inf, np.log(2)], rtol=1e-14)
    assert_allclose(gradient, [[0, 0, 0], [-0.5, 0.5, 0]], rtol=1e-14)


@given(st.integers(2, 40), st.integers(2, 60), st.integers(0, 1000))
def test_masking_equals_deleting_and_weighting_equals_repeating(count, length, seed):
    rng, x = np.random.default_rng(seed), logits((count, length), np.float64, seed=seed)
    keep, repeats = rng.random(length) < 0.7, rng.integers(3, size=count)
    keep[0] = repeats[0] = 1
    labels = rng.integers(keep.sum(), size=count)
    loss, gradient = softmaxx.cross_entropy_and_grad(
        x, np.flatnonzero(keep)[labels], where=keep, sample_weight=repeats, label_smoothing=0.3
    )
    expected = reference.cross_entropy(x[:, keep], labels, label_smoothing=0.3).repeat(repeats).mean()
    assert_allclose(loss, float(expected), rtol=1e-13, atol=1e-300)
    assert_allclose(gradient.sum(1), 0, atol=1e-15)
    assert not gradient[:, ~keep].any()


def test_grad_scale_applies_before_rounding(kernels):
    x, labels = logits((40, 300), np.float16, 5), np.arange(40)
    _, gradient = kernels.cross_entropy_and_grad(x, labels, grad_scale=65536.0)
    assert ulp_error(gradient, exact_gradient(x, labels, 1) * 65536 / 40) <= 1


def test_in_place_and_at_any_thread_count(restore_threads):
    x, labels = logits((301, 1003)), np.arange(301)
    softmaxx.set_num_threads(1)
    expected = softmaxx.cross_entropy_and_grad(x, labels, label_smoothing=0.1)
    softmaxx.set_num_threads(3)
    loss, gradient = softmaxx.cross_entropy_and_grad(x, labels, label_smoothing=0.1, out=x)
    assert gradient is x
    assert loss == expected[0]
    assert_array_equal(gradient, expected[1])


def test_a_result_written_past_the_caches():
    x, labels = logits((170, 50021)), np.arange(170) * 293
    _, gradient = softmaxx.cross_entropy_and_grad(x, labels, reduction="sum")
    assert ulp_error(gradient[::13], exact_gradient(x[::13], labels[::13], 1)) <= 16


def test_the_loss_alone_allocates_nothing_large():
    x, labels = logits((100, 10_000)), np.arange(100)
    softmaxx.cross_entropy(x, labels)
    tracemalloc.start()
    softmaxx.cross_entropy(x, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000


def test_inputs_as_users_have_them():
    x, labels = logits((6, 5), np.float64), np.array([0, 1, 1, 0, 1, 0])
    expected = float(reference.cross_entropy(x, labels).mean())
    for given_labels in labels.tolist(), labels.astype(">u2"), labels.astype(bool), labels[::-1].copy()[::-1]:
        assert_allclose(softmaxx.cross_entropy(x, given_labels), expected, rtol=1e-14)
    padded = np.ma.array(np.c_[x, np.full(6, nan)], mask=np.tile(np.arange(6) == 5, (6, 1)))
    assert_allclose(softmaxx.cross_entropy(padded.T, labels, 0), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": [0, -1]}, ValueError, r"target is -1 at index \(1,\); labels for 3 classes run from 0 to 2"),
        ({"target": [3, -100]}, ValueError, r"target is 3 at index \(0,\)"),
        ({"target": [2**40, 0], "reduction": "none"}, ValueError, "target is 1099511627776"),
        ({"target": [0, 7], "sample_weight": [1, 0]}, ValueError, "target is 7"),
        ({"target": np.array([0, 156], np.uint8)}, ValueError, "target is 156"),
        ({"target": np.array([0, 2**64 - 100], np.uint64)}, ValueError, "target is 18446744073709551516"),
        ({"target": [0.0, 1.0]}, TypeError, "target has dtype float64; pass integer labels"),
        ({"target": [0, 1, 2]}, ValueError, r"target has shape \(3,\)"),
        ({"target": [[0], [1]]}, ValueError, r"target has shape \(2, 1\)"),
        ({"target": [[0, 1, 0]] * 2}, ValueError, "dtype int64; pass integer labels in shape"),
        ({"target": np.ma.array([0, 1], mask=[0, 1])}, ValueError, "target has masked entries"),
        ({"logits": np.zeros((2, 3, 3))}, ValueError, "axis=1 as in PyTorch"),
        ({"logits": np.zeros((2, 0)), "target": [-100] * 2}, ValueError, "empty"),
        ({"logits": 1.0}, ValueError, "logits is a scalar"),
        ({"axis": (0, 1)}, TypeError, "axis is"),
        ({"axis": 2}, np.exceptions.AxisError, "axis 2"),
        ({"weight": [1, 2]}, ValueError, "one number for each class"),
        ({"sample_weight": [1, 2, 3]}, ValueError, "sample_weight has shape"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
        ({"label_smoothing": "0"}, TypeError, "label_smoothing is '0'"),
        ({"ignore_index": None}, TypeError, "ignore_index is None"),
        ({"reduction": "avg"}, ValueError, "reduction is 'avg'"),
        ({"temperature": 0}, ValueError, "temperature holds 0"),
    ],
)
def test_bad_arguments_raise_before_anything_is_written(options, error, message):
    arguments, out = {"logits": np.zeros((2, 3)), "target": [0, 1]} | options, np.full((2, 3), 5.0)
    with pytest.raises(error, match=message):
        softmaxx.cross_entropy(**arguments)
    with pytest.raises(error, match=message):
        softmaxx.cross_entropy_and_grad(**arguments, out=out)
    assert (out == 5).all()
