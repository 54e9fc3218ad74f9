"""Generates text with distilgpt2, by transformers' own top-p sampling and by softmaxx's, and times both."""

import argparse
import functools
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import softmaxx as smx

MODEL = "distilbert/distilgpt2"
TOKENS = 40


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The old lighthouse keeper climbed the stairs and")
    prompt = parser.parse_args().prompt
    if not prompt:
        parser.error("the prompt is empty")
    logging.set_verbosity_error()
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    sampling = functools.partial(model.generate, do_sample=True, top_k=0)
    ways = {
        "transformers": functools.partial(sampling, top_p=0.9),
        "LogitsFilter": functools.partial(sampling, logits_processor=[smx.LogitsFilter(top_p=0.9)]),
        "smx.generate": functools.partial(smx.generate, model, top_p=0.9),
    }

    for batch in 1, 16:
        inputs = tokenizer([prompt] * batch, return_tensors="pt")
        for name, generate in ways.items():
            generate(**inputs, max_new_tokens=2)  # loads the kernels
            torch.manual_seed(0)
            start = time.perf_counter()
            tokens = generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
            print(f"batch {batch:2}  {name:14}{batch * TOKENS / (time.perf_counter() - start):5.0f} tokens a second")
    print(f"\n{tokenizer.decode(tokens[0])}")


if __name__ == "__main__":
    main()
