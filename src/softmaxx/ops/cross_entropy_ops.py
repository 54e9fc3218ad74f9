"""The ops behind cross_entropy: its formula, and the derivatives for what it takes besides the logits."""

import functools
import math
from collections.abc import Callable
from typing import Any

from softmaxx.frameworks import OUT, Op, Role, shapes
from softmaxx.frameworks.dispatch import framework_of
from softmaxx.frameworks.formulas import Rows
from softmaxx.ops.curves import Maths, entry_by_entry
from softmaxx.ops.formulas import distribution, read_logits
from softmaxx.ops.gradients import by_temperature
from softmaxx.ops.losses import ROLES, LossOps, Terms, loss_ops, scaled_by_upstream, share_of
from softmaxx.ops.softmax import LOG_SOFTMAX


def _is_ignored(labels: Any, ignore_index: Any) -> Any:
    return labels == (min(int(ignore_index), 2**63 - 1) if type(ignore_index) is float else ignore_index)


def _terms(
    has_labels: bool,
    rows: Rows,
    x: Any,
    target: Any,
    *,
    where: Any = None,
    weight: Any = 1.0,
    temperature: Any = 1.0,
    ignore_index: Any = None,
    label_smoothing: Any = None,
) -> Terms:
    xp, logits = rows.xp, read_logits(rows, x, where=where)
    factor = xp.ones_like(rows.first(logits))
    if has_labels:
        is_ignored, is_label = _is_ignored(target, ignore_index), rows.columns(logits) == target
        logits, target = xp.where(is_ignored, 0.0, logits), xp.where(is_label, xp.ones_like(logits), 0.0)
        factor = xp.where(is_ignored, 0.0, xp.where(rows.sum(target) == 0, math.nan, factor))
    if label_smoothing is not None:
        live = xp.where(logits == -math.inf, 0.0, xp.ones_like(logits))
        target = target * (1 - label_smoothing) + live * label_smoothing / xp.clip(rows.sum(live), 1, None)
    masses, found = target * weight * factor, distribution(rows, logits, temperature)
    top, has_mass = rows.max(logits), abs(masses) > 0
    is_outdone = has_mass & (top == math.inf) & xp.isfinite(logits)  # its loss is +inf, but its gradient has a limit
    is_flat = rows.sum(has_mass & found.is_impossible & ~is_outdone) > 0

    def gradient() -> Any:
        mass, is_dominant = rows.sum(masses), found.p > 0.5
        exact = (mass - masses) - mass * rows.sum(xp.where(is_dominant, 0.0, found.p))
        return xp.where(is_flat, 0.0, xp.where(is_dominant, exact, found.p * mass - masses) / temperature)

    outdone = rows.sum(masses * xp.where(is_outdone, top - logits, 0.0)) / temperature
    losses = outdone - rows.sum(masses * xp.where(found.is_impossible, 0.0, found.log_p))
    return Terms(xp.where(is_flat, math.inf, losses), gradient)


def row_weights(rows: Rows, x: Any, target: Any, weight: Any = None, ignore_index: Any = None, **others: Any) -> Any:
    """As in PyTorch, class weights count for labels but not for probabilities."""
    xp = rows.xp
    if ignore_index is None:
        return 1.0
    weights = xp.ones_like(rows.first(x))
    if weight is not None:
        labels = xp.clip(target, 0, x.shape[rows.axes[0]] - 1)
        weights = weight.reshape(-1)[labels.reshape(-1)].reshape(target.shape)
    return xp.where(_is_ignored(target, ignore_index), 0.0, weights)


def _target_grad(is_mean: bool, rows: Rows, x: Any, grad_scale: Any, target: Any, **others: Any) -> list[Any]:
    xp, weight, smoothing = rows.xp, others.pop("weight", 1.0), others.pop("label_smoothing", 0.0)
    shares = xp.ones_like(rows.first(x)) * others.pop("sample_weight", 1.0)
    if is_mean:
        shares = shares / xp.where(xp.sum(shares) == 0, math.inf, xp.sum(shares))
    logs = framework_of(type(x)).apply(LOG_SOFTMAX, x, others, rows.axes, None, None, False)
    return [_scaled_logs(logs, scale=shares * grad_scale * (smoothing - 1), weight=weight)]


