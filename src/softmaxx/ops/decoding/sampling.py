"""filter_logits and sample."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, SupportsIndex, TypedDict, Unpack, overload

import numpy as np

from softmaxx.backends.base import Backend
from softmaxx.backends.dispatch import backend_of, labels_of, peek
from softmaxx.backends.formulas import Rows
from softmaxx.backends.inputs import seeds_by_row
from softmaxx.backends.vjp import Backward
from softmaxx.core import kernels
from softmaxx.core.op import OUT, Op, Result, Role
from softmaxx.core.types import Array, ArrayLike, ArrayT, Input, Operand, Operands, Rng, Shape
from softmaxx.core.validation import NOTHING_TO_DRAW
from softmaxx.ops import checks
from softmaxx.ops.decoding import filters, penalties
from softmaxx.ops.elementwise import Maths, fused, gumbel_noise
from softmaxx.ops.softmax.formula import Distribution, distribution, ranking
from softmaxx.ops.softmax.forward import logit_operands

_LARGEST = {name: float(np.finfo(name).max) for name in ("float32", "float64")}


def _op(name: str, formula: Callable[..., list[Array]], *results: Result, **fields: Any) -> Op:
    operands = filters.OPERANDS | {"draws": Role.PER_ROW, "uniforms": Role.LISTS, "target": Role.LABELS}
    results += (Result("fault", "total", "loss"),)  # whether any row has nothing to draw
    fields = {"kernel": kernels.Sampling(), "logits": ("x",), "x_name": "logits", "mixes_rows": True, **fields}
    return Op(name, operands, results, formula=formula, **fields)


def _filter_logits(rows: Rows, x: Array, **operands: Any) -> list[Array]:
    xp, (logits, temperature, is_faulty) = rows.xp, filters.filtered(rows, x, **operands)
    top, is_finite = rows.max(logits), xp.isfinite(logits)

    origin = xp.where(xp.isfinite(top) & (abs(top) / temperature > _LARGEST[rows.loss_dtype]), top, 0.0)
    return [xp.where(is_finite, (xp.where(is_finite, logits, 0.0) - origin) / temperature, logits), xp.any(is_faulty)]


@fused
def _kept_gradient(m: Maths, x: Array, upstream: Array, divisor: Array) -> Array:
    return m.where(x > -math.inf, upstream / divisor, m.where(x == x, 0.0, x))


def _filter_vjp(backward: Backward, upstream: Array, of_fault: Array) -> Array:
    result, temperature = backward.saved["out"], backward.saved.get("temperature", 1.0)
    divisor = temperature + (temperature == 0)
    lacks_axis = 0 < getattr(divisor, "ndim", 0) < result.ndim
    return _kept_gradient(result, upstream=upstream, divisor=divisor[..., None] if lacks_axis else divisor)


_FILTERED = OUT._replace(dtype="loss")
_VJPS: dict[str, Any] = {
    "vjps": dict.fromkeys(("x", "bias"), _filter_vjp),
    "saves": dict.fromkeys(("x", "bias"), ("out", "temperature")),
}
_FILTER = _op("filter_logits", _filter_logits, _FILTERED, **_VJPS)
_MIN_P = _op("filter_by_min_p", _filter_logits, _FILTERED, kernel=kernels.MinP(), **_VJPS)
_WITH_REPETITION = _op("filter_logits_with_repetition", _filter_logits, _FILTERED)  # which changes their gradient
_FOR_MIN_P = frozenset({"min_p", "where", "bias"}).issuperset


def filter_logits(
    logits: Input[ArrayT],
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    min_keep: ArrayLike = 1,
    where: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    bitmask: ArrayLike | None = None,
    history: ArrayLike | None = None,
    repetition_penalty: ArrayLike = 1.0,
    frequency_penalty: ArrayLike = 0.0,
    presence_penalty: ArrayLike = 0.0,
) -> ArrayT:
    """logits / temperature, with -inf for each entry of the last axis that the filters drop.

    First come `bias`, the three penalties, `where` and `bitmask`, and then the rest in the order of the arguments. Each
    is one for all rows, or one per row. Among equal logits, the lowest index is kept first.

    Args:
        temperature: 0 or more. At 0, only the first maximum is kept, with its own value.
        top_k: Keep exactly this many. 0 or -1 keeps all.
        top_p: Keep the fewest most likely entries whose share of what is left reaches this. 1 keeps all.
        min_p: Keep entries that are at least this times as likely as the most likely.
        min_keep: None of those three leaves fewer entries than this.
        where: Booleans that broadcast. An entry counts as -inf where this is False.
        bias: Added to the logits. It broadcasts.
        bitmask: int32, [..., ceil(V / 32)], as grammar engines give it: bit i % 32 of word i // 32 allows token i.
        history: The tokens so far, [..., T], for the penalties. Negative ids are padding.
        repetition_penalty: Divides a seen token's positive logit, and multiplies a negative one.
        frequency_penalty: Subtracted from a token's logit for each time that it was seen.
        presence_penalty: Subtracted once from a seen token's logit.

    Returns:
        Logits, in float32 for a half type. A row that would overflow is shifted down, which leaves its softmax alone.

    Raises:
        ValueError: If a row has NaN or nothing to draw.

    >>> smx.filter_logits([3.0, 1.0, 2.0], temperature=0.5, top_k=2)
    array([  6., -inf,   4.])
    """
    x = checks.vocabulary(logits)
    operands = logit_operands(bias, where) | filters.operands_of(x, temperature, top_k, top_p, min_p, min_keep)
    operands |= penalties.operands_of(x, bitmask, history, repetition_penalty, frequency_penalty, presence_penalty)
    return filtered(x, operands)


def filtered(x: Array, operands: Operands) -> Any:
    op = _WITH_REPETITION if "repetition_penalty" in operands else _MIN_P if _FOR_MIN_P(operands) else _FILTER
    result, fault = (backend := backend_of(x)).apply(op, x, operands, axis=-1)
    if (is_faulty := peek(fault)) is None and backend.is_deferred(result):
        result = checks.checked(result, lambda each: each == each, NOTHING_TO_DRAW)
    elif is_faulty:
        raise filters.fault(x, operands, np.isnan(checks.host_array("logits", result)[..., 0]))
    return result


def _drawn_independently(rows: Rows, p: Array, uniforms: Array) -> Array:
    xp, backend = rows.xp, rows.backend
    reached = xp.cumsum(backend.cast(p, "float64"), -1)
    drawn = backend.searchsorted(reached, backend.cast(uniforms, "float64") * reached[..., -1:])
    # A device may add in any order, so that the sum can seem to rise at an entry of probability 0.
    is_possible = backend.take_along_rows(p, xp.clip(drawn, 0, p.shape[-1] - 1)) > 0
    return xp.where(is_possible, drawn, xp.argmax(p, -1)[..., None])


def _drawn_in_turn(rows: Rows, found: Distribution, uniforms: Array) -> Array:
    """Adding Gumbel noise ranks the entries in the order of draws without replacement. An impossible one gives -1."""
    xp, backend = rows.xp, rows.backend
    noise = gumbel_noise(backend, uniforms[..., :1], rows.columns(found.p))
    gaps, span = backend.stop_gradient(found.log_p), kernels.NOISE_SPAN if backend.has_float64(noise) else 2.0**10
    keys = xp.where(found.is_impossible, -math.inf, gaps + noise * xp.clip(gaps / -span, 1.0, None))
    ids = ranking(rows, keys)[..., : uniforms.shape[-1]]
    return xp.where(backend.take_along_rows(found.is_impossible, ids), -1, ids)


def _sample(
    replace: bool,
    gives_logs: bool,
    rows: Rows,
    x: Array,
    uniforms: Array,
    draws: Operand,
    ids: Array | None = None,
    **operands: Any,
) -> list[Array]:
    xp, backend, (logits, temperature, is_faulty) = rows.xp, rows.backend, filters.filtered(rows, x, **operands)
    found = distribution(rows, logits, temperature)
    if ids is None:
        ids = _drawn_independently(rows, found.p, uniforms) if replace else _drawn_in_turn(rows, found, uniforms)
    is_faulty = is_faulty | (ids[..., -1:] < 0)
    logs = backend.take_along_rows(found.log_p, xp.clip(ids, 0, None))
    return [xp.where(is_faulty, -1, ids), *[xp.where(is_faulty, math.nan, logs)] * gives_logs, xp.any(is_faulty)]


_DRAWS = Result("ids", "lists", "index"), Result("log_probs", "lists", "loss")
_SAMPLE = {
    (replace, gives_logs): _op(
        "sample" + "_distinct" * (not replace) + "_with_logs" * gives_logs,
        functools.partial(_sample, replace, gives_logs),
        *_DRAWS[: 1 + gives_logs],
        kernel=kernels.Sampling(replace),
        computes_in_float64=not replace,  # or the noise would be lost on entries far below the top
    )
    for replace in (False, True)
    for gives_logs in (False, True)
}


def _score(rows: Rows, x: Array, target: Array, **operands: Any) -> list[Array]:
    xp, (logits, temperature, is_faulty) = rows.xp, filters.filtered(rows, x, **operands)
    found = distribution(rows, logits, temperature)
    logs = xp.where(found.is_impossible, -math.inf, found.log_p)
    return [rows.backend.take_along_rows(logs, xp.clip(target, 0, x.shape[-1] - 1)), xp.any(is_faulty)]


SCORE = _op("filtered_log_prob", _score, Result("log_probs", "rows", "loss"))  # of a target, and NaN in a faulty row


class _Options(TypedDict, total=False):
    temperature: ArrayLike
    top_k: ArrayLike | None
    top_p: ArrayLike | None
    min_p: ArrayLike | None
    min_keep: ArrayLike
    where: ArrayLike | None
    bias: ArrayLike | None
    bitmask: ArrayLike | None
    history: ArrayLike | None
    repetition_penalty: ArrayLike
    frequency_penalty: ArrayLike
    presence_penalty: ArrayLike
    replace: bool
    num_samples: SupportsIndex | None
    rng: Rng


@overload
def sample(logits: Input[ArrayT], *, return_log_prob: Literal[False] = ..., **options: Unpack[_Options]) -> ArrayT: ...
@overload
def sample(
    logits: Input[ArrayT], *, return_log_prob: Literal[True], **options: Unpack[_Options]
) -> tuple[ArrayT, ArrayT]: ...
def sample(
    logits: Input[ArrayT],
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    min_keep: ArrayLike = 1,
    where: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    bitmask: ArrayLike | None = None,
    history: ArrayLike | None = None,
    repetition_penalty: ArrayLike = 1.0,
    frequency_penalty: ArrayLike = 0.0,
    presence_penalty: ArrayLike = 0.0,
    num_samples: SupportsIndex | None = None,
    replace: bool = True,
    return_log_prob: bool = False,
    rng: Rng = None,
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """Draw along the last axis from softmax(filter_logits(logits, ...)), exactly and with no sort.

    Args:
        temperature, ..., presence_penalty: As in `filter_logits`, which raises alike.
        num_samples: Draw so many from each row, along a new last axis.
        replace: If False, each draw is from the entries that the earlier ones left. A row with too few raises.
        return_log_prob: Also return each draw's log-probability under the filtered distribution.
        rng: A seed or a NumPy Generator; for tensors also a torch.Generator, and by default `torch.manual_seed`'s;
            for JAX a key. A list or an array has one for each row.

    Returns:
        An int64 index for each row.

    >>> smx.sample([[0.0, 9.0, 1.0], [9.0, 0.0, 1.0]], top_p=0.9, rng=0)
    array([1, 0])
    """
    x, draws = checks.vocabulary(logits), 1 if num_samples is None else checks.size("num_samples", num_samples)
    operands = logit_operands(bias, where) | filters.operands_of(x, temperature, top_k, top_p, min_p, min_keep)
    operands |= penalties.operands_of(x, bitmask, history, repetition_penalty, frequency_penalty, presence_penalty)
    if not replace and draws > x.shape[-1]:
        raise ValueError(f"num_samples is {draws}, but a row has {x.shape[-1]} entries; lower it, or use replace=True")
    uniforms = uniforms_for(backend_of(x), x, (*x.shape[:-1], draws), rng)
    results = draw(x, operands, uniforms, bool(replace) or draws == 1, bool(return_log_prob))
    if num_samples is None:
        results = [_first(each) for each in results]
    return (results[0], results[1]) if return_log_prob else results[0]


def draw(x: Array, operands: Operands, uniforms: Array, replace: bool, gives_logs: bool) -> list[Any]:
    """The ids and any log-probabilities, with a last axis like that of `uniforms`, which is dense."""
    operands["uniforms"], operands["draws"] = uniforms, float(uniforms.shape[-1])
    *results, fault = backend_of(x).apply(_SAMPLE[replace, gives_logs], x, operands, -1)
    if (is_faulty := peek(fault)) is None:
        return _checked_draws(*results)
    if is_faulty:
        raise filters.fault(x, operands, checks.host_array("ids", results[0])[..., 0] < 0)
    return results


def row_seeds(rng: Rng, batch_shape: Shape) -> list[Rng] | None:
    """One for each entry of the first axis, or None if there is just one for all."""
    seeds = None if rng is None or type(rng) is int else seeds_by_row(rng)
    if seeds is not None and batch_shape[:1] != (len(seeds),):
        raise ValueError(f"rng has {len(seeds)} entries; pass one for each row, in shape {batch_shape}")
    return seeds


def uniforms_for(backend: Backend[Any], like: Array, shape: Shape, rng: Rng) -> Array:
    if not (seeds := row_seeds(rng, shape[:-1])):
        return backend.uniforms(shape, rng if seeds is None else 0, like)
    parts = [uniforms_for(backend, like, shape[1:], each) for each in seeds]
    return backend_of(parts[0]).xp.stack(parts)


def _checked_draws(ids: Array, *log_probs: Array) -> list[Any]:
    """Either result may be all that a compiled program uses, so each is checked."""
    if not backend_of(ids).is_deferred(ids) or labels_of("ids", ids):  # class_labels.to_ids checks those
        return [ids, *log_probs]
    logs = [checks.checked(each, lambda values: values == values, NOTHING_TO_DRAW) for each in log_probs]
    return [checks.checked(ids, lambda each: each >= 0, NOTHING_TO_DRAW, -1), *logs]


def _first(lists: Array) -> Any:
    if (labelled := None if type(lists) is np.ndarray else labels_of("ids", lists)) is not None:
        return labelled.relabelled(_first(labelled.values), range(lists.ndim - 1))
    return lists[..., 0] if lists.ndim > 1 else lists[0]
