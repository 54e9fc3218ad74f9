"""The ops behind cross_entropy: its formula, and the VJPs for what it takes besides the logits."""

import functools
import math
from typing import Any

from softmaxx.backends.formulas import Context, Rows
from softmaxx.backends.vjp import Backward
from softmaxx.core import kernels
from softmaxx.core.op import OUT, Op, Role
from softmaxx.core.shapes import resolve_axes
from softmaxx.core.types import Array, Operand, Reduction
from softmaxx.ops.elementwise import Maths, fused
from softmaxx.ops.losses.reductions import OPERANDS, LossOps, Terms, Vjps, loss_ops, mean_factor, scaled_vjp
from softmaxx.ops.softmax.formula import distribution, read_logits
from softmaxx.ops.softmax.forward import LOG_SOFTMAX
from softmaxx.ops.softmax.gradients import temperature_vjp


def is_ignored(labels: Array, ignore_index: Operand) -> Array:
    return labels == (min(int(ignore_index), 2**63 - 1) if type(ignore_index) is float else ignore_index)


def _terms(
    rows: Rows,
    x: Array,
    target: Array,
    *,
    where: Array | None = None,
    weight: Operand = 1.0,
    temperature: Operand = 1.0,
    ignore_index: Operand | None = None,
    label_smoothing: Operand | None = None,
) -> Terms:
    """The target is labels if there is an `ignore_index`, and else probabilities."""
    xp, logits = rows.xp, read_logits(rows, x, where=where)
    factor = rows.ones(logits)
    if ignore_index is not None:
        ignored, is_label = is_ignored(target, ignore_index), rows.columns(logits) == target
        logits, target = xp.where(ignored, 0.0, logits), xp.where(is_label, xp.ones_like(logits), 0.0)
        factor = xp.where(ignored, 0.0, xp.where(rows.sum(target) == 0, math.nan, factor))
    if label_smoothing is not None:
        live = xp.where(logits == -math.inf, 0.0, xp.ones_like(logits))
        target = target * (1 - label_smoothing) + live * label_smoothing / xp.clip(rows.sum(live), 1, None)
    masses, found = target * weight * factor, distribution(rows, logits, temperature)
    top, has_mass = rows.max(logits), abs(masses) > 0
    is_below_inf = has_mass & (top == math.inf) & xp.isfinite(logits)  # its loss is +inf, but its gradient has a limit
    is_flat = rows.sum(has_mass & found.is_impossible & ~is_below_inf) > 0

    def gradient() -> Array:
        mass, is_dominant = rows.sum(masses), found.p > 0.5
        exact = (mass - masses) - mass * rows.sum(xp.where(is_dominant, 0.0, found.p))
        return xp.where(is_flat, 0.0, xp.where(is_dominant, exact, found.p * mass - masses) / temperature)

    infinite = rows.sum(masses * xp.where(is_below_inf, top - logits, 0.0)) / temperature
    losses = infinite - rows.sum(masses * xp.where(found.is_impossible, 0.0, found.log_p))
    return Terms(xp.where(is_flat, math.inf, losses), gradient)


def row_weights(
    context: Context,
    x: Array,
    target: Array,
    weight: Array | None = None,
    ignore_index: Operand | None = None,
    **rest: Any,
) -> Operand:
    """What each row adds to a mean's divisor. As in PyTorch, class weights count for labels, not probabilities."""
    if ignore_index is None:
        return 1.0
    counts = context.backend.cast(~is_ignored(target, ignore_index), "float32")
    if weight is None:
        return counts
    table = weight.reshape(-1)
    return context.xp.where(
        counts > 0, context.backend.take_rows(table, context.xp.clip(target, 0, table.shape[0] - 1)), 0.0
    )


