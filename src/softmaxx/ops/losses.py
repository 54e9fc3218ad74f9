"""What every loss shares: its reductions, and its three ops, for the value, the gradient or both."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from softmaxx.core import kernels as ks
from softmaxx.frameworks import OUT, Derivative, Op, Result, Role
from softmaxx.frameworks.dispatch import framework_of
from softmaxx.frameworks.formulas import Rows
from softmaxx.ops.formulas import times

ROLES = dict.fromkeys(("temperature", "sample_weight", "grad_scale"), Role.PER_ROW)
LOSSES = Result("losses", "rows", is_loss=True)
_SCRATCH, _TOTAL = LOSSES._replace(is_scratch=True), Result("loss", "total", is_loss=True)


class Terms(NamedTuple):
    """What a loss's formula gives. Sample weights are not applied yet."""

    losses: Any
    gradient: Callable[[], Any]  # of each row's loss, with respect to x


class LossOps(NamedTuple):
    value: Op
    grad_and_value: Op
    grad: Op


def _row_formula(
    terms_of: Callable[..., Terms], results: tuple[Result, ...], rows: Rows, x: Any, **others: Any
) -> list[Any]:
    xp, sample_weight, grad_scale = rows.xp, others.pop("sample_weight", None), others.pop("grad_scale", 1.0)

    def tamed(value: Any) -> Any:
        """A row that does not count must not spoil any gradient."""
        if sample_weight is None or getattr(value, "shape", None) != x.shape or value.dtype != x.dtype:
            return value
        return xp.where((sample_weight == 0) & ~xp.isfinite(rows.max(value)), 0.0, value)

    terms = terms_of(rows, tamed(x), **{name: tamed(value) for name, value in others.items()})
    weights = xp.ones_like(terms.losses) * (1.0 if sample_weight is None else sample_weight)
    gradient = [times(rows, weights * grad_scale, terms.gradient())] if OUT in results else []
    return gradient + [times(rows, weights, terms.losses)] * (LOSSES in results)


def share_of(xp: Any, total_weight: Any) -> Any:
    """What turns a sum into a mean, which over nothing is 0."""
    return xp.where(total_weight == 0, 0.0, 1 / xp.where(total_weight == 0, 1.0, total_weight))


def _total_formula(
    by_row: LossOps,
    row_weights: Callable[..., Any] | None,
    results: tuple[Result, ...],
    rows: Rows,
    x: Any,
    **others: Any,
) -> list[Any]:
    """A sum, or with `row_weights` a mean. It runs the ops for each row, which have kernels even under vmap."""
    xp, grad_scale, share = rows.xp, others.pop("grad_scale", 1.0), 1.0
    if row_weights is not None:
        weights = others.get("sample_weight", 1.0) * row_weights(rows, x, **others)
        share = share_of(xp, xp.sum(xp.ones_like(rows.first(x)) * weights))

    def run(op: Op, **more: Any) -> Any:
        return framework_of(type(x)).apply(op, x, others | more, rows.axes, None, None, True)

    gradient = [run(by_row.grad, grad_scale=grad_scale * share)] if OUT in results else []
    return [*gradient, xp.sum(run(by_row.value)) * share] if _TOTAL in results else gradient


def _by_sample_weight(
    by_row: Callable[[], LossOps], row_weights: Callable[..., Any] | None, rows: Rows, x: Any, **others: Any
) -> list[Any]:
    """A mean also falls as its divisor grows. A row of weight 0 may hold anything, and then gets 0."""
    xp, weights, upstream = rows.xp, others.pop("sample_weight"), others.pop("grad_scale")
    losses = framework_of(type(x)).apply(by_row().value, x, others, rows.axes, None, None, True)
    is_void = (weights == 0) & ~xp.isfinite(losses)
    losses = xp.where(is_void, 0.0, losses)
    if row_weights is None:
        return [upstream * losses]
    counts = xp.ones_like(losses) * row_weights(rows, x, **others)
    share = share_of(xp, xp.sum(counts * weights))
    return [xp.where(is_void, 0.0, upstream * share * (losses - counts * (xp.sum(losses * weights) * share)))]


def _equal_weights(rows: Rows, x: Any, **others: Any) -> float:
    return 1.0


def scaled_by_upstream(op: Op, run: Any, saved: dict[str, Any], upstream: Any) -> Any:
    """A derivative that runs an op on the loss's own inputs."""
    others = saved | {"grad_scale": upstream}
    return run(op, others.pop("x"), others)


def loss_ops(
    name: str,
    program: str,
    terms_of: Callable[..., Terms],
    x_name: str,
    roles: Mapping[str, Role],
    derivatives_for: Callable[[str], Mapping[str, Derivative]],
    row_weights: Callable[..., Any] = _equal_weights,
) -> dict[str, LossOps]:
    """By reduction. `derivatives_for` gives, for a reduction, those of inputs besides x."""
    roles = ROLES | dict(roles)

    def ops_for(reduction: str, formula: Callable[..., Any]) -> LossOps:
        kernel = (
            ks.Entropy()
            if program == "entropy"
            else ks.CrossEntropy(reduction)
            if program == "cross_entropy"
            else ks.Divergence(reduction, x_name in ("q_logits", "student"), x_name in ("student", "teacher"))
        )
        is_total = reduction != "none"

        def op(suffix: str, results: tuple[Result, ...], **fields: Any) -> Op:
            full_name, own = f"{name}_{reduction}{suffix}", functools.partial(formula, results)
            return Op(
                full_name,
                kernel,
                own,
                results,
                roles,
                x_name=x_name,
                mixes_rows=is_total,
                is_composite=is_total,
                **fields,
            )

        value = (_TOTAL, _SCRATCH) if is_total else (LOSSES,)
        grad, both = op("_grad", (OUT, _SCRATCH)), op("_and_grad", (OUT, *value))
        derivatives = {"x": functools.partial(scaled_by_upstream, grad), **derivatives_for(reduction)}
        of_weights = functools.partial(_by_sample_weight, lambda: by_row, row_weights if reduction == "mean" else None)
        by_weights = Op(f"{name}_{reduction}_by_sample_weight", NotImplemented, of_weights, (LOSSES,), roles)
        derivatives["sample_weight"] = functools.partial(scaled_by_upstream, by_weights)
        return LossOps(op("", value, derivatives=derivatives, with_gradient=both if is_total else None), both, grad)

    by_row = ops_for("none", functools.partial(_row_formula, terms_of))
    return {
        "none": by_row,
        "sum": ops_for("sum", functools.partial(_total_formula, by_row, None)),
        "mean": ops_for("mean", functools.partial(_total_formula, by_row, row_weights)),
    }


def check_reduction(reduction: Any) -> str:
    if not isinstance(reduction, str) or reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction is {reduction!r}; pass "mean", "sum" or "none"')
    return reduction


def scaled(others: dict[str, Any], grad_scale: Any) -> dict[str, Any]:
    return others | {"grad_scale": float(grad_scale) if type(grad_scale) is int else grad_scale}
