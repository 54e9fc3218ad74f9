"""Cross-entropy of logits against labels or probabilities."""

import functools
import math
from typing import Any

import numpy as np

from softmaxx.frameworks import Op, Role, shapes
from softmaxx.frameworks.dispatch import framework_of
from softmaxx.frameworks.formulas import Rows
from softmaxx.ops import checks
from softmaxx.ops.curves import Maths, entry_by_entry
from softmaxx.ops.formulas import distribution, read_logits
from softmaxx.ops.gradients import by_temperature
from softmaxx.ops.losses import ROLES, LossOps, Terms, check_reduction, loss_ops, scaled, scaled_by_upstream
from softmaxx.ops.softmax import LOG_SOFTMAX


def _is_ignored(labels: Any, ignore_index: Any) -> Any:
    return labels == (int(ignore_index) if type(ignore_index) is float else ignore_index)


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


def _derivatives(has_labels: bool, reduction: str) -> dict[str, Any]:
    if has_labels:
        return {"temperature": by_temperature}
    formula = functools.partial(_target_grad, reduction == "mean")
    op = Op(f"target_grad_{reduction}", NotImplemented, formula, roles=ROLES | _ROLES)
    return {"temperature": by_temperature, "target": functools.partial(scaled_by_upstream, op)}


IGNORED = -100
_ROLES = {"weight": Role.PER_CLASS, "ignore_index": Role.PER_ROW, "label_smoothing": Role.PER_ROW}
CROSS_ENTROPY = {  # by whether the target is labels, and the reduction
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


def cross_entropy(
    logits: Any,
    target: Any,
    axis: int | None = None,
    *,
    temperature: Any = 1.0,
    where: Any = None,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Any:
    """-sum(target * log_softmax(logits / temperature)) along `axis`, with nothing of the logits' size allocated.

    A label on a class that is -inf or dropped gives +inf. The loss of half-type logits is float32.

    Args:
        logits: Unnormalised scores.
        target: Integer labels, in the logits' shape without `axis`; or float probabilities, in the logits' shape.
        axis: The class axis. For one or two dimensions it defaults to the last. Above that it is required.
        temperature: Finite and above 0. A scalar, or one per row.
        where: Booleans that broadcast. A class counts as -inf where this is False.
        weight: One for each class, as in PyTorch.
        sample_weight: One for each row. A row of weight 0 adds nothing, whatever it holds.
        ignore_index: A row with this label adds nothing, whatever it holds.
        label_smoothing: The part of the target, from 0 to 1, to spread evenly over the classes that are not -inf.
        reduction: "mean", "sum" or "none". The mean divides by the rows' total weight, and is 0 if that is 0.

    See also:
        cross_entropy_and_grad, distillation_loss
    """
    ops, logits, others, axis = _arguments(
        logits, target, axis, temperature, where, weight, sample_weight, ignore_index, label_smoothing, reduction
    )
    framework = framework_of(type(logits))
    loss = framework.apply(ops.value, logits, others, axis, None, None, False)
    explain_nan(framework.peek(loss), logits, others, axis)
    return loss


def cross_entropy_and_grad(
    logits: Any,
    target: Any,
    axis: int | None = None,
    *,
    temperature: Any = 1.0,
    where: Any = None,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    grad_scale: Any = 1.0,
    out: Any = None,
) -> tuple[Any, Any]:
    """`cross_entropy`, and its gradient with respect to the logits, from one pass. The gradient keeps their type.

    With reduction="none", each row has the gradient of its own loss.

    Args:
        grad_scale: Multiplies the gradient before it is rounded. A scalar, or one per row.
        out: Where to write the gradient. It may be `logits`.
    """
    ops, logits, others, axis = _arguments(
        logits, target, axis, temperature, where, weight, sample_weight, ignore_index, label_smoothing, reduction
    )
    framework = framework_of(type(logits))
    if out is not None:  # afterwards would be too late
        _check_labels(logits, others, axis)
    grad, loss = framework.apply(ops.grad_and_value, logits, scaled(others, grad_scale), axis, None, out, False)
    explain_nan(framework.peek(loss), logits, others, axis)
    return loss, grad


def _arguments(
    logits: Any,
    target: Any,
    axis: Any,
    temperature: Any,
    where: Any,
    weight: Any,
    sample_weight: Any,
    ignore_index: Any,
    label_smoothing: Any,
    reduction: Any,
) -> tuple[LossOps, Any, dict[str, Any], int]:
    logits, target = checks.array("logits", logits), checks.array("target", target, logits)
    rank = logits.ndim
    if not rank:
        raise ValueError("logits is a scalar; pass a score for each class")
    if axis is None and rank > 2:
        mend = "say which holds the classes: axis=1 as in PyTorch, or axis=-1"
        raise ValueError(f"logits has {rank} axes, in shape {tuple(logits.shape)}; {mend}")
    has_labels, others = target.ndim != rank, {"target": target}
    if not (where is weight is sample_weight is None):
        others |= checks.present(where=where, weight=weight, sample_weight=sample_weight)
    others |= checks.positive("temperature", temperature, logits)
    others |= label_options(has_labels, ignore_index, label_smoothing)
    axis = -1 if axis is None else checks.one_axis(axis, logits)
    return CROSS_ENTROPY[has_labels][check_reduction(reduction)], logits, others, axis


def label_options(has_labels: bool, ignore_index: Any, label_smoothing: Any) -> dict[str, Any]:
    options = {"ignore_index": float(checks.integer("ignore_index", ignore_index))} if has_labels else {}
    if type(label_smoothing) is not float or label_smoothing != 0:
        smoothing = checks.real("label_smoothing", label_smoothing, "a number from 0 to 1")
        if not 0 <= smoothing <= 1:
            raise ValueError(f"label_smoothing is {label_smoothing}; pass a number from 0 to 1")
        options |= {"label_smoothing": smoothing} if smoothing else {}
    return options


def explain_nan(loss: Any, logits: Any, others: dict[str, Any], axis: int) -> None:
    """A bad label makes its row NaN, so labels need a look only then, or if the loss cannot be seen."""
    if isinstance(loss, np.ndarray):
        loss = sum(loss.ravel().tolist()) if loss.size < 32 else loss.min()  # NumPy is slow to start
    if loss is None or math.isnan(loss):
        _check_labels(logits, others, axis)


def _check_labels(logits: Any, others: dict[str, Any], axis: int) -> None:
    target = others["target"]
    labels = framework_of(type(target)).peek(target)
    if labels is None or "ignore_index" not in others or not -logits.ndim <= axis < logits.ndim:
        return
    if np.asarray(labels).dtype.kind in "biu":
        shapes.check_ids("target", np.asarray(labels), logits.shape[axis], int(others["ignore_index"]))
