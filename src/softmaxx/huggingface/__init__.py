"""Importing this registers attn_implementation="softmaxx" with transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from softmaxx.huggingface.attention import attend, make_mask

AttentionInterface.register("softmaxx", attend)
AttentionMaskInterface.register("softmaxx", make_mask)
