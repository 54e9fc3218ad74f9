"""Runs three pretrained models with attn_implementation="softmaxx", and times each beside the stock model."""

import statistics
import time
from pathlib import Path

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoProcessor, AutoTokenizer
from transformers.utils import logging

import softmaxx.huggingface  # noqa: F401 (it registers "softmaxx")

MINILM, WHISPER, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny", "openai-community/gpt2"
WORDS = (Path(__file__).parents[1] / "LICENSE").read_text().split() * 8
ROUNDS = 5


def compare(label, models, job):
    """The two take turns, after a first call each that loads their kernels."""
    stock, ours = map(job, models)
    seconds = [[], []]
    for _ in range(ROUNDS):
        for model, times in zip(models, seconds, strict=True):
            start = time.perf_counter()
            job(model)
            times.append(time.perf_counter() - start)
    theirs, own = map(statistics.median, seconds)
    difference = "n/a" if stock is None else f"{(ours - stock).abs().max():.1e} of {stock.abs().max():.0f}"
    print(f"{label:52}{theirs * 1e3:8.0f}{own * 1e3:10.0f}{theirs / own:9.2f}x  {difference}")


def load(name, auto=AutoModel):
    return auto.from_pretrained(name), auto.from_pretrained(name, attn_implementation="softmaxx")


def minilm():
    models, texts = load(MINILM), [" ".join(WORDS[:count]) for count in (200, 280, 350, 420)]
    inputs = AutoTokenizer.from_pretrained(MINILM)(texts, padding=True, truncation=True, return_tensors="pt")
    shape = " x ".join(map(str, inputs.input_ids.shape))
    with torch.no_grad():
        compare(f"MiniLM, embedding {shape} padded tokens", models, lambda model: model(**inputs).last_hidden_state)

    def step(model):
        model.train().zero_grad()
        model(**inputs).pooler_output.square().mean().backward()

    compare("MiniLM, forward and backward with dropout", models, step)


@torch.no_grad()
def whisper():
    seconds = torch.arange(30 * 16_000) / 16_000
    sweep = torch.sin(2000 * seconds + 100 * seconds**2).numpy()
    features = AutoProcessor.from_pretrained(WHISPER)(sweep, sampling_rate=16_000, return_tensors="pt").input_features
    prompt = torch.tensor([[50258, 50259, 50359, 50363]])  # transcribe English, with no timestamps
    compare("whisper-tiny, 30 s of sound", load(WHISPER), lambda model: model(features, decoder_input_ids=prompt)[0])


@torch.no_grad()
def gpt2():
    models = load(GPT2, AutoModelForCausalLM)
    tokens = AutoTokenizer.from_pretrained(GPT2)(" ".join(WORDS), return_tensors="pt").input_ids[:, :1000]
    compare("GPT-2, reading 1000 tokens", models, lambda model: model(tokens, logits_to_keep=1).logits)

    def generate(model):
        found = model.generate(tokens[:, :50], max_new_tokens=20, output_logits=True, return_dict_in_generate=True)
        return torch.stack(found.logits)

    compare("GPT-2, generating 20 tokens after 50", models, generate)


if __name__ == "__main__":
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    print(f"{'':52}{'stock ms':>8}{'softmaxx':>10}{'speed-up':>10}  largest difference, and output")
    minilm()
    whisper()
    gpt2()
