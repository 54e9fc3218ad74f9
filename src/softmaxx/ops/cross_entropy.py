"""Cross-entropy of logits against labels or probabilities."""

import math
from typing import Any

import numpy as np

from softmaxx.frameworks import shapes
from softmaxx.frameworks.class_labels import IGNORED as IGNORED
from softmaxx.frameworks.class_labels import classes_of, to_positions
from softmaxx.frameworks.dispatch import framework_of
from softmaxx.ops import checks
from softmaxx.ops.cross_entropy_ops import CROSS_ENTROPY
from softmaxx.ops.losses import LossOps, check_reduction, scaled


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
            If the classes have labels, as a DataFrame's columns do, it names them.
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
    given, logits = target, checks.array("logits", logits)
    target = checks.array("target", given, logits)
    rank = logits.ndim
    if not rank:
        raise ValueError("logits is a scalar; pass a score for each class")
    if axis is None and rank > 2:
        mend = "say which holds the classes: axis=1 as in PyTorch, or axis=-1"
        raise ValueError(f"logits has {rank} axes, in shape {tuple(logits.shape)}; {mend}")
    has_labels, axis = target.ndim != rank, -1 if axis is None else checks.one_axis(axis, logits)
    if has_labels and type(logits) is not np.ndarray and (classes := classes_of(logits, axis)) is not None:
        target, ignore_index = to_positions("target", given, classes, ignore_index)
        target = checks.array("target", target, logits)
    others = {"target": target}
    if not (where is weight is sample_weight is None):
        others |= checks.present(where=where, weight=weight, sample_weight=sample_weight)
    others |= checks.positive("temperature", temperature, logits)
    others |= label_options(has_labels, ignore_index, label_smoothing)
    if has_labels and -rank <= axis < rank:
        others["target"] = checks.checked_ids("target", target, logits.shape[axis], int(ignore_index))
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
