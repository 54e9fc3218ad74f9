"""Next-token probabilities from distilgpt2's logits, with time and error beside PyTorch's and SciPy's."""

import argparse
import statistics
import time
import timeit

import numpy as np
import scipy.special
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import softmaxx as smx

MODEL = "distilbert/distilgpt2"
TEXT = "The old lighthouse keeper climbed the stairs, lit the lamp, and looked out over the"


def model_logits(text):
    """One row of logits for each token of the text, and the tokenizer."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    with torch.inference_mode():
        return model(**tokenizer(text, return_tensors="pt", truncation=True)).logits[0].numpy(), tokenizer


def worst_ulp(probabilities, logits):
    exact = scipy.special.softmax(logits.astype(np.float64), axis=-1)
    normal = exact >= np.finfo(np.float32).tiny
    return (abs(np.asarray(probabilities) - exact) / np.spacing(exact.astype(np.float32)))[normal].max()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default=TEXT)
    text = parser.parse_args().text
    if not text:
        parser.error("the text is empty")
    logits, tokenizer = model_logits(text)

    probabilities = smx.softmax(logits)
    print(f"{text} ...")
    for token in np.argsort(-probabilities[-1])[:5]:
        print(f"  {probabilities[-1, token]:6.1%}  {tokenizer.decode(token)!r}")

    tensor = torch.from_numpy(logits)
    libraries = {
        "softmaxx": lambda: smx.softmax(logits),
        "PyTorch": lambda: torch.softmax(tensor, -1),
        "SciPy": lambda: scipy.special.softmax(logits, axis=-1),
    }
    print(f"\nsoftmax of {logits.shape[0]} x {logits.shape[1]} logits on {smx.get_num_threads()} threads")
    for name, softmax in libraries.items():
        time.sleep(0.3)  # lets the previous library's threads go to sleep
        seconds = statistics.median(timeit.repeat(softmax, number=5, repeat=21)) / 5
        print(f"  {name:9}{seconds * 1e6:8.0f} us   worst error {worst_ulp(softmax(), logits):5.1f} ULP")


if __name__ == "__main__":
    main()
