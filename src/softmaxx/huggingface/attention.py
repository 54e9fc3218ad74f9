"""Our attention behind the interface that transformers' models call, and the masks for it."""

from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_MAPPING, masking_utils

import softmaxx
from softmaxx.backends.torch.private import constant_under_compile


@constant_under_compile
def _is_like_sdpa(config_class: type) -> bool:
    """Whether the model hands boolean masks to the interface untouched, and marks its causal layers."""
    model = MODEL_MAPPING.get(config_class, None)
    return getattr(model, "_supports_sdpa", False) and getattr(model, "_can_set_attn_implementation", bool)()


def make_mask(*, config: object, q_length: int, kv_length: int, **settings: Any) -> Tensor | None:
    """Booleans, or None for no mask or a causal one. A model that we cannot vouch for gets eager attention's mask."""
    settings |= {"q_length": q_length, "kv_length": kv_length}
    if not _is_like_sdpa(type(config)):
        return masking_utils.eager_mask(**settings)
    if q_length != 1 and q_length != kv_length:  # so that None always means that the queries are the last positions
        settings["allow_is_causal_skip"] = False
    return masking_utils.sdpa_mask(**settings)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    block_indices: Tensor | None = None,
    **unused: object,
) -> tuple[Tensor, None]:
    """`s_aux` has a sink for each head, and `sinks` one for each query. A sliding window is already in the mask."""
    if block_indices is not None:
        raise ValueError('this model attends to chosen blocks of keys; load it with attn_implementation="sdpa"')
    if is_causal is None:
        is_causal = getattr(module, "is_causal", None)
    if is_causal is None:
        is_causal = _is_like_sdpa(type(getattr(module, "config", None)))
    options: dict[str, Any] = {"bias": position_bias}
    if attention_mask is None:
        if is_causal and query.shape[-2] > 1:
            options |= {"causal": True, "offset": key.shape[-2] - query.shape[-2]}
    elif attention_mask.dtype is torch.bool:
        options["where"] = attention_mask
    else:
        options["bias"] = attention_mask if position_bias is None else position_bias + attention_mask
    options |= {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout": dropout}
    if sinks is None:
        out = softmaxx.attention(query, key, value, **options)
    else:
        out, logsumexp = softmaxx.attention(query, key, value, return_logsumexp=True, **options)
        out = (out * torch.sigmoid(logsumexp[..., None] - sinks)).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None
