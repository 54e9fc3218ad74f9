"""What is particular to pandas and xarray. The `smx` fixture runs the contract on them."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import reference
import xarray as xr
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal, assert_series_equal

import softmaxx as smx
from softmaxx import activations

X = reference.logits((3, 4), np.float64)
FRAME = pd.DataFrame(X, pd.Index([7, 8, 9], name="person"), pd.Index([*"abcd"], name="mode"))
CUBE = xr.DataArray(FRAME, name="utility").assign_coords(age=("person", [30, 40, 50]))
EACH_KIND = pytest.mark.parametrize("wrap", [lambda each: each, xr.DataArray], ids=["pandas", "xarray"])
LOG_P = reference.log_softmax(X).astype(float)


def like_frame(values):
    return pd.DataFrame(values, FRAME.index, FRAME.columns)


@pytest.mark.parametrize(("axis", "number"), [("columns", 1), ("index", 0), ("mode", 1), (("person", "mode"), None)])
def test_axes_by_name(axis, number):
    assert_frame_equal(smx.softmax(FRAME, axis), like_frame(reference.softmax(X, number).astype(float)))


def test_results_keep_their_labels():
    assert_series_equal(smx.logsumexp(FRAME, 0), np.log(np.exp(FRAME).sum()))
    assert_series_equal(smx.softmax(FRAME["a"]), np.exp(FRAME["a"]) / np.exp(FRAME["a"]).sum())
    assert_series_equal(smx.sample(FRAME, temperature=0), pd.Series(X.argmax(1), FRAME.index))
    assert smx.token_stats(FRAME, top_k=2).top_ids.index.equals(FRAME.index)
    assert type(smx.logsumexp(FRAME)) is np.float64
    xr.testing.assert_allclose(smx.logsumexp(CUBE, "mode"), np.log(np.exp(CUBE).sum("mode")))
    xr.testing.assert_identical(activations.abs(CUBE), abs(CUBE))
    assert smx.logsumexp(CUBE, "person", keepdims=True).sizes == {"person": 1, "mode": 4}
    assert activations.maxout(CUBE, 2, "mode").age.equals(CUBE.age)


@EACH_KIND
def test_arguments_line_up_by_label(wrap):
    def backwards(values, index):
        return wrap(pd.Series(values, index).iloc[::-1])

    x, weights, labels, temperatures = wrap(FRAME), [1.0, 2, 3, 4], [3, 0, 1], [0.5, 1, 2]
    by_row, by_class = backwards(temperatures, FRAME.index), backwards(weights, FRAME.columns)
    assert_allclose(
        smx.softmax(x, bias=by_class, temperature=by_row), smx.softmax(X, bias=weights, temperature=temperatures)
    )
    assert_allclose(smx.softmax(x, 0, bias=by_row), smx.softmax(X, 0, bias=np.c_[temperatures]))
    assert_allclose(smx.kl_from_logits_and_grad(x, wrap(FRAME.iloc[::-1, ::-1]))[2], 0, atol=1e-16)
    target = backwards(labels, FRAME.index)
    assert_allclose(smx.cross_entropy(x, target, "mode", weight=by_class), smx.cross_entropy(X, labels, weight=weights))
    matrix = pd.DataFrame(reference.logits((5, 4), np.float64), pd.Index([*"vwxyz"], name="unit"), FRAME.columns)
    losses = smx.linear_cross_entropy(x, wrap(matrix.iloc[:, ::-1]), target, reduction="none")
    assert_allclose(losses, smx.cross_entropy(FRAME @ matrix.T, labels, reduction="none"))
    xr.testing.assert_allclose(xr.DataArray(activations.linear(x, wrap(matrix))), xr.DataArray(FRAME @ matrix.T))
    with pytest.raises(ValueError, match="bias lacks the label 'a'"):
        smx.softmax(x, bias=wrap(FRAME.iloc[0, 1:]))


def test_dimensions_go_by_name():
    square = xr.DataArray(X[:, :3], dims=("i", "j"))
    xr.testing.assert_allclose(smx.softmax(square, "j", bias=-square.T), square * 0 + 1 / 3)
    with pytest.raises(ValueError, match="bias has dimensions"):
        smx.softmax(square, bias=xr.DataArray([1, 2, 3], dims="k"))
    with pytest.raises(ValueError, match="axis is 'k'"):
        smx.softmax(square, "k")
    with pytest.raises(TypeError, match="Dataset"):
        smx.softmax(CUBE.to_dataset())


def test_which_axis_a_series_goes_along():
    square, bias = pd.DataFrame(np.zeros((2, 2)), [*"ab"], [*"ba"]), pd.Series([0, np.log(3)], [*"ab"])
    assert_allclose(smx.softmax(square, bias=bias.rename_axis("columns")), [[0.75, 0.25]] * 2)
    assert_allclose(smx.softmax(square, 0, bias=bias.rename_axis("index")).T, [[0.25, 0.75]] * 2)
    assert_allclose(smx.softmax(square.rename_axis("i"), "i", bias=bias.rename_axis("i")).T, [[0.25, 0.75]] * 2)
    assert_allclose(smx.softmax(FRAME, temperature=abs(FRAME[["a"]])[::-1]), smx.softmax(X, temperature=abs(X[:, 0])))
    levels = pd.Series(X[0], pd.MultiIndex.from_product([[0, 1]] * 2, names=[*"pq"]))
    assert_allclose(smx.softmax(levels, bias=-levels.swaplevel()), 0.25)


@EACH_KIND
def test_a_labelled_matrix(wrap):
    units = pd.Index([*"yz"], name="unit")
    matrix, bias = pd.DataFrame(X[:2] / 2, units, FRAME.columns), pd.Series([1.0, 5], units)
    upstream = pd.DataFrame(X[:, :2], FRAME.index, units)
    x, given, reversed_bias = wrap(FRAME), wrap(matrix.iloc[:, ::-1]), wrap(bias[::-1])
    given = given.T if wrap is xr.DataArray else given
    xr.testing.assert_allclose(
        xr.DataArray(activations.linear(x, given, reversed_bias)), xr.DataArray(FRAME @ matrix.T + bias)
    )
    found = activations.linear_grad(x, wrap(upstream.iloc[::-1, ::-1]), given, reversed_bias)
    expected = (upstream.T @ FRAME).iloc[:, ::-1]
    assert_allclose(found.hidden, upstream @ matrix)
    assert_allclose(found.weight, expected.T if wrap is xr.DataArray else expected)
    assert_allclose(found.bias, upstream.sum()[::-1])
    loss = smx.linear_cross_entropy(x, given, [0, 1, 1], weight=reversed_bias)
    assert_allclose(loss, smx.cross_entropy(FRAME @ matrix.T, [0, 1, 1], weight=bias))


def test_nullable_mixed_and_text_columns():
    frame = pd.DataFrame({"a": pd.array([0, None], "Float64"), "b": pd.array([0, 1], "Int8"), "c": [False, True]})
    assert_frame_equal(smx.softmax(frame), pd.DataFrame([[1 / 3] * 3, [np.nan] * 3], columns=[*"abc"]))
    assert smx.softmax(frame, where=frame.notna()).iloc[1].tolist() == [0, 0.5, 0.5]
    assert smx.softmax(frame["a"].astype("Float32")).dtype == np.float32
    assert_allclose(smx.cross_entropy(frame[["b", "c"]].astype(object), frame["b"]), np.log(2))
    with pytest.raises(TypeError, match="column 'name' of x"):
        smx.softmax(frame.assign(name=["p", "q"]))


def test_groups_of_any_labels():
    frame = pd.DataFrame({"trip": [*"bab"], "utility": [1.0, 5, 1]}, [5, 6, 7])
    shares = smx.segment_softmax(frame["utility"], frame["trip"].iloc[[1, 0, 2]])
    assert_series_equal(shares, pd.Series([0.5, 1, 0.5], frame.index, name="utility"))
    expected = np.log(np.exp(frame["utility"]).groupby(frame["trip"]).sum())
    assert_series_equal(smx.segment_logsumexp(frame["utility"], frame["trip"]), expected)
    assert smx.segment_logsumexp(frame["utility"][::2], frame["trip"]).index.tolist() == ["b"]
    assert smx.segment_logsumexp(CUBE, CUBE.age > 35).sizes == {"age": 2, "mode": 4}


@pytest.mark.parametrize("x", [FRAME, CUBE], ids=["pandas", "xarray"])
def test_in_place(x):
    x = x.copy(deep=True)
    assert smx.softmax(x, out=x) is x
    assert_allclose(x, reference.softmax(X).astype(float))
    assert_allclose(FRAME, X)


def test_xarray_around_dask_stays_lazy():
    result = smx.log_softmax(CUBE.chunk(2), "mode", temperature=(CUBE.age / 10).chunk(1))
    assert isinstance(result.data, da.Array)
    assert_allclose(result, reference.log_softmax(X, 1, np.c_[[3, 4, 5]]).astype(float))


def with_classes(classes):
    return FRAME.set_axis(pd.Index(classes, name="mode"), axis=1)


def by_person(values):
    return pd.Series(values, FRAME.index)


@EACH_KIND
@pytest.mark.parametrize(
    "call",
    [
        lambda x, wide, row: smx.kl_from_logits(x, wide),
        lambda x, wide, row: smx.kl_from_logits_and_grad(x, wide),
        lambda x, wide, row: smx.distillation_loss(x, wide),
        lambda x, wide, row: smx.cross_entropy(x, wide),
        lambda x, wide, row: smx.cross_entropy(x, [0, 1, 2], weight=row),
        lambda x, wide, row: smx.softmax(x, bias=row),
        lambda x, wide, row: smx.sample(x, where=row > 0),
        lambda x, wide, row: smx.logsumexp(x, b=wide),
        lambda x, wide, row: smx.softmax_grad(x, wide),
        lambda x, wide, row: activations.linear(x, wide),
        lambda x, wide, row: activations.linear(X[:, :3], x.T, row),
        lambda x, wide, row: activations.linear_grad(X[:, :3], wide, x.T),
        lambda x, wide, row: activations.rbf(X[:, :3], x.T, abs(row)),
        lambda x, wide, row: smx.linear_cross_entropy(X[:, :3], x.T, wide),
    ],
)
def test_an_extra_class_raises(wrap, call):
    with pytest.raises(ValueError, match="has the extra label 'd'"):
        call(wrap(FRAME.iloc[:, :3]), wrap(FRAME), wrap(FRAME.iloc[0]))


@EACH_KIND
def test_extra_rows_are_selected(wrap):
    losses = smx.cross_entropy(wrap(FRAME[1:]), wrap(by_person([*"dab"])), reduction="none")
    assert_allclose(losses, -LOG_P[[1, 2], [0, 1]])


def test_an_argument_that_fits_two_axes_raises():
    keep = pd.Series([True, False, True, True, True, True])
    for shape in (4, 3), (6, 6):
        with pytest.raises(ValueError, match=r"more than one axis.*where.rename_axis\('index'\)"):
            smx.softmax(pd.DataFrame(np.zeros(shape)), "index", where=keep)
    assert_allclose(smx.softmax(pd.DataFrame(np.zeros((6, 3))), "index", where=keep)[0], keep / 5)
    square = pd.DataFrame(X[:, :3]).rename_axis(index="i", columns="j")
    assert_allclose(smx.softmax(square, bias=-square.T), 1 / 3)


@EACH_KIND
@pytest.mark.parametrize(
    "classes",
    [[3, 2, 0, 1], [1, 2, 3, 4], [-1, 10, 20, 30], [2.0, 0.5, 1, 0], [*"abcd"], pd.date_range("2020", periods=4)],
    ids=str,
)
def test_a_target_names_its_class(wrap, classes):
    frame, positions = with_classes(classes), [3, 1, 1]
    x, target, expected = wrap(frame), wrap(by_person(frame.columns[positions])[::-1]), LOG_P[range(3), positions]
    assert_allclose(smx.cross_entropy(x, target, reduction="none"), -expected)
    assert_allclose(smx.cross_entropy_and_grad(x.T, target, 0)[1].T, (np.exp(LOG_P) - np.eye(4)[positions]) / 3)
    assert_allclose(smx.token_stats(x, target).log_prob, expected)
    matrix, hidden = wrap(frame.T.rename_axis(columns="feature")), pd.DataFrame(np.eye(3), FRAME.index, FRAME.index)
    hidden = wrap(hidden.rename_axis(columns="feature"))
    assert_allclose(smx.linear_cross_entropy(hidden, matrix, target, reduction="none"), -expected)

    ids, logs = smx.sample(x, return_log_prob=True, rng=0)
    assert_allclose(smx.token_stats(x, ids).log_prob, logs)
    best = smx.token_stats(x, top_k=1).top_ids.squeeze()
    assert_allclose(smx.cross_entropy(x, best, reduction="none"), -LOG_P.max(1))


def test_integer_labels_are_not_positions():
    frame = pd.DataFrame([[5.0, 0]], columns=[1, 0])
    assert_allclose(smx.cross_entropy(frame, pd.Series([1])), np.log1p(np.exp(-5)))
    assert_allclose(smx.cross_entropy(frame.set_axis([True, False], axis=1), pd.Series([1])), np.log1p(np.exp(-5)))
    assert smx.sample(frame, temperature=0).tolist() == [1]
    with pytest.raises(ValueError, match="row 1 of logits holds NaN"):
        smx.sample(pd.DataFrame([[5.0, 0], [np.nan, 0]], columns=[-1, 1]), temperature=0)
    scores = pd.DataFrame([[1.0, 0]] * 4, columns=[1, 0])  # right 3 times in 4, so the odds should be 3
    assert_allclose(smx.fit_temperature(scores, pd.Series([1.0, 1, 1, 0])), 1 / np.log(3), 1e-6)


@pytest.mark.parametrize(
    ("classes", "target", "options"),
    [
        ([*"abcd"], ["d", -100, "b"], {}),
        ([*"abcd"], [3, 0, 1], {"ignore_index": 0}),
        ([*"abcd"], by_person([*"dab"]).astype("category"), {"ignore_index": "a"}),
        ([10, 20, 30, 40], [40, -100, 20], {}),
        ([10, 20, 30, 40], [3, -100, 1], {}),
        ([10, 20, 30, 40], by_person([40, 3, 20]), {"ignore_index": 3}),
        ([3, 2, 0, 1], by_person([1, 3, 2]), {"ignore_index": 3}),
        (pd.CategoricalIndex([3, 2, 0, 1]), by_person([1, -100, 2]).astype("Int64"), {}),
    ],
)
def test_ignore_index_is_a_value_of_the_target(classes, target, options):
    losses = smx.cross_entropy(with_classes(classes), target, reduction="none", **options)
    assert_allclose(losses, [-LOG_P[0, 3], 0, -LOG_P[2, 1]])


@pytest.mark.parametrize(
    ("classes", "target", "options", "message"),
    [
        ([1, 2, 3, 4], [1, 2, 3], {}, "labels or positions"),
        ([1, "b", "c", "d"], by_person([1, 1, 1]), {}, "labels or positions"),
        ([10, 20, 30, 40], [10, 0, 20], {}, "holds 0, which is none of the classes"),
        ([10, 20, 30, 40], by_person([0, 1, 2]), {}, "holds 0, which is none of the classes"),
        ([*"abcd"], by_person(["a", "e", "b"]), {}, "holds 'e', which is none of the classes"),
        ([*"abcd"], by_person(["a", None, "b"]), {}, "which is none of the classes"),
        ([*"abca"], [*"abc"], {}, "the label 'a' repeats"),
        ([*"abcd"], [*"abc"], {"ignore_index": 0}, "pass a label, as 'a'"),
        ([-100, 0, 100, 200], by_person([-100, 0, 0]), {}, "both names a class and leaves a row out"),
    ],
)
def test_an_unclear_target_raises(classes, target, options, message):
    with pytest.raises(ValueError, match=message):
        smx.cross_entropy(with_classes(classes), target, **options)


def test_lazy_targets_and_ids():
    x = xr.DataArray(with_classes([3, 2, 0, 1])).chunk(2)
    ids = smx.sample(x, temperature=0)
    losses = smx.cross_entropy(x, ids, reduction="none")
    assert isinstance(ids.data, da.Array) and isinstance(losses.data, da.Array)
    assert_allclose(losses, -LOG_P.max(1))


def test_negatives_name_their_classes():
    hidden, matrix, noise = pd.DataFrame(np.eye(3), columns=FRAME.index), FRAME.T, smx.NoiseDistribution([1] * 4)
    target, shared = [3, 0, 1], [2, 2, 0, 1]
    expected = np.logaddexp(0, -X[range(3), target]) + (np.logaddexp(0, X[:, shared]) * (np.c_[target] != shared)).sum(
        1
    )
    for negatives in pd.Series([*"ccab"]), pd.DataFrame([[*"ccab"]] * 3):
        losses = smx.negative_sampling_loss(hidden, matrix, [*"dab"], noise, negatives, reduction="none")
        assert_allclose(losses, expected)
    with pytest.raises(ValueError, match="gradient of linear_weight is sparse"):
        smx.nce_loss_and_grad(hidden, matrix.iloc[:, ::-1], target, noise, 2)
    with pytest.raises(ValueError, match="gradient of linear_bias is sparse"):
        smx.nce_loss_and_grad(hidden, matrix, target, noise, 2, linear_bias=matrix[7][::-1])


@EACH_KIND
@pytest.mark.parametrize("keys", [[1, 1, 2, 2], [20240001, 20240001, -3, -3]])
def test_integer_ids_are_keys(wrap, keys):
    x = pd.Series([1.0, 2, 3, 4])
    expected = np.log(np.exp(x).groupby(np.array(keys)).sum())
    for ids in wrap(pd.Series(keys)[::-1]), keys, np.array(keys, ">i8"):
        found = xr.DataArray(smx.segment_logsumexp(wrap(x), ids)).to_series()
        assert_series_equal(found, expected, check_names=False)
        assert_allclose(smx.segment_log_softmax(wrap(x), ids), x - expected[keys].to_numpy())


def test_the_labels_of_counts_are_not_dropped():
    hidden, matrix, counts = FRAME.iloc[:1, :2], FRAME.iloc[:, :2].set_axis([*"xyz"]), pd.Series([1, 2, 9], [*"xyz"])
    expected = smx.nce_loss(X[:1, :2], X[:, :2], [0], smx.NoiseDistribution([1, 2, 9]), [1])
    assert_allclose(smx.nce_loss(hidden, matrix, ["x"], smx.NoiseDistribution(counts), ["y"]), expected)
    with pytest.raises(ValueError, match="in another order"):
        smx.nce_loss(hidden, matrix, ["x"], smx.NoiseDistribution(counts[::-1]), ["y"])
    with pytest.raises(ValueError, match="sort_index"):
        smx.HierarchicalSoftmax(pd.Series([0, 1, 1]).value_counts(), 2)
