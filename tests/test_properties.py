import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import logits, ulp_error

import softmaxx as smx

FUNCTIONS = st.sampled_from([smx.softmax, smx.log_softmax])
SEEDS = st.integers(0, 2**32 - 1)
LENGTHS = st.integers(1, 70) | st.integers(71, 20_000)
SPREADS = st.sampled_from([0.1, 3, 25, 200])


@given(FUNCTIONS, LENGTHS, SEEDS, st.integers(-100_000, 100_000))
def test_a_shift_changes_nothing(function, length, seed, shift):
    x = np.round(logits(length, seed=seed) * 16) / 16  # so that the shift is exact
    assert ulp_error(function(x + np.float32(shift)), function(x).astype(np.float64)) <= 8


@given(FUNCTIONS, LENGTHS, SEEDS)
def test_masking_equals_deleting(function, length, seed):
    x, keep = logits(length, seed=seed), logits(length, seed=seed + 1) > 0
    keep[length // 2] = True
    result = function(np.where(keep, x, np.float32("nan")), where=keep)
    assert ulp_error(result[keep], function(x[keep]).astype(np.float64)) <= 8
    assert (result[~keep] == (0 if function is smx.softmax else -np.inf)).all()


@given(FUNCTIONS, LENGTHS, SEEDS, SPREADS, st.integers(2, 40))
def test_a_row_has_the_same_bits_in_any_batch(function, length, seed, spread, rows):
    x = logits((rows, length), spread=spread, seed=seed)
    x[0, 0] = -np.inf if seed % 2 else 1e6
    assert_array_equal(function(x)[-1], function(x[-1].copy()))
    columns = x.T.copy()
    assert_array_equal(function(columns, 0)[:, -2:], function(columns[:, -2:].copy(), 0))
    assert_array_equal(function(columns, 0)[:, -1:], function(columns[:, -1:], 0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((700_001,), 0), ((3, 50_257), 1), ((300, 999), 1), ((30_001, 7), 1), ((999, 300), 0), ((9, 50, 700), (0, 2))],
)
def test_the_same_bits_at_any_thread_count(shape, axis, dtype, restore_threads):
    x = logits(shape, dtype, 15)
    for function in smx.softmax, smx.log_softmax, smx.logsumexp:
        smx.set_num_threads(1)
        alone = function(x, axis)
        for count in 2, 3, 8:
            smx.set_num_threads(count)
            assert_array_equal(function(x, axis), alone)


@st.composite
def strided_arrays(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 7, 17, 60]), min_size=1, max_size=4))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    whole = logits([size * abs(step) for size, step in zip(shape, steps, strict=True)], seed=draw(SEEDS))
    x = whole[tuple(slice(None, None, step) for step in steps)].transpose(draw(st.permutations(range(len(shape)))))
    return x, draw(st.none() | st.lists(st.integers(0, x.ndim - 1), unique=True).map(tuple))


@given(strided_arrays())
def test_any_axes_and_strides(case):
    x, axis = case
    result = smx.softmax(x, axis)
    assert ulp_error(result, reference.softmax(x, axis)) <= 8
    assert_allclose(smx.logsumexp(x, axis), reference.logsumexp(x, axis), atol=4e-6)
    for order in "CF":
        assert_array_equal(smx.softmax(x, axis, out=np.empty(x.shape, x.dtype, order)), result)
    assert_array_equal(smx.softmax(x, axis, out=x), result)


@given(st.lists(st.booleans(), min_size=3, max_size=3), st.integers(0, 2), SEEDS)
def test_bias_broadcasts(spans, axis, seed):
    x = logits((5, 60, 19), seed=seed)
    bias = logits([size if spanned else 1 for size, spanned in zip(x.shape, spans, strict=True)], seed=seed + 1)
    assert ulp_error(smx.softmax(x, axis, bias=bias), reference.softmax(x + bias, axis)) <= 8


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("length", "misalignment"), [(2049, 0), (50_257, 1), (1_500_007, 4)])
def test_a_batch_that_outgrows_the_cache_has_the_same_bits(length, misalignment, dtype):
    row, itemsize = logits(length, dtype), np.dtype(dtype).itemsize
    rows = (33 << 20) // row.nbytes + 1
    memory = np.zeros(rows * row.nbytes + 128, np.uint8)
    x = memory[misalignment:][: rows * row.nbytes].view(dtype).reshape(rows, length)
    for function in smx.softmax, smx.log_softmax:
        x[:] = row
        expected = function(row).view(f"u{itemsize}")
        assert (function(x).view(expected.dtype) == expected).all()
        assert (function(x, out=x).view(expected.dtype) == expected).all()
    assert not memory[misalignment + x.nbytes :].any()
