"""Sampling and token statistics as each library's users would write them. The entries are called as in peers.py."""

import functools

from tests.reference import as_tensor


def softmaxx(case, x, options):
    import softmaxx

    return functools.partial(getattr(softmaxx, case.function), x, **options)


def softmaxx_on_tensors(case, x, options):
    x = as_tensor(x)
    return _with_backward(softmaxx(case, x, {name: as_tensor(value) for name, value in options.items()}), case, x)


def _with_backward(token_stats, case, x):
    """Of the log-probabilities and the entropies."""
    import torch

    if not case.backward:
        return token_stats
    x.requires_grad_()
    return lambda: torch.autograd.grad(sum(each.sum() for each in token_stats()[:2]), x)


def usual(case, x, options):
    return softmaxx(case, *case._replace(data="").inputs())


def transformers(case, x, options):
    import torch
    from transformers import TopPLogitsWarper

    warper, x = TopPLogitsWarper(options["top_p"]), as_tensor(x)
    if case.function == "filter_logits":
        return functools.partial(warper, None, x)
    return lambda: torch.multinomial(warper(None, x).softmax(-1), 1)


def pytorch(case, x, options):
    import torch

    x, target = as_tensor(x), as_tensor(options.get("target"))

    def sample():
        best, ids = x.topk(options["top_k"])
        p = best.softmax(-1)
        return ids.gather(-1, torch.multinomial(p.masked_fill_(p.cumsum(-1) - p >= options["top_p"], 0), 1))

    def token_stats():
        logs = x.log_softmax(-1)
        best = logs.topk(options["top_k"]) if "top_k" in options else None
        entropy, logsumexp = -torch.linalg.vecdot(logs.exp(), logs), x[:, 0] - logs[:, 0]
        return logs.gather(-1, target[:, None]), entropy, logsumexp, best

    return sample if case.function == "sample" else _with_backward(token_stats, case, x)


PEERS = {
    "softmaxx": softmaxx,
    "softmaxx, tensors": softmaxx_on_tensors,
    "usual": usual,
    "transformers": transformers,
    "PyTorch": pytorch,
}
