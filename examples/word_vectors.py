"""Train skip-gram word vectors on a text file with each output layer, and compare held-out loss and time."""

import argparse
import re
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tqdm import tqdm

import softmaxx as smx

DIM, WINDOW, NEGATIVES, BATCH, RATE, MOST_WORDS = 64, 2, 10, 256, 0.05, 50_000


def read_pairs(text):
    """The vocabulary, its counts, and pairs of a word and a neighbour: to train on, and from the last tenth to test."""
    words, ids, counts = np.unique(
        np.array(re.findall(r"\w{1,30}", text.lower())), return_inverse=True, return_counts=True
    )
    common = np.argsort(-counts, stable=True)[:MOST_WORDS]
    ranks = np.full(len(words), -1)
    ranks[common] = np.arange(len(common))
    ids = ranks[ids][ranks[ids] >= 0]
    if len(ids) < 100:
        raise SystemExit("the text needs at least 100 words")

    def pairs(part):
        forward = np.concatenate([[part[:-gap], part[gap:]] for gap in range(1, WINDOW + 1)], 1)
        return np.concatenate([forward, forward[::-1]], 1)

    return words[common], counts[common], *map(pairs, np.split(ids, [len(ids) * 9 // 10]))


def output_layers(counts):
    """By name: the matrix, its loss and gradients, and the exact cross-entropy of the model that it stands for."""
    noise, prior = smx.NoiseDistribution(counts), np.log(counts / counts.sum()).astype(np.float32)
    rng = np.random.default_rng(0)

    def flat(loss_and_grad, *arguments, bias=prior, **options):
        matrix = np.zeros((len(counts), DIM), np.float32)
        test_bias = noise.log_probs.astype(np.float32) if bias is None else bias  # word2vec scores log(p / noise)
        return (
            matrix,
            lambda hidden, target: loss_and_grad(hidden, matrix, target, *arguments, linear_bias=bias, **options),
            lambda hidden, target: smx.linear_cross_entropy(hidden, matrix, target, linear_bias=test_bias),
        )

    tree = smx.HierarchicalSoftmax(counts, DIM)
    return {
        "full softmax": flat(smx.linear_cross_entropy_and_grad),
        "sampled softmax": flat(smx.sampled_softmax_loss_and_grad, noise, NEGATIVES, rng=rng),
        "NCE": flat(smx.nce_loss_and_grad, noise, NEGATIVES, rng=rng),
        "negative sampling": flat(smx.negative_sampling_loss_and_grad, noise, NEGATIVES, bias=None, rng=rng),
        "hierarchical": (tree.weight, tree.loss_and_grad, tree.loss),
    }


def train(name, vectors, matrix, loss_and_grad, pairs, epochs):
    rng = np.random.default_rng(0)
    batches = [
        each
        for _ in range(epochs)
        for each in np.array_split(rng.permutation(pairs.shape[1]), -(-pairs.shape[1] // BATCH))
    ]
    for step, batch in enumerate(tqdm(batches, name, leave=False, unit="step")):
        (words, neighbours), rate = pairs[:, batch], RATE * len(batch) * (1 - step / len(batches))
        _, gradients = loss_and_grad(vectors[words], neighbours)
        smx.sgd_step(vectors, (words, gradients.hidden), rate)
        smx.sgd_step(matrix, gradients.weight, rate)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="by default, Python's own language reference")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    text = options.text.read_text("utf-8", "replace") if options.text else "\n".join(topics.values())
    words, counts, training, held_out = read_pairs(text)
    guess = -np.log(counts / counts.sum())[held_out[1]].mean()
    print(
        f"{len(words):,} words, {training.shape[1]:,} pairs. Guessing by frequency has a held-out loss of {guess:.3f}."
    )
    probe = min(40, len(words) - 1)
    for name, (matrix, loss_and_grad, exact_loss) in output_layers(counts).items():
        vectors = np.random.default_rng(0).normal(0, 0.05, (len(words), DIM)).astype(np.float32)
        train(name, vectors, matrix, loss_and_grad, training[:, :BATCH], 1)  # compiles, off the clock
        start = time.perf_counter()
        train(name, vectors, matrix, loss_and_grad, training, options.epochs)
        seconds, loss = time.perf_counter() - start, exact_loss(vectors[held_out[0]], held_out[1])
        nearest = np.argsort(-vectors @ vectors[probe] / np.linalg.norm(vectors, axis=1))[1:4]
        print(f"{name:18} held-out loss {loss:.3f} {seconds:6.1f} s   near {words[probe]}: {', '.join(words[nearest])}")


if __name__ == "__main__":
    main()
