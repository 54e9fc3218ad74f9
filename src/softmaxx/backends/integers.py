"""Logits that are integers beyond 2**53, which float64 would round: each row is first shifted to near 0."""

import math
from collections.abc import Sequence
from typing import Any

from softmaxx.backends import formulas
from softmaxx.backends.base import Backend
from softmaxx.core import shapes
from softmaxx.core.op import Call
from softmaxx.core.types import Array, Operands

_LOW_BITS = 11  # float64 holds the other 53 exactly


def may_round(backend: Backend[Any], call: Call, values: Sequence[Any]) -> bool:
    """The values are the backend's own arrays, or floats. Logits with a bias or penalties are defined as rounded."""
    names = () if {"bias", "history"} & {*call.names} else call.op.logits
    return any(_may_round(backend, values[call.names.index(name)]) for name in names)


def _is_wide(backend: Backend[Any], logits: Any) -> bool:
    return type(logits) is not float and backend.dtype_of(logits).endswith("int64")


def _may_round(backend: Backend[Any], logits: Array) -> bool:
    if not _is_wide(backend, logits) or not logits.ndim or 0 in logits.shape:
        return False
    values = backend.peek(logits)
    return values is None or max(int(values.max()), -int(values.min())) > 2**53


def apply_shifted(backend: Backend[Any], call: Call, values: Sequence[Any], out: object = None) -> Any:
    """As Backend.apply."""
    op, specs = call.op, formulas.specs_of(backend, call, values)
    geometry = shapes.infer(call, specs, backend.default_float())
    shapes.align(op, specs, geometry)
    given = dict(zip(call.names, values, strict=True))
    rows = (
        formulas.Groups(backend, geometry, given["bounds"], given["x"])
        if "bounds" in given
        else formulas.Rows(backend, geometry)
    )

    def run(logits: Operands, out: object) -> list[Any]:
        operands = given | logits
        found = backend.apply(op, operands.pop("x"), operands, call.axis, geometry.dtype, out, *call[4:])
        return list(found) if isinstance(found, tuple) else [found]

    wide = [name for name in op.logits if _is_wide(backend, given[name])]
    results = run({name: _shifted(rows, given[name], given) for name in wide}, out)
    for i, result in enumerate(op.returned):
        if result.name == "logsumexp":  # it moves with the shift, and is too large for the rounding to show
            results[i] = run({name: backend.cast(given[name], "float64") for name in wide}, None)[i]
        elif result.dtype == "loss":
            results[i] = backend.cast(results[i], geometry.loss_dtype)
    return tuple(results) if len(results) > 1 else results[0]


def _shifted(rows: formulas.Rows, logits: Array, given: Operands) -> Array:
    """In float64. A row whose largest kept entry is small stays where it is, and so keeps its bits."""
    backend, xp, words = rows.backend, rows.xp, rows.backend.cast(logits, "int64")
    high, low = words >> _LOW_BITS, words & 2**_LOW_BITS - 1
    high = kept = backend.cast(high & 2**53 - 1 if backend.dtype_of(logits) == "uint64" else high, "float64")
    if "where" in given:
        kept = xp.where(given["where"], kept, -math.inf)
    if "mask" in given:
        kept = xp.where(given["mask"], -math.inf, kept)
    top = rows.broadcast(rows.max(kept))
    origin = xp.where((abs(top) >= 2 ** (52 - _LOW_BITS)) & xp.isfinite(top), top, 0.0)
    return (high - origin) * 2**_LOW_BITS + backend.cast(low, "float64")
