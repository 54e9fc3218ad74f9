"""The other kinds of array, each beside what its users have. The entries are called as those of peers.py are.

A case's note names the kind. For pandas and xarray the peer is softmaxx on the bare array, which shows the overhead.
"""

import functools

import numpy as np


def _on_jax(function, case, x, options):
    import jax

    x, labels = jax.device_put((x, options.get("other")))
    upstream = function(x, labels)

    def with_gradient(x, labels, upstream):
        result, pull_back = jax.vjp(lambda x: function(x, labels), x)
        return result, pull_back(upstream)

    job, inputs = (with_gradient, (x, labels, upstream)) if case.backward else (function, (x, labels))
    job = {"eager": job, "jit": jax.jit(job), "jit of vmap": jax.jit(jax.vmap(job))}[case.note]
    return lambda: jax.block_until_ready(job(*inputs)) if case.backward else job(*inputs).block_until_ready()


def _on_dask(function, case, x):
    import dask.array as da

    rows, columns = x.shape
    chunks = da.from_array(x, (rows // 4, columns // 4) if "cut" in case.note else (rows // 16, columns)).persist()
    return lambda: function(chunks).persist()


def softmaxx(case, x, options):
    import softmaxx

    function = getattr(softmaxx, case.function, None) or getattr(softmaxx.activations, case.function)
    function = function if case.function in ("cross_entropy", "tanh") else functools.partial(function, axis=case.axis)
    if case.note == "pandas":
        import pandas

        return functools.partial(function, pandas.DataFrame(x, copy=False))
    if case.note == "xarray":
        import xarray

        return functools.partial(
            function, xarray.DataArray(x, [(f"axis{i}", np.arange(n)) for i, n in enumerate(x.shape)])
        )
    if case.note.startswith("Dask"):
        return _on_dask(function, case, x)
    return _on_jax(lambda x, labels: function(x) if labels is None else function(x, labels), case, x, options)


def bare(case, x, options):
    import softmaxx

    return functools.partial(getattr(softmaxx, case.function), x, case.axis)


def jax(case, x, options):
    import jax

    def function(x, labels):
        if labels is not None:
            return (jax.nn.logsumexp(x, -1) - jax.numpy.take_along_axis(x, labels[:, None], -1)[:, 0]).mean()
        return jax.numpy.tanh(x) if case.function == "tanh" else getattr(jax.nn, case.function)(x, case.axis)

    return _on_jax(function, case._replace(note="jit") if case.note == "eager" else case, x, options)


def dask(case, x, options):
    import dask.array as da

    def function(x):
        top = x.max(case.axis, keepdims=True)
        exps = da.exp(x - top)
        total = exps.sum(case.axis, keepdims=True)
        results = {"softmax": lambda: exps / total, "log_softmax": lambda: x - (top + da.log(total))}
        return results.get(case.function, lambda: top + da.log(total))()

    return _on_dask(function, case, x)


def floor(case, x, options):
    if case.note.startswith("Dask"):
        return _on_dask(lambda x: x.sum() if case.function == "logsumexp" else x.map_blocks(np.copy), case, x)
    return None


PEERS = {"floor": floor, "softmaxx": softmaxx, "bare array": bare, "JAX": jax, "Dask": dask}
