"""Trains a classifier on scikit-learn's digits with NumPy alone, calibrates it, and draws a reliability plot."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import softmaxx as smx


def train(images, labels, steps=3000, learning_rate=10.0):
    """Softmax regression, trained long enough to be too sure of itself."""
    weights = np.zeros((images.shape[1], 10))
    for step in range(steps + 1):
        loss, gradient = smx.cross_entropy_and_grad(images @ weights, labels)
        if step % 1000 == 0:
            print(f"step {step:4}  loss {loss:.4f}" + f"  (log 10 is {np.log(10):.4f})" * (step == 0))
        weights -= learning_rate * images.T @ gradient
    return weights


def reliability(probabilities, labels, bins=8):
    """The mean confidence and the accuracy in bins of equal size, from the least confident to the most."""
    confidence, is_right = probabilities.max(1), probabilities.argmax(1) == labels
    members = np.array_split(np.argsort(confidence), bins)
    return np.array([[confidence[each].mean(), is_right[each].mean()] for each in members]).T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", nargs="?", type=Path, default=Path("reliability.png"))
    plot = parser.parse_args().plot

    images, labels = load_digits(return_X_y=True)
    images = np.c_[images / 16, np.ones(len(images))]
    training, validation, test = slice(500), slice(500, None, 2), slice(501, None, 2)
    logits = images @ train(images[training], labels[training])
    fitted = smx.fit_temperature(logits[validation], labels[validation])
    print(f"test accuracy {np.mean(logits[test].argmax(1) == labels[test]):.1%}")

    figure = Figure(figsize=(5, 5), layout="constrained")
    axes = figure.subplots()
    axes.axline((1, 1), slope=1, color="grey", linestyle=":", label="calibrated exactly")
    for temperature in 1.0, fitted:
        confidence, accuracy = reliability(smx.softmax(logits[test], temperature=temperature), labels[test])
        loss, error = smx.cross_entropy(logits[test], labels[test], temperature=temperature), abs(confidence - accuracy)
        print(f"temperature {temperature:.2f}  test loss {loss:.3f}  calibration error {error.mean():.1%}")
        axes.plot(confidence, accuracy, "o-", label=f"temperature {temperature:.2f}")
    axes.set(xlabel="confidence", ylabel="accuracy", title="Digits, before and after calibration")
    axes.legend()
    figure.savefig(plot)
    print(f"wrote {plot}")


if __name__ == "__main__":
    main()