@entry_by_entry
def _scaled_logs(m: Maths, x: Any, scale: Any, weight: Any) -> Any:
    return m.where((x == -math.inf) | ((scale == 0) & (x != x)), 0.0, x) * scale * weight


@entry_by_entry
def _weighted_terms(m: Maths, x: Any, aimed: Any, masses: Any, scale: Any, mean: Any) -> Any:
    return scale * (masses * -m.where((x == -math.inf) | (scale == 0), 0.0, x) - aimed * mean)


def _weight_terms(value: Callable[[], Op], is_mean: bool, rows: Rows, x: Any, grad_scale: Any, **others: Any) -> Any:
    """What each entry adds to its class weight's gradient. A label also adds to a mean's divisor."""
    xp, framework, target = rows.xp, framework_of(type(x)), others["target"]
    logs = framework.apply(
        LOG_SOFTMAX,
        x,
        {name: others[name] for name in ("where", "temperature") if name in others},
        rows.axes,
        None,
        None,
        False,
    )
    shares, aimed, mean = xp.ones_like(rows.first(x)) * others.get("sample_weight", 1.0), target, 0.0
    if "ignore_index" in others:
        shares, aimed = xp.where(_is_ignored(target, others["ignore_index"]), 0.0, shares), rows.columns(x) == target
        mean = framework.apply(value(), x, others, rows.axes, None, None, False) if is_mean else 0.0
    if is_mean:
        shares = shares * share_of(xp, xp.sum(shares * row_weights(rows, x, **others)))
    masses = aimed
    if "label_smoothing" in others:
        smoothing, live = others["label_smoothing"], xp.ones_like(shares) * rows.sum(logs > -math.inf)
        masses = xp.ones_like(shares) * (1 - smoothing) * aimed + smoothing / xp.clip(live, 1, None)
    return [_weighted_terms(logs, aimed=aimed, masses=masses, scale=shares * grad_scale, mean=mean)]


def _weight_grad(op: Op, run: Any, saved: dict[str, Any], upstream: Any) -> Any:
    terms = scaled_by_upstream(op, run, saved, upstream)
    (axis,) = shapes.resolve_axes(run.call.axis, terms.shape)
    others = tuple(i for i in range(terms.ndim) if i != axis)
    return (terms.sum(others) if others else terms).reshape(saved["weight"].shape)


def _derivatives(has_labels: bool, reduction: str) -> dict[str, Any]:
    roles, is_mean = ROLES | _ROLES | {"target": Role.LABELS} if has_labels else ROLES | _ROLES, reduction == "mean"
    terms = functools.partial(_weight_terms, lambda: CROSS_ENTROPY[has_labels][reduction].value, is_mean)
    by_weight = Op(
        f"weight_terms_{has_labels}_{reduction}", NotImplemented, terms, (OUT._replace(is_loss=True),), roles
    )
    found = {"temperature": by_temperature, "weight": functools.partial(_weight_grad, by_weight)}
    if not has_labels:
        by_target = Op(
            f"target_grad_{reduction}", NotImplemented, functools.partial(_target_grad, is_mean), roles=roles
        )
        found["target"] = functools.partial(scaled_by_upstream, by_target)
    return found


_ROLES = {"weight": Role.PER_CLASS, "ignore_index": Role.PER_ROW, "label_smoothing": Role.PER_ROW}
CROSS_ENTROPY: dict[bool, dict[str, LossOps]] = {  # by whether the target is labels, and the reduction
    has_labels: loss_ops(
        "cross_entropy_of_labels" if has_labels else "cross_entropy",
        "cross_entropy",
        functools.partial(_terms, has_labels),
        "logits",
        _ROLES | {"target": Role.LABELS if has_labels else Role.PROBABILITIES},
        functools.partial(_derivatives, has_labels),
        row_weights,
    )
    for has_labels in (False, True)
}
