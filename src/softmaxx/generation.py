"""Logits processors for `generate` in Hugging Face transformers, which need not be installed."""

import math
from typing import Any

from softmaxx.frameworks.numpy_random import generator
from softmaxx.ops.sampling import filter_logits, sample


class LogitsFilter:
    """Applies `filter_logits` with these options, and leaves the draw to `generate`.

    Turn off its own default top-k: `generate(..., do_sample=True, top_k=0, logits_processor=[LogitsFilter(...)])`.
    """

    def __init__(self, *, temperature: Any = 1.0, top_k: Any = None, top_p: Any = None, min_p: Any = None) -> None:
        self.options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        return filter_logits(scores, **self.options)


class LogitsSampler(LogitsFilter):
    """Draws with `sample` too, and leaves `generate` only that token, so it should run with `do_sample=False`."""

    def __init__(
        self, *, temperature: Any = 1.0, top_k: Any = None, top_p: Any = None, min_p: Any = None, rng: Any = None
    ) -> None:
        super().__init__(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
        self.rng = generator(rng) if hasattr(rng, "__index__") else rng  # a seed would give every step the same draw

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        ids, log_probs = sample(scores, num_samples=1, return_log_prob=True, rng=self.rng, **self.options)
        return scores.new_full(scores.shape, -math.inf).scatter_(-1, ids, log_probs.to(scores.dtype))
