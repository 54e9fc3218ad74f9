import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal
from reference import FLOATS, logits

# The first, the last and every other entry of a row: as given, in softmax, and in log_softmax. Then logsumexp.
SPECIAL = [
    ((nan, 1, 2), (nan, nan, nan), (nan, nan, nan), nan),
    ((1, nan, -inf), (nan, nan, nan), (nan, nan, nan), nan),
    ((inf, nan, 1), (nan, nan, nan), (nan, nan, nan), nan),
    ((-inf, nan, -inf), (nan, nan, nan), (nan, nan, nan), nan),
    ((-inf, -inf, -inf), (0, 0, 0), (-inf, -inf, -inf), -inf),
    ((-inf, 3, -inf), (0, 1, 0), (-inf, 0, -inf), 3),
    ((inf, 1, -inf), (1, 0, 0), (0, -inf, -inf), inf),
    ((1, inf, 6e4), (0, 1, 0), (-inf, 0, -inf), inf),
    ((inf, inf, 1), (nan, nan, nan), (nan, nan, nan), inf),
]


def assert_same(result, expected):
    assert_array_equal(result.astype(np.float64), np.asarray(expected).astype(np.float64))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("length", "order"), [(3, "C"), (101, "C"), (20_000, "C"), (600, "F")])
def test_special_rows_leave_the_others_alone(smx, length, order, dtype):
    def rows(column):
        return [[case[column][0], *[case[column][2]] * (length - 2), case[column][1]] for case in SPECIAL]

    plain = np.asarray(logits((2 * len(SPECIAL), length), dtype), order=order)
    x = plain.copy(order)
    x[::2] = rows(0)
    log_sums = [case[3] for case in SPECIAL]
    functions = [(smx.softmax, rows(1)), (smx.log_softmax, rows(2)), (lambda x: smx.logsumexp(x, -1), log_sums)]
    if dtype == np.float32:
        functions += [
            (lambda x: smx.softmax(x, approx=True), rows(1)),
            (lambda x: smx.softmax(x, temperature=0.3), rows(1)),
            (lambda x: smx.log_softmax(x, temperature=7.0), rows(2)),
            (lambda x: smx.softmax_and_logsumexp(x)[0], rows(1)),
            (lambda x: smx.softmax_and_logsumexp(x)[1], log_sums),
            (lambda x: smx.logsumexp(x, -1, b=1), log_sums),
        ]
    for function, expected in functions:
        result = function(x)
        assert_same(result[::2], expected)
        assert_same(result[1::2], function(plain)[1::2])


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("approx", [False, True])
def test_one_finite_entry_gives_exactly_one(smx, dtype, approx):
    x = np.full((20_000, 3), -inf, dtype)
    x[:, 1] = logits(20_000, dtype, 50)
    assert (smx.softmax(x, approx=approx) == [0, 1, 0]).all()
    assert smx.softmax(logits((20_000, 3), dtype, 20), approx=approx).max() <= 1


def test_dropped_entries_may_hold_anything(smx):
    x, keep = np.array([[nan, 0, inf, 0], [nan, inf, 1, 2]]), [[False, True, False, True], [False] * 4]
    assert_array_equal(smx.softmax(x, where=keep, check_finite=True), [[0, 0.5, 0, 0.5], [0] * 4])
    assert_array_equal(smx.logsumexp(x, 1, where=keep, b=[nan, 1, inf, 0]), [0, -inf])


def test_empty_rows_and_no_rows(smx):
    for function in smx.softmax, smx.log_softmax, smx.softmax_and_logsumexp:
        with pytest.raises(ValueError, match="empty"):
            function(np.zeros((3, 0)))
    assert_array_equal(smx.logsumexp(np.zeros((3, 0)), 1, return_sign=True), [[-inf] * 3, [0] * 3])
    assert smx.logsumexp([]) == -inf
    assert smx.softmax(np.zeros((0, 3))).shape == (0, 3)
    assert smx.logsumexp(np.zeros((0, 3)), 1).shape == (0,)


@pytest.mark.parametrize("bad", [nan, inf])
def test_check_finite_names_the_first_index(smx, bad):
    if getattr(smx, "is_traced", None) is True:
        pytest.skip("a trace has no values to check")
    x = np.asfortranarray(logits((4, 5)))
    x[0, 0], x[2, 3], x[3, 1] = -inf, bad, bad
    before = x.copy()
    with pytest.raises(ValueError, match=rf"x is {bad} at index \(2, 3\)"):
        smx.softmax(x, check_finite=True, out=x)
    assert_array_equal(x, before)
    with pytest.raises(ValueError, match=r"x \+ bias is inf at index \(1,\)"):
        smx.log_softmax(np.float32([0, 3e38]), bias=np.float32(3e38), check_finite=True)
