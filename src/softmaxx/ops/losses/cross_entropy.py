"""Cross-entropy of logits against labels or probabilities."""

import math

import numpy as np

from softmaxx.backends.dispatch import backend_of, peek
from softmaxx.core.dtypes import INTEGERS
from softmaxx.core.types import Array, ArrayLike, ArrayT, Input, Label, OneAxis, Operands, Reduction
from softmaxx.core.validation import IGNORED, check_ids
from softmaxx.ops import checks
from softmaxx.ops.losses.cross_entropy_ops import CROSS_ENTROPY
from softmaxx.ops.losses.reductions import check_reduction, scaled


def cross_entropy(
    logits: Input[ArrayT],
    target: ArrayLike,
    axis: OneAxis | None = None,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    ignore_index: Label = IGNORED,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> ArrayT:
    """-sum(target * log_softmax(logits / temperature)) along `axis`, with nothing of the logits' size allocated.

    Args:
        logits: Unnormalised scores.
        target: Integer labels, in the logits' shape without `axis`; or float probabilities, in the logits' shape.
            If the classes have labels, as a DataFrame's columns do, it names them.
        axis: The class axis. For one or two dimensions it defaults to the last. Above that it is required.
        temperature, where: As in `softmax`.
        weight: One for each class, as in PyTorch.
        sample_weight: One for each row. A row of weight 0 adds nothing, whatever it holds.
        ignore_index: A row with this label adds nothing, whatever it holds.
        label_smoothing: The part of the target, from 0 to 1, to spread evenly over the classes that are not -inf.
        reduction: The mean divides by the rows' total weight, and is 0 if that is 0.

    Returns:
        The loss, in float32 for half-type logits. A label on a class that is -inf or dropped gives +inf.

    >>> smx.cross_entropy([[0.0, 0.0], [0.0, 9.0]], [0, -100], reduction="none").round(3)
    array([0.693, 0.   ])
    """
    x, operands, axis = _arguments(logits, target, axis, ignore_index, label_smoothing)
    if not (where is weight is sample_weight is None):
        operands |= checks.present(where=where, weight=weight, sample_weight=sample_weight)
    operands |= checks.positive("temperature", temperature, x)
    loss = backend_of(x).apply(
        CROSS_ENTROPY["ignore_index" in operands][check_reduction(reduction)].value, x, operands, axis
    )
    explain_nan(loss, x, operands, axis)
    return loss


def cross_entropy_and_grad(
    logits: Input[ArrayT],
    target: ArrayLike,
    axis: OneAxis | None = None,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    ignore_index: Label = IGNORED,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    grad_scale: ArrayLike = 1.0,
    out: ArrayT | None = None,
) -> tuple[ArrayT, ArrayT]:
    """`cross_entropy` and its gradient, from one pass. It takes the same arguments, and these.

    Args:
        grad_scale: Multiplies the gradient before it is rounded. A scalar, or one per row.
        out: Where to write the gradient. It may be `logits`.

    Returns:
        The loss, and its gradient with respect to the logits, in their type. With reduction="none", row i of the
        gradient is that of loss i.

    >>> smx.cross_entropy_and_grad([[0.0, 0.0]], [0])[1]
    array([[-0.5,  0.5]])
    """
    x, operands, axis = _arguments(logits, target, axis, ignore_index, label_smoothing)
    if not (where is weight is sample_weight is None):
        operands |= checks.present(where=where, weight=weight, sample_weight=sample_weight)
    operands |= checks.positive("temperature", temperature, x)
    if out is not None:  # afterwards would be too late
        _check_labels(x, operands, axis)
    op = CROSS_ENTROPY["ignore_index" in operands][check_reduction(reduction)].grad_and_value
    grad, loss = backend_of(x).apply(op, x, scaled(operands, grad_scale), axis, out=out)
    explain_nan(loss, x, operands, axis)
    return loss, grad


def _arguments(
    logits: object, given: object, axis: object, ignore_index: object, label_smoothing: float
) -> tuple[Array, Operands, int]:
    x = checks.array("logits", logits)
    target, rank = checks.array("target", given, x), x.ndim
    if not rank:
        raise ValueError("logits is a scalar; pass a score for each class")
    if axis is None and rank > 2:
        advice = "say which holds the classes: axis=1 as in PyTorch, or axis=-1"
        raise ValueError(f"logits has {rank} axes, in shape {tuple(x.shape)}; {advice}")
    has_labels, axis = target.ndim != rank, -1 if axis is None else checks.one_axis(axis, x)
    if not has_labels and (rank == 1 or x.shape[-1] == 1) and _are_whole(target):
        advice = "for a binary score in each entry use binary_cross_entropy; for one row of classes, pass one label"
        raise ValueError(f"target has whole numbers in the logits' shape, {tuple(x.shape)}; {advice}")
    if has_labels and type(x) is not np.ndarray and -rank <= axis < rank:
        if (backend := backend_of(x)).has_labels:
            positions, ignore_index = checks.class_positions("target", given, x, axis, ignore_index)
            target = checks.array("target", positions, x)
        if (backend if type(target) is type(x) else backend_of(target)).is_deferred(target):
            target = checks.checked_ids("target", target, x.shape[axis], checks.integer("ignore_index", ignore_index))
    return x, target_operands(target, has_labels, ignore_index, label_smoothing), axis


def _are_whole(target: Array) -> bool:
    return backend_of(target).dtype_of(target) in (*INTEGERS, "bool") and 0 not in target.shape


def target_operands(target: Array, has_labels: bool, ignore_index: object, label_smoothing: float) -> Operands:
    operands: Operands = {"target": target}
    if has_labels:
        operands["ignore_index"] = float(checks.integer("ignore_index", ignore_index))
    if type(label_smoothing) is not float or label_smoothing != 0:
        smoothing = checks.real("label_smoothing", label_smoothing, "a number from 0 to 1")
        if not 0 <= smoothing <= 1:
            raise ValueError(f"label_smoothing is {label_smoothing}; pass a number from 0 to 1")
        operands |= {"label_smoothing": smoothing} if smoothing else {}
    return operands


def explain_nan(result: Array, logits: Array, operands: Operands, axis: int) -> None:
    """A bad label makes its row NaN, so labels need a look only then, or if the result cannot be seen."""
    known = result if type(logits) is np.ndarray else peek(result)
    if isinstance(known, np.ndarray):
        known = sum(known.ravel().tolist()) if known.size < 32 else known.min()  # NumPy is slow to start
    if known is None or math.isnan(known):
        _check_labels(logits, operands, axis)


def _check_labels(logits: Array, operands: Operands, axis: int) -> None:
    labels = peek(operands["target"]) if "ignore_index" in operands and -logits.ndim <= axis < logits.ndim else None
    if labels is not None and np.asarray(labels).dtype.kind in "biu":
        check_ids("target", np.asarray(labels), logits.shape[axis], int(operands["ignore_index"]))
