"""smx.attention's results, on NumPy and on each kind of array. test_attention_frameworks.py has their transforms."""

import math
import os
import sys

import attention_reference as reference
import hypothesis.strategies as st
import ml_dtypes
import numpy as np
import pytest
import scipy.stats
import torch
from backends import as_array
from guard_pages import Mix, guarded_results
from hypothesis import given
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from reference import FLOATS, as_tensor

import softmaxx
from softmaxx import attention, attention_grad

LAYOUTS = pytest.mark.parametrize("length", [3, 70], ids=["few queries", "tiled"])


def inputs(length, keys, heads=2, key_heads=2, width=8, dtype="float32", batch=(), seed=0):
    """The query, key, value and upstream gradient. Most tests share one width, and so their kernels."""
    shapes = (heads, length), (key_heads, keys), (key_heads, keys), (heads, length)
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(*batch, *shape, width)).astype(dtype) for shape in shapes]


def column(*values):
    return np.array(values, np.float32)[:, None]


def assert_close(found, expected, dtype=np.float32):
    info = ml_dtypes.finfo(dtype)
    for name, ours, theirs in zip(("result", "logsumexp", *reference.ARRAYS), found, expected, strict=False):
        if theirs is not None:
            tolerance, size = float(info.eps) * (4 if info.bits == 16 else 60), abs(theirs[np.isfinite(theirs)])
            atol = tolerance * size.max(initial=1) * (8 if name in ("bias", "sinks") else 1)
            assert ours.shape == theirs.shape
            assert_allclose(ours.astype(float), theirs, tolerance, atol, err_msg=name)


def random_call(mix):
    rng, dtype = np.random.default_rng(mix.getrandbits(32)), mix.choice(FLOATS)
    length, keys = mix.choice([1, 2, 5, 12, 13, 17, 64, 83, 300]), mix.choice([1, 3, 31, 96, 97, 200, 1203])
    key_heads, (key_width, value_width) = mix.choice([1, 2]), mix.choices([1, 3, 16, 17, 32, 65, 80, 200], k=2)
    heads, leading = key_heads * mix.choice([1, 1, 3, 4]), mix.choice([(), (2,), (2, 2)])

    def broadcastable(shape):
        return tuple(mix.choice([1, size, size]) for size in shape[mix.choice([0, 0, 1, 2]) :])

    scores = (*leading, heads, length, keys)
    arrays = [
        rng.normal(size=(*leading, heads, length, key_width)),
        rng.normal(size=(*broadcastable(leading), key_heads, keys, key_width)),
        rng.normal(size=(*broadcastable(leading), key_heads, keys, value_width)),
        rng.normal(size=(*leading, heads, length, value_width)),
    ]
    bias = rng.normal(size=broadcastable(scores)).astype(mix.choice(FLOATS))
    optional = {
        "causal": True,
        "window": (mix.choice([None, 0, 5, 150]), mix.choice([None, 0, 40])),
        "where": np.asarray(rng.random(broadcastable(scores)) < mix.choice([0.02, 0.5, 0.99])),
        "bias": np.where(rng.random(bias.shape) < 0.1, bias.dtype.type(-inf), bias),
        "scale": -0.2,
        "softcap": 1.5,
        "sinks": rng.normal(size=heads),
        "dropout": 0.3,
    }
    options = {name: each for name, each in optional.items() if mix.random() < 0.35} | {"rng": 5}
    options["offset"] = mix.choice([0, keys - length, rng.integers(-length, keys + 1, leading)])
    return [each.astype(dtype) for each in arrays], rng.normal(size=scores[:-1]), options


@pytest.mark.skipif(sys.platform != "linux", reason="the guard pages need mprotect")
@pytest.mark.parametrize("seed", range(int(os.environ.get("SOFTMAXX_STRESS", "12"))))
def test_a_random_mix(seed, monkeypatch):
    mix = Mix(seed)
    arrays, grad_logsumexp, options = random_call(mix)
    expected = reference.attention(*arrays, grad_logsumexp, **options)
    guarded_results(monkeypatch)
    arrays = list(map(mix.laid_out, arrays))
    options = {name: mix.laid_out(each) if isinstance(each, np.ndarray) else each for name, each in options.items()}
    found = attention(*arrays[:3], return_logsumexp=True, **options)
    found += attention_grad(*arrays, grad_logsumexp=mix.laid_out(grad_logsumexp), **options)
    assert found[0].dtype == arrays[0].dtype
    assert_close(
        found,
        expected,
        max(arrays[0], options.get("bias", arrays[0]), key=lambda a: ml_dtypes.finfo(a.dtype).eps).dtype,
    )


