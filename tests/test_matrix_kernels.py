"""The kernels on whole matrices, and those on ragged rows, bound directly and checked against NumPy.

Every array lies hard against a page that may not be touched, so a stray access ends the process.
"""

import ctypes
import mmap
import pickle
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from softmaxx.core import iteration, kernels, splitmix
from softmaxx.core.iteration import Argument, ArrayLayout
from softmaxx.cpu.runtime.threads import ThreadConfig
from softmaxx.cpu.tiling import matrices, rows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the guard pages need mprotect")

# The order in memory; the types of x, of the matrix and of the ids; the length of a row.
CASES = [("C", "f4", "f4", "i8", 149), ("F", "f8", ml_dtypes.bfloat16, "i4", 5), ("reversed", "f4", ">f8", "i2", 33)]
cases = pytest.mark.parametrize(("order", "real", "stored", "integer", "width"), CASES)


def guarded(values, order="C"):
    values = np.asarray(values)
    if order == "F":
        return guarded(values.T).T
    if order == "reversed" and values.ndim:
        return np.flip(guarded(np.flip(values)))
    room = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for page in 0, mmap.PAGESIZE + room:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + page), mmap.PAGESIZE, 0) == 0
    array = np.ndarray(values.shape, values.dtype, block, mmap.PAGESIZE + room - values.nbytes)
    array[...] = values
    return array


