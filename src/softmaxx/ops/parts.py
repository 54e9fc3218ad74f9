"""The softmax of a row that is cut into parts, as across Dask's chunks: each part's own, times its share of the row.

A part is summed up by its largest logit, `top`, and by the `rest` of its mass as a multiple of that entry's.
Keeping them apart loses no bits to a large offset, and none of a dominant class's small log.
"""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from softmaxx.core import kernels as ks
from softmaxx.frameworks import Op, Result, Role, Shape, numpy

_ROLES = {"temperature": Role.PER_ROW, "chunk_weight": Role.PER_ROW}
_LOGS = ks.Softmax("summary")
_SUMMARY = Op(
    "summary", _LOGS, NotImplemented, tuple(Result(name, "rows", is_wide=True) for name in ("top", "rest")), _ROLES
)
_SCALED = Op("part_of_softmax", ks.Softmax("probabilities", is_chunk=True), NotImplemented, roles=_ROLES)
_SHIFTED = Op("part_of_log_softmax", ks.Softmax("logs", is_chunk=True), NotImplemented, roles=_ROLES)


def _gaps(parts: ndarray, tops: ndarray) -> ndarray:
    """How far, in temperatures, each part's top lies below the row's. An empty part is infinitely far."""
    gaps = (parts["top"] / 2 - tops / 2) / parts["temperature"] * 2  # halves cannot overflow
    return np.where((parts["top"] == -math.inf) & (tops == tops), -math.inf, np.where(parts["top"] == tops, 0, gaps))


def _weights(parts: ndarray, tops: ndarray) -> ndarray:
    """exp(gaps). The kernel does not round a gap, which exp would magnify."""
    pairs = np.stack(np.broadcast_arrays(parts["top"], tops))
    options = {"temperature": np.ascontiguousarray(parts["temperature"])}
    own, of_top = numpy.apply(_SCALED, pairs, options, 0, None, None, False, 1)
    gaps = _gaps(parts, tops)
    return np.where((gaps < 0) & (gaps > -math.inf), own / of_top, np.exp(gaps))


class Parts:
    """See frameworks.InParts."""

    summarise = _SUMMARY
    record = np.dtype([("top", float), ("rest", float), ("temperature", float)])

    def __init__(self, gives_logs: bool) -> None:
        self.gives_logs, self.write = gives_logs, _SHIFTED if gives_logs else _SCALED

    def pack(self, *results: Any) -> ndarray:
        parts = np.empty(results[0].shape, self.record)
        parts["top"], parts["rest"], parts["temperature"] = results
        return parts

    @np.errstate(all="ignore")
    def merge(self, parts: ndarray, axis: Shape, keepdims: bool) -> ndarray:
        tops = parts["top"].max(axis, keepdims=True)
        weights, is_top = _weights(parts, tops), (parts["top"] == tops) & (tops > -math.inf)
        ties = np.maximum(is_top.sum(axis, keepdims=True) - 1, 0)
        rest = (parts["rest"] * weights + np.where(is_top, 0, weights)).sum(axis, keepdims=True) + ties
        return self.pack(tops, rest, parts["temperature"].max(axis, keepdims=True))

    @np.errstate(all="ignore")
    def share(self, part: ndarray, whole: ndarray) -> ndarray:
        rest = np.where((whole["top"] == math.inf) & (whole["rest"] > 0), math.nan, whole["rest"])  # it has no limit
        if self.gives_logs:
            return _gaps(part, whole["top"]) + (np.log1p(part["rest"]) - np.log1p(rest))
        return np.minimum(_weights(part, whole["top"]) * (1 + part["rest"]) / (1 + rest), 1)

    @np.errstate(all="ignore")
    def of_rows(self, whole: ndarray, name: str, dtype: str) -> ndarray:
        result = whole["top"] / whole["temperature"] + np.log1p(whole["rest"])
        return (np.where(result == result, result > -math.inf, result) if name == "sign" else result).astype(dtype)
