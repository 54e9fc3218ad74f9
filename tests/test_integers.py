"""Integer logits beyond 2**53 give what their differences give."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import softmaxx

SMALL = np.array([[1, 0, 3], [5, 5, 2]])
OFFSETS = [np.int64(2**53), np.int64(-(2**63)), np.uint64(2**64 - 6)]
CALLS = {
    "softmax": lambda smx, x: smx.softmax(x, temperature=0.7),
    "log_softmax": lambda smx, x: smx.log_softmax(x, 0),
    "cross_entropy": lambda smx, x: smx.cross_entropy(x, np.array([0, 2])),
    "kl_from_logits": lambda smx, x: smx.kl_from_logits(SMALL[::-1] * 1.0, x),
    "segment_softmax": lambda smx, x: smx.segment_softmax(x, np.array([4, 4])),
    "sample": lambda smx, x: smx.sample(x, top_k=1, rng=0),
}


def shifted(offset):
    return SMALL.astype(offset.dtype) + offset


@pytest.mark.parametrize(("name", "offset"), list(zip(CALLS, OFFSETS * 2, strict=True)))
def test_a_shift_changes_nothing(smx, name, offset):
    assert_allclose(CALLS[name](smx, shifted(offset)), CALLS[name](softmaxx, SMALL), 1e-6)


def test_the_logsumexp_keeps_the_shift(smx):
    p, total = smx.softmax_and_logsumexp(np.array([[2**53 + 1, 2**53]]))
    assert_allclose(p, [[0.7310585786, 0.2689414214]], 1e-6)
    assert_allclose(total, [2.0**53], 1e-6)


def test_dropped_and_far_entries_do_not_set_the_shift():
    x, expected = np.array([2**62, 2**53 + 1, 2**53, -(2**63)]), [0, *softmaxx.softmax([1, 0]), 0]
    assert_allclose(softmaxx.softmax(x, where=x < 2**62, out=np.empty(4)), expected, 1e-15)
    assert_allclose(softmaxx.softmax(np.ma.masked_equal(x, 2**62)).filled(0), expected, 1e-15)


def test_other_rows_keep_their_bits():
    assert_array_equal(softmaxx.softmax(np.vstack([SMALL, SMALL + 2**60]))[:2], softmaxx.softmax(SMALL))


def test_fit_temperature():
    x, labels = np.tile([1, 0], (4, 1)), [0, 0, 0, 1]
    assert softmaxx.fit_temperature(x + 2**60, labels) == pytest.approx(1 / np.log(3))
