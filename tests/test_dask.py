"""What is particular to Dask. The `smx` fixture runs the contract on it."""

import dask
import dask.array as da
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import softmaxx as smx


@pytest.mark.parametrize("dtype", reference.FLOATS[:3], ids=str)
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_cut_axis_keeps_the_accuracy(name, dtype):
    x = reference.logits((20, 3000), dtype, spread=10, offset=1000)
    x[0, 5] += 60
    result = getattr(smx, name)(da.from_array(x, (7, 450)), temperature=0.7)
    assert result.chunksize == (7, 450)
    assert reference.ulp_error(result.compute(), getattr(reference, name)(x, -1, 0.7)) <= (
        16 if dtype.itemsize > 2 else 1
    )


@given(
    st.lists(st.sampled_from([0.0, 1.5, -700, 1e308, -1e308, inf, -inf, -inf, nan]), min_size=2, max_size=6),
    st.integers(1, 3),
)
def test_special_rows_wherever_the_cuts_fall(row, size):
    cut = da.from_array(np.array(row), size)
    for function in smx.softmax, smx.log_softmax, smx.logsumexp:
        assert_allclose(function(cut).compute(), function(row), 1e-14, 1e-300)


def refuse(*arguments, **options):
    raise AssertionError("computed")


def test_nothing_is_computed_before_it_is_asked_for():
    x, labels = da.ones((6, 8), chunks=3), da.zeros(6, dtype=int, chunks=2)
    with dask.config.set(scheduler=refuse):
        results = [
            *smx.softmax_and_logsumexp(x, where=x > 0, temperature=labels + 2),
            smx.cross_entropy(x, labels),
            smx.sample(x, top_k=2),
            smx.activations.stochastic_binary(x),
            smx.activations.maxout(x, 2),
            smx.segment_logsumexp(x, [0, 1, 0, 1, 2, 2]),
        ]
    assert [each.compute().shape for each in results] == [each.shape for each in results]
    assert_allclose(results[2].compute(), np.log(8))


def test_chunks_draw_their_own_numbers():
    first, second = smx.activations.stochastic_binary(da.zeros((2, 100), chunks=(1, 100)), 0).compute()
    assert (first != second).any()


def test_odd_chunks():
    masked = da.ma.masked_greater(da.from_array(np.array([0.0, 0, 50]), 2), 9)
    assert smx.softmax(masked).compute().tolist() == [0.5, 0.5, None]
    assert_allclose(smx.logsumexp(masked).compute(), np.log(2))
    assert smx.logsumexp(da.zeros((0, 5), chunks=2)).compute() == -inf
    kept = (x := da.arange(6.0, chunks=2))[x > 3]
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        smx.softmax(kept)
    assert_array_equal(smx.softmax(kept.compute_chunk_sizes() * 0).compute(), [0.5, 0.5])


def test_a_task_starts_no_threads(run_python):
    printed = run_python("""
        import dask.array as da, softmaxx as smx
        from softmaxx.cpu.runtime import threads

        smx.set_num_threads(4)
        smx.softmax(da.ones((600, 600), chunks=300)).compute(scheduler="threads")
        print(threads.worker_count())
    """)
    assert printed == "0"


