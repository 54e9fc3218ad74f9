import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from reference import FLOATS, bound, logits, ulp_error

import softmaxx as smx


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("shape", "groups"), [((40_000,), 3000), ((40_000,), 2), ((500, 2, 3), 30)])
@pytest.mark.parametrize("ordered", [True, False])
def test_accuracy(shape, groups, ordered, dtype):
    x, ids = logits(shape, dtype, 20, 100), np.random.default_rng(1).integers(groups, size=shape[0])
    ids = np.sort(ids) if ordered else ids
    for function in smx.segment_softmax, smx.segment_log_softmax:
        assert ulp_error(function(x, ids), reference.by_segment(function.__name__, x, ids)) <= bound(dtype)
    exact = np.array([reference.logsumexp(x[ids == label], 0) for label in np.unique(ids)])
    assert ulp_error(smx.segment_logsumexp(x, ids)[np.unique(ids)], exact) <= bound(dtype)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=200), st.sampled_from(["u1", "i4", ">i8", "u8"]))
def test_a_group_has_the_same_bits_alone(ids, id_type):
    ids, x = np.array(ids, id_type), logits(len(ids), spread=30)
    members = ids == ids[0]
    assert_array_equal(smx.segment_softmax(x, ids)[members], smx.segment_softmax(x[members], ids[members]))


def test_special_groups():
    x, ids = [nan, -inf, inf, 1, -inf, 1, inf, inf, 7], [0, 1, 2, 0, 1, 2, 4, 4, 5]
    assert_array_equal(smx.segment_softmax(x, ids), [nan, 0, 1, nan, 0, 0, nan, nan, 1])
    assert_array_equal(smx.segment_log_softmax(x, ids), [nan, -inf, 0, nan, -inf, -inf, nan, nan, 0])
    assert_array_equal(smx.segment_logsumexp(x, ids), [nan, -inf, inf, -inf, inf, 7])


def test_sparse_ids_masks_integers_and_nothing():
    assert_array_equal(smx.segment_softmax([3, 9, 3], [2**63 - 1, 4, 2**63 - 1]), [0.5, 1, 0.5])
    masked = np.ma.array([0, 50, 0], mask=[0, 1, 0])
    assert smx.segment_softmax(masked, [0, 0, 0]).tolist() == [0.5, None, 0.5]
    assert_allclose(smx.segment_logsumexp(masked, [0, 0, 0]), [np.log(2)])
    assert smx.segment_softmax([], []).shape == smx.segment_logsumexp([], []).shape == (0,)
    assert smx.segment_softmax(np.zeros((2, 0)), [1, 0]).shape == (2, 0)


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([0, -1], ValueError, "holds -1 at index 1"),
        ([0], ValueError, "one id for each"),
        ([[0, 1]], ValueError, "one id for each"),
        ([0.0, 1.0], TypeError, "dtype float64"),
        ([0, 10**12], ValueError, "densely"),
        (np.ma.array([0, 1], mask=[0, 1]), ValueError, "masked"),
    ],
)
def test_bad_ids(ids, error, message):
    with pytest.raises(error, match=message):
        smx.segment_logsumexp([1.0, 2.0], ids)
