"""What every loss shares: its reductions, and its three ops, for the value, the gradient or both."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args

from softmaxx.backends.formulas import Context, Rows
from softmaxx.backends.vjp import Backward
from softmaxx.core.kernels import Kernel
from softmaxx.core.op import OUT, Op, Result, Role
from softmaxx.core.types import Array, Operand, Operands, Reduction
from softmaxx.ops.softmax.formula import times

OPERANDS = dict.fromkeys(("temperature", "sample_weight", "grad_scale"), Role.PER_ROW) | {"where": Role.BROADCAST}
LOSSES = Result("losses", "rows", "loss")
_SCRATCH, _TOTAL = LOSSES._replace(is_scratch=True), Result("loss", "total", "loss")
_REDUCTIONS: tuple[Reduction, ...] = get_args(Reduction)

RowWeights = Callable[..., Operand]  # of a formula's arguments: what each row adds to a mean's divisor
Vjps = Mapping[str, Callable[..., Array]]


class Terms(NamedTuple):
    """What a loss's formula gives. Sample weights are not applied yet."""

    losses: Array
    gradient: Callable[[], Array]  # of each row's loss, with respect to x


class LossOps(NamedTuple):
    value: Op
    grad_and_value: Op
    grad: Op


def reciprocal(context: Context, total_weight: Array) -> Array:
    """What turns a sum into a mean, which over nothing is 0."""
    return context.xp.where(total_weight == 0, 0.0, 1 / context.xp.where(total_weight == 0, 1.0, total_weight))


def mean_factor(rows: Rows, x: Array, row_weights: RowWeights | None, **operands: Any) -> Operand:
    """What turns the sum of the weighted losses into the result. Without `row_weights`, it is that sum."""
    if row_weights is None:
        return 1.0
    weights = rows.ones(x) * operands.get("sample_weight", 1.0) * row_weights(rows, x, **operands)
    return reciprocal(rows, rows.xp.sum(weights))


def _row_formula(
    terms_of: Callable[..., Terms], results: tuple[Result, ...], rows: Rows, x: Array, **operands: Any
) -> list[Array]:
    xp, sample_weight, grad_scale = rows.xp, operands.pop("sample_weight", None), operands.pop("grad_scale", 1.0)

    def zeroed(value: Any) -> Any:
        """Zero the rows of weight 0 first, since NaN times 0 is NaN."""
        if sample_weight is None or getattr(value, "shape", None) != x.shape or value.dtype != x.dtype:
            return value
        return xp.where((sample_weight == 0) & ~xp.isfinite(rows.max(value)), 0.0, value)

    terms = terms_of(rows, zeroed(x), **{name: zeroed(value) for name, value in operands.items()})
    weights = xp.ones_like(terms.losses) * (1.0 if sample_weight is None else sample_weight)
    gradient = [times(rows, weights * grad_scale, terms.gradient())] if OUT in results else []
    return gradient + [times(rows, weights, terms.losses)] * (LOSSES in results)


def _total_formula(
    by_row: LossOps, row_weights: RowWeights | None, results: tuple[Result, ...], rows: Rows, x: Array, **operands: Any
) -> list[Array]:
    """It runs the ops for each row, which have kernels even under vmap."""
    grad_scale = operands.pop("grad_scale", 1.0)
    factor = mean_factor(rows, x, row_weights, **operands)
    gradient = [rows.apply(by_row.grad, x, operands | {"grad_scale": grad_scale * factor})] if OUT in results else []
    return [*gradient, rows.xp.sum(rows.apply(by_row.value, x, operands)) * factor] if _TOTAL in results else gradient


def _sample_weight_grad(
    ops: Mapping[Reduction, LossOps], row_weights: RowWeights | None, rows: Rows, x: Array, **operands: Any
) -> list[Array]:
    """A mean also falls as its divisor grows. A row of weight 0 may hold anything, and then gets 0."""
    xp, weights, upstream = rows.xp, operands.pop("sample_weight"), operands.pop("grad_scale")
    losses = rows.apply(ops["none"].value, x, operands)
    is_void = (weights == 0) & ~xp.isfinite(losses)
    losses = xp.where(is_void, 0.0, losses)
    if row_weights is None:
        return [upstream * losses]
    factor = mean_factor(rows, x, row_weights, sample_weight=weights, **operands)
    centred = losses - row_weights(rows, x, **operands) * (xp.sum(losses * weights) * factor)
    return [xp.where(is_void, 0.0, upstream * factor * centred)]


def scaled_vjp(op: Op) -> Callable[[Backward, Array], Array]:
    return lambda backward, upstream: backward.apply_scaled(op, upstream)


def loss_ops(
    name: str,
    operands: Mapping[str, Role],
    *,
    terms_of: Callable[..., Terms],
    kernel_for: Callable[[Reduction], Kernel],
    vjps_for: Callable[[Reduction], Vjps],
    x_name: str,
    row_weights: RowWeights = lambda *arguments, **operands: 1.0,
    reductions: tuple[Reduction, ...] = ("none", "sum", "mean"),
) -> dict[Reduction, LossOps]:
    """By reduction. `vjps_for` gives those of the operands besides x and "sample_weight"."""
    ops: dict[Reduction, LossOps] = {}
    roles = OPERANDS | dict(operands)
    logits = "x", *(name for name, role in operands.items() if role is Role.MATCHING)

    def ops_for(reduction: Reduction) -> LossOps:
        is_total, weights, prefix = (
            reduction != "none",
            row_weights if reduction == "mean" else None,
            f"{name}_{reduction}",
        )
        formula = functools.partial(_row_formula, terms_of)
        formula = functools.partial(_total_formula, ops["none"], weights) if is_total else formula
        shared: dict[str, Any] = dict(
            kernel=kernel_for(reduction), logits=logits, x_name=x_name, mixes_rows=is_total, is_composite=is_total
        )

        def op(suffix: str, results: tuple[Result, ...], **fields: Any) -> Op:
            return Op(prefix + suffix, roles, results, formula=functools.partial(formula, results), **shared | fields)

        value = (_TOTAL, _SCRATCH) if is_total else (LOSSES,)
        grad, both = op("_grad", (OUT, _SCRATCH)), op("_and_grad", (OUT, *value))
        of_weights = functools.partial(_sample_weight_grad, ops, weights)
        by_weights = Op(f"{prefix}_by_sample_weight", roles, (LOSSES,), formula=of_weights)
        vjps = {"x": scaled_vjp(grad), "sample_weight": scaled_vjp(by_weights), **vjps_for(reduction)}
        return LossOps(op("", value, vjps=vjps, fused_vjps={("x",): both} if is_total else {}), both, grad)

    for reduction in reductions:
        ops[reduction] = ops_for(reduction)
    return ops


def check_reduction(reduction: Reduction) -> Reduction:
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f'reduction is {reduction!r}; pass "mean", "sum" or "none"')
    return reduction


def scaled(operands: Operands, grad_scale: object) -> Operands:
    return operands | {"grad_scale": float(grad_scale) if type(grad_scale) is int else grad_scale}
