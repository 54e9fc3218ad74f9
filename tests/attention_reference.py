"""Attention and its gradients in float64, by autograd on the whole matrix of scores."""

import numpy as np
import torch

from softmaxx.core import attention as hashes

ARRAYS = "query", "key", "value", "bias", "sinks"


def kept_scores(shape, causal=False, window=None, offset=0, where=True, bias=0.0, **others):
    *leading, _, length, keys = shape
    positions = np.broadcast_to(offset, leading).reshape(*leading, 1, 1, 1) + np.arange(length)[:, None]
    left, right = window or (None, None)
    kept = np.broadcast_to(where & (np.asarray(bias, float) != -np.inf), shape)
    if left is not None:
        kept = kept & (np.arange(keys) >= positions - left)
    if right is not None:
        kept = kept & (np.arange(keys) <= positions + right)
    return kept & (np.arange(keys) <= positions) if causal else kept


def dropout_gains(shape, dropout=0.0, rng=None, **others):
    """The draws are ours: test_attention.py checks their statistics."""
    if not dropout:
        return np.ones(())
    seeds = (np.random.default_rng(rng).random(shape[:-2]) * 2**31).astype(np.int64)[..., None, None]
    rows, columns = (
        hashes.place_hash(seeds, np.arange(shape[-2])[:, None], is_key=False),
        hashes.place_hash(seeds, np.arange(shape[-1]), is_key=True),
    )
    return (hashes.draw(rows, columns) >= int(dropout * 2**31)) / (1 - dropout)


def attention(query, key, value, grad_output=None, grad_logsumexp=None, **options):
    """The result, the logsumexp and any gradients. The inputs are finite, but for -inf in the bias."""
    given = {"query": query, "key": key, "value": value} | {n: options[n] for n in ARRAYS[3:] if n in options}
    tensors = {name: torch.tensor(np.asarray(each).astype(float), requires_grad=True) for name, each in given.items()}
    group = query.shape[-3] // key.shape[-3]
    keys, values = (tensors[name].repeat_interleave(group, -3) for name in ("key", "value"))
    scores = tensors["query"] @ keys.mT * options.get("scale", query.shape[-1] ** -0.5)
    scores = scores.expand(*np.broadcast_shapes(scores.shape[:-2], values.shape[:-2]), -1, -1)
    if cap := options.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    kept = torch.tensor(kept_scores(tuple(scores.shape), **options))
    scores = torch.where(kept, scores + tensors.get("bias", 0.0), -torch.inf)
    sinks = tensors.get("sinks", torch.tensor(-np.inf, dtype=float))[..., None, None].expand(*scores.shape[:-1], 1)
    scores = torch.cat([scores, sinks], -1)
    is_empty = (scores == -np.inf).all(-1, keepdim=True)
    scores = torch.where(is_empty, 0.0, scores)
    weights = torch.where(is_empty, 0.0, scores.softmax(-1))[..., :-1]
    out = weights * torch.tensor(dropout_gains(tuple(weights.shape), **options)) @ values
    logsumexp = torch.where(is_empty[..., 0], -np.inf, scores.logsumexp(-1))
    results = [out.detach().numpy(), logsumexp.detach().numpy()]
    if grad_output is None:
        return results
    upstream = grad_output, np.zeros(logsumexp.shape) if grad_logsumexp is None else grad_logsumexp
    torch.autograd.backward([out, logsumexp], [torch.tensor(np.asarray(each).astype(float)) for each in upstream])
    return results + [tensors[name].grad.numpy() if name in tensors else None for name in ARRAYS]
