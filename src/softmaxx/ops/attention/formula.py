"""Attention in plain array functions, and on the framework's own fused attention, for devices without our kernels."""

import math
from collections.abc import Callable
from typing import Any

from softmaxx.backends.formulas import Context
from softmaxx.core import attention
from softmaxx.core.dtypes import FLOATS, compute_type
from softmaxx.core.types import Array, Operand, Operands
from softmaxx.ops.softmax.forward import SOFTMAX_AND_LOGSUMEXP

_TILE_ENTRIES = 1 << 26  # scores that the formula holds at once


def _with_rank(array: Array, rank: int) -> Array:
    return array.reshape((1,) * (rank - array.ndim) + tuple(array.shape)) if array.ndim < rank else array


def _rows(array: Array, tile: Any) -> Array:
    """Of an array that broadcasts to the scores."""
    return array if array.ndim < 2 or array.shape[-2] == 1 else array[..., tile, :]


def _kept(context: Context, queries: Array, keys: Array, operands: Operands) -> Array | None:
    """Which scores count, given the indices of their queries and keys. None if all do."""
    terms = [operands["where"]] if "where" in operands else []
    if "bias" in operands:
        terms.append(operands["bias"] != -math.inf)
    for name in "first", "last":
        if (limit := operands.get(name)) is not None:
            gaps = keys - queries[:, None]
            limit = limit if type(limit) is float else limit[..., None, None, None]
            terms.append(gaps >= limit if name == "first" else gaps <= limit)
    kept = terms[0] if terms else None
    for each in terms[1:]:
        kept = kept & each
    return kept


def _finite_part(context: Context, array: Array) -> tuple[Array, Array]:
    """The array with 0 for what is not finite, since NaN times 0 is NaN; and which of its rows were changed."""
    is_finite = context.xp.isfinite(array)
    return context.xp.where(is_finite, array, 0.0), ~context.xp.all(is_finite, -1)


