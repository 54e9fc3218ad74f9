"""The checks and the formulas of what a server applies before the filters: penalties and a grammar's bitmask."""

import math
from typing import Any

import numpy as np

from softmaxx.backends.base import Backend
from softmaxx.backends.dispatch import backend_of
from softmaxx.backends.formulas import Rows
from softmaxx.core.dtypes import INTEGERS
from softmaxx.core.op import Role
from softmaxx.core.types import Array, Operand, Operands, Shaped
from softmaxx.ops import checks

BAD_ID = "history holds {value} at index {index}; ids must be below the number of logits, and negative ones are padding"
_STEP = 256  # a history is padded to a multiple of this, so that it needs a new plan only now and then as it grows
_LARGEST = float(np.finfo(np.float32).max)
_FINITE = lambda value: abs(value) < _LARGEST, "it must be finite"
_RANGES: dict[str, tuple[int, checks.Predicate, str]] = {  # the value that means off, a test, and what to ask for
    "repetition_penalty": (
        1,
        lambda value: (value > 1 / _LARGEST) & (value < _LARGEST),
        "it must be finite and above 0",
    ),
    "frequency_penalty": (0, *_FINITE),
    "presence_penalty": (0, *_FINITE),
}
OPERANDS = dict.fromkeys((*_RANGES, "history_length"), Role.PER_ROW) | dict.fromkeys(
    ("history", "bitmask"), Role.ROW_DATA
)


def _lists(name: str, value: object, logits: Array) -> tuple[Any, Backend[Any], str]:
    """An array of integers, its backend and its type."""
    if (own := backend_of(logits)).has_labels and (labelled := own.labels_of("logits", logits)):
        value = labelled.align(name, value, [*range(logits.ndim - 1), None])
    array = checks.array(name, value, logits)
    dtype = (backend := backend_of(array)).dtype_of(array)
    if not array.ndim or (dtype not in INTEGERS and 0 not in array.shape):
        found = f"{name} has shape {tuple(array.shape)} and dtype {dtype}"
        raise TypeError(f"{found}; pass a row of integers, or one for each row")
    return array, backend, dtype


def _padded_history(given: object, logits: Array) -> Shaped:
    ids, backend, dtype = _lists("history", checks.class_positions("history", given, logits, -1, -1)[0], logits)
    if (known := backend.peek(ids)) is None:
        ids = checks.checked(backend.cast(ids, "int64"), lambda each: each < logits.shape[-1], BAD_ID, logits.shape[-1])
        padding = backend.xp.full_like(ids.sum(-1)[..., None], -1)  # so that there is always a column
        return backend.contiguous(backend.xp.concatenate([ids, padding], -1))
    length = known.shape[-1]
    padded = np.empty((*known.shape[:-1], (length // _STEP + 1) * _STEP), np.int64)
    padded[..., :length], padded[..., length:] = np.minimum(known, 2**62) if dtype == "uint64" else known, -1
    if type(known) is not np.ndarray:
        padded[..., :length][np.ma.getmaskarray(known)] = -1
    return backend.from_host(padded, logits) if backend.has_tape and type(ids) is type(logits) else padded


def _dense_bitmask(given: object, logits: Array) -> Shaped:
    (words, backend, dtype), count = _lists("bitmask", given, logits), (logits.shape[-1] + 31) // 32
    if words.shape[-1] != count:
        raise ValueError(f"bitmask has {words.shape[-1]} words a row; {logits.shape[-1]} logits need {count}")
    if not dtype.endswith("int32"):  # a list of Python's integers becomes int64
        known = backend.peek(words)
        if not dtype.endswith("int64") or known is None or known.min() < -(2**31) or known.max() >= 2**32:
            raise TypeError(f"bitmask has dtype {dtype}, and does not hold words of 32 bits; pass int32")
    return backend.contiguous(backend.cast(words, "int32"))


def operands_of(
    logits: Array, bitmask: object, history: object, repetition: object, frequency: object, presence: object
) -> Operands:
    """Those that are not off."""
    given = repetition, frequency, presence
    is_default = type(repetition) is type(frequency) is type(presence) is float and given == (1, 0, 0)
    operands = {} if is_default else checks.settings(logits, _RANGES, given)
    if operands and history is None:
        raise ValueError(
            f"{next(iter(operands))} is set, but history is None; pass the tokens so far, or [] if there are none"
        )
    if operands:
        operands["history"] = ids = _padded_history(history, logits)
        operands["history_length"] = float(ids.shape[-1])
    if bitmask is not None:
        operands["bitmask"] = _dense_bitmask(bitmask, logits)
    return operands


def penalised(
    rows: Rows,
    logits: Array,
    history: Array | None = None,
    history_length: Operand = 0.0,
    repetition_penalty: Operand = 1.0,
    frequency_penalty: Operand = 0.0,
    presence_penalty: Operand = 0.0,
    bitmask: Array | None = None,
) -> Array:
    """A row with a bad id or penalty becomes NaN."""
    xp, backend, (*batch, classes) = rows.xp, rows.backend, logits.shape
    if history is not None:
        ids, count = backend.broadcast_to(history, (*batch, history.shape[-1])), math.prod(batch)
        places = xp.clip(ids, 0, classes - 1) + classes * backend.arange(count, ids).reshape(*batch, 1)
        ones = backend.cast(ids >= 0, backend.dtype_of(logits))
        counts = backend.segment_sum(ones.reshape(-1), places.reshape(-1), count * classes).reshape(logits.shape)
        finite = xp.where(xp.isinf(logits), 0.0, logits)
        changed = xp.where(finite < 0, finite * repetition_penalty, finite / repetition_penalty)
        changed = changed - counts * frequency_penalty - presence_penalty
        is_bad = (rows.max(ids) >= classes) | xp.isnan(
            rows.ones(logits) * repetition_penalty * frequency_penalty * presence_penalty
        )
        logits = xp.where((counts > 0) & ~xp.isinf(logits), changed, logits)
    if bitmask is not None:
        tokens = backend.arange(classes, logits)
        logits = xp.where((bitmask[..., tokens >> 5] >> (tokens & 31)) & 1 != 0, logits, -math.inf)
    return logits if history is None else xp.where(is_bad, math.nan, logits)
