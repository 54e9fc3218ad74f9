"""Decoding: temperature, top-k, top-p and min-p, and the draw."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from softmaxx.core import kernels as ks
from softmaxx.core.kernels import TOP_P_SLACK
from softmaxx.frameworks import OUT, Op, Result, Role
from softmaxx.frameworks.assertions import NOTHING_TO_DRAW
from softmaxx.frameworks.dispatch import framework_of, labels_of, unlabelled
from softmaxx.frameworks.formulas import Rows
from softmaxx.ops import checks
from softmaxx.ops.curves import Maths, entry_by_entry
from softmaxx.ops.formulas import distribution, ranking, read_logits

_RANGES = {  # the value that means off, a test of any value, and what to ask for
    "temperature": (1, lambda value: (value >= 0) & (value < math.inf), "it must be finite and 0 or more"),
    "top_k": (0, lambda value: (value >= -1) & (value % 1 == 0), "pass a whole number, or 0 to keep all"),
    "top_p": (1, lambda value: (value >= 0) & (value <= 1), "pass a number from 0 to 1"),
    "min_p": (0, lambda value: (value >= 0) & (value <= 1), "pass a number from 0 to 1"),
    "min_keep": (1, lambda value: (value >= 1) & (value % 1 == 0), "pass a whole number, 1 or more"),
}


def _filter(
    rows: Rows,
    x: Any,
    where: Any = None,
    temperature: Any = 1.0,
    top_k: Any = 0.0,
    top_p: Any = None,
    min_p: Any = None,
    min_keep: Any = 1.0,
) -> tuple[Any, Any, Any]:
    """The logits, with -inf where dropped and NaN in a faulty row; the temperature to apply; and which are faulty."""
    xp, logits = rows.xp, read_logits(rows, x, where=where)
    top = rows.max(logits)
    temperature, top_k = xp.ones_like(top) * temperature, xp.ones_like(top) * top_k
    top_k = xp.where(top_k < 1, 0.0, xp.maximum(top_k, xp.ones_like(top) * min_keep)) + 0 * min_keep
    top_k, temperature = xp.where(temperature == 0, 1.0, top_k), xp.where(temperature == 0, 1.0, temperature)
    order = ranking(rows, logits)
    ranks = xp.argsort(order, axis=-1)
    logits = xp.where((top_k == 0) | (ranks < top_k), logits, -math.inf)
    p = distribution(rows, logits, temperature).p
    is_faulty = ~(rows.sum(p) > 0) | (top != top) | (top_k != top_k)
    if top_p is not None:
        ranked = rows.take(p, order)
        reached = xp.cumsum(rows.widen(ranked), -1)
        count = 1 + rows.sum(reached < top_p * reached[..., -1:] * TOP_P_SLACK)
        is_kept = (ranks < count) | (ranks < min_keep) | (top_p == 1)
        logits, is_faulty = xp.where(is_kept, logits, -math.inf), is_faulty | (top_p != top_p)
    if min_p is not None:
        floor = rows.widen(top) + temperature * xp.log(rows.widen(xp.ones_like(top)) * min_p)
        is_dropped = (logits < floor) & (ranks >= min_keep)
        logits, is_faulty = xp.where(is_dropped, -math.inf, logits), is_faulty | (min_p != min_p)
    return xp.where(is_faulty, math.nan, logits), temperature, is_faulty


def _filter_logits(rows: Rows, x: Any, **options: Any) -> list[Any]:
    xp, (logits, temperature, is_faulty) = rows.xp, _filter(rows, x, **options)
    top, is_finite = rows.max(logits), xp.isfinite(logits)
    origin = xp.where(xp.isfinite(top) & (abs(top) / temperature > rows.largest), top, 0.0)
    return [xp.where(is_finite, (xp.where(is_finite, logits, 0.0) - origin) / temperature, logits), xp.any(is_faulty)]


def _sample(gives_logs: bool, rows: Rows, x: Any, uniforms: Any, draws: Any, ids: Any = None, **options: Any) -> Any:
    xp, (logits, temperature, is_faulty) = rows.xp, _filter(rows, x, **options)
    found = distribution(rows, logits, temperature)
    if ids is None:
        reached = xp.cumsum(rows.widen(found.p), -1)
        ids = rows.search(reached, rows.widen(uniforms) * reached[..., -1:])
        # A device may add in any order, so that the sum can seem to rise at an entry of probability 0.
        ids = xp.where(rows.take(found.p, xp.clip(ids, 0, x.shape[-1] - 1)) > 0, ids, xp.argmax(found.p, -1)[..., None])
        ids = xp.where(is_faulty, -1, ids)
    logs = [rows.take(found.log_p, xp.clip(ids, 0, None))] if gives_logs else []
    return [ids, *logs, xp.any(is_faulty)]


@entry_by_entry
def _of_kept(m: Maths, x: Any, upstream: Any, divisor: Any) -> Any:
    return m.where(x > -math.inf, upstream / divisor, m.where(x == x, 0.0, x))


def _filter_grad(run: Any, saved: dict[str, Any], upstream: Any, of_fault: Any) -> Any:
    result, temperature = saved["out"], saved.get("temperature", 1.0)
    divisor = temperature + (temperature == 0)
    lacks_axis = 0 < getattr(divisor, "ndim", 0) < result.ndim
    return _of_kept(result, upstream=upstream, divisor=divisor[..., None] if lacks_axis else divisor)


def _op(name: str, formula: Any, *results: Result, **fields: Any) -> Op:
    roles = dict.fromkeys((*_RANGES, "draws"), Role.PER_ROW) | {"uniforms": Role.LISTS}
    kernel, fault = ks.Sampling(), Result("fault", "total", is_loss=True)
    return Op(name, kernel, formula, (*results, fault), roles, x_name="logits", mixes_rows=True, **fields)


_IDS, _LOG_PROBS = Result("ids", "lists", is_index=True), Result("log_probs", "lists", is_loss=True)
_FILTER = _op(
    "filter_logits",
    _filter_logits,
    OUT._replace(is_loss=True),
    derivatives={"x": _filter_grad},
    saves={"x": ("out", "temperature")},
)
_SAMPLE = _op("sample", functools.partial(_sample, False), _IDS)
_SAMPLE_WITH_LOGS = _op("sample_with_logs", functools.partial(_sample, True), _IDS, _LOG_PROBS)


def sample(
    logits: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    min_keep: Any = 1,
    where: Any = None,
    num_samples: int | None = None,
    return_log_prob: bool = False,
    rng: Any = None,
) -> Any:
    """Draw an index along the last axis, from softmax(filter_logits(...)), exactly and with no sort.

    The options that it shares with `filter_logits` are described there.

    Args:
        num_samples: Draw so many from each row, with replacement, along a new last axis.
        return_log_prob: Also return each draw's log-probability under the filtered distribution.
        rng: A seed or a NumPy Generator; for tensors also a torch.Generator. Left out, tensors follow
            `torch.manual_seed`. In a list or tuple, each serves one entry of the first axis.

    Raises:
        ValueError: If a row has NaN or nothing to draw.
    """
    logits, others = _arguments(logits, where, (temperature, top_k, top_p, min_p, min_keep))
    framework = framework_of(type(logits))
    draws = checks.draws(num_samples)
    others["uniforms"], others["draws"] = _uniforms(framework, logits, draws, rng), float(draws)
    op = _SAMPLE_WITH_LOGS if return_log_prob else _SAMPLE
    *results, fault = framework.apply(op, logits, others, -1, None, None, False)
    if (is_faulty := framework.peek(fault)) is None:
        results = _checked_draws(*results)
    elif is_faulty:
        raise _fault(logits, where, checks.host_array("ids", results[0])[..., 0] < 0)
    if num_samples is None:
        results = [_first(each) for each in results]
    return tuple(results) if return_log_prob else results[0]


def filter_logits(
    logits: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    min_keep: Any = 1,
    where: Any = None,
) -> Any:
    """logits / temperature, with -inf for each entry of the last axis that the filters drop.

    They apply in the order of the arguments, and each is a scalar or one per row. Among equal logits, the lowest
    index is kept first. A row whose largest result would overflow is shifted down, which leaves its softmax alone.
    Half-type logits give float32.

    Args:
        temperature: 0 or more. At 0, only the first maximum is kept, with its own value.
        top_k: Keep exactly this many. 0 or -1 keeps all.
        top_p: Keep the fewest most likely entries whose share of what is left reaches this. 1 keeps all.
        min_p: Keep entries that are at least this times as likely as the most likely.
        min_keep: None of those three leaves fewer entries than this.
        where: Booleans that broadcast. An entry counts as -inf where this is False.

    Raises:
        ValueError: If a row has NaN or nothing to draw.
    """
    logits, others = _arguments(logits, where, (temperature, top_k, top_p, min_p, min_keep))
    framework = framework_of(type(logits))
    result, fault = framework.apply(_FILTER, logits, others, -1, None, None, False)
    if (is_faulty := framework.peek(fault)) is None and framework.is_deferred(result):
        return checks.checked(result, lambda each: each == each, NOTHING_TO_DRAW)
    if is_faulty:
        raise _fault(logits, where, np.isnan(checks.host_array("logits", result)[..., 0]))
    return result


def _first(lists: Any) -> Any:
    labelled = None if type(lists) is np.ndarray else labels_of("ids", lists)
    if labelled is not None:
        return labelled.relabelled(_first(labelled.values), range(lists.ndim - 1))
    return lists[..., 0] if lists.ndim > 1 else lists[0]


def draws_by_row(draw: Callable[[Any, Any], Any], rows: Any, rng: Any) -> Any:
    """draw(rows, rng), or for a list or tuple, draw(rows[i], rng[i]) for each i, stacked."""
    if not isinstance(rng, list | tuple):
        return draw(rows, rng)
    if rows.ndim < 2 or len(rng) != rows.shape[0]:
        raise ValueError(f"rng has {len(rng)} entries; pass one for each row, in shape {tuple(rows.shape[:-1])}")
    parts = [draws_by_row(draw, rows[i], each) for i, each in enumerate(rng)]
    return framework_of(type(parts[0])).xp.stack(parts) if parts else draw(rows, 0)


def _uniforms(framework: Any, logits: Any, draws: int, rng: Any) -> Any:
    if isinstance(rng, list | tuple):
        logits = unlabelled("logits", logits)
        framework = framework_of(type(logits))
    return draws_by_row(lambda rows, rng: framework.uniforms(rows, (*rows.shape[:-1], draws), rng), logits, rng)


def _checked_draws(ids: Any, *log_probs: Any) -> list[Any]:
    """Either result may be all that a compiled program uses, so each is checked."""
    if not framework_of(type(ids)).is_deferred(ids) or labels_of("ids", ids):  # class_labels.to_ids checks those
        return [ids, *log_probs]
    logs = [checks.checked(each, lambda values: values == values, NOTHING_TO_DRAW) for each in log_probs]
    return [checks.checked(ids, lambda each: each >= 0, NOTHING_TO_DRAW, -1), *logs]


def _arguments(logits: Any, where: Any, options: tuple[Any, ...]) -> tuple[Any, dict[str, Any]]:
    logits = checks.vocabulary(logits)
    others = {} if where is None else {"where": where}
    for (name, (off, allows, mend)), value in zip(_RANGES.items(), options, strict=True):
        if value is not None and (type(value) not in (int, float) or value != off):
            value = checks.in_range(name, value, logits, allows, mend)
            if type(value) is not float or value != off:
                others[name] = value
    return logits, others


def _fault(logits: Any, where: Any, is_faulty: Any) -> ValueError:
    index = tuple(map(int, np.argwhere(np.asarray(is_faulty))[0]))
    values = checks.host_array("logits", logits)
    where = (
        where
        if (labelled := labels_of("logits", logits)) is None
        else labelled.line_up("where", where, range(values.ndim))
    )
    keeps = np.broadcast_to(True if where is None else checks.host_array("where", where), values.shape)
    row = np.ma.compressed(values[index][keeps[index]]).astype(np.float64)
    cause = "holds NaN" if np.isnan(row).any() else "holds +inf more than once" if np.isposinf(row).any() else None
    place = f"row {index[0] if len(index) == 1 else index} of logits" if index else "logits"
    return ValueError(f"{place} {cause or 'is all -inf or dropped'}, so there is nothing to draw from")
