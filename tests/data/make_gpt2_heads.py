"""Writes gpt2_heads.npz: the inputs of three attention heads of openai-community/gpt2 (MIT licence) on our LICENSE.

They are the first head of layer 0, and the heads with the largest scores in layers 4 and 11, rounded to float16.
"""

from pathlib import Path

import numpy as np
import torch
from transformers import AttentionInterface, AutoModel, AutoTokenizer

HERE, MODEL, layers = Path(__file__).parent, "openai-community/gpt2", []


def record(module, query, key, value, *arguments, **options):
    layers.append(torch.cat([query, key, value]))
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2), None


AttentionInterface.register("recorded", record)
tokens = AutoTokenizer.from_pretrained(MODEL)((HERE.parents[1] / "LICENSE").read_text(), return_tensors="pt").input_ids
with torch.no_grad():
    AutoModel.from_pretrained(MODEL, attn_implementation="recorded")(tokens[:, :200])
largest = [each[:, (each[0] @ each[1].mT).abs().amax((1, 2)).argmax()] for each in (layers[4], layers[11])]
query, key, value = torch.stack([layers[0][:, 0], *largest], 1).half().numpy()
np.savez(HERE / "gpt2_heads.npz", query=query, key=key, value=value)