def test_a_cluster_with_little_memory_and_a_worker_that_dies(run_python, tmp_path):
    """The array is 3.2 GB, and each of the two workers may have 0.4."""
    printed = run_python(f"""
        import os, pathlib
        import dask.array as da, numpy as np, softmaxx as smx
        from distributed import Client, LocalCluster

        def logits(block_id=None):
            if block_id == (20, 1) and not (mark := pathlib.Path({str(tmp_path / "died")!r})).exists():
                mark.touch()
                os._exit(1)
            return np.full((100, 50_000), block_id[1], np.float32)

        if __name__ == "__main__":
            smx.softmax(da.ones((200, 100_000), "f4", chunks=(100, 50_000))).compute()  # compiles
            x = da.map_blocks(logits, chunks=((100,) * 40, (50_000,) * 4), dtype="f4", meta=np.empty((0, 0), "f4"))
            settings = dict(host="127.0.0.1", dashboard_address=None, local_directory={str(tmp_path)!r})
            with LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="400MB", **settings) as cluster:
                with Client(cluster):
                    columns = smx.softmax(x)[:, ::50_000].mean(0).compute(scheduler="distributed")
            print(np.allclose(columns * 50_000, np.exp(range(4)) / np.exp(range(4)).sum()))
    """)
    assert printed == "True" and (tmp_path / "died").exists()


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (smx.segment_softmax, {"segment_ids": [0, 1, 1]}),
        (smx.segment_logsumexp, {"segment_ids": [0, 1, 1]}),
        (smx.softmax, {"bias": [1.0, 2], "where": [True, False], "temperature": [1.0, 2, 3]}),
        (smx.cross_entropy, {"target": [0, 1, 1], "weight": [1.0, 2], "sample_weight": [1.0, 2, 3]}),
        (smx.kl_from_logits, {"q_logits": [[1.0, 2]] * 3}),
    ],
)
def test_a_lazy_result_keeps_the_arguments_as_they_were_passed(function, arguments):
    x, arrays = reference.logits((3, 2), np.float64), {name: np.array(each) for name, each in arguments.items()}
    result, expected = function(da.from_array(x, 2), **arrays), function(x, **arrays)
    for each in arrays.values():
        each[...] = 0
    assert_allclose(result.compute(), expected)


X, LABELS = reference.logits((8, 4), np.float64), np.arange(8) % 4
KEEP = np.array([1, 0, 0, 0, 1, 1, 0, 1], bool)  # one chunk is left empty


def chosen(array):
    return da.from_array(array, 2)[da.from_array(KEEP, 2)]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, labels: smx.softmax(x),
        lambda x, labels: smx.log_softmax(x.T, 0, temperature=labels + 1.0),
        lambda x, labels: smx.softmax_and_logsumexp(x, bias=X[0], where=x > -1)[1],
        lambda x, labels: smx.logsumexp(x, 1, b=abs(X[0])),
        lambda x, labels: smx.cross_entropy(x, labels, weight=abs(X[0]), reduction="none"),
        lambda x, labels: smx.cross_entropy(x, labels, weight=abs(X[0]), label_smoothing=0.1),
        lambda x, labels: smx.cross_entropy(x, labels, sample_weight=labels),
        lambda x, labels: smx.cross_entropy_and_grad(x, labels)[1],
        lambda x, labels: smx.distillation_loss(x, -x),
        lambda x, labels: smx.token_stats(x, labels, top_k=2).top_ids,
        lambda x, labels: smx.sample(x, temperature=0, num_samples=2),
        lambda x, labels: smx.segment_logsumexp(x.T, [0, 1, 1, 0]),
        lambda x, labels: smx.activations.stochastic_binary(x * 1e9),
        lambda x, labels: smx.activations.maxout_grad(x, smx.activations.maxout(x, 2), 2),
    ],
)
def test_rows_chosen_by_a_lazy_mask(call):
    with dask.config.set(scheduler=refuse):
        result = call(chosen(X), chosen(LABELS))
    assert_allclose(result.compute(), call(X[KEEP], LABELS[KEEP]))


def test_more_on_chunks_of_unknown_size():
    assert smx.is_distribution(smx.softmax(chosen(X), check_finite=True)) and not smx.is_distribution(chosen(abs(X)))
    draws = smx.sample(chosen(X * 0), num_samples=50, rng=0).compute()
    assert len(np.unique(draws, axis=0)) == 4 and set(draws.flat) == {0, 1, 2, 3}
    for labels in LABELS[KEEP], da.from_array(LABELS, 4)[da.from_array(KEEP, 4)]:
        with pytest.raises(ValueError, match="compute_chunk_sizes"):
            smx.cross_entropy(chosen(X), labels)