def _log_probs_and_scale(
    is_mean: bool, rows: Rows, x: Array, grad_scale: Array, **operands: Any
) -> tuple[Array, Array]:
    """What the gradients of the target and of the class weights start from. The scale has a number for each row."""
    logs = rows.apply(LOG_SOFTMAX, x, {name: operands[name] for name in ("where", "temperature") if name in operands})
    factor = mean_factor(rows, x, row_weights if is_mean else None, **operands)
    return logs, rows.ones(x) * operands.get("sample_weight", 1.0) * factor * grad_scale


@fused
def _scaled_logs(m: Maths, x: Array, scale: Array, weight: Array) -> Array:
    return m.where((x == -math.inf) | ((scale == 0) & (x != x)), 0.0, x) * scale * weight


def _target_grad(is_mean: bool, rows: Rows, x: Array, **operands: Any) -> list[Array]:
    logs, scale = _log_probs_and_scale(is_mean, rows, x, **operands)
    return [
        _scaled_logs(logs, scale=scale * (operands.get("label_smoothing", 0.0) - 1), weight=operands.get("weight", 1.0))
    ]


@fused
def _weighted_terms(m: Maths, x: Array, aimed: Array, masses: Array, scale: Array, mean: Array) -> Array:
    return scale * (masses * -m.where((x == -math.inf) | (scale == 0), 0.0, x) - aimed * mean)


def _weight_terms(is_mean: bool, rows: Rows, x: Array, grad_scale: Array, **operands: Any) -> list[Array]:
    """What each entry adds to its class weight's gradient. A label also adds to a mean's divisor."""
    xp, (logs, scale) = rows.xp, _log_probs_and_scale(is_mean, rows, x, grad_scale, **operands)
    aimed, mean = operands["target"], 0.0
    if "ignore_index" in operands:
        scale, aimed = xp.where(is_ignored(aimed, operands["ignore_index"]), 0.0, scale), rows.columns(x) == aimed
        mean = rows.apply(CROSS_ENTROPY[True]["mean"].value, x, operands) if is_mean else 0.0
    masses = aimed
    if "label_smoothing" in operands:
        smoothing, live = operands["label_smoothing"], rows.ones(x) * rows.sum(logs > -math.inf)
        masses = rows.ones(x) * (1 - smoothing) * aimed + smoothing / xp.clip(live, 1, None)
    return [_weighted_terms(logs, aimed=aimed, masses=masses, scale=scale, mean=mean)]


def _weight_vjp(op: Op, backward: Backward, upstream: Array) -> Array:
    terms = backward.apply_scaled(op, upstream)
    (axis,) = resolve_axes(backward.call.axis, terms.shape)
    others = tuple(i for i in range(terms.ndim) if i != axis)
    return (terms.sum(others) if others else terms).reshape(backward.saved["weight"].shape)


def _ops(has_labels: bool) -> dict[Reduction, LossOps]:
    name = "cross_entropy_of_labels" if has_labels else "cross_entropy"
    roles = OPERANDS | dict.fromkeys(("ignore_index", "label_smoothing"), Role.PER_ROW)
    roles |= {"target": Role.LABELS if has_labels else Role.PROBABILITIES, "weight": Role.PER_CLASS}

    def vjps_for(reduction: Reduction) -> Vjps:
        of_weight, of_target = (functools.partial(each, reduction == "mean") for each in (_weight_terms, _target_grad))
        by_weight = Op(f"{name}_{reduction}_by_weight", roles, (OUT._replace(dtype="loss"),), formula=of_weight)
        by_target = Op(f"{name}_{reduction}_by_target", roles, formula=of_target)
        vjps: Vjps = {"temperature": temperature_vjp, "weight": functools.partial(_weight_vjp, by_weight)}
        return vjps if has_labels else {**vjps, "target": scaled_vjp(by_target)}

    return loss_ops(
        name,
        roles,
        terms_of=_terms,
        kernel_for=kernels.CrossEntropy,
        vjps_for=vjps_for,
        x_name="logits",
        row_weights=row_weights,
    )


CROSS_ENTROPY = {has_labels: _ops(has_labels) for has_labels in (False, True)}  # then by reduction
