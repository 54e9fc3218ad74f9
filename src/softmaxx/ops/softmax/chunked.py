"""The online softmax of a row that is cut into chunks, as in Dask: each chunk's own, times its weight in the row.

A chunk is summed up by its largest logit, `top`, and by the `rest` of its mass as a multiple of that entry's.
Keeping them apart loses no bits to a large offset, and none of a dominant class's small log.
"""

import math

import numpy as np
from numpy import ndarray

from softmaxx.backends.numpy.backend import NumpyBackend
from softmaxx.core import kernels
from softmaxx.core.dtypes import numpy_dtype
from softmaxx.core.op import Op, Result, Role
from softmaxx.core.types import Shape
from softmaxx.cpu.runtime.threads import ThreadConfig
from softmaxx.ops.softmax.formula import LOGIT_OPERANDS

_OPERANDS, _ONE_THREAD = LOGIT_OPERANDS | {"chunk_weight": Role.PER_ROW}, NumpyBackend(ThreadConfig(1))
_RESULTS = Result("top", "rows", "float64"), Result("rest", "rows", "float64")
_SUMMARY = Op("summary", _OPERANDS, _RESULTS, kernel=kernels.Softmax("summary"))
_SCALED = Op("chunk_of_softmax", _OPERANDS, kernel=kernels.Softmax("probabilities", is_chunk=True))
_SHIFTED = Op("chunk_of_log_softmax", _OPERANDS, kernel=kernels.Softmax("logs", is_chunk=True))


def _gaps(summaries: ndarray, tops: ndarray) -> ndarray:
    """How far, in temperatures, each chunk's top lies below the row's. An empty chunk is infinitely far."""
    gaps = (summaries["top"] / 2 - tops / 2) / summaries["temperature"] * 2  # halves cannot overflow
    return np.where(
        (summaries["top"] == -math.inf) & (tops == tops), -math.inf, np.where(summaries["top"] == tops, 0, gaps)
    )


def _weights(summaries: ndarray, tops: ndarray) -> ndarray:
    """exp(gaps). The kernel does not round a gap, which exp would magnify."""
    pairs = np.stack(np.broadcast_arrays(summaries["top"], tops))
    operands = {"temperature": np.ascontiguousarray(summaries["temperature"]), "chunk_weight": 1.0}
    own, of_top = _ONE_THREAD.apply(_SCALED, pairs, operands, axis=0)
    gaps = _gaps(summaries, tops)
    return np.where((gaps < 0) & (gaps > -math.inf), own / of_top, np.exp(gaps))


class ChunkedSoftmax:
    """See core.op.Chunked."""

    summarise = _SUMMARY
    record = np.dtype([("top", float), ("rest", float), ("temperature", float)])

    def __init__(self, gives_logs: bool) -> None:
        self.gives_logs, self.write = gives_logs, _SHIFTED if gives_logs else _SCALED

    def pack(self, *results: ndarray | float) -> ndarray:
        summaries = np.empty(np.shape(results[0]), self.record)
        summaries["top"], summaries["rest"], summaries["temperature"] = results
        return summaries

    @np.errstate(all="ignore")
    def merge(self, summaries: ndarray, axis: Shape, keepdims: bool) -> ndarray:
        tops = summaries["top"].max(axis, keepdims=True)
        weights, is_top = _weights(summaries, tops), (summaries["top"] == tops) & (tops > -math.inf)
        ties = np.maximum(is_top.sum(axis, keepdims=True) - 1, 0)
        rest = (summaries["rest"] * weights + np.where(is_top, 0, weights)).sum(axis, keepdims=True) + ties
        return self.pack(tops, rest, summaries["temperature"].max(axis, keepdims=True))

    @np.errstate(all="ignore")
    def chunk_weight(self, own: ndarray, whole: ndarray) -> ndarray:
        rest = np.where((whole["top"] == math.inf) & (whole["rest"] > 0), math.nan, whole["rest"])  # it has no limit
        if self.gives_logs:
            return _gaps(own, whole["top"]) + (np.log1p(own["rest"]) - np.log1p(rest))
        return np.minimum(_weights(own, whole["top"]) * (1 + own["rest"]) / (1 + rest), 1)

    @np.errstate(all="ignore")
    def row_result(self, whole: ndarray, name: str, dtype: str) -> ndarray:
        result = whole["top"] / whole["temperature"] + np.log1p(whole["rest"])
        return (np.where(result == result, result > -math.inf, result) if name == "sign" else result).astype(
            numpy_dtype(dtype)
        )
