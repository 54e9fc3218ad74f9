"""Every family of functions, on types, layouts and options that no other suite has, to find the slowest paths.

Each entry has our call and the plain formula, of the same arrays. The formula runs on PyTorch, on JAX under jit, and on
SciPy. A gradient is with respect to the arrays that the entry names, by default x.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import softmaxx as smx
from softmaxx import activations as act
from tests.reference import as_tensor, logits, softmax

ARRAYS = {  # by the name of a parameter
    "x": lambda x: x,
    "y": lambda x: (x[::-1] / 2).astype(x.dtype),
    "p": lambda x: softmax(x).astype(x.dtype),
    "keep": lambda x: logits(x.shape) > -3,
    "labels": lambda x: np.arange(len(x)) * 7 % x.shape[1],
    "ids": lambda x: np.arange(len(x)) // 9,
    "w": lambda x: np.linspace(0.5, 2, x.shape[1]).astype(x.dtype),
    "t": lambda x: np.linspace(0.5, 2, len(x)).astype(x.dtype)[:, None],
}


class Entry(NamedTuple):
    ours: Callable
    plain: Callable  # of a library's functions, then the same arrays
    learned: str = "x"  # empty if it has no gradient


def _kl(n, x, y):
    logs = n.log_softmax(x, 1)
    return (n.exp(logs) * (logs - n.log_softmax(y, 1))).sum(1)


def _weighted_loss(n, x, labels, w, t):
    shares = w[labels] * t[:, 0]
    return (n.losses(x, labels) * shares).sum() / shares.sum()


def _segment_logsumexp(n, x, ids):
    tops = n.segment_max(x, ids, (len(x) + 8) // 9)
    return tops + n.log(n.segment_sum(n.exp(x - tops[ids]), ids, len(tops)))


ENTRIES = {
    "softmax": Entry(lambda x: smx.softmax(x), lambda n, x: n.softmax(x, 1)),
    "softmax, axis 0": Entry(lambda x: smx.softmax(x, 0), lambda n, x: n.softmax(x, 0)),
    "softmax, learned bias": Entry(lambda x, w: smx.softmax(x, bias=w), lambda n, x, w: n.softmax(x + w, 1), "x w"),
    "softmax, temperatures": Entry(
        lambda x, t: smx.softmax(x, temperature=t), lambda n, x, t: n.softmax(x / t, 1), "x t"
    ),
    "log_softmax": Entry(lambda x: smx.log_softmax(x), lambda n, x: n.log_softmax(x, 1)),
    "log_softmax, where": Entry(
        lambda x, keep: smx.log_softmax(x, where=keep), lambda n, x, keep: n.log_softmax(n.where(keep, x, -np.inf), 1)
    ),
    "softmax_and_logsumexp": Entry(
        lambda x: smx.softmax_and_logsumexp(x), lambda n, x: (n.softmax(x, 1), n.logsumexp(x, 1))
    ),
    "logsumexp of all": Entry(lambda x: smx.logsumexp(x), lambda n, x: n.logsumexp(x, (0, 1))),
    "logsumexp, b": Entry(lambda x, w: smx.logsumexp(x, 1, b=w), lambda n, x, w: n.logsumexp(x + n.log(w), 1)),
    "softmax_grad": Entry(lambda p, y: smx.softmax_grad(p, y), lambda n, p, y: n.softmax_grad(p, y), ""),
    "is_distribution": Entry(
        lambda p: smx.is_distribution(p), lambda n, p: (p.min() >= 0) & (abs(p.sum(1) - 1).max() < 1e-3), ""
    ),
    "segment_logsumexp": Entry(lambda x, ids: smx.segment_logsumexp(x, ids), _segment_logsumexp),
    "cross_entropy, weights": Entry(
        lambda x, labels, w, t: smx.cross_entropy(x, labels, weight=w, sample_weight=t), _weighted_loss
    ),
    "cross_entropy, learned sample weights": Entry(
        lambda x, labels, w, t: smx.cross_entropy(x, labels, weight=w, sample_weight=t), _weighted_loss, "x t"
    ),
    "cross_entropy, learned class weights": Entry(
        lambda x, labels, w, t: smx.cross_entropy(x, labels, weight=w, sample_weight=t), _weighted_loss, "x w"
    ),
    "cross_entropy, learned target": Entry(
        lambda x, p: smx.cross_entropy(x, p), lambda n, x, p: -(p * n.log_softmax(x, 1)).sum() / len(x), "x p"
    ),
    "entropy": Entry(
        lambda x: smx.entropy_from_logits(x), lambda n, x: -(n.softmax(x, 1) * n.log_softmax(x, 1)).sum(1)
    ),
    "kl": Entry(lambda x, y: smx.kl_from_logits(x, y), _kl, "x y"),
    "kl, temperatures": Entry(
        lambda x, y, t: smx.kl_from_logits(x, y, temperature=t), lambda n, x, y, t: _kl(n, x / t, y / t), "x t"
    ),
    "sample": Entry(lambda x: smx.sample(x), lambda n, x: n.sample(x), ""),
    "filter_logits, min-p": Entry(
        lambda x: smx.filter_logits(x, min_p=0.1),
        lambda n, x: n.where(x >= n.amax(x, 1)[:, None] + np.log(0.1), x, -np.inf),
    ),
    "token_stats": Entry(
        lambda x, labels: smx.token_stats(x, labels)[:3],
        lambda n, x, labels: (-n.losses(x, labels), -(n.softmax(x, 1) * n.log_softmax(x, 1)).sum(1), n.logsumexp(x, 1)),
    ),
    "log_sigmoid": Entry(lambda x: act.log_sigmoid(x), lambda n, x: n.log_sigmoid(x)),
}


def _arrays(entry, x):
    return {name: ARRAYS[name](x) for name in inspect.signature(entry.ours).parameters}


def _on_tensors(function, case, x):
    import torch

    entry = ENTRIES[case.function]
    tensors = {name: as_tensor(each) for name, each in _arrays(entry, x).items()}
    job = functools.partial(function, **tensors)
    if not case.backward:
        return job
    upstream = torch.utils._pytree.tree_map(torch.rand_like, job())
    learned = [tensors[name].requires_grad_() for name in entry.learned.split()]
    return lambda: torch.autograd.grad(job(), learned, upstream)


def softmaxx(case, x, options):
    entry = ENTRIES[case.function]
    return None if case.backward else functools.partial(entry.ours, **_contained(case, _arrays(entry, x)))


def softmaxx_on_tensors(case, x, options):
    return None if case.note in CONTAINERS else _on_tensors(ENTRIES[case.function].ours, case, x)


def _frame(array):
    import pandas

    return pandas.DataFrame(array)


CONTAINERS = {"list": np.ndarray.tolist, "DataFrame": _frame}


def _contained(case, arrays):
    return {name: CONTAINERS.get(case.note, np.asarray)(each) for name, each in arrays.items()}


def pytorch(case, x, options):
    import torch
    from torch.nn import functional

    def scatter(how):
        def reduce(x, ids, count):
            if how == "sum":
                return x.new_zeros(count, x.shape[1]).index_add_(0, ids, x)
            return x.new_empty(count, x.shape[1]).scatter_reduce_(
                0, ids[:, None].expand_as(x), x.detach(), how, include_self=False
            )

        return reduce

    n = types.SimpleNamespace(
        **{
            name: getattr(torch, name)
            for name in ("softmax", "log_softmax", "logsumexp", "exp", "log", "where", "amax")
        },
        softmax_grad=lambda p, y: torch._softmax_backward_data(y, p, 1, p.dtype),
        losses=functools.partial(functional.cross_entropy, reduction="none"),
        sample=lambda x: torch.multinomial(x.softmax(1), 1),
        log_sigmoid=functional.logsigmoid,
        segment_max=scatter("amax"),
        segment_sum=scatter("sum"),
    )
    return None if case.note in CONTAINERS else _on_tensors(functools.partial(ENTRIES[case.function].plain, n), case, x)


def _numpy_like(xp, special, **more):
    return types.SimpleNamespace(
        **{name: getattr(xp, name) for name in ("exp", "log", "where", "amax")},
        **{name: getattr(special, name) for name in ("softmax", "log_softmax", "logsumexp")},
        softmax_grad=lambda p, y: p * (y - (p * y).sum(1, keepdims=True)),
        losses=lambda x, labels: special.logsumexp(x, 1) - xp.take_along_axis(x, labels[:, None], 1)[:, 0],
        **more,
    )


def jax(case, x, options):
    import jax

    if case.backward or case.note in CONTAINERS:
        return None  # it cannot stand in for autograd on tensors
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    segments = {
        name: functools.partial(getattr(jax.ops, name), indices_are_sorted=True)
        for name in ("segment_max", "segment_sum")
    }
    sample = functools.partial(jax.random.categorical, jax.random.key(0))
    n, entry = (
        _numpy_like(jax.numpy, jax.nn, sample=sample, log_sigmoid=jax.nn.log_sigmoid, **segments),
        ENTRIES[case.function],
    )
    jitted, arrays = jax.jit(functools.partial(entry.plain, n)), jax.device_put(_arrays(entry, x))
    return lambda: jax.block_until_ready(jitted(**arrays))


def scipy(case, x, options):
    import scipy.special

    if case.note not in CONTAINERS:
        return None  # the other suites show it far behind the rest
    n, entry = _numpy_like(np, scipy.special, log_sigmoid=scipy.special.log_expit), ENTRIES[case.function]
    return functools.partial(entry.plain, n, **_contained(case, _arrays(entry, x)))


PEERS = {
    "softmaxx": softmaxx,
    "softmaxx, tensors": softmaxx_on_tensors,
    "PyTorch": pytorch,
    "JAX": jax,
    "SciPy": scipy,
    "floor": lambda case, x, options: None,
}
