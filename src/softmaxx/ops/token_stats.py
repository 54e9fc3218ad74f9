"""What a language model's logits say about each token."""

import math
from typing import Any, NamedTuple

from numpy import ndarray

from softmaxx.core import kernels as ks
from softmaxx.frameworks import Op, Result, Role
from softmaxx.frameworks.class_labels import classes_of, to_positions
from softmaxx.frameworks.dispatch import framework_of
from softmaxx.frameworks.formulas import Rows
from softmaxx.ops import checks
from softmaxx.ops.cross_entropy import IGNORED, explain_nan
from softmaxx.ops.cross_entropy_ops import CROSS_ENTROPY
from softmaxx.ops.formulas import distribution, ranking
from softmaxx.ops.gradients import by_temperature
from softmaxx.ops.information import ENTROPY
from softmaxx.ops.losses import LOSSES
from softmaxx.ops.softmax import LOGSUMEXP_GRAD


class TokenStats(NamedTuple):
    log_prob: Any  # of the target; None without one
    entropy: Any
    logsumexp: Any
    top_ids: Any  # these two have a last axis of top_k, best first; None if that is 0
    top_log_probs: Any


def _formula(rows: Rows, x: Any, temperature: Any = 1.0, **given: Any) -> list[Any]:
    xp, found = rows.xp, distribution(rows, x, temperature)
    logs = xp.where(found.is_impossible, -math.inf, found.log_p)
    results = [rows.sum(found.p * -found.log_p), found.logsumexp]
    if "target" in given:
        target = given["target"]
        is_class = (target >= 0) & (target < x.shape[-1])
        log_prob = xp.where(is_class, rows.take(logs, xp.where(is_class, target, 0)), math.nan)
        results.append(xp.where(target == IGNORED, 0.0, log_prob))
    if "ranks" in given:
        ids = given["top_ids"] if "top_ids" in given else ranking(rows, x)[..., : given["ranks"].shape[-1]]
        results += [ids, rows.take(logs, ids)]
    return results


def _derivative(run: Any, saved: dict[str, Any], of_entropy: Any, of_logsumexp: Any, of_log_prob: Any = None) -> Any:
    x, options = saved["x"], checks.present(temperature=saved.get("temperature"))
    gradient = run(ENTROPY.grad, x, options | {"grad_scale": of_entropy})
    gradient = gradient + run(LOGSUMEXP_GRAD, x, options | {"grad_scale": of_logsumexp})
    if of_log_prob is None:
        return gradient
    labels = {"target": saved["target"], "ignore_index": float(IGNORED), "grad_scale": of_log_prob}
    return gradient - run(CROSS_ENTROPY[True]["none"].grad, x, labels | options)


_ALWAYS = LOSSES, Result("logsumexp", "rows", is_loss=True)
_BEST = Result("top_ids", "lists", is_index=True), Result("top_log_probs", "lists", is_loss=True)
_OPS = {
    (has_target, lists): Op(
        "token_stats" + "_of_target" * has_target + "_with_best" * lists,
        ks.TokenStats(),
        _formula,
        _ALWAYS + (Result("log_prob", "rows", is_loss=True),) * has_target + _BEST * lists,
        dict.fromkeys(("temperature", "ignore_index", "top_k"), Role.PER_ROW)
        | {"target": Role.LABELS, "ranks": Role.LISTS},
        {} if lists else {"x": _derivative, "temperature": by_temperature},
        x_name="logits",
    )
    for has_target in (False, True)
    for lists in (False, True)
}


def token_stats(logits: Any, target: Any = None, *, top_k: int | None = 0, temperature: Any = 1.0) -> TokenStats:
    """Statistics of softmax(logits / temperature) over the last axis, with nothing of the logits' size allocated.

    Half-type logits give float32. All but the ids are differentiable.

    Args:
        target: A label for each row, whose log-probability is wanted. A label of -100 gives 0.
        top_k: How many of the most likely entries to list. Among equals, the lowest index comes first.
        temperature: Finite and above 0. A scalar, or one per row.
    """
    logits, top_k = checks.vocabulary(logits), 0 if top_k is None else checks.integer("top_k", top_k)
    if top_k < 0 or top_k > logits.shape[-1]:
        raise ValueError(f"top_k is {top_k}; pass a count from 0 to the {logits.shape[-1]} entries of a row")
    framework, others = framework_of(type(logits)), checks.positive("temperature", temperature, logits)
    if target is not None:
        if type(logits) is not ndarray:
            target, _ = to_positions("target", target, classes_of(logits, -1))
        target = checks.checked_ids("target", checks.array("target", target, logits), logits.shape[-1], IGNORED)
        others |= {"target": target, "ignore_index": float(IGNORED)}
    if top_k:
        others |= {"ranks": framework.positions(logits, top_k), "top_k": float(top_k)}
    entropy, total, *rest = framework.apply(_OPS[target is not None, top_k > 0], logits, others, -1, None, None, False)
    log_prob = None if target is None else rest[0]
    if target is not None:
        explain_nan(framework.peek(log_prob), logits, others, -1)
    ids, log_probs = rest[-2:] if top_k else (None, None)
    return TokenStats(log_prob, entropy, total, ids, log_probs)
