import numpy as np
import pytest
import scipy.special
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from reference import logits, ulp_error, widen

import softmaxx as smx


@pytest.mark.parametrize(("shape", "axis"), [((50, 7), 1), ((20, 300), 1), ((300, 20), 0), ((30_000,), None)])
def test_positive_weights_are_accurate(shape, axis):
    x, b = logits(shape, np.float64, 10), abs(logits(shape, np.float64, seed=1))
    exact = np.log((b * np.exp(widen(x))).sum(axis))
    assert ulp_error(smx.logsumexp(x, axis, b=b), exact, np.maximum(abs(exact), abs(x.max(axis)))) <= 8


def test_signs_and_broadcasting_match_scipy():
    x, b = logits(9, np.float64), logits((40, 9), np.float64, seed=1)
    options = {"b": b, "keepdims": True, "return_sign": True}
    assert_allclose(smx.logsumexp(x, 1, **options), scipy.special.logsumexp(x, 1, **options), atol=1e-12)


@pytest.mark.parametrize(
    ("x", "b", "expected"),
    [
        ([1, 1], [1, -1], (-inf, 0)),
        ([0, nan], [-1, 0], (0, -1)),
        ([0, inf], [1, 0], (0, 1)),
        ([0, inf], [1, -2], (inf, -1)),
        ([inf, inf], [1, -2], (nan, nan)),
        ([0, 1], [inf, 1], (inf, 1)),
        ([0, 1], [nan, 1], (nan, nan)),
        ([0, 0], [5e-324, 0], (np.log(5e-324), 1)),
        ([0, 0], [1e308, 0], (np.log(1e308), 1)),
        ([0, 0], [1e308, 1e308], (709.889355822726, 1)),
        ([0, -800], [1e-300, 1e300], (-109.22447210178629, 1)),
        ([1e300, 0], [5e-324, 1], (1e300, 1)),
        ([-inf, -inf], None, (-inf, 0)),
        ([nan, 0], None, (nan, nan)),
        ([-5, -inf], None, (-5, 1)),
    ],
)
def test_edges(x, b, expected):
    assert_allclose(
        smx.logsumexp(np.float64(x), b=None if b is None else np.float64(b), return_sign=True), expected, rtol=1e-15
    )


def test_a_negative_sum_has_no_log():
    assert_array_equal(smx.logsumexp([1, 2], b=[1, -1]), nan)
