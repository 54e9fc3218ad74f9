import mpmath
import numpy as np
import pytest
import reference
import torch
from reference import FLOATS, bound, logits, ulp_error

import softmaxx as smx

# Between them: short rows, rows along the lanes, rows in blocks, and a lane per row, narrow and wide.
LAYOUTS = [
    ((301, 1), 1),
    ((301, 10), 1),
    ((70, 33), 1),
    ((37, 131), 1),
    ((3, 20011), 1),
    ((700, 3), 0),
    ((3, 21, 1100), 1),
]


def assert_accurate(smx, x, axis, temperature=1.0):
    limit = bound(x.dtype)
    exact = reference.softmax(x, axis, temperature)
    assert ulp_error(smx.softmax(x, axis, temperature=temperature), exact) <= limit
    assert (
        ulp_error(smx.log_softmax(x, axis, temperature=temperature), reference.log_softmax(x, axis, temperature))
        <= limit
    )
    if np.all(temperature == 1):
        exact = reference.logsumexp(x, axis)
        assert (
            ulp_error(smx.logsumexp(x, axis), exact, np.maximum(abs(exact), abs(reference.widen(x).max(axis)))) <= limit
        )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_any_spread_and_offset(kernels, shape, axis, dtype):
    for spread, offset in [(0.01, 0), (3, 0), (10, -100), (40, 0), (300, 0), (5, 2835), (5, -2845), (10, 3e4)]:
        assert_accurate(kernels, logits(shape, dtype, spread, offset), axis)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize(("shape", "axis"), [LAYOUTS[1], LAYOUTS[3], LAYOUTS[6]])
def test_any_temperature(kernels, shape, axis, dtype):
    for temperature in [0.03, 0.7, 11.0, 1e-6, 1e9, 1e-25, 1e30]:
        for offset in [0, 100, -1e4]:
            assert_accurate(kernels, logits(shape, dtype, 5 * temperature, offset * temperature), axis, temperature)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_the_ends_of_the_range(kernels, dtype):
    info = np.finfo(dtype)
    values = np.array(
        [-info.max, -info.max / 3, -1, -info.tiny, 0, info.smallest_subnormal, info.tiny, 1, info.max], dtype
    )
    rows = np.random.default_rng(0).choice(values, (400, 3))
    for temperature in [1.0, 5e-324, 1e-300, 1e-45, float(info.tiny), 3.0, 1e38, 1e300, 1.7e308]:
        with np.errstate(over="ignore"):
            assert_accurate(kernels, rows, 1, temperature)


def test_a_subnormal_sum_with_bias_counts():
    x = np.float32([1e-39, 0])
    assert ulp_error(smx.softmax(x, bias=np.float32(0), temperature=1e-39), reference.softmax(x, 0, 1e-39)) <= 8


def test_temperature_per_row(kernels):
    x, temperature = logits((50, 200)), np.geomspace(1e-30, 1e30, 50)
    assert_accurate(kernels, x, 1, temperature[:, None])
    assert_accurate(kernels, x.T.copy(), 0, temperature[None])
    np.testing.assert_array_equal(
        smx.softmax(x, temperature=temperature), smx.softmax(x, temperature=temperature[:, None])
    )


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("shape", [(2_000_000,), (400_000, 3)])
def test_long_rows_do_not_drift(kernels, shape, dtype):
    if kernels is not smx and not torch.cuda.is_available():
        shape = (shape[0] // 8, *shape[1:])  # the interpreter is slow
    assert_accurate(kernels, logits(shape, dtype, 5), 0)
    assert_accurate(kernels, np.sort(logits(shape, dtype, 200), 0), 0)


def test_approx_does_not_drift():
    x = np.full(30_000_000, -17.3, np.float32)
    x[:64] = 0
    np.testing.assert_allclose(smx.softmax(x, approx=True)[0], 1 / (64 + (len(x) - 64) * np.exp(-17.3)), rtol=1e-3)


def test_many_tiny_terms_count(kernels):
    x = np.full(1_000_000, -98, np.float32)
    x[777] = 0
    assert_accurate(kernels, x, 0)


def test_float64_against_mpmath():
    for spread in [1, 30, 200]:
        x = logits(100, np.float64, spread)
        with mpmath.workdps(400):
            total = mpmath.log(mpmath.fsum(mpmath.exp(value) for value in x.tolist()))
            logs = [value - total for value in x.tolist()]
            pairs = [
                *zip(smx.log_softmax(x), logs, strict=True),
                *zip(smx.softmax(x), map(mpmath.exp, logs), strict=True),
            ]
            for result, exact in [*pairs, (smx.logsumexp(x), total)]:
                assert abs(float(result) - exact) <= max(8 * np.spacing(abs(result)), np.finfo(np.float64).tiny)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize(("shape", "axis"), [LAYOUTS[1], LAYOUTS[4], LAYOUTS[6]])
def test_approx(shape, axis, dtype):
    for spread, offset in [(3, 0), (12, 2000), (5, 1e5)]:
        x = logits(shape, dtype, spread, offset)
        np.testing.assert_allclose(smx.softmax(x, axis, approx=True), reference.softmax(x, axis), rtol=1e-3, atol=2e-38)


@pytest.mark.parametrize(("shape", "axis"), [LAYOUTS[1], LAYOUTS[4], LAYOUTS[6]])
def test_softmax_and_logsumexp(shape, axis):
    x = logits(shape, spread=10, offset=30)
    probabilities, log_sums = smx.softmax_and_logsumexp(x, axis, temperature=0.7)
    assert ulp_error(probabilities, reference.softmax(x, axis, 0.7)) <= 8
    assert (
        ulp_error(log_sums, reference.logsumexp(x, axis, 0.7), np.maximum(abs(log_sums), abs(x.max(axis)) / 0.7)) <= 8
    )


@pytest.mark.parametrize("bias_type", [np.float32, np.float64, np.int64])
def test_bias_is_added_with_one_rounding(kernels, bias_type):
    x, bias = logits((40, 100), offset=1000), logits(100, bias_type)
    np.testing.assert_array_equal(
        kernels.softmax(x, bias=bias), kernels.softmax((x.astype(np.float64) + bias).astype(np.float32))
    )


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_every_half_value_converts(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)[:, None]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(smx.logsumexp(values, 1).astype(np.float32), values[:, 0].astype(np.float32))
    wide = logits((5000, 1), spread=1) * np.geomspace(1e-9, 1e5, 5000, dtype=np.float32)[:, None]
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(smx.logsumexp(wide, 1, dtype=dtype), wide[:, 0].astype(dtype))
