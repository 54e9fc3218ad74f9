"""Cross-entropy for labels that are each true or false, as in binary and multi-label classification."""

import math
from typing import Any, cast

import numpy as np

from softmaxx.backends.dispatch import backend_of, peek, unlabelled
from softmaxx.backends.formulas import Context
from softmaxx.backends.vjp import Backward
from softmaxx.core.op import OUT, Op
from softmaxx.core.types import Array, ArrayLike, ArrayT, Input, Operand, Operands, Reduction, Shape
from softmaxx.core.validation import raise_unless
from softmaxx.ops import checks
from softmaxx.ops.elementwise import Body, Maths
from softmaxx.ops.losses.reductions import check_reduction, reciprocal

_WEIGHT_ADVICE = "it must be finite and 0 or more"
_BAD_TARGET = (
    "target is {value} at index {index}; pass 0, 1 or a probability, and a sample_weight of 0 to leave one out"
)


def _times(m: Maths, weight: Array, amount: Array) -> Array:
    """A weight of 0 wins over an infinity."""
    return weight * m.where((weight == 0) & (amount == math.inf), 0.0, amount)


def _weighted(m: Maths, term: Array, target: Array, sample_weight: Array | None, factor: Operand | None) -> Array:
    term = m.where(_is_probability(target), term, math.nan)
    if sample_weight is not None:
        term = m.where((sample_weight == 0) & ~(abs(term) < math.inf), 0.0, term) * sample_weight
    return term if factor is None else term * factor


def _is_probability(target: Any) -> Any:
    return (target >= 0) & (target <= 1)


def _loss(
    m: Maths,
    x: Array,
    target: Array,
    pos_weight: Array | None = None,
    sample_weight: Array | None = None,
    factor: Operand | None = None,
) -> Array:
    excess, positive = m.log1p_up_to_one(m.exp_neg_abs(x)), target if pos_weight is None else target * pos_weight
    loss = _times(m, m.where(x > 0, 1 - target, positive), m.magnitude(x))
    loss = loss + (excess if pos_weight is None else excess * (1 - target + positive))
    return _weighted(m, loss, target, sample_weight, factor)


def _gradient(
    m: Maths,
    x: Array,
    target: Array,
    upstream: Array,
    pos_weight: Array | None = None,
    sample_weight: Array | None = None,
    factor: Operand | None = None,
) -> Array:
    small, positive = m.exp_neg_abs(x), target if pos_weight is None else target * pos_weight
    slope = ((1 - target) * m.where(x > 0, 1.0, small) - positive * m.where(x > 0, small, 1.0)) / (1 + small)
    return _weighted(m, slope * upstream, target, sample_weight, factor)


def _weight(m: Maths, x: Array, target: Array, sample_weight: Array, pos_weight: Array | None = None) -> Array:
    """In x's shape. It takes the loss's operands, so that an entry that they mask is left out here too."""
    return m.ones_like(x) * sample_weight


def _vjp(backward: Backward, upstream: Array) -> Array:
    operands = backward.saved | {"upstream": upstream}
    return backward.backend.apply(_GRADIENT, operands.pop("x"), operands)


_GRADIENT = Body(_gradient).op("binary_cross_entropy_grad", x_name="logits")
_LOSSES = Body(_loss).op("binary_cross_entropy", (OUT._replace(dtype="loss"),), vjps={"x": _vjp}, x_name="logits")
_SUM = Body(_loss).sum_op("binary_cross_entropy_sum", vjps={"x": _vjp}, x_name="logits")
_TOTAL_WEIGHT = Body(_weight).sum_op("binary_cross_entropy_weight", x_name="logits")


def binary_cross_entropy(
    logits: Input[ArrayT],
    target: ArrayLike,
    *,
    pos_weight: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
) -> ArrayT:
    """-pos_weight * target * log(sigmoid(logits)) - (1 - target) * log(sigmoid(-logits)), for each entry.

    Args:
        logits: Scores of any shape.
        target: From 0 to 1, or booleans, in that shape.
        pos_weight: The weight of the true labels. It broadcasts, so it can have one for each class of the last axis.
        sample_weight: It has the logits' axes, any of them of length 1. An entry of weight 0 may hold anything.
        reduction: The mean divides by the entries' total sample weight, and is 0 if that is 0.

    Returns:
        The loss, in float32 for half-type logits. An infinite logit on the right side gives 0.

    >>> smx.binary_cross_entropy([0.0, np.inf], [0, 1], reduction="none").round(3)
    array([0.693, 0.   ])
    """
    return _evaluate(*_arguments(logits, target, pos_weight, sample_weight, reduction), reduction)


