"""A million calls from several threads, with shapes that keep changing, and the process's memory along the way."""

import concurrent.futures

import numpy as np
import torch

import softmaxx as smx
from benchmarks import memory, report
from tests.reference import logits

THREADS, STAGES, CALLS = 4, 5, 1_000_000
NOISE = smx.NoiseDistribution(np.arange(1, 301))
MATRIX, TREE = logits((300, 70), spread=0.1), smx.HierarchicalSoftmax(np.arange(1, 301), 70)
FUNCTIONS = [
    lambda x, labels: smx.softmax(x, temperature=0.7),
    lambda x, labels: smx.log_softmax(x.T, 0).T,
    lambda x, labels: smx.logsumexp(x, 1),
    lambda x, labels: smx.cross_entropy_and_grad(x, labels)[1],
    lambda x, labels: smx.sample(x, top_p=0.9, temperature=0),
    lambda x, labels: smx.activations.tanh(x),
    lambda x, labels: smx.nce_loss(x[:, :70], MATRIX, labels, NOISE, np.arange(3), reduction="none"),
    lambda x, labels: TREE.top_k(x[:, :70], 3)[1],
    lambda x, labels: smx.softmax(torch.from_numpy(x)).numpy(),
    lambda x, labels: torch.autograd.grad(smx.logsumexp(t := torch.tensor(x, requires_grad=True), 1).sum(), t)[
        0
    ].numpy(),
]


def _work(seed):
    """A row's bits do not depend on the other rows, so each call has a known answer."""
    rng, whole, labels = np.random.default_rng(seed), logits((400, 130)), np.arange(400) % 70
    known = [function(whole[:1], labels[:1]) for function in FUNCTIONS]
    for call, rows in enumerate(np.minimum(rng.zipf(1.5, CALLS // THREADS // STAGES), 400).tolist()):
        number = call % len(FUNCTIONS)
        first = FUNCTIONS[number](whole[:rows], labels[:rows])[:1] * (rows if number == 3 else 1)
        assert np.allclose(first, known[number], 1e-5, 1e-7), (number, rows)


def table():
    sizes = []
    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        for stage in range(STAGES):
            list(pool.map(_work, range(stage * THREADS, (stage + 1) * THREADS)))
            sizes.append(f"{memory.megabytes('VmRSS'):.0f}")
    return report.markdown(
        ["calls", *(f"{CALLS * (i + 1) // STAGES:,}" for i in range(STAGES))], [["megabytes", *sizes]]
    )
