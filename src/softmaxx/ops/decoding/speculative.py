"""The accept step of speculative sampling."""

import math
from typing import Any

import numpy as np

from softmaxx.backends.dispatch import backend_of, peek
from softmaxx.core.types import Array, ArrayLike, ArrayT, Input, Rng
from softmaxx.core.validation import check_ids, raise_unless
from softmaxx.ops import checks
from softmaxx.ops.decoding import filters, sampling
from softmaxx.ops.elementwise import Maths, fused
from softmaxx.ops.losses.cross_entropy_ops import CROSS_ENTROPY
from softmaxx.ops.softmax.forward import LOG_SOFTMAX

_LOSSES = CROSS_ENTROPY[True]["none"].value
_NEGLIGIBLE = 1e-40  # no 53-bit draw could tell; as a min-p it skips the entries that the residual left out
_IMPOSSIBLE = (
    "the draft token at index {index} has no chance under its filtered draft_logits, or they hold NaN; "
    "draw it from those with the same settings"
)
_NO_TARGET = "target_logits holds NaN or has nothing to draw, at index {index} of the rows in use"


@fused
def _log_residual(m: Maths, x: Array, draft: Array, was_rejected: Array) -> Array:
    """log(max(p - q, 0)) from log p and log q. A trace of p stays, in case rounding leaves nothing else."""
    ratio = m.where((was_rejected > 0) & (x > -math.inf), draft - x, -math.inf)
    return x + m.where(ratio < 0, m.log(m.maximum(-m.expm1_of_negative(m.minimum(ratio, 0.0)), 1e-37)), -200.0)


def verify_draft(
    draft_logits: Input[ArrayT],
    draft_tokens: ArrayLike,
    target_logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    rng: Rng = None,
) -> tuple[ArrayT, ArrayT]:
    """Accept some of a draft model's tokens, so that what comes out follows the target's filtered distribution exactly.

    Args:
        draft_logits: [..., K, V].
        draft_tokens: [..., K], each drawn by `sample` from its row of those, with these same settings.
        target_logits: [..., K + 1, V]. Row i is the target's prediction after the first i draft tokens.
        temperature, top_k, top_p, min_p, rng: As in `sample`: one for all, or one for each sequence.

    Returns:
        How many draft tokens are accepted, and the token that follows them. Both are int64, in shape [...].

    >>> smx.verify_draft([[9.0, 0.0]], [0], [[9.0, 0.0], [0.0, 9.0]], top_k=1, rng=0)
    (np.int64(1), np.int64(1))
    """
    backend, (draft, tokens, target) = backend_of(draft_logits), _arrays(draft_logits, draft_tokens, target_logits)
    xp, (*batch, length, _) = backend.xp, draft.shape
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    operands = filters.operands_of(draft, *(_for_each_sequence(name, each, draft) for name, each in given.items()))
    is_filtered = operands.keys() - {"temperature"} or type(temperature) is not float or temperature == 0
    uniforms: Any = backend.asarray_like("rng", sampling.uniforms_for(backend, draft, (*batch, length + 1), rng), draft)

    def log_probs_of_tokens(logits: Array) -> Array:
        if not is_filtered:
            return -backend.apply(_LOSSES, logits, {"target": tokens, "ignore_index": -1.0, **operands}, -1)
        by_position = {
            name: each if isinstance(each, float) or not each.ndim else each[..., None]
            for name, each in operands.items()
        }
        return backend.apply(sampling.SCORE, logits, by_position | {"target": tokens}, -1)[0]

    def log_probs_at(logits: Array, position: Array) -> Array:
        rows = backend.arange(math.prod(batch), logits).reshape(batch)
        chosen = logits.reshape(-1, *logits.shape[-2:])[rows, position] if batch else logits[position[None]][0]
        if is_filtered:
            return backend.apply(LOG_SOFTMAX, sampling.filtered(chosen, operands), {}, -1)
        return backend.apply(LOG_SOFTMAX, chosen, operands, -1, backend.dtype_of(of_target))

    of_draft = _required(log_probs_of_tokens(draft), lambda each: each > -math.inf, _IMPOSSIBLE)
    of_target = _required(log_probs_of_tokens(target[..., :-1, :]), lambda each: each == each, _NO_TARGET)
    is_accepted = backend.cast(uniforms[..., :-1], "float64") < xp.exp(xp.clip(of_target - of_draft, None, 0))
    count = backend.cast(xp.cumprod(backend.cast(is_accepted, "int64"), -1).sum(-1), "int64")
    try:
        residual = log_probs_at(target, count)
    except ValueError as error:
        raise ValueError(f"target_logits has a bad row where a token must be drawn: {error}") from None
    _required(backend.amax(residual, (-1,)), lambda top: top > -math.inf, _NO_TARGET)
    if length:
        rejected = log_probs_at(draft, xp.clip(count, None, length - 1))
        residual = _log_residual(residual, draft=rejected, was_rejected=(count < length)[..., None])
    (following,) = sampling.draw(residual, {"min_p": _NEGLIGIBLE}, uniforms[..., -1:], replace=True, gives_logs=False)
    return count, following[..., 0][()]


def _arrays(draft_logits: object, draft_tokens: object, target_logits: object) -> tuple[Array, Array, Array]:
    backend, given = backend_of(draft_logits), {"draft_tokens": draft_tokens, "target_logits": target_logits}
    if backend.has_labels:
        raise TypeError("draft_logits has labels, which verify_draft would not line up; pass plain arrays")
    draft = backend.as_matrix_operand("draft_logits", draft_logits, draft_logits)
    tokens, target = (backend.as_matrix_operand(name, each, draft) for name, each in given.items())
    if draft.ndim < 2 or tuple(tokens.shape) != tuple(draft.shape[:-1]):
        found = f"draft_logits has shape {tuple(draft.shape)} and draft_tokens {tuple(tokens.shape)}"
        raise ValueError(f"{found}; they need (..., K, V) and (..., K)")
    if tuple(target.shape) != (wanted := (*draft.shape[:-2], draft.shape[-2] + 1, draft.shape[-1])):
        raise ValueError(
            f"target_logits has shape {tuple(target.shape)}; it needs one more row than the draft, {wanted}"
        )
    if (known := peek(tokens)) is not None:
        check_ids("draft_tokens", np.asarray(known), draft.shape[-1])
    tokens = checks.checked_ids("draft_tokens", tokens, draft.shape[-1])
    return backend.stop_gradient(draft), tokens, backend.stop_gradient(target)


def _for_each_sequence(name: str, setting: Any, draft: Array) -> Any:
    if setting is None or isinstance(setting, int | float) or not (array := checks.array(name, setting, draft)).ndim:
        return setting
    if tuple(array.shape) != tuple(draft.shape[:-2]):
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}; pass a scalar, or one a sequence, {tuple(draft.shape[:-2])}"
        )
    return array[..., None]


def _required(log_probs: Array, allows: checks.Predicate, message: str) -> Array:
    if (known := peek(log_probs)) is None:
        return checks.checked(log_probs, allows, message)
    raise_unless(allows(known), known, message)
    return log_probs