@pytest.fixture(params=["numpy", "tensors", "formula", "jit"])
def attend(request):
    from backends import BACKENDS

    return BACKENDS[request.param].attention


def test_every_option_on_each_backend(attend):
    query, key, value, _ = inputs(20, 30, heads=4, batch=(2,))
    options = dict(causal=True, window=(20, None), offset=np.array([10, -3]), where=np.arange(30) % 7 > 0, scale=0.3)
    options |= dict(bias=key[0, :1, :, 0], softcap=2.0, sinks=np.arange(4.0), dropout=0.25, rng=1)
    found = attend(query, key, value, return_logsumexp=True, **options)
    assert_close(found, reference.attention(query, key, value, **options))


@LAYOUTS
def test_known_answers(attend, length):
    query, key = np.ones((length, 1), np.float32), column(0, 0)
    out, logsumexp = attend(query, key, column(10, 20), where=[False, False], return_logsumexp=True)
    assert (out == 0).all() and (logsumexp == -inf).all()
    assert (attend(query, column(0, nan), column(10, nan), where=[True, False]) == 10).all()
    assert np.isnan(attend(query, key, column(10, nan), where=[True, True])).all()
    assert np.isnan(attend(query * nan, key, column(10, 20), where=[True, True])).all()


@LAYOUTS
@pytest.mark.parametrize(
    ("bias", "result", "logsumexp"),
    [
        ([0, -inf, 0], 20, math.log(2)),
        ([0, inf, 0], 20, inf),
        ([inf, inf, 0], nan, inf),
        ([0, nan, 0], nan, nan),
        ([-3.4028235e38] * 3, 20, -3.4028235e38),
        ([1e30, 0, 0], 10, 1e30),
    ],
)
def test_special_scores(length, bias, result, logsumexp):
    arrays, bias = (np.zeros((length, 1), np.float32), column(0, 0, 0), column(10, 20, 30)), np.float32(bias)
    assert_allclose(
        [each.flat[0] for each in attention(*arrays, bias=bias, return_logsumexp=True)], [result, logsumexp], 1e-6
    )
    assert_allclose(attention_grad(*arrays, 1.0, bias=bias).value.sum(), length * result / result, 1e-5)


@LAYOUTS
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_what_is_dropped_changes_no_bit(length, dtype):
    query, key, value, upstream = inputs(length, 200, dtype=dtype)
    where = np.random.default_rng(0).random((length, 200)) < 0.7
    where[:, 50], where[:-1, 60], where[-1, 60], where[0] = False, False, True, False
    clean = attention(query, key, value, where=where), *attention_grad(query, key, value, upstream, where=where)[:3]
    key[:, 50], value[:, 50], query[:, 0], upstream[:, 0] = nan, inf, nan, nan
    found = attention(query, key, value, where=where), *attention_grad(query, key, value, upstream, where=where)[:3]
    for ours, theirs in zip(found, clean, strict=True):
        assert_array_equal(ours.astype(float), theirs.astype(float))
    value[0, 60, 3] = nan  # only the last query keeps it
    expected = clean[0].astype(float)
    expected[0, -1, 3] = nan
    assert_array_equal(attention(query, key, value, where=where).astype(float), expected)


def test_an_upstream_nan_reaches_every_gradient():
    query, key, value, upstream = inputs(20, 30)
    upstream[0, 4, 2] = inf
    assert all(
        np.isnan(each[0]).any() and np.isfinite(each[1]).all()
        for each in attention_grad(query, key, value, upstream)[:3]
    )


@given(st.sampled_from([1, 12, 13, 70]), st.integers(2, 1400), st.data())
def test_halves_merge_by_their_logsumexps(length, keys, data):
    query, key, value, _ = inputs(length, keys, seed=keys)
    cut, offset = data.draw(st.integers(0, keys)), data.draw(st.integers(0, keys))
    parts = [
        attention(query, key[:, part], value[:, part], causal=True, offset=offset - part.start, return_logsumexp=True)
        for part in (slice(0, cut), slice(cut, None))
    ]
    weights, logsumexp = softmaxx.softmax_and_logsumexp(np.stack([each[1] for each in parts]), 0)
    merged = sum(weight[..., None] * each[0] for weight, each in zip(weights, parts, strict=True))
    assert_close([merged, logsumexp], reference.attention(query, key, value, causal=True, offset=offset))


