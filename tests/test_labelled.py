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


@pytest.mark.parametrize("wrap", [lambda each: each, xr.DataArray], ids=["pandas", "xarray"])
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
    assert_allclose(smx.softmax(square, bias=bias), [[0.75, 0.25]] * 2)
    assert_allclose(smx.softmax(square.rename_axis("i"), "i", bias=bias.rename_axis("i")).T, [[0.25, 0.75]] * 2)
    assert_allclose(smx.softmax(FRAME, temperature=abs(FRAME[["a"]])[::-1]), smx.softmax(X, temperature=abs(X[:, 0])))
    levels = pd.Series(X[0], pd.MultiIndex.from_product([[0, 1]] * 2, names=[*"pq"]))
    assert_allclose(smx.softmax(levels, bias=-levels.swaplevel()), 0.25)


@pytest.mark.parametrize("wrap", [lambda each: each, xr.DataArray], ids=["pandas", "xarray"])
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
