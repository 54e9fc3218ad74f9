"""Independent answers, in a wider type than the one under test, and errors in ULP."""

import unittest

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.float16), BFLOAT16]


def widen(x):
    x = np.asarray(x)
    if x.dtype.itemsize < 8:
        return x.astype(np.float64)
    if np.finfo(np.longdouble).nmant < 63:
        raise unittest.SkipTest("no type here is wider than float64")
    return x.astype(np.longdouble)


def _shifted(x, axis, temperature):
    """(x - top) / temperature, the log of the sum of its exponentials, and top / temperature."""
    x = widen(x)
    top = x.max(axis, keepdims=True)
    shifted = (x - top) / temperature
    ties = (shifted == 0).sum(axis, keepdims=True)
    rest = np.where(shifted == 0, 0, np.exp(shifted)).sum(axis, keepdims=True)
    return shifted, np.log1p(rest + (ties - 1)), top / temperature


def log_softmax(x, axis=-1, temperature=1.0):
    shifted, log_sum, _ = _shifted(x, axis, temperature)
    return shifted - log_sum


def softmax(x, axis=-1, temperature=1.0):
    shifted, log_sum, _ = _shifted(x, axis, temperature)
    return np.exp(shifted) / np.exp(log_sum)


def logsumexp(x, axis=None, temperature=1.0):
    _, log_sum, top = _shifted(x, axis, temperature)
    return np.squeeze(top + log_sum, axis)


def cross_entropy(x, target, axis=-1, temperature=1.0, label_smoothing=0.0):
    """Each row's loss, for finite logits."""
    logs = log_softmax(x, axis, temperature)
    if np.ndim(target) == logs.ndim:
        aimed = (widen(target) * logs).sum(axis)
    else:
        aimed = np.take_along_axis(logs, np.expand_dims(target, axis), axis).squeeze(axis)
    return -(1 - label_smoothing) * aimed - label_smoothing * logs.mean(axis)


def ulp_error(result, exact, scale=None):
    """The worst error, in ULP at `scale` (by default the exact value). Float32 and float64 may flush subnormals."""
    info, exact = ml_dtypes.finfo(result.dtype), np.asarray(exact)
    result = np.asarray(result).astype(np.float64).astype(exact.dtype)
    size = np.maximum(abs(exact if scale is None else scale), float(info.tiny))
    with np.errstate(invalid="ignore", over="ignore"):
        unit = np.ldexp(np.ones_like(size), np.frexp(size)[1] - 1 - info.nmant)
        if info.bits > 16:
            unit = np.where(size <= float(info.tiny), size, unit)
        overflowed = (abs(exact) > float(info.max)) & (result == np.sign(exact) * np.inf)
        return float(np.where((result == exact) | overflowed, 0, abs(result - exact) / unit).max())


def bound(dtype):
    return 8 if np.dtype(dtype).itemsize > 2 else 1


def logits(shape, dtype=np.float32, spread=3.0, offset=0.0, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) * spread + offset).astype(dtype)


def as_tensor(array):
    """Shares the array's memory. Anything else is returned as it is."""
    import torch

    if not isinstance(array, np.ndarray):
        return array
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def by_segment(name, x, ids):
    """segment_softmax or segment_log_softmax, one group at a time."""
    function, exact = globals()[name.removeprefix("segment_")], widen(x)
    order = np.argsort(ids, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(ids[order])) + 1):
        exact[members] = function(x[members], 0)
    return exact


def sigmoid(x):
    return np.where(x > 0, 1, np.exp(-abs(x))) / (1 + np.exp(-abs(x)))


def softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


CURVES = [  # name, settings, definition, derivative
    ("step", {"threshold": 0.5}, lambda x: x >= 0.5, lambda x: x < -np.inf),
    ("relu", {}, lambda x: np.maximum(x, 0), lambda x: x > 0),
    ("abs", {}, abs, np.sign),
    ("hard_tanh", {"low": -2, "high": 0.5}, lambda x: np.clip(x, -2, 0.5), lambda x: (x > -2) & (x < 0.5)),
    ("sigmoid", {}, sigmoid, lambda x: sigmoid(x) * sigmoid(-x)),
    ("tanh", {}, np.tanh, lambda x: 4 * sigmoid(2 * x) * sigmoid(-2 * x)),
    ("log_sigmoid", {}, lambda x: -softplus(-x), lambda x: sigmoid(-x)),
    ("softplus", {}, softplus, sigmoid),
    ("softplus", {"beta": 0.3}, lambda x: softplus(0.3 * x) / 0.3, lambda x: sigmoid(0.3 * x)),
]