@pytest.mark.parametrize(("length", "dtype"), [(2, "float32"), (600, "float32"), (600, "bfloat16")])
def test_the_bits_depend_on_neither_threads_nor_the_batch(length, dtype, restore_threads):
    arrays = inputs(length, 1300, key_heads=1, dtype=dtype, batch=(3,))
    options = dict(bias=arrays[1][0, 0, :, 0], dropout=0.1, rng=0)

    def results(threads, entries):
        softmaxx.set_num_threads(threads)
        own = [each[:entries] for each in arrays]
        return [attention(*own[:3], **options), *attention_grad(*own, **options)[:4]]

    expected = results(1, 3)
    for ours, theirs in zip(results(5, 3), expected, strict=True):
        assert ours.tobytes() == theirs.tobytes()
    for ours, theirs in zip(results(2, 1)[:4], expected, strict=False):
        assert ours.tobytes() == theirs[:1].tobytes()


def test_sums_of_half_gradients_that_outgrow_the_workspace():
    arrays = inputs(14, 80_000, heads=1, key_heads=1, dtype="bfloat16")
    found = attention(*arrays[:3], return_logsumexp=True) + attention_grad(*arrays)
    for ours, theirs in zip(found[:5], reference.attention(*arrays), strict=False):
        assert np.linalg.norm(ours.astype(float) - theirs) < 0.01 * np.linalg.norm(theirs)


@LAYOUTS
def test_a_width_that_outgrows_the_workspace(length):
    arrays = inputs(length, 20, heads=1, key_heads=1, width=40_000)
    assert_close([attention(*arrays[:3])], reference.attention(*arrays[:3]))


@pytest.mark.parametrize("length", [4, 200])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_error_on_gpt2s_queries_and_keys(dtype, length):
    with np.load(os.path.join(os.path.dirname(__file__), "data", "gpt2_heads.npz")) as stored:
        arrays = [each.astype(dtype) for each in (stored["query"][:, -length:], stored["key"], stored["value"])]
    upstream = np.random.default_rng(0).normal(size=arrays[0].shape).astype(dtype)
    options = {"causal": True, "offset": 200 - length}
    out, _, *gradients = reference.attention(*arrays, upstream, **options)
    mask = torch.tensor(reference.kept_scores((1, 1, length, 200), **options))

    def errors(function):
        tensors = [as_tensor(each)[None].requires_grad_() for each in arrays]
        found = [function(*tensors)]
        found += torch.autograd.grad(found, tensors, as_tensor(upstream)[None])
        pairs = zip(found, [out, *gradients[:3]], strict=True)
        return np.array([np.linalg.norm(as_array(own).astype(float) - exact) for own, exact in pairs])

    ours = errors(lambda *each: attention(*each, **options))
    theirs = errors(lambda *each: torch.nn.functional.scaled_dot_product_attention(*each, mask))
    assert ours[0] <= 1.5 * theirs[0]
    assert (ours[1:] <= 2 * theirs[1:]).all()


@pytest.mark.parametrize(("length", "keys", "width"), [(8, 256, 8), (16, 40_000, 8), (16, 100, 200)])
def test_the_error_of_long_sums(length, keys, width):
    query, key, value, _ = inputs(length, keys, width=width, batch=(2,))
    arrays = query * np.float32(3 if width > 8 else 0.1), key, value + 1
    theirs = torch.nn.functional.scaled_dot_product_attention(*map(torch.tensor, arrays)).numpy()
    exact = reference.attention(*arrays)[0]
    assert np.linalg.norm(attention(*arrays) - exact) <= 1.5 * np.linalg.norm(theirs - exact)


