"""Small inputs on which other libraries go wrong. The answers are from mpmath."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import softmaxx as smx


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize("start", [1000, -1002])
def test_no_overflow_or_underflow(start):
    assert_allclose(smx.softmax(f32(0, 1, 2) + start), [0.09003057, 0.24472847, 0.66524096], rtol=3e-7)


def test_in_place():
    x = f32(1.5, -0.5, 2.5, 0)
    assert smx.softmax(x, out=x) is x
    assert_allclose(x, [0.24529360, 0.03319688, 0.66677713, 0.05473240], rtol=3e-7)


def test_small_entry_of_a_low_row():
    assert_allclose(smx.softmax(f32(-20, -100))[1], 1.8048514e-35, rtol=3e-7)


def test_dominant_class():
    assert_allclose(smx.log_softmax(f32(0, -20))[0], -2.0611536e-9, rtol=3e-7)
    assert_allclose(smx.logsumexp([0, -50], b=[1, 2]), 3.8574996959278356e-22, rtol=1e-15)


def test_long_row_sums_to_one():
    assert_allclose(smx.softmax(f32(0, *[-17] * 999_999)).sum(dtype=np.float64), 1, rtol=3e-7)


def test_half_type_sum():
    assert_array_equal(smx.log_softmax(np.zeros(70_000, np.float16)), np.float16(-11.156))


def test_tiny_temperature():
    assert_array_equal(smx.softmax(np.array([7, 8], np.float16), temperature=1e-4), [0, 1])


def test_temperature_on_an_offset():
    assert_allclose(smx.softmax(f32(1000, 1000.0625), temperature=0.03)[0], 0.11072732, rtol=3e-7)


def test_integers_do_not_wrap():
    assert_allclose(smx.softmax(np.array([1, 3], np.uint8)), [0.11920292, 0.88079708], rtol=1e-7)


def test_masked_array():
    assert_allclose(smx.logsumexp(np.ma.array(f32(0, 0, 50), mask=[0, 0, 1])), 0.69314718, rtol=1e-7)


def test_signed_weights():
    assert_allclose(smx.logsumexp([1, 2], b=[4, -1]), 1.2482015, rtol=1e-7)
