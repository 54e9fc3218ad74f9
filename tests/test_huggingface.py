"""Tiny random models with attn_implementation="softmaxx", against eager attention."""

import copy

import pytest
import torch
from torch.testing import assert_close

import softmaxx

transformers = pytest.importorskip("transformers")
import softmaxx.huggingface  # noqa: E402

SIZES = dict(vocab_size=50, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=16)
DECODER = SIZES | dict(num_key_value_heads=2, head_dim=8, initializer_range=0.3, pad_token_id=0, eos_token_id=None)
MODELS = {  # the auto class and the settings
    "bert": ("MaskedLM", SIZES | dict(initializer_range=0.3)),
    "llama": ("CausalLM", DECODER),
    "gemma2": ("CausalLM", DECODER | dict(sliding_window=5, attn_logit_softcapping=1.0, query_pre_attn_scalar=8)),
    "gpt_oss": ("CausalLM", DECODER | dict(sliding_window=5, num_local_experts=2, num_experts_per_tok=2)),
    "t5": (
        "Seq2SeqLM",
        dict(vocab_size=50, d_model=32, d_kv=8, d_ff=16, num_layers=1, num_heads=4, decoder_start_token_id=0),
    ),
    "bloom": ("CausalLM", dict(vocab_size=50, hidden_size=32, n_layer=1, n_head=4)),  # it has its own attention
}


def pair(name):
    kind, settings = MODELS[name]
    config, auto = transformers.AutoConfig.for_model(name, **settings), getattr(transformers, f"AutoModelFor{kind}")
    models = []
    for implementation in "softmaxx", "eager":
        torch.manual_seed(0)
        models.append(auto.from_config(copy.deepcopy(config), attn_implementation=implementation).eval())
    return models


def batch(is_padded):
    tokens = torch.randint(1, 50, (2, 17), generator=torch.Generator().manual_seed(0))
    return {"input_ids": tokens, "attention_mask": (torch.arange(17) >= torch.tensor([[0], [6 * is_padded]])).long()}


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients(name, is_padded, monkeypatch):
    inputs, calls, attention = batch(is_padded), [], softmaxx.attention
    monkeypatch.setattr(
        softmaxx, "attention", lambda *arrays, **options: calls.append(1) or attention(*arrays, **options)
    )
    labels = torch.where(torch.arange(17) > 6, inputs["input_ids"], -100)
    results = []
    for model in pair(name):
        loss = model(**inputs, labels=labels).loss
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)])
    assert_close(*results, atol=2e-4, rtol=1e-4)
    assert bool(calls) == (name != "bloom")


@pytest.mark.parametrize(
    ("name", "is_padded", "cache"),
    [("llama", False, None), ("llama", False, "static"), ("gemma2", True, None), ("t5", True, None)],
)
def test_generation(name, is_padded, cache):
    settings = dict(max_new_tokens=4, output_logits=True, return_dict_in_generate=True, cache_implementation=cache)
    assert_close(*(model.generate(**batch(is_padded), **settings).logits for model in pair(name)), atol=1e-4, rtol=1e-4)


def test_several_tokens_after_a_cache():
    tokens, found = batch(False)["input_ids"], []
    for model in pair("llama"):
        cache = model(tokens[:, :10]).past_key_values
        found.append(model(tokens[:, 10:], past_key_values=cache).logits)
    assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_sink_for_each_query():
    query, key, value = torch.randn(3, 1, 2, 4, 8, generator=torch.Generator().manual_seed(0))
    sinks = query[..., :1]
    weights = torch.cat([query @ key.mT, sinks], -1).softmax(-1)[..., :-1]
    attend = transformers.AttentionInterface()["softmaxx"]
    found, _ = attend(torch.nn.Module(), query, key, value, None, scaling=1.0, sinks=sinks)
    assert_close(found, (weights @ value).transpose(1, 2))


def test_a_decoder_that_does_not_mark_its_causal_layers():
    sizes = dict(encoder_layers=1, decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8, block_size=4, init_std=0.5)
    config = transformers.PegasusXConfig(vocab_size=50, d_model=32, num_global_tokens=2, **sizes)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="softmaxx").eval()
    logits = model(torch.ones(2, 4, dtype=int), decoder_input_ids=torch.tensor([[1, 2, 3], [1, 2, 4]])).logits
    assert_close(logits[0, :2], logits[1, :2])
