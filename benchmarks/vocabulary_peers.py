"""Output layers for large vocabularies. The entries are called as those of peers.py are, with the matrix as x.

A skip-gram step looks up a batch of words, draws negatives, finds the loss and gradients, and updates both matrices.
"""

import functools
import itertools

import numpy as np

from tests.reference import as_tensor

PAIRS, NEGATIVES, RATE = 1024, 5, 0.025
WINDOW, SENTENCE = 5, 1000


def _counts(x):
    return 1e9 / np.arange(1, len(x) + 1)


def _words(x, shape):
    return np.random.default_rng(0).choice(len(x), shape, p=_counts(x) / _counts(x).sum())


def _batches(x, convert=np.asarray):
    """The pairs that gensim makes of a text, in its order. They touch more rows than the caches hold."""
    windows = np.lib.stride_tricks.sliding_window_view(_words(x, 100 * PAIRS + 2 * WINDOW), 2 * WINDOW + 1)
    words, targets = np.delete(windows, WINDOW, 1), windows[:, WINDOW].repeat(2 * WINDOW)
    return itertools.cycle(zip(*(map(convert, each.reshape(-1, PAIRS)) for each in (words, targets)), strict=True))


def softmaxx(case, x, options):
    import softmaxx as smx

    if case.function == "linear_cross_entropy":
        function = smx.linear_cross_entropy_and_grad if case.backward else smx.linear_cross_entropy
        return functools.partial(function, options["hidden"], x, options["target"])
    if case.function == "hierarchical":
        tree = smx.HierarchicalSoftmax(_counts(x), x.shape[1])
        matrix, loss_and_grad = tree.weight, tree.loss_and_grad
    else:
        matrix, noise, function = (
            np.zeros_like(x),
            smx.NoiseDistribution(_counts(x)),
            getattr(smx, f"{case.function}_and_grad"),
        )

        def loss_and_grad(hidden, target, reduction):
            return function(hidden, matrix, target, noise, NEGATIVES, reduction=reduction)

    matrix[:], batches = 0, _batches(x)

    def step():
        words, targets = next(batches)
        _, gradients = loss_and_grad(x.take(words, 0), targets, "mean")
        smx.sgd_step(matrix, gradients.weight, RATE)
        smx.sgd_step(x, (words, gradients.hidden), RATE)

    return step


def _linear_job(function, case, x, options):
    import torch

    inputs = [as_tensor(each).requires_grad_(case.backward) for each in (options["hidden"], x)]
    job = functools.partial(function, *inputs, as_tensor(options["target"]))
    return (lambda: torch.autograd.grad(job(), inputs)) if case.backward else job


def _torch_step(x, loss_of, matrix, update):
    import torch

    table, batches = as_tensor(x).requires_grad_(), _batches(x, torch.tensor)

    def step():
        words, targets = next(batches)
        loss_of(torch.nn.functional.embedding(words, table, sparse=True), targets).backward()
        for parameter in table, matrix:
            update(parameter, parameter.grad, RATE)
            parameter.grad = None

    return step


def softmaxx_on_tensors(case, x, options):
    import softmaxx as smx
    from softmaxx import nn

    if case.function == "linear_cross_entropy":
        return _linear_job(smx.linear_cross_entropy, case, x, options)
    if case.function == "hierarchical":
        layer = nn.HierarchicalSoftmax(_counts(x), x.shape[1], sparse=True)
    else:
        kinds = {"nce_loss": nn.NCELoss, "sampled_softmax_loss": nn.SampledSoftmaxLoss}
        kind = kinds.get(case.function, nn.NegativeSamplingLoss)
        layer = kind(x.shape[1], smx.NoiseDistribution(_counts(x)), NEGATIVES, sparse=True)
    return _torch_step(x, layer, next(layer.parameters()), smx.sgd_step)


def _padded_paths(x):
    """Each class's nodes and signs, with signs of 0 as padding."""
    from softmaxx.backends.dispatch import NUMPY
    from softmaxx.ops.output_layers.huffman import Tree

    paths = Tree.from_counts(_counts(x)).candidates(NUMPY, np.arange(len(x)), None)
    return (
        as_tensor(np.ascontiguousarray(each.T))
        for each in (paths.ids.clip(0), (paths.signs * (paths.ids >= 0)).astype("f4"))
    )


def pytorch(case, x, options):
    import torch
    from torch.nn import functional

    if case.function == "linear_cross_entropy":
        return _linear_job(functional.linear_cross_entropy, case, x, options)
    matrix, q = torch.zeros(x.shape, requires_grad=True), _counts(x) ** 0.75 / (_counts(x) ** 0.75).sum()
    table = torch.tensor(np.searchsorted(q.cumsum(), np.linspace(0, 0.999999, 10**7)))  # word2vec's way to draw
    log_q, flips = torch.tensor(np.log(NEGATIVES * q)).float(), torch.tensor([-1.0] + [1.0] * NEGATIVES)
    nodes, signs = _padded_paths(x) if case.function == "hierarchical" else (None, None)

    def scores_of(hidden, ids):
        return (functional.embedding(ids, matrix, sparse=True) * hidden[:, None]).sum(-1)

    def loss_of(hidden, targets):
        if case.function == "hierarchical":
            own = signs[targets]
            return (functional.softplus(scores_of(hidden, nodes[targets]) * own) * own.abs()).sum() / PAIRS
        ids = torch.cat([targets[:, None], table[torch.randint(len(table), (PAIRS, NEGATIVES))]], 1)
        scores = scores_of(hidden, ids)
        if case.function == "sampled_softmax_loss":
            return functional.cross_entropy(scores - log_q[ids], torch.zeros_like(targets))
        return (
            functional.softplus((scores - log_q[ids] if case.function == "nce_loss" else scores) * flips).sum() / PAIRS
        )

    return _torch_step(x, loss_of, matrix, lambda parameter, gradient, rate: parameter.data.add_(gradient, alpha=-rate))


def pytorch_chunked(case, x, options):
    import torch

    chunked = functools.partial(torch.nn.functional.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
    return _linear_job(chunked, case, x, options)


def gensim(case, x, options):
    """One call trains on a million pairs of a text in memory, and counts as that many steps' worth."""
    from gensim.models import Word2Vec

    from softmaxx import get_num_threads

    if case.function not in ("negative_sampling_loss", "hierarchical"):
        return None
    is_tree, sentences = case.function == "hierarchical", _words(x, (100, SENTENCE)).tolist()
    method = {"hs": int(is_tree), "negative": NEGATIVES * (not is_tree), "workers": get_num_threads()}
    model = Word2Vec(vector_size=x.shape[1], sg=1, window=WINDOW, shrink_windows=False, sample=0, min_count=1, **method)
    model.build_vocab_from_freq(dict(enumerate((_counts(x) / 100).astype(int).tolist())))
    job = functools.partial(model.train, sentences, total_examples=len(sentences), epochs=1)
    job.steps = len(sentences) * (2 * WINDOW * SENTENCE - WINDOW * (WINDOW + 1)) / PAIRS
    return job


PEERS = {
    "softmaxx": softmaxx,
    "softmaxx, tensors": softmaxx_on_tensors,
    "PyTorch": pytorch,
    "PyTorch, chunked": pytorch_chunked,
    "gensim": gensim,
}