def binary_cross_entropy_and_grad(
    logits: Input[ArrayT],
    target: ArrayLike,
    *,
    pos_weight: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
    grad_scale: ArrayLike = 1.0,
) -> tuple[ArrayT, ArrayT]:
    """`binary_cross_entropy`, and its gradient with respect to the logits times `grad_scale`, which broadcasts.

    >>> smx.binary_cross_entropy_and_grad([0.0, 0.0], [0, 1])[1]
    array([ 0.25, -0.25])
    """
    x, operands = _arguments(logits, target, pos_weight, sample_weight, reduction)
    return _evaluate(x, operands, reduction), backend_of(x).apply(_GRADIENT, x, operands | {"upstream": grad_scale})


def _arguments(
    logits: object, given: object, pos_weight: object, sample_weight: object, reduction: Reduction
) -> tuple[Array, Operands]:
    x = checks.array("logits", logits)
    backend, target = backend_of(x), checks.array("target", given, x)
    is_aligned_by_label = backend.has_labels and backend_of(target).has_labels
    if target.ndim != x.ndim or not (is_aligned_by_label or _shape_of(target) == _shape_of(x)):
        raise ValueError(f"target has shape {tuple(target.shape)}; it needs that of logits, {tuple(x.shape)}")
    operands: Operands = {"target": target}
    for name, weight in checks.present(pos_weight=pos_weight, sample_weight=sample_weight).items():
        operands[name] = checks.in_range(name, weight, x, lambda each: (each >= 0) & (each < math.inf), _WEIGHT_ADVICE)
    if 0 < getattr(weights := operands.get("sample_weight"), "ndim", 0) < x.ndim and not backend_of(weights).has_labels:
        advice = f"give it all {x.ndim} axes of logits, such as sample_weight[:, None] for one a row"
        raise ValueError(f"sample_weight has shape {tuple(operands['sample_weight'].shape)}; {advice}")
    if any(backend_of(each).is_deferred(each) for each in (x, target)):
        operands["target"] = _checked_later(x, operands)
    if check_reduction(reduction) == "mean":
        if sample_weight is None and (type(x) is type(target) is np.ndarray or backend.has_tape):  # nothing is masked
            operands["factor"] = 1 / max(1, math.prod(x.shape))
        else:
            total = unlabelled("logits", backend.apply(_TOTAL_WEIGHT, x, {"sample_weight": 1.0} | operands, None))
            operands["factor"] = reciprocal(Context(backend_of(total)), total)
    return x, operands


def _shape_of(array: Array) -> Shape:
    return backend_of(array).shape_of(array)


def _checked_later(x: Array, operands: Operands) -> Array:
    """The target, in a form that raises when it is computed. Where its weight is 0, a bad one is replaced."""
    backend = backend_of(x)
    target, weights = (backend.asarray_like(name, operands.get(name, 1.0), x) for name in ("target", "sample_weight"))
    if "sample_weight" in operands:
        is_unused = unlabelled("sample_weight", weights) == 0

        def replaced(values: Array) -> Array:
            return backend_of(values).xp.where(is_unused & ~_is_probability(values), 0, values)

        target = backend.map_values(replaced, target)
    return checks.checked(cast(Array, target), _is_probability, _BAD_TARGET)


def _evaluate(x: Array, operands: Operands, reduction: Reduction) -> Any:
    """A bad target makes its loss NaN, so targets need a look only then."""
    op: Op = _LOSSES if reduction == "none" else _SUM
    loss = backend_of(x).apply(op, x, operands, () if reduction == "none" else None)
    if (known := peek(loss)) is not None and math.isnan(np.min(np.asarray(known), initial=0)):
        _check_targets(x, operands)
    return loss


def _check_targets(x: Array, operands: Operands) -> None:
    target, weights = (
        checks.host_array(name, backend_of(x).asarray_like(name, operands.get(name, 1.0), x))
        for name in ("target", "sample_weight")
    )
    raise_unless(np.ma.filled(_is_probability(target) | (weights == 0), True), target, _BAD_TARGET)
