"""An EM step of a Gaussian mixture, and Sinkhorn's algorithm in log space, each timed beside SciPy."""

import functools
import timeit

import numpy as np
import scipy.special

import softmaxx as smx

rng = np.random.default_rng(0)


def scipy_posterior(logits, bias):
    joint = logits + bias
    evidence = scipy.special.logsumexp(joint, 1)
    return np.exp(joint - evidence[:, None]), evidence


def softmaxx_posterior(logits, bias):
    return smx.softmax_and_logsumexp(logits, 1, bias=bias, out=logits)


def em_step(points, means, weights, posterior):
    """For components of unit variance. Returns the new means, the new weights and the mean log-likelihood."""
    shares, evidence = posterior(points @ means.T, np.log(weights) - (means**2).sum(1) / 2)
    masses = np.ones(len(points)) @ shares
    constant = np.vdot(points, points) / len(points) / 2 + points.shape[1] * np.log(2 * np.pi) / 2
    return shares.T @ points / masses[:, None], masses / len(points), evidence.mean() - constant


def sinkhorn(costs, blur, logsumexp, rounds=20):
    """The cost of moving one set of equal masses to another. exp(-costs / blur) itself would underflow."""
    kernel, (rows, columns) = -costs / blur, costs.shape
    of_columns = np.zeros(columns)
    for _ in range(rounds):
        of_rows = -np.log(rows) - logsumexp(kernel, 1, of_columns)
        of_columns = -np.log(columns) - logsumexp(kernel, 0, of_rows[:, None])
    return np.vdot(np.exp(kernel + of_rows[:, None] + of_columns), costs)


def compare(title, job, theirs, ours):
    print(title)
    for name, function in ("SciPy", theirs), ("softmaxx", ours):
        result, seconds = job(function), min(timeit.repeat(functools.partial(job, function), number=1, repeat=3))
        print(f"  {name:9}{result:.9f} in {seconds * 1e3:.1f} ms")


means = rng.normal(0, 3, (20, 4))
points = means[rng.integers(20, size=100_000)] + rng.normal(size=(100_000, 4))
compare(
    "EM step, log-likelihood",
    lambda f: em_step(points, means + 0.3, np.full(20, 0.05), f)[2],
    scipy_posterior,
    softmaxx_posterior,
)
costs = ((points[:700, None] - points[700:1500]) ** 2).sum(-1)
compare(
    "Sinkhorn, transport cost",
    functools.partial(sinkhorn, costs, 0.1),
    lambda x, axis, bias: scipy.special.logsumexp(x + bias, axis),
    lambda x, axis, bias: smx.logsumexp(x, axis, bias=bias),
)
