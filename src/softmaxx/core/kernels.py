"""The kernels and their compile-time options, for whichever device runs them.

A kernel finds its operands by name. Its repr is part of the disk cache's key, so it is the same in every process.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from softmaxx.core.iteration import ArrayLayout
from softmaxx.core.types import Reduction

Shapes = Mapping[str, tuple[int, ...]]

TOP_P_SLACK = 1 - 2.0**-50  # 0.07 * 100 is just over 7, yet 7 of 100 equal entries reach 0.07
NOISE_SPAN = 2.0**30  # beyond this gap, Gumbel noise grows with the gap, so that it still orders equal logits
_CACHE_MISS = 32  # what a read of a random place costs, in matrix entries


@dataclasses.dataclass(frozen=True)
class Kernel:
    """The first operand is "x". Unless it is a `MatrixKernel`, it works on each row of x."""

    is_elementwise: ClassVar[bool] = False  # it has no rows, so any stretch of memory can serve as one
    splits_rows: ClassVar[bool] = True  # several threads can work on one long row

    @property
    def takes_logs(self) -> bool:
        """Whether it always needs the log of a row's sum of exponentials."""
        return False

    @property
    def flushes_subnormals(self) -> bool:
        """Whether results below the normal range may be 0, which is much faster on x86."""
        return False

    @property
    def longest_packed(self) -> int:
        """Up to this length, transposing rows costs less than adding up the lanes of each. Logs add up more."""
        return 112 if self.takes_logs else 63


@dataclasses.dataclass(frozen=True)
class Softmax(Kernel):
    """Of (x + bias) / temperature.

    "probabilities" and "logs" give "out", and the former may also give "logsumexp". "logsumexp_grad" gives the
    probabilities times grad_scale / temperature. "summary" gives each row's largest logit as "top", and as "rest"
    the sum of the other exponentials over that one's.
    """

    output: Literal["probabilities", "logs", "logsumexp", "logsumexp_grad", "summary"]
    is_approximate: bool = False
    is_chunk: bool = False  # x is part of a longer row; "chunk_weight" is its total probability, or the log of that

    @property
    def takes_logs(self) -> bool:
        return self.output in ("logs", "logsumexp", "summary")

    @property
    def flushes_subnormals(self) -> bool:
        return not self.takes_logs


@dataclasses.dataclass(frozen=True)
class SoftmaxGrad(Kernel):
    """The VJP of softmax or log_softmax, from its output x and "grad_output"."""

    is_log: bool = False
    flushes_subnormals = True


class TemperatureGrad(Kernel):
    """The "gradient" of each row's temperature, from x, which is that of its "logits"."""


class WeightedLogsumexp(Kernel):
    """The log of the sum of b * exp(x), in float64."""


class Deviation(Kernel):
    """How far each row's sum is from 1."""


class _Loss(Kernel):
    """Gives each row's loss in "losses", and optionally their reduction in "loss" and the gradient in "out"."""

    takes_logs = flushes_subnormals = True


@dataclasses.dataclass(frozen=True)
class CrossEntropy(_Loss):
    """The "target" is a label for each row, or a probability for each entry."""

    reduction: Reduction


@dataclasses.dataclass(frozen=True)
class Entropy(_Loss):
    is_mean_gap: bool = False  # give only the expected distance below the largest logit, without the log of the sum


@dataclasses.dataclass(frozen=True)
class Divergence(_Loss):
    """KL(p || q) from the logits in the first two operands."""

    reduction: Reduction
    x_is_q: bool
    is_distillation: bool  # multiply by temperature**2


@dataclasses.dataclass(frozen=True)
class Sampling(Kernel):
    """Applies the penalties and filters. Gives the filtered logits in "out", a "target"'s "log_probs", or "ids"."""

    replace: bool = True
    splits_rows = False
    longest_packed = 0


class MinP(Kernel):
    """The same logits if min-p is the only filter, which needs just each row's largest."""


class TokenStats(Kernel):
    """Each row's entropy and logsumexp, and optionally its target's log-probability and its top k."""

    takes_logs = True


