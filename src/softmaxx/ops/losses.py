"""What every loss shares: its reductions, and its three ops, for the value, the gradient or both."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from softmaxx.cpu.calls import LONGEST_PACKED_FOR_LOGS, Kernel
from softmaxx.frameworks import OUT, Derivative, Op, Result, Role
from softmaxx.frameworks.formulas import Rows
from softmaxx.ops.formulas import times

REDUCTIONS = ("mean", "sum", "none")
LOSSES = Result("losses", "rows", is_loss=True)
_SCRATCH, _TOTAL = LOSSES._replace(is_scratch=True), Result("loss", "total", is_loss=True)


class Terms(NamedTuple):
    """What a loss's formula gives. Sample weights are not applied yet."""

    losses: Any
    gradient: Callable[[], Any]  # of each row's loss, with respect to x
    weights: Any  # of each row in a mean


class LossOps(NamedTuple):
    value: Op
    grad_and_value: Op
    grad: Op


def _formula(
    terms_of: Callable[..., Terms], reduction: str, results: tuple[Result, ...], rows: Rows, x: Any, **others: Any
) -> list[Any]:
    xp, sample_weight, grad_scale = rows.xp, others.pop("sample_weight", None), others.pop("grad_scale", 1.0)

    def tamed(value: Any) -> Any:
        """A row that does not count must not spoil any gradient."""
        if sample_weight is None or getattr(value, "shape", None) != x.shape or value.dtype != x.dtype:
            return value
        return xp.where((sample_weight == 0) & ~xp.isfinite(rows.max(value)), 0.0, value)

    terms = terms_of(rows, tamed(x), **{name: tamed(value) for name, value in others.items()})
    scale = xp.ones_like(terms.losses) * (1.0 if sample_weight is None else sample_weight)
    if reduction == "mean":
        divisor = xp.sum(scale * terms.weights)
        scale = xp.where(divisor == 0, 0.0, scale / xp.where(divisor == 0, 1.0, divisor))

    def make(result: Result) -> Any:
        if result.extent == "entries":
            return times(rows, scale * grad_scale, terms.gradient())
        losses = times(rows, scale, terms.losses)
        return xp.sum(losses) if result.extent == "total" else losses

    return [make(result) for result in results if not result.is_scratch]


def loss_ops(
    name: str,
    program: str,
    terms_of: Callable[..., Terms],
    reduction: str,
    x_name: str,
    roles: Mapping[str, Role],
    derivatives: Mapping[str, Derivative],
) -> LossOps:
    """`derivatives` are those for inputs besides x."""
    per_row = dict.fromkeys(("temperature", "sample_weight", "grad_scale"), Role.PER_ROW)

    def op(suffix: str, results: tuple[Result, ...], **fields: Any) -> Op:
        return Op(
            f"{name}_{reduction}{suffix}",
            Kernel(program, "mean" if reduction == "mean" else None, True, LONGEST_PACKED_FOR_LOGS),
            functools.partial(_formula, terms_of, reduction, results),
            results,
            per_row | dict(roles),
            x_name=x_name,
            mixes_rows=reduction != "none",
            **fields,
        )

    def derivative(run: Any, saved: dict[str, Any], upstream: Any) -> Any:
        others = saved | {"grad_scale": upstream}
        return run(grad, others.pop("x"), others)

    value = (LOSSES,) if reduction == "none" else (_TOTAL, _SCRATCH)
    grad, both = op("_grad", (OUT, _SCRATCH)), op("_and_grad", (OUT, *value))
    with_gradient = None if reduction == "none" else both
    return LossOps(op("", value, derivatives={"x": derivative, **derivatives}, with_gradient=with_gradient), both, grad)


def for_reduction(choices: Mapping[str, LossOps], reduction: Any) -> LossOps:
    if not isinstance(reduction, str) or reduction not in choices:
        raise ValueError(f'reduction is {reduction!r}; pass "mean", "sum" or "none"')
    return choices[reduction]


def scaled(others: dict[str, Any], grad_scale: Any) -> dict[str, Any]:
    return others | {"grad_scale": float(grad_scale) if type(grad_scale) is int else grad_scale}