def _by_query_head(context: Context, of_keys: Array, heads: int) -> Array:
    """[..., G, S] becomes [..., H, 1, S]."""
    *leading, key_heads, keys = of_keys.shape
    spread = context.xp.broadcast_to(of_keys[..., None, :], (*leading, key_heads, heads // max(1, key_heads), keys))
    return spread.reshape(*leading, heads, 1, keys)


def _grouped_product(rows: Array, matrices: Array) -> Array:
    """[..., H, L, A] @ [..., G, A, B]."""
    (*leading, heads, length, width), key_heads = rows.shape, matrices.shape[-3]
    found = rows.reshape(*leading, key_heads, heads // max(1, key_heads), length, width) @ matrices[..., None, :, :]
    return found.reshape(*found.shape[:-4], heads, length, found.shape[-1])


def _survives(context: Context, seeds: Array, queries: Array, keys: Array, rate: Operand) -> Array:
    seeds = seeds[..., None, None]
    hashes = attention.place_hash(seeds, queries[:, None], is_key=False), attention.place_hash(seeds, keys, is_key=True)
    if type(rate) is float:
        return attention.draw(*hashes) > int(rate * 2**attention.DRAW_BITS) - 1
    return attention.draw(*hashes) > context.backend.cast(rate * 2**attention.DRAW_BITS, "int64") - 1


def _narrowed(context: Context, bias: Array, dtype: str) -> Array:
    """A finite number stays finite, so that it drops no key."""
    xp, backend = context.xp, context.backend
    if (own := backend.dtype_of(bias)) in FLOATS and FLOATS.index(own) > FLOATS.index(dtype):
        largest = float(xp.finfo(getattr(xp, dtype)).max)
        bias = xp.where(xp.isinf(bias), bias, xp.clip(bias, -largest, largest))
    return backend.cast(bias, dtype)


def _scale(x: Array, operands: Operands) -> Operand:
    return operands.get("scale", max(1, x.shape[-1]) ** -0.5)


def formula(context: Context, x: Array, key: Array, value: Array, **operands: Any) -> list[Array]:
    """Under a mask, a query or a kept key or value that is not finite makes the query's whole result NaN."""
    xp, backend = context.xp, context.backend
    dtype = compute_type(*map(backend.dtype_of, (x, key, value)))
    x, key, value = (backend.cast(each, dtype) for each in (x, key, value))
    (heads, length, _), key_count, scale = x.shape[-3:], key.shape[-2], _scale(x, operands)
    leading = xp.broadcast_shapes(*(each.shape[:-3] for each in (x, key, value)))
    x, keys = xp.broadcast_to(x, (*leading, *x.shape[-3:])), backend.arange(key_count, x)
    if is_masked := any(name in operands for name in ("where", "bias", "first", "last")):
        (x, is_bad_query), (key, is_bad_key), (value, is_bad_value) = (
            _finite_part(context, each) for each in (x, key, value)
        )
        is_bad_key = _by_query_head(context, is_bad_key | is_bad_value, heads)

    def of_tile(tile: Any) -> Array:
        """The results and then the logsumexp, with the queries on the first axis."""
        queries = backend.arange(length, x)[tile]
        own = operands | {name: _rows(operands[name], tile) for name in ("where", "bias") if name in operands}
        scores = _grouped_product(x[..., tile, :], xp.swapaxes(key, -1, -2)) * scale
        if "softcap" in own:
            scores = xp.tanh(scores / own["softcap"]) * own["softcap"]
        if "bias" in own:
            scores = scores + _narrowed(context, own["bias"], dtype)
        if is_masked:
            kept = _kept(context, queries, keys, own)
            scores = scores + xp.where(
                is_bad_query[..., tile, None] | is_bad_key, math.nan, xp.zeros_like(scores[..., :1])
            )
            scores = xp.where(kept, scores, -math.inf)
        if "sinks" in own or not key_count:
            sinks = backend.cast(own["sinks"], dtype)[..., None, None] if "sinks" in own else -math.inf
            scores = xp.concatenate([scores, xp.zeros_like(scores.sum(-1)[..., None]) + sinks], -1)
        weights, logsumexp = backend.apply(SOFTMAX_AND_LOGSUMEXP, scores, {}, -1, keepdims=True)
        weights = xp.where(kept, weights[..., :key_count], 0.0) if is_masked else weights[..., :key_count]
        if "dropout" in own:
            survives = _survives(context, own["seeds"], queries, keys, own["dropout"])
            weights = xp.where(survives, weights, 0.0) / (1 - own["dropout"] + (own["dropout"] == 1))
        return xp.moveaxis(xp.concatenate([_grouped_product(weights, value), logsumexp], -1), -2, 0)

    if backend.has_fixed_shape(x) and backend.has_fixed_shape(key):
        tile_rows = max(1, _TILE_ENTRIES // max(1, math.prod(leading) * heads * key_count))
        both = backend.map_tiles(of_tile, xp.moveaxis(x, -2, 0), tile_rows)
    else:
        both = of_tile(slice(None))
    both = xp.moveaxis(both, 0, -2)
    return [both[..., :-1], both[..., -1], xp.zeros_like(both[..., -1])]


def fused(
    context: Context, function: Callable[..., Array], x: Array, key: Array, value: Array, **operands: Any
) -> Array:
    """The formula's result by PyTorch's function, which lets NaN through masks and may not zero an empty row."""
    xp, backend, heads, rank = context.xp, context.backend, x.shape[-3], max(4, x.ndim, key.ndim, value.ndim)
    queries, keys = backend.arange(x.shape[-2], x), backend.arange(key.shape[-2], x)
    leading = xp.broadcast_shapes(*(each.shape[:-3] for each in (x, key, value)))
    masks = [name for name in ("where", "bias", "first", "last") if name in operands]
    is_causal = masks == ["last"] and type(operands["last"]) is float and operands["last"] == 0
    x, is_spoiled = _finite_part(context, x)
    mask = kept = None if is_causal else _kept(context, queries, keys, operands)
    if masks:
        (key, is_bad_key), (value, is_bad_value) = _finite_part(context, key), _finite_part(context, value)
        is_bad = _by_query_head(context, is_bad_key | is_bad_value, heads)
    if is_causal:
        first_bad_key = xp.amin(xp.where(is_bad, keys, x.shape[-2]), -1)
        is_spoiled = is_spoiled | (queries >= first_bad_key)
    if kept is not None:
        kept = xp.broadcast_to(kept, (*_with_rank(kept, rank).shape[:-1], key.shape[-2]))
        has_keys = xp.any(kept, -1)
        # A product, so that the mask is not expanded to every head.
        counts = xp.einsum(
            "...ls,...s->...l", backend.cast(kept, "float16"), backend.cast(is_bad[..., 0, :], "float16")
        )
        is_spoiled, mask = (is_spoiled | (counts > 0)) & has_keys, kept | ~has_keys[..., None]
        if "bias" in operands:
            bias = _narrowed(context, operands["bias"], backend.dtype_of(x))
            mask = xp.where(kept, bias, xp.where(mask, xp.zeros_like(x[..., :1, :1].sum()), -math.inf))
    arrays = [_with_rank(xp.broadcast_to(each, (*leading, *each.shape[-3:])), rank) for each in (x, key, value)]
    rate, scale = operands.get("dropout", 0.0), _scale(x, operands)
    out = function(*arrays, mask, rate, is_causal, scale=scale, enable_gqa=key.shape[-3] != heads)
    out = out if kept is None else xp.where(has_keys[..., None], out, 0.0)
    out = out * xp.where(is_spoiled[..., None], math.nan, xp.ones_like(out[..., :1]))
    return out.reshape(*leading, *out.shape[-3:])
