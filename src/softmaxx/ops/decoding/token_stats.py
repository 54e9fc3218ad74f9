"""What a language model's logits say about each token."""

import math
from typing import Any, Generic, NamedTuple, SupportsIndex

from softmaxx.backends.dispatch import backend_of, unlabelled
from softmaxx.backends.formulas import Rows
from softmaxx.backends.vjp import Backward
from softmaxx.core import kernels
from softmaxx.core.op import Op, Result, Role
from softmaxx.core.types import Array, ArrayLike, ArrayT, Input, Operand
from softmaxx.core.validation import IGNORED
from softmaxx.ops import checks
from softmaxx.ops.losses.cross_entropy import explain_nan
from softmaxx.ops.losses.reductions import LOSSES
from softmaxx.ops.softmax.formula import distribution, ranking, read_logits
from softmaxx.ops.softmax.gradients import temperature_vjp


class TokenStats(NamedTuple, Generic[ArrayT]):
    """What `token_stats` returns."""

    log_prob: ArrayT | None  # of the target; None without one
    entropy: ArrayT
    logsumexp: ArrayT
    top_ids: ArrayT | None  # these two have a last axis of top_k, best first; None if that is 0
    top_log_probs: ArrayT | None


def _formula(rows: Rows, x: Array, temperature: Operand = 1.0, **given: Array) -> list[Array]:
    x = read_logits(rows, x, where=given.get("where"))
    xp, found, take = rows.xp, distribution(rows, x, temperature), rows.backend.take_along_rows
    logs = xp.where(found.is_impossible, -math.inf, found.log_p)
    results = [rows.sum(found.p * -found.log_p), found.logsumexp]
    if "target" in given:
        target = given["target"]
        is_class = (target >= 0) & (target < x.shape[-1])
        log_prob = xp.where(is_class, take(logs, xp.where(is_class, target, 0)), math.nan)
        results.append(xp.where(target == IGNORED, 0.0, log_prob))
    if "top_k" in given:
        ids = given["top_ids"] if "top_ids" in given else ranking(rows, x)[..., : given["ranks"].shape[-1]]
        results += [ids, take(logs, ids)]
    return results


def _grad_formula(rows: Rows, x: Array, **operands: Any) -> list[Array]:
    """By autodiff of the formula, whose float results are in the order of _UPSTREAM."""
    backend, upstream = rows.backend, []
    for name in (name for name in _UPSTREAM if name in operands):
        given = backend.cast(operands.pop(name), backend.dtype_of(x))
        upstream.append(backend.broadcast_to(given, (*x.shape[:-1], given.shape[-1])))

    def floats(logits: Array) -> tuple[Array, ...]:
        return tuple(each for each in _formula(rows, logits, **operands) if each.dtype == logits.dtype)

    return list(backend.vjp(floats, [x], tuple(upstream)))


def _vjp(backward: Backward, of_entropy: Array, *others: Array) -> Array:
    names = [f"of_{result.name}" for result in backward.call.op.returned[1:]]
    upstream = {name: each for name, each in zip(names, others, strict=True) if name in _UPSTREAM}
    operands = backward.saved | {"of_entropy": of_entropy} | upstream
    return backward.apply(_GRAD, operands.pop("x"), operands)


_SETTINGS = dict.fromkeys(("temperature", "ignore_index", "top_k"), Role.PER_ROW)
_SETTINGS |= {"target": Role.LABELS, "where": Role.BROADCAST}
_UPSTREAM = dict.fromkeys(("of_entropy", "of_logsumexp", "of_log_prob"), Role.PER_ROW)
_UPSTREAM |= {"of_top_log_probs": Role.ROW_DATA}
_GRAD = Op(
    "token_stats_grad",
    _SETTINGS | _UPSTREAM | {"top_ids": Role.ROW_DATA},
    formula=_grad_formula,
    kernel=kernels.TokenStatsGrad(),
    logits=("x",),
)
_ALWAYS = LOSSES, Result("logsumexp", "rows", "loss")
_BEST = Result("top_ids", "lists", "index"), Result("top_log_probs", "lists", "loss")
_OPS = {
    (has_target, has_best): Op(
        "token_stats" + "_of_target" * has_target + "_with_best" * has_best,
        _SETTINGS | {"ranks": Role.LISTS},
        _ALWAYS + (Result("log_prob", "rows", "loss"),) * has_target + _BEST * has_best,
        formula=_formula,
        kernel=kernels.TokenStats(),
        vjps={"x": _vjp, "temperature": temperature_vjp},
        saves=dict.fromkeys(("x", "temperature"), ("x", *_SETTINGS, "top_ids")),
        logits=("x",),
        x_name="logits",
    )
    for has_target in (False, True)
    for has_best in (False, True)
}


def token_stats(
    logits: Input[ArrayT],
    target: ArrayLike | None = None,
    *,
    top_k: SupportsIndex | None = 0,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> TokenStats[ArrayT]:
    """Statistics of softmax(logits / temperature) over the last axis, with nothing of the logits' size allocated.

    Args:
        target: A label for each row, whose log-probability is wanted. A label of -100 gives 0.
        top_k: How many of the most likely entries to list. Among equals, the lowest index comes first.
        temperature: Finite and above 0. A scalar, or one per row.
        where: Booleans that broadcast. An entry counts as -inf where this is False.

    Returns:
        A TokenStats, in float32 for half-type logits. All but the ids are differentiable.

    >>> stats = smx.token_stats([[0.0, 2.0, 1.0]], [1], top_k=2)
    >>> stats.log_prob.round(3), stats.top_ids
    (array([-0.408]), array([[1, 2]]))
    """
    x, count = checks.vocabulary(logits), 0 if top_k is None else checks.integer("top_k", top_k)
    if count < 0 or count > x.shape[-1]:
        raise ValueError(f"top_k is {count}; pass a count from 0 to the {x.shape[-1]} entries of a row")
    operands = checks.positive("temperature", temperature, x) | checks.present(where=where)
    if target is not None:
        labels = checks.array("target", checks.class_positions("target", target, x, -1)[0], x)
        operands |= {
            "target": checks.checked_ids("target", labels, x.shape[-1], IGNORED),
            "ignore_index": float(IGNORED),
        }
    if count:
        values = unlabelled("logits", x)
        operands |= {"ranks": backend_of(values).arange(count, values), "top_k": float(count)}
    entropy, total, *rest = backend_of(x).apply(_OPS[target is not None, count > 0], x, operands, axis=-1)
    if target is not None:
        explain_nan(rest[0], x, operands, -1)
    return TokenStats(None if target is None else rest[0], entropy, total, *(rest[-2:] if count else (None, None)))
