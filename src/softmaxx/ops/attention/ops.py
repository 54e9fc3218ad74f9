"""The ops of attention and of its gradients. core/attention.py describes their operands."""

import functools
from collections.abc import Mapping
from typing import Any

from softmaxx.backends.base import Backend
from softmaxx.backends.formulas import Context
from softmaxx.backends.vjp import Backward
from softmaxx.core import attention as kernels
from softmaxx.core.op import Op, Result
from softmaxx.core.types import Array, Operands
from softmaxx.ops.attention.formula import formula

_OPERANDS = {
    "x": "* h l d",
    "key": "* g s d",
    "value": "* g s e",
    **dict.fromkeys(("where", "bias"), "~ * h l s"),
    **dict.fromkeys(("first", "last"), "~ *"),
    **dict.fromkeys(("sinks", "seeds"), "~ * h"),
    **dict.fromkeys(("scale", "softcap", "dropout"), "..."),
}
_RESULTS = (
    Result("output", "* h l e", follows_x=True),
    Result("logsumexp", "* h l", "loss"),
    Result("remainder", "* h l", "loss"),
)
_GRAD_OPERANDS = {
    **_OPERANDS,
    **{result.name: result.shape for result in _RESULTS},
    "grad_output": "* h l e",
    "grad_logsumexp": "* h l",
}
_INPUTS = "x", "key", "value"


def _check_heads(sizes: Mapping[str, Any]) -> None:
    if sizes["h"] % sizes["g"] if sizes["g"] else sizes["h"]:
        advice = "the first must be a multiple of the second, with axes in the order [..., heads, length, width]"
        raise ValueError(f"query has {sizes['h']} heads and key has {sizes['g']}; {advice}")


def _grad_formula(names: tuple[str, ...], context: Context, x: Array, **operands: Any) -> list[Array]:
    """By autodiff of the formula. It ignores the saved results, so that its own derivatives are whole."""
    backend, xp = context.backend, context.xp
    known = {name: each for name, each in operands.items() if name in _OPERANDS} | {"x": x}
    dtype = backend.dtype_of(operands["logsumexp"])
    leading = xp.broadcast_shapes(*(known[name].shape[:-3] for name in _INPUTS))

    def results(*varied: Array) -> tuple[Array, ...]:
        return tuple(formula(context, **known | dict(zip(names, varied, strict=True)))[:2])

    inputs = [backend.cast(known[name], dtype) for name in names]
    if names == _INPUTS:
        inputs = [backend.broadcast_to(each, (*leading, *each.shape[-3:])) for each in inputs]
    rows = (*leading, *x.shape[-3:-1])
    upstream = (
        backend.broadcast_to(operands["grad_output"], (*rows, known["value"].shape[-1])),
        backend.broadcast_to(operands.get("grad_logsumexp", xp.zeros_like(operands["logsumexp"])), rows),
    )
    return list(backend.vjp(results, inputs, tuple(backend.cast(each, dtype) for each in upstream)))


_GRAD = Op(
    "attention_grad",
    _GRAD_OPERANDS,
    tuple(Result(f"grad_{name}", _OPERANDS[name], follows_x=True) for name in _INPUTS),
    formula=functools.partial(_grad_formula, _INPUTS),
    kernel=kernels.AttentionGrad(),
)
_BIAS_GRAD = Op(
    "attention_bias_grad",
    _GRAD_OPERANDS,
    (Result("grad_bias", "bias", "loss"),),
    formula=functools.partial(_grad_formula, ("bias",)),
    kernel=kernels.BiasGrad(),
)


def gradients(backend: Backend[Any], saved: Operands, needed: tuple[str, ...]) -> Operands:
    """By operand, from those of _GRAD. Broadcasting may still have to be undone."""
    xp, operands, found = backend.xp, {name: saved[name] for name in _GRAD_OPERANDS if name in saved}, {}
    x = operands.pop("x")
    if 0 in (*saved["logsumexp"].shape, saved["key"].shape[-2]):  # there are no scores
        found = {name: xp.zeros_like(saved[name]) for name in needed}
    if set(needed) & set(_INPUTS) and not found:
        found = dict(zip(_INPUTS, backend.apply(_GRAD, x, operands), strict=True))
    if "bias" in needed and "bias" not in found:
        found["bias"] = backend.apply(_BIAS_GRAD, x, operands)
    if "sinks" in needed:
        logsumexp, dtype = saved["logsumexp"], backend.dtype_of(saved["logsumexp"])
        output = backend.cast(saved["output"], dtype)
        mean = (xp.where(output == 0, 0.0, backend.cast(saved["grad_output"], dtype)) * output).sum(-1)
        gap = backend.cast(saved["sinks"], dtype)[..., None] - xp.where(xp.isinf(logsumexp), 0.0, logsumexp)
        terms = xp.exp(gap - saved["remainder"]) * (saved.get("grad_logsumexp", 0.0) - mean)
        found["sinks"] = xp.where(xp.isinf(logsumexp), 0.0, terms).sum(-1)
    return found


def _vjp(backward: Backward, grad_output: Array, grad_logsumexp: Array, grad_remainder: Array) -> Operands:
    saved = backward.saved
    if backward.call.op is not TILED and saved["x"].shape[-2] <= kernels.FEW_QUERIES:
        # Their scores were summed in another order, and exp would magnify the difference.
        operands = {name: saved[name] for name in backward.call.names[1:]}
        saved = saved | dict(zip(RESULT_NAMES, backward.apply(TILED, saved["x"], operands), strict=True))
    upstream = {"grad_output": grad_output, "grad_logsumexp": grad_logsumexp}
    return gradients(backward.backend, saved | upstream, backward.needed)


RESULT_NAMES = tuple(result.name for result in _RESULTS)
_DIFFERENTIABLE = *_INPUTS, "bias", "sinks"
ATTENTION, TILED = (
    Op(
        "tiled_attention" if is_always_tiled else "attention",
        _OPERANDS,
        _RESULTS,
        formula=formula,
        kernel=kernels.Attention(is_always_tiled=is_always_tiled),
        vjps=dict.fromkeys(_DIFFERENTIABLE, _vjp),
        saves=dict.fromkeys(_DIFFERENTIABLE, (*_OPERANDS, *RESULT_NAMES)),
        check=_check_heads,
        x_name="query",
    )
    for is_always_tiled in (False, True)
)
