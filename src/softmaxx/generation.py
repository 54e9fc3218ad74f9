"""Decoding for `generate` in Hugging Face transformers, which need not be installed."""

import math
from typing import Any

from softmaxx.frameworks.numpy_random import generator
from softmaxx.ops.sampling import filter_logits, sample


class LogitsFilter:
    """A logits processor that applies `filter_logits` with these options, and leaves the draw to `generate`.

    Turn off its own default top-k: `generate(..., do_sample=True, top_k=0, logits_processor=[LogitsFilter(...)])`.
    With beams, pass `min_keep=2`, so that a beam that ends has a token to go on with too.
    """

    def __init__(
        self, *, temperature: Any = 1.0, top_k: Any = None, top_p: Any = None, min_p: Any = None, min_keep: Any = 1
    ) -> None:
        self.options = dict(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, min_keep=min_keep)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        return filter_logits(scores, **self.options)


class _Sampler:
    """A logits processor that draws, and leaves `generate` only that token. It keeps the true scores if asked to."""

    def __init__(self, filters: dict[str, Any], rng: Any, keeps_scores: bool) -> None:
        self.filters, self.rng, self.keeps_scores = filters, rng, keeps_scores
        self.scores: dict[int, Any] = {}  # by position, since assisted decoding comes to one several times

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if self.keeps_scores:
            self.scores[input_ids.shape[-1]] = filter_logits(scores, **self.filters)
        ids = sample(scores, num_samples=1, rng=self.rng, **self.filters)
        return scores.new_full(scores.shape, -math.inf).scatter_(-1, ids, 0.0)


def _with_state(rng: Any) -> Any:
    """A seed would give every step the same random number."""
    if isinstance(rng, list | tuple):
        return [_with_state(each) for each in rng]
    return generator(rng) if hasattr(rng, "__index__") else rng


def generate(
    model: Any,
    *inputs: Any,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    min_keep: Any = 1,
    rng: Any = None,
    **options: Any,
) -> Any:
    """`model.generate(*inputs, **options)`, with each token drawn by `sample` with these filters and no others.

    Any `scores` in the result are the filtered logits, as with `do_sample=True`.
    """

    def setting(name: str) -> Any:
        configs = options.get("generation_config"), model.generation_config
        values = options.get(name), *(getattr(config, name, None) for config in configs)
        return next((value for value in values if value is not None), None)

    if (setting("num_beams") or 1) > 1 or options.get("do_sample") is False:
        mend = "call model.generate, with LogitsFilter(min_keep=2) to sample beams"
        raise ValueError(f"num_beams is above 1 or do_sample is False, but this draws one token a sequence; {mend}")
    filters = dict(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, min_keep=min_keep)
    sampler = _Sampler(filters, _with_state(rng), bool(setting("output_scores")))
    options["logits_processor"] = [*(options.get("logits_processor") or ()), sampler]
    options["do_sample"] = (setting("num_return_sequences") or 1) > 1  # slower, but greedy search refuses several
    output = model.generate(*inputs, **options)
    if getattr(output, "scores", None):
        first = min(sampler.scores)
        scores = [sampler.scores[first + step] for step in range(len(output.scores))]
        output.scores = tuple(each.log_softmax(-1) if setting("renormalize_logits") else each for each in scores)
    return output