def test_dropout_is_unbiased_and_independent():
    size, rate = 256, 0.3
    zeros = np.zeros((4, size, 1), np.float32)
    weights = attention(zeros, zeros, np.eye(size, dtype=np.float32)[None].repeat(4, 0), dropout=rate, rng=0)
    assert_allclose(np.unique(weights), [0, 1 / size / (1 - rate)], 1e-6)
    kept = (weights > 0) - (1 - rate)
    z = kept / math.sqrt(rate * (1 - rate))
    squares = z[:, ::2, ::2] * z[:, 1::2, ::2] * z[:, ::2, 1::2] * z[:, 1::2, 1::2]
    for terms in z, z[1:] * z[:-1], z[:, 1:] * z[:, :-1], z[..., 1:] * z[..., :-1], np.triu(z * z.mT, 1), squares:
        assert abs(terms.mean()) * math.sqrt(terms.size) < 4
    for axis in 1, 2:
        assert 0.001 < scipy.stats.chi2.cdf((z.sum(axis) ** 2).sum() / size, 4 * size) < 0.999
    query, key, value, _ = inputs(20, 30)
    assert (attention(query, key, value, dropout=1) == 0).all()
    assert (attention(query, key, value, dropout=rate) != attention(query, key, value, dropout=rate)).any()


@pytest.mark.parametrize("empty", ["batch", "length", "keys", "heads", "width"])
def test_empty_axes(empty):
    sizes = {"length": 20, "keys": 3, "batch": (2,)} | {empty: (0,) if empty == "batch" else 0}
    query, key, value, upstream = inputs(**sizes)
    out, logsumexp = attention(query, key, value, return_logsumexp=True)
    assert out.shape == upstream.shape and not out.any()
    assert_allclose(logsumexp, np.full(query.shape[:-1], math.log(3) if sizes["keys"] else -inf), 1e-6)
    gradients = attention_grad(query, key, value, upstream, bias=np.zeros(1, np.float32))
    assert [each.shape for each in gradients[:3]] == [query.shape, key.shape, value.shape]
    assert not any(each.any() for each in gradients[:4])


def test_inputs_as_users_have_them():
    query, key, value, _ = inputs(3, 30)
    expected = attention(query, key, value)
    assert_array_equal(attention(query.astype(">f4"), key, value), expected)
    assert_array_equal(attention(query[0], key[0], value[0]), expected[0])
    assert_array_equal(attention(query, key, value, scale=np.array(8**-0.5), dropout=0, causal=np.False_), expected)
    mixed = attention(query, key.astype(float), value.astype(np.float16))
    assert mixed.dtype == np.float32
    assert_allclose(mixed, expected, atol=1e-3)
    assert_allclose(attention([[1, 0]], [[2, 0], [0, 0]], [[1], [0]], scale=1), [[1 / (1 + math.exp(-2))]], 1e-15)
    assert attention(column(1e-25), column(0, 1e-20), column(0, 1), scale=1e50) == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"bias": np.full(2, np.finfo(float).min)}, 15),
        ({"offset": 2**31, "window": (2**30, 0)}, 0),
        ({"offset": np.array(2**63 - 1), "window": (None, 1)}, 15),
        ({"offset": 0, "window": (10**400, 10**400)}, 15),
    ],
)
def test_extreme_arguments(options, expected):
    assert attention(column(0), column(0, 0), column(10, 20), **options) == expected


def test_the_result_lies_as_the_query_does():
    query, key, value, upstream = (each.swapaxes(1, 2).copy().swapaxes(1, 2) for each in inputs(20, 30, batch=(2,)))
    for each in attention(query, key, value), *attention_grad(query, key, value, upstream)[:3]:
        assert each.swapaxes(1, 2).flags.c_contiguous


