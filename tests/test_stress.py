"""Random mixes of function, shape, strides, type, special values and options, against the formula in float64.

Every array that a kernel touches lies hard against a page that it may not, so a stray access ends the process.
Each new mix compiles a kernel, so there are few by default. SOFTMAXX_STRESS sets how many.
"""

import math
import operator
import os
import sys

import ml_dtypes
import numpy as np
import pytest
from backends import BACKENDS
from guard_pages import Mix, guarded_results
from reference import FLOATS

import softmaxx as smx

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the guard pages need mprotect")
SIZES = [1, 1, 2, 3, 5, 8, 15, 16, 17, 33, 64, 65, 113, 130, 257, 1000, 9001]


class Calls(Mix):
    def numbers(self, shape, dtype, specials=()):
        rng = np.random.default_rng(self.getrandbits(32))
        values = rng.normal(self.choice([0, 0, -300]), self.choice([0.5, 4, 30]), shape)
        for special in specials:
            if self.random() < 0.3:
                values = np.where(rng.random(shape) < self.choice([0.002, 0.3]), special, values)
        return values.astype(dtype)

    def call(self):
        shape = [self.choice(SIZES) for _ in range(self.choice([1, 2, 2, 3]))]
        while math.prod(shape) > 300_000:
            shape[shape.index(max(shape))] //= 7
        dtype, axis = self.choice([*FLOATS, *FLOATS[:1]]), self.randrange(len(shape))
        x, other = (self.numbers(shape, dtype, each) for each in ([-np.inf, np.inf, np.nan], [-np.inf]))
        rows, last_rows = np.delete(shape, axis), shape[:-1]
        labels = self.choices([-100, 0, shape[axis] - 1, shape[axis] // 2], k=math.prod(rows))
        optional = {
            "temperature": self.choice([0.37, np.abs(self.numbers(rows, "f8")) / 50 + 0.1]),
            "where": self.numbers([self.choice([1, size]) for size in shape], "f8") % 1 > 0.3,
            "out": np.zeros(shape, dtype),
            "label_smoothing": 0.1,
            "weight": abs(self.numbers(shape[axis], "f8")) / 100,
            "reduction": self.choice(["none", "sum"]),
            "top_k": self.randint(1, shape[-1]),
            "min_p": 0.01,
        }
        penalties = {
            "history": np.array(self.choices([-1, 0, shape[-1] - 1, shape[-1] // 2], k=7)),
            "frequency_penalty": 2.0**-4,
            "bitmask": np.full((shape[-1] + 31) // 32, -0x7FFFFF0F, np.int32),
        }
        name, arguments, allowed = self.choice(
            [
                ("softmax", [x, axis], "temperature where out"),
                ("log_softmax", [x, self.choice([axis, None, (0, -1)[: len(shape)]])], "where out"),
                ("softmax_and_logsumexp", [x, axis], "temperature where out"),
                ("logsumexp", [x, axis], "where"),
                (
                    "cross_entropy_and_grad",
                    [x, np.reshape(labels, rows), axis],
                    "temperature where out label_smoothing weight reduction",
                ),
                ("entropy_from_logits_and_grad", [x, axis], "temperature where"),
                ("kl_from_logits", [x, other, axis], "temperature where"),
                ("token_stats", [other, np.zeros(last_rows, np.uint8)], "top_k"),
                ("filter_logits", [self.numbers(shape, dtype)], self.choice(["top_k", "min_p"])),
                ("filter_logits", [self.numbers(shape, "f8")], "top_k penalties"),
                (self.choice(["sparsemax", "entmax15"]), [x, axis], "temperature where"),
                ("binary_cross_entropy_and_grad", [other, other > 0], "reduction"),
                ("activations.swiglu_grad", [self.numbers(shape, dtype) % 9, self.numbers(shape, dtype) % 9], ""),
                ("segment_log_softmax", [x, np.array(self.choices(range(5), k=shape[0]))], ""),
                ("activations.softplus_grad", [x, self.numbers(shape[-1], dtype)], "out"),
                (
                    "activations.maxout",
                    [x, self.choice([i for i in (1, 2, 3, 4, 5, 8, 16) if shape[axis] % i == 0]), axis],
                    "",
                ),
                (
                    "activations.rbf",
                    [self.numbers([*last_rows, 5], dtype) % 1, self.numbers([min(shape[-1], 70), 5], dtype) % 1],
                    "",
                ),
            ]
        )
        options = {key: optional[key] for key in allowed.split() if key in optional and self.random() < 0.4}
        return name, arguments, options | penalties if "penalties" in allowed else options


@pytest.mark.parametrize("seed", range(int(os.environ.get("SOFTMAXX_STRESS", "16"))))
def test_a_random_mix(seed, monkeypatch):
    mix = Calls(seed)
    name, arguments, options = mix.call()

    def converted(convert, skipped=None):
        def each(value):
            return convert(value) if isinstance(value, np.ndarray) else value

        return map(each, arguments), {key: each(value) for key, value in options.items() if key != skipped}

    wide = converted(lambda array: array.astype(np.float64) if array.dtype in FLOATS else array, "out")
    expected = getattr(BACKENDS["formula"], name)(*wide[0], **wide[1])
    guarded_results(monkeypatch)
    given = converted(mix.laid_out)
    found = operator.attrgetter(name)(smx)(*given[0], **given[1])
    for ours, theirs in zip(
        *((each if isinstance(each, tuple) else [each]) for each in (found, expected)), strict=True
    ):
        if ours is None or ours.dtype.kind == "i":
            np.testing.assert_array_equal(ours, theirs)
            continue
        info = ml_dtypes.finfo(ours.dtype)
        with np.errstate(over="ignore"):
            theirs = theirs.astype(ours.dtype).astype(np.float64)
        tolerance = float(info.eps) * (1 if info.bits == 16 else 500)
        scale = abs(theirs[np.isfinite(theirs)]).max(initial=1e-4)
        np.testing.assert_allclose(
            np.asarray(ours).astype(np.float64), theirs, tolerance, tolerance * min(scale, 100), err_msg=name
        )
