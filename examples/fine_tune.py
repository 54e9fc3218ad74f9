"""A fine-tuning step of distilgpt2 with softmaxx's loss and with PyTorch's: the loss, its time and its memory."""

import argparse
import concurrent.futures
import functools
import multiprocessing
import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import softmaxx.nn

MODEL = "distilbert/distilgpt2"
LOSSES = {"softmaxx": softmaxx.nn.CrossEntropyLoss, "PyTorch": torch.nn.CrossEntropyLoss}
BATCH, LENGTH, STEPS = 8, 128, 4


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def mark(marks, gradient=None):
    marks.append((time.perf_counter(), peak_megabytes()))


def fine_tune(library, text):
    """Each step's loss; the seconds for a step; and the seconds and megabytes for the loss with its gradient."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    batch = tokens[torch.arange(BATCH * (LENGTH + 1)) % len(tokens)].reshape(BATCH, LENGTH + 1)
    model, criterion = AutoModelForCausalLM.from_pretrained(MODEL).train(), LOSSES[library]()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.001)

    criterion(torch.zeros(64, model.config.vocab_size, requires_grad=True), batch[0, :64]).backward()  # loads kernels

    losses, step_seconds, before, after = [], [], [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        logits = model(batch[:, :-1]).logits.flatten(0, 1)
        logits.register_hook(functools.partial(mark, after))  # runs once the loss has handed back its gradient
        mark(before)
        loss = criterion(logits, batch[:, 1:].flatten())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        step_seconds.append(time.perf_counter() - start)
    seconds, megabytes = (np.array(after) - before).T
    return losses, np.median(step_seconds[1:]), np.median(seconds[1:]), megabytes[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=Path(__file__).parents[1] / "LICENSE", help="any text")
    path = parser.parse_args().file
    text = path.read_text()[:20_000] if path.is_file() else ""
    if not text:
        parser.error(f"{path} is missing or empty")

    print(f"{STEPS} steps on {BATCH} x {LENGTH} tokens")
    for library in LOSSES:  # each in a process of its own, so that the peak memory is its own
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            losses, step_seconds, seconds, megabytes = pool.submit(fine_tune, library, text).result()
        print(
            f"{library:9} loss {losses[0]:.4f} to {losses[-1]:.4f}, {step_seconds:.2f} s a step. "
            f"The loss and its gradient take {seconds * 1e3:.0f} ms and {megabytes:.0f} MB."
        )


if __name__ == "__main__":
    main()
