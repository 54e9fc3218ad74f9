"""A server's decoding step, speculative sampling and a router. The entries are called as those of peers.py are."""

import ctypes
import functools
import os

import numpy as np

from tests.reference import as_tensor, logits

HISTORY, DRAFT = 2000, 4
PLAIN = {"top_k": 50, "top_p": 0.9}
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.1, "presence_penalty": 0.1}


def penalties(x, has_masks=False):
    """The history is drawn from the rows' own distributions, flattened, so that the likely tokens are among it."""
    import softmaxx

    options = {"history": softmaxx.sample(x, temperature=1.5, num_samples=HISTORY, rng=0), **PENALTIES, **PLAIN}
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (len(x), -(-x.shape[1] // 32)), np.int32)
    return options | ({"bitmask": words, "bias": logits(x.shape[1], spread=0.1)} if has_masks else {})


def draft(x, **filters):
    """x is the target's logits. The draft's are near them, so that most tokens are accepted."""
    import softmaxx

    near = x[:, :-1] + logits(x[:, :-1].shape, spread=0.5, seed=1)
    return {"draft_logits": near, "draft_tokens": softmaxx.sample(near, rng=0, **filters), **filters}


def _with_backward(function, case, x):
    import torch

    if not case.backward:
        return function
    upstream, x = torch.randn_like(function()), x.requires_grad_()
    return lambda: torch.autograd.grad(function(), x, upstream)


def softmaxx(case, x, options):
    import softmaxx

    if case.function == "verify_draft":
        return functools.partial(softmaxx.verify_draft, target_logits=x, **options)
    return functools.partial(getattr(softmaxx, case.function), x, **options)


def _on_tensors(x, options):
    return as_tensor(x), {
        name: as_tensor(each) if isinstance(each, np.ndarray) else each for name, each in options.items()
    }


def softmaxx_on_tensors(case, x, options):
    x, options = _on_tensors(x, options)
    job = softmaxx(case, x, options)
    return _with_backward(lambda: job().top_log_probs, case, x) if case.function == "token_stats" else job


def pytorch(case, x, options):
    import torch

    x, options = _on_tensors(x, options)

    def probabilities(scores):
        if "top_k" not in options:
            return scores.softmax(-1)
        best, ids = scores.topk(options["top_k"])
        p = best.softmax(-1)
        p = p.masked_fill_(p.cumsum(-1) - p >= options["top_p"], 0)
        return torch.zeros_like(scores).scatter_(-1, ids, p / p.sum(-1, keepdim=True))

    def verify_draft():
        p, q, tokens = probabilities(x), probabilities(options["draft_logits"]), options["draft_tokens"][..., None]
        ratios, rows = (p[:, :-1].gather(-1, tokens) / q.gather(-1, tokens))[..., 0], torch.arange(len(x))
        count = (torch.rand_like(ratios) < ratios).cumprod(-1).sum(-1)
        residual = p[rows, count] - q[rows, count.clamp(max=DRAFT - 1)] * (count < DRAFT)[:, None]
        return count, torch.multinomial(residual.clamp_(min=0), 1)

    def min_p():
        kept = torch.where(x >= x.amax(-1, keepdim=True) + np.log(options["min_p"]), x, -np.inf)
        return kept if case.function == "filter_logits" else torch.multinomial(kept.softmax(-1), 1)

    if case.function == "token_stats":
        return _with_backward(lambda: x.log_softmax(-1).topk(options["top_k"]).values, case, x)
    return verify_draft if case.function == "verify_draft" else min_p


class _Candidates(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("selected", ctypes.c_int64),
        ("sorted", ctypes.c_bool),
    )


def llama_cpp(case, x, options):
    """Its sampler chain, from the library that LLAMA_CPP_LIBRARY names. It is spared the bias and the bitmask."""
    library = ctypes.CDLL(os.environ.get("LLAMA_CPP_LIBRARY", "libllama.so"))

    def call(name, *arguments):
        function = getattr(library, f"llama_sampler_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    def chain_for(history):
        chain = call("chain_init", ctypes.c_bool(True))
        for sampler in (
            call("init_penalties", HISTORY, *map(ctypes.c_float, PENALTIES.values())),
            call("init_top_k", options["top_k"]),
            call("init_top_p", ctypes.c_float(options["top_p"]), ctypes.c_size_t(1)),
            call("init_dist", 0),
        ):
            call("chain_add", chain, sampler)
        for token in history.tolist():
            call("accept", chain, token)
        return chain

    # llama_sampler_sample first fills such an array from the logits. Copying a ready one costs no more.
    ready = np.zeros(x.shape, [("id", "i4"), ("logit", "f4"), ("p", "f4")])
    ready["id"], ready["logit"] = np.arange(x.shape[1]), x
    rows, chains, work = (
        ready.view(np.int32),
        list(map(chain_for, options["history"])),
        np.empty(3 * x.shape[1], np.int32),
    )

    def job():
        for chain, row in zip(chains, rows, strict=True):
            work[:] = row
            library.llama_sampler_apply(chain, ctypes.byref(_Candidates(work.ctypes.data, x.shape[1], -1, False)))

    return job


def floor(case, x, options):
    """Our own draw with no penalties or masks."""
    return softmaxx(case, x, PLAIN) if "history" in options else None


PEERS = {
    "softmaxx": softmaxx,
    "softmaxx, tensors": softmaxx_on_tensors,
    "PyTorch": pytorch,
    "llama.cpp": llama_cpp,
    "floor": floor,
}