class TokenStatsGrad(TokenStats):
    """The logits' gradient, given those of all the statistics."""


class Maxout(Kernel):
    """Each row's "largest" entry, or the gradient of that in "out"."""


@dataclasses.dataclass(frozen=True)
class Elementwise(Kernel):
    """If the function gives two results, the other is "second"."""

    function: Callable[..., Any]  # function(maths, x, **operands), on any device's values; its repr must be stable
    is_elementwise = True


class ElementwiseSum(Elementwise):
    """The "sum" of the function over all axes."""

    is_elementwise = False
    longest_packed = 0


@dataclasses.dataclass(frozen=True)
class Entmax(Kernel):
    """Sparsemax for a power of 1, and 1.5-entmax for 2. With "grad_output", x is that result and it gives the VJP."""

    power: Literal[1, 2]


class MatrixKernel(Kernel):
    """Works on whole arrays of any strides and real types, and computes in the type of x."""

    operands: ClassVar[tuple[str, ...]]  # those that it uses; any others are ignored
    unrolled: ClassVar[str | None] = None  # the operand whose row length is fixed when compiling

    def cost(self, shapes: Shapes) -> int:
        """Roughly how many matrix entries it visits, which decides how many threads to use."""
        raise NotImplementedError

    def specialise(self, arrays: Sequence[ArrayLayout]) -> tuple["MatrixKernel", Sequence[ArrayLayout]]:
        """The kernel to compile for these arrays, and the views of them that it gets."""
        return self, arrays

    def tasks(self, shapes: Shapes, threads: int) -> int:
        """If there are more than threads, an idle thread takes over those of a busy one."""
        return threads


class _OnChosenRows(MatrixKernel):
    """Visits one row of a matrix for each of the "ids". An id that names no row never touches memory."""

    unrolled = "matrix"

    def cost(self, shapes: Shapes) -> int:
        return math.prod(shapes["ids"]) * (shapes[self.unrolled][1] + _CACHE_MISS)


class GatherDot(_OnChosenRows):
    """scores[k, n] = matrix[ids[k, n]] @ x[n] + bias[ids[k, n]]. A negative id gives -inf, and one too large NaN."""

    operands = "x", "matrix", "ids", "bias", "scores"


class GatherSum(_OnChosenRows):
    """out[n] = the sum over k of x[k, n] * matrix[ids[k, n]]."""

    operands = "x", "matrix", "ids", "out"


@dataclasses.dataclass(frozen=True)
class ScatterAdd(_OnChosenRows):
    """out[ids[k, n]] += factor * scales[k, n] * x[n], in an order that does not depend on the threads."""

    accumulates: bool  # otherwise `out` is first set to 0
    operands = "x", "ids", "scales", "factor", "out"
    unrolled = "x"

    def cost(self, shapes: Shapes) -> int:
        return super().cost(shapes) + (0 if self.accumulates else math.prod(shapes["out"]) // 4)


class TreeSample(_OnChosenRows):
    """Draws leaves of a hierarchical softmax for each x[n]. NaN on the way gives the id -1."""

    operands = "x", "matrix", "children", "seed", "ids"


class TreeTopK(_OnChosenRows):
    """The most likely leaves of a hierarchical softmax for each x[n]. NaN on the way gives the id -1."""

    operands = "x", "matrix", "children", "ids", "log_probs"


class AliasSample(MatrixKernel):
    """Fills C-contiguous "ids" from Walker's alias table. x is the seed, a float64 from 0 up to 1."""

    operands = "x", "chances", "aliases", "ids"

    def cost(self, shapes: Shapes) -> int:
        return math.prod(shapes["ids"]) * _CACHE_MISS


class SquaredDistances(MatrixKernel):
    """out[n, k] = the sum of (x[n] - centers[k])**2."""

    operands = "x", "centers", "out"

    def cost(self, shapes: Shapes) -> int:
        return math.prod(shapes["out"]) * (shapes["x"][1] + 4) // 4
