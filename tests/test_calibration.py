import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import logits
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_digits
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import RidgeClassifier

import softmaxx as smx


def drawn_labels(x, temperature, seed=1):
    return (x / temperature + np.random.default_rng(seed).gumbel(size=x.shape)).argmax(-1)


def test_against_scikit_learn():
    images, labels = load_digits(return_X_y=True)
    model = RidgeClassifier().fit(images[:900], labels[:900])
    theirs = CalibratedClassifierCV(FrozenEstimator(model), method="temperature").fit(images[900:], labels[900:])
    scores = model.decision_function(images[900:])
    calibrated = smx.softmax(scores, temperature=smx.fit_temperature(scores, labels[900:]))
    assert_allclose(calibrated, theirs.predict_proba(images[900:]), rtol=1e-4)


@given(st.integers(0, 1000), st.sampled_from([1e-12, 1e-3, 1.0, 1e4, 1e20]), st.sampled_from([0.3, 1.0, 4.0]))
def test_the_loss_is_least_there(seed, scale, truth):
    x = logits((400, 7), seed=seed)
    labels, x = drawn_labels(x, truth, seed + 1), x * np.float32(scale)
    best = smx.fit_temperature(x, labels)
    losses = [reference.cross_entropy(x, labels, temperature=best * each).mean() for each in (1 - 1e-4, 1, 1 + 1e-4)]
    assert losses[0] > losses[1] < losses[2]


def test_a_row_that_is_certain_and_right_changes_nothing():
    rows = [[2, 0], [2, 0], [0, 1], [3, 0]]
    assert_allclose(smx.fit_temperature([[np.inf, 0], *rows], [0] * 5), smx.fit_temperature(rows, [0] * 4), rtol=1e-6)


def test_binary_scores():
    scores = logits(50_000, np.float64)
    labels = np.random.default_rng(1).logistic(size=len(scores)) < scores / 2
    best = smx.fit_temperature(scores, labels)
    assert_allclose(best, 2, rtol=0.03)
    assert_allclose(smx.fit_temperature(np.c_[0 * scores, scores], labels.astype(float)), best, rtol=1e-6)


def test_tensors_masked_classes_and_ignored_rows():
    x = logits((300, 7))
    labels = drawn_labels(x, 2)
    padded = np.c_[x, np.full(300, -np.inf), np.full(300, np.finfo(np.float32).min)].astype(np.float32)
    padded = torch.tensor(np.r_[padded, np.full((2, 9), np.nan, np.float32)], requires_grad=True)
    found = smx.fit_temperature(padded, torch.tensor([*labels, -100, -100]))
    assert_allclose(found, smx.fit_temperature(x, labels), rtol=1e-6)


@pytest.mark.parametrize(
    ("scores", "labels", "message"),
    [
        ([[2, 0], [0, 1]], [0, 1], "every label is its row's top class"),
        ([[2, 0], [0, 1]], [1, 1], "no better than a uniform guess"),
        ([1, 1, -1, -1], [0, 1, 0, 1], "no better than a uniform guess"),
        ([[2, 0], [0, 1]], [0, 2], "labels holds 2, but logits has 2 classes"),
        ([[2], [0]], [0, 1], "binary scores as a 1-D array"),
        ([[2, 0], [0, 1]], [0, 0.5], "labels holds 0.5"),
        ([[2, 0], [0, 1]], [0], "labels has shape"),
        ([[2, 0], [np.nan, 1]], [1, 0], r"loss of nan in row \(1,\)"),
        ([[2, -np.inf], [0, 1]], [1, 0], r"loss of inf in row \(0,\)"),
        (np.zeros((0, 3)), [], "no labelled rows"),
    ],
)
def test_says_why_there_is_no_answer(scores, labels, message):
    with pytest.raises(ValueError, match=message):
        smx.fit_temperature(scores, labels)