def test_labels_are_kept_and_checked():
    pandas, xarray = pytest.importorskip("pandas"), pytest.importorskip("xarray")
    arrays = [each[0] for each in inputs(3, 30)]
    query, key, value = (
        pandas.DataFrame(arrays[0], list("abc")),
        pandas.DataFrame(arrays[1]),
        pandas.DataFrame(arrays[2], columns=list("stuvwxyz")),
    )
    out, logsumexp = attention(query, key, value, return_logsumexp=True)
    assert [*out.index, *out.columns, *logsumexp.index] == list("abcstuvwxyzabc")
    assert_array_equal(out, attention(*arrays[:3]))
    assert attention_grad(query, key, value, out).value.columns.equals(value.columns)
    with pytest.raises(ValueError, match="axis 0 of value is not labelled as its counterpart in key"):
        attention(query, key, value[::-1])
    named = [
        xarray.DataArray(each, dims=dims) for each, dims in zip(arrays, map(list, ["qd", "kd", "ke"]), strict=False)
    ]
    assert attention(*named).dims == ("q", "e")
    batch = named[1].expand_dims(batch=["a", "b"])
    with pytest.raises(ValueError, match="axis 0 of key"):
        attention(batch, batch[::-1], batch[::-1])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key": np.zeros((2, 30, 7))}, ValueError, r"key has shape \(2, 30, 7\); it needs \(..., 2, 30, 8\)"),
        ({"value": np.zeros((2, 29, 8))}, ValueError, "value has shape"),
        ({"query": np.zeros((3, 20, 8))}, ValueError, "query has 3 heads and key has 2"),
        ({"query": np.zeros(8)}, ValueError, r"query has shape \(8,\)"),
        ({"query": np.zeros((3, 2, 20, 8)), "key": np.zeros((2, 2, 30, 8))}, ValueError, "batch of key"),
        ({"query": np.zeros((2, 20, 8), complex)}, TypeError, "query has dtype complex"),
        ({"where": np.ones(30)}, TypeError, "where has dtype float64; pass booleans"),
        ({"where": np.ones((30, 20), bool)}, ValueError, r"does not broadcast to \(2, 20, 30\)"),
        ({"bias": np.ones(30, bool)}, TypeError, "pass a mask as `where`"),
        ({"sinks": np.ones(3)}, ValueError, "sinks has shape"),
        ({"causal": True}, ValueError, "offset is missing.*pass offset=10"),
        ({"window": (3, None)}, ValueError, "offset is missing"),
        ({"causal": np.ones((20, 30), bool)}, TypeError, "causal is"),
        ({"causal": True, "offset": 1.5}, TypeError, "offset is 1.5"),
        ({"causal": True, "offset": [1, 2]}, ValueError, "offset has shape"),
        ({"window": 3}, TypeError, "window is 3"),
        ({"window": (-1, 0), "offset": 0}, ValueError, "0 or more"),
        ({"dropout": 1.5}, ValueError, "dropout is 1.5"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"scale": nan}, ValueError, "scale is nan"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        attention(**dict(zip(reference.ARRAYS[:3], inputs(20, 30), strict=False)) | change)


def test_bad_arguments_of_the_gradient():
    arrays = inputs(20, 30)
    for rng in None, np.random.default_rng(0), np.random.PCG64(0):
        with pytest.raises(TypeError, match="same seed"):
            attention_grad(*arrays, dropout=0.1, rng=rng)
    with pytest.raises(ValueError, match="grad_output has shape"):
        attention_grad(*arrays[:3], arrays[1])


@pytest.mark.parametrize("name", ["avx2", "baseline"])
def test_other_instruction_sets_with_bfloat16_in_pairs(name, run_python):
    """Without the instruction, a product of pairs is emulated, so its packing is tested on any processor."""
    printed = run_python(
        """
        import numpy as np, ml_dtypes, softmaxx as smx
        from softmaxx.cpu.compiler import isa
        try:
            target = isa.current()._replace(pairs_bfloat16=True)
        except ValueError:
            raise SystemExit from None
        isa.current, rng = lambda: target, np.random.default_rng(0)
        for length in 3, 37:
            q, k, v, g = (rng.normal(size=(size, 19)).astype("bfloat16") for size in (length, 111, 111, length))
            where = rng.random((length, 111)) < 0.5
            found = smx.attention(q, k, v, where=where), *smx.attention_grad(q, k, v, g, where=where)[:3]
            q, k, v, g = (each.astype(float) for each in (q, k, v, g))
            p = np.exp(q @ k.T / 19**0.5) * where
            p /= p.sum(1, keepdims=True)
            ds = p * (g @ v.T - (p @ v * g).sum(1, keepdims=True)) / 19**0.5
            for ours, exact in zip(found, (p @ v, ds @ k, ds.T @ q, p.T @ g)):
                print(np.linalg.norm(ours.astype(float) - exact) / np.linalg.norm(exact))
        """,
        SOFTMAXX_ISA=name,
    )
    if not printed:
        pytest.skip(f"this processor has no {name}")
    assert max(map(float, printed.split())) < 0.005