def run(kernel, order="C", threads=3, **operands):
    """Returns the operands by name, with the results filled in."""
    arrays = {name: guarded(value, order) for name, value in operands.items()}
    layouts = [ArrayLayout(name, each.shape, each.strides, each.dtype) for name, each in arrays.items()]
    matrices.bind(kernel, layouts, ThreadConfig(threads))(*arrays.values())
    return arrays


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def some_ids(shape, classes, dtype):
    """With some on each side of the valid range."""
    ids = np.random.default_rng(1).integers(-2, classes + 2, shape).astype(dtype)
    ids.flat[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    return ids, (ids >= 0) & (ids < classes)


def uniforms(seed, places):
    with np.errstate(over="ignore"):
        return splitmix.bits(np.int64(seed * 2.0**splitmix.BITS), places) * 2.0**-splitmix.BITS


SIZES = [(7, 900, 50), (1, 1, 1), (0, 4, 3), (3, 0, 3), (2, 5, 0)]  # K, N, V


@cases
@pytest.mark.parametrize(("k", "n", "v"), SIZES)
def test_gather_and_scatter(order, real, stored, integer, width, k, n, v):
    x, scales, matrix = normal((n, width), real), normal((k, n), real, 2), normal((v, width), stored, 3)
    bias, (ids, is_valid) = normal(v, stored), some_ids((k, n), v, integer)
    chosen, biases = np.zeros((k, n, width)), np.where(ids < 0, -np.inf, np.nan)
    chosen[is_valid], biases[is_valid] = matrix[ids[is_valid]], bias[ids[is_valid]]

    found = run(kernels.GatherDot(), order, x=x, matrix=matrix, ids=ids, bias=bias, scores=scales)
    assert_allclose(found["scores"], np.einsum("knd,nd->kn", chosen, x) + biases, atol=1e-4)
    found = run(kernels.GatherSum(), order, x=scales, matrix=matrix, ids=ids, out=x)
    assert_allclose(found["out"], np.einsum("knd,kn->nd", chosen, scales), atol=1e-4)

    sums, start = np.zeros((v, width)), matrix.astype(real if matrix.itemsize == 2 else stored)
    np.add.at(sums, ids[is_valid], (scales[..., None] * x)[is_valid])
    given = {"x": x, "unused": bias, "ids": ids, "scales": scales}
    assert_allclose(run(kernels.ScatterAdd(False), order, **given, out=start)["out"], sums, atol=1e-4)
    one, many = (run(kernels.ScatterAdd(True), order, t, **given, factor=-0.5, out=start)["out"] for t in (1, 4))
    assert_allclose(one, start - 0.5 * sums, atol=1e-4)
    assert_array_equal(one, many)


def test_rows_of_no_length():
    empty, ids = np.zeros((2, 0), "f4"), np.array([[0.0, np.nan]])
    found = run(kernels.GatherDot(), x=empty, matrix=empty, ids=ids, scores=np.ones((1, 2), "f4"))
    assert found["scores"].tolist() == [[0, -np.inf]]
    assert not run(kernels.SquaredDistances(), x=empty, centers=empty, out=np.ones((2, 2), "f4"))["out"].any()


def test_scatter_into_a_half_type():
    given = {"x": np.ones((2, 3), "f4"), "ids": [[1, 1]], "scales": [[2, 3]], "out": np.ones((2, 3), "f2")}
    assert run(kernels.ScatterAdd(False), **given)["out"].tolist() == [[0] * 3, [5] * 3]


@pytest.mark.parametrize(("dtype", "shape"), [("f8", (3, 1667)), ("f4", (5, 1))])
def test_alias_sampling(dtype, shape):
    table = guarded(np.stack([np.linspace(0, 1, 37), np.arange(37)[::-1]], 1).astype(dtype))
    ids, places = guarded(np.zeros(shape, np.int64)), np.arange(np.prod(shape)).reshape(shape)
    for classes in 37, 0:
        arrays = {"x": np.array(0.25), "chances": table[:classes, 0], "aliases": table[:classes, 1], "ids": ids}
        layouts = [ArrayLayout(name, each.shape, each.strides, each.dtype) for name, each in arrays.items()]
        matrices.bind(kernels.AliasSample(), layouts, ThreadConfig(3))(0.25, *list(arrays.values())[1:])
        own = (uniforms(0.25, places) * 37).astype(int)
        expected = np.where(uniforms(0.25, ids.size + places) < table[own, 0], own, table[own, 1])
        assert_array_equal(ids, expected if classes else -1)


CHILDREN = np.array([[~1, ~2], [0, 1], [2, ~3], [3, 4]])


def search(order, x, matrix, children, k):
    given = {"x": x, "matrix": matrix, "children": children}
    ids = np.zeros((len(x), k), np.int64)
    best = run(kernels.TreeTopK(), order, **given, ids=ids, log_probs=ids.astype(x.dtype))
    return best["ids"], best["log_probs"], run(kernels.TreeSample(), order, **given, seed=0.5, ids=ids)["ids"]


@cases
def test_trees(order, real, stored, integer, width):
    x, matrix = normal((600, width), real) / width, normal((4, width), stored, 1)
    x[0, 0] = np.nan
    ids, log_probs, draws = search(order, x, matrix, CHILDREN.astype(integer), 6)
    right = 1 / (1 + np.exp(-x[1:].astype("f8") @ matrix.astype("f8").T))
    a, b, c, d = right.T
    p = np.stack([(1 - a) * (1 - b), (1 - a) * b, a * (1 - c), a * c * (1 - d), a * c * d], 1)
    assert_allclose(np.exp(log_probs[1:, :5]), -np.sort(-p), rtol=1e-5)
    assert_allclose(np.exp(log_probs[1:, :5]), np.take_along_axis(p, ids[1:, :5], 1), rtol=1e-5)
    assert {*ids[0], *draws[0], *ids[:, 5]} == {-1}
    assert_allclose(np.bincount(draws[1:].ravel()) / draws[1:].size, p.mean(0), atol=0.03)


@pytest.mark.parametrize("children", [[[~0, ~0]], [[~1000, ~1000]]])
def test_a_broken_tree_gives_no_leaf(children):
    ids, _, draws = search("C", normal((2, 149), "f4"), normal((1, 149), "f4"), np.array(children), 3)
    assert {*ids.flat, *draws.flat} == {-1}


@cases
@pytest.mark.parametrize(("n", "k"), [(301, 70), (1, 1), (9, 32)])
def test_squared_distances(order, real, stored, integer, width, n, k):
    x, centers = normal((n, width), real), normal((k, width), stored, 1)
    out = run(kernels.SquaredDistances(), order, x=x, centers=centers, out=np.zeros((n, k), real))["out"]
    assert_allclose(out, ((x[:, None] - centers.astype("f8")) ** 2).sum(-1), rtol=1e-5)


def run_ragged(kernel, bounds, result, **inputs):
    """An operand is [entries, columns], or [groups, columns] if it has a number for each row."""
    name, values = result
    arrays = {key: guarded(each) for key, each in {**inputs, "bounds": bounds, name: values}.items()}

    def argument(key, array):
        if key == "bounds":
            return Argument(key, array.dtype, (0, array.itemsize, 0), True)
        per_row, (outer, inner) = key in ("logsumexp", "grad_scale"), array.strides
        return Argument(key, array.dtype, (inner, outer, 0) if per_row else (inner, 0, outer), per_row)

    arguments, (length, columns) = [argument(*each) for each in arrays.items()], inputs["x"].shape
    layout = iteration.ragged((columns, len(bounds) - 1, length), [each.strides for each in arguments])
    rows.bind(kernel, inputs["x"].dtype, layout, arguments, ThreadConfig(2))(*arrays.values())
    return arrays[name]


@pytest.mark.parametrize(("columns", "real", "integer"), [(1, "f4", "i4"), (2, "f8", "i8"), (19, "f4", "i4")])
@pytest.mark.parametrize("sizes", [[0, 3, 1, 0, 0, 70, 30000, 16] + [0] * 600, [0, 0]], ids=["mixed", "empty"])
def test_ragged_rows(columns, real, integer, sizes):
    bounds, group = np.cumsum([0, *sizes]).astype(integer), np.repeat(np.arange(len(sizes)), sizes)
    x, upstream = (normal((len(group), columns), real, seed) for seed in (0, 1))
    scales = normal((len(sizes), columns), real)

    def sums(terms):
        np.add.at(totals := np.zeros(scales.shape), group, terms)
        return totals

    def check(kernel, expected, name="out", **inputs):
        found = run_ragged(kernel, bounds, (name, np.full(expected.shape, np.nan, real)), **inputs)
        assert_allclose(found, expected, rtol=1e-4, atol=1e-5)

    with np.errstate(divide="ignore"):
        logsumexp = np.log(sums(np.exp(x)))
    p = np.exp(logs := x - logsumexp[group])
    check(kernels.Softmax("probabilities"), p, x=x)
    check(kernels.Softmax("logs"), logs, x=x)
    check(kernels.Softmax("logsumexp"), logsumexp, "logsumexp", x=x)
    check(kernels.Softmax("logsumexp_grad"), p * scales[group], x=x, grad_scale=scales)
    check(kernels.SoftmaxGrad(), p * (upstream - sums(p * upstream)[group]), x=p.astype(real), grad_output=upstream)
    check(kernels.SoftmaxGrad(True), upstream - p * sums(upstream)[group], x=logs.astype(real), grad_output=upstream)


def test_kernels_are_values():
    each = [kernels.Maxout(), kernels.Deviation(), kernels.Softmax("logs"), kernels.ScatterAdd(True)]
    assert len({*each, *pickle.loads(pickle.dumps(each))}) == len(each)
    assert repr(each[::3]) == "[Maxout(), ScatterAdd(accumulates=True)]"