def _exactly(function):
    """A function of mpmath's numbers, applied to an array."""
    import mpmath

    def of_one(x):
        with mpmath.workprec(90):
            high = float(found := function(mpmath.mpf(float(x))))
            return (
                np.longdouble(high) + float(found - high)
                if abs(high) > 1e-280
                else np.longdouble(mpmath.nstr(found, 25))
            )

    return lambda x: np.array([of_one(each) for each in x.flat]).reshape(x.shape).astype(x.dtype)


def normal_cdf(x):
    import mpmath
    import scipy.special

    return scipy.special.ndtr(x) if x.dtype == np.float64 else _exactly(lambda each: mpmath.ncdf(max(each, -50)))(x)


def _gated(name, settings, gate, gate_slope):
    """x * gate(x). Beyond 1000, the gate is 0 or 1 in any float."""

    def value(x):
        return np.where(x > 1000, x, x.clip(-1000, 1000) * gate(x.clip(-1000, 1000)))

    return name, settings, value, lambda x: gate(near := x.clip(-1000, 1000)) + near * gate_slope(near)


def _root_two_over_pi(x):
    return np.sqrt(1 / (2 * np.arctan(x.dtype.type(1))))


def _tanh_logit(x, power=1):
    return 2 * _root_two_over_pi(x) * (1 + power * x.dtype.type("0.044715") * x * x)


def _elu(x, scale, depth):
    return np.where(x > 0, x * scale, depth * np.expm1(np.minimum(x, 0)))


def _elu_slope(x, scale, depth):
    return np.where(x > 0, scale, depth * np.exp(np.minimum(x, 0)))


SELU = 1.0507009873554804934, 1.0507009873554804934 * 1.6732632423543772848
CURVES += [
    _gated("silu", {}, sigmoid, lambda x: sigmoid(x) * sigmoid(-x)),
    _gated("gelu", {}, normal_cdf, lambda x: np.exp(x * x / -2) * _root_two_over_pi(x) / 2),
    _gated(
        "gelu",
        {"approximate": "tanh"},
        lambda x: sigmoid(x * _tanh_logit(x)),
        lambda x: sigmoid(x * _tanh_logit(x)) * sigmoid(-x * _tanh_logit(x)) * _tanh_logit(x, 3),
    ),
    _gated(
        "mish",
        {},
        lambda x: np.tanh(softplus(x)),
        lambda x: 4 * sigmoid(2 * softplus(x)) * sigmoid(-2 * softplus(x)) * sigmoid(x),
    ),
    _gated("hard_silu", {}, lambda x: np.clip(x + 3, 0, 6) / 6, lambda x: (abs(x) < 3) / x.dtype.type(6)),
    ("hard_sigmoid", {}, lambda x: np.clip(x + 3, 0, 6) / 6, lambda x: (abs(x) < 3) / x.dtype.type(6)),
    ("elu", {"alpha": 0.5}, lambda x: _elu(x, 1, 0.5), lambda x: _elu_slope(x, 1, 0.5)),
    ("selu", {}, lambda x: _elu(x, *SELU), lambda x: _elu_slope(x, *SELU)),
    ("leaky_relu", {}, lambda x: np.where(x > 0, x, x * 0.01), lambda x: np.where(x > 0, 1, 0.01)),
    (
        "softsign",
        {},
        lambda x: x.clip(-1e300, 1e300) / (1 + abs(x.clip(-1e300, 1e300))),
        lambda x: (1 / (1 + abs(x))) ** 2,
    ),
]
HAS_A_FLAT_POINT = "silu", "gelu", "mish", "hard_silu"  # between -3 and 0, where their derivative's bound is absolute
