"""The accept step of speculative sampling."""

import math
from typing import Any

import numpy as np

from softmaxx.backends.dispatch import backend_of, peek
from softmaxx.core.types import Array, ArrayLike, ArrayT, Input, Operands, Rng
from softmaxx.core.validation import check_ids, raise_unless
from softmaxx.ops import checks
from softmaxx.ops.decoding import sampling
from softmaxx.ops.elementwise import Maths, fused
from softmaxx.ops.losses.cross_entropy_ops import CROSS_ENTROPY
from softmaxx.ops.softmax.forward import LOG_SOFTMAX

_LOSSES = CROSS_ENTROPY[True]["none"].value
_IMPOSSIBLE = (
    "the draft token at index {index} has no chance under its filtered draft_logits, or they hold NaN; "
    "draw it from those with the same settings"
)
_NO_TARGET = "target_logits holds NaN or has nothing to draw at index {index}"


@fused
def _log_residual(m: Maths, x: Array, draft: Array, was_rejected: Array) -> Array:
    """log(max(p - q, 0)) from log p and log q. A trace of p stays, in case rounding leaves nothing else."""
    ratio = m.where((was_rejected > 0) & (x > -math.inf), draft - x, -math.inf)
    return x + m.where(ratio < 0, m.log(-m.expm1_of_negative(m.minimum(ratio, 0.0))), -200.0)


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
    given = checks.present(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    scaling: Operands = {}
    if len(given) == 1 and type(temperature) is float and temperature:
        scaling = checks.positive("temperature", temperature, draft)
    else:
        settings: dict[str, Any] = {name: _for_each_position(name, each, draft) for name, each in given.items()}
        draft, target = sampling.filter_logits(draft, **settings), sampling.filter_logits(target, **settings)
    uniforms: Any = backend.asarray_like("rng", sampling.uniforms_for(backend, draft, (*batch, length + 1), rng), draft)

    labels = {"target": tokens, "ignore_index": -1.0, **scaling}
    draft_losses = _required(backend.apply(_LOSSES, draft, labels, -1), lambda each: each < math.inf, _IMPOSSIBLE)
    target_losses = _required(
        backend.apply(_LOSSES, target[..., :-1, :], labels, -1), lambda each: each == each, _NO_TARGET
    )
    is_accepted = backend.cast(uniforms[..., :-1], "float64") < xp.exp(xp.clip(draft_losses - target_losses, None, 0))
    count = backend.cast(xp.cumprod(backend.cast(is_accepted, "int64"), -1).sum(-1), "int64")

    def log_probs_at(logits: Array, position: Array) -> Array:
        rows = backend.arange(math.prod(batch), logits).reshape(batch)
        chosen = logits.reshape(-1, *logits.shape[-2:])[rows, position] if batch else logits[position[None]][0]
        return backend.apply(LOG_SOFTMAX, chosen, scaling, -1, backend.dtype_of(target_losses))

    residual = log_probs_at(target, count)
    if length:
        of_draft = log_probs_at(draft, xp.clip(count, None, length - 1))
        residual = _log_residual(residual, draft=of_draft, was_rejected=(count < length)[..., None])
    return count, sampling.draw(residual, {}, uniforms[..., -1:], replace=True, gives_logs=False)[0][..., 0][()]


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


def _for_each_position(name: str, setting: Any, draft: Array) -> Any:
    array: Any = setting if isinstance(setting, int | float) else checks.array(name, setting, draft)
    if not getattr(array, "ndim", 0):
        return setting
    if tuple(array.shape) != tuple(draft.shape[:-2]):
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}; pass a scalar, or one a sequence, {tuple(draft.shape[:-2])}"
        )
    return array[..., None, None]


def _required(losses: Array, allows: checks.Predicate, message: str) -> Array:
    if (known := peek(losses)) is None:
        return checks.checked(losses, allows, message)
    raise_unless(allows(known), known, message)
    return losses
