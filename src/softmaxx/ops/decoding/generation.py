"""Decoding for `generate` in Hugging Face transformers, which need not be installed."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from softmaxx.backends.inputs import generator, seeds_by_row
from softmaxx.core.types import ArrayLike, Rng
from softmaxx.ops.decoding.sampling import filter_logits, sample

if TYPE_CHECKING:
    from torch import Tensor

# What `generate` would apply after the draw, or never. Each has the value at which it is off.
_UNSUPPORTED = dict(typical_p=1, epsilon_cutoff=0, eta_cutoff=0, top_h=None, do_sample=True)
_UNSUPPORTED_BY_DEFAULT_TOO = dict(watermarking_config=None, num_beams=1)


class LogitsFilter:
    """A logits processor that applies `filter_logits` with these options, and leaves the draw to `generate`.

    Turn off its own default top-k: `generate(..., do_sample=True, top_k=0, logits_processor=[LogitsFilter(...)])`.
    With beams, pass `min_keep=2`, so that a beam that ends has a token to go on with too.

    >>> smx.LogitsFilter(top_k=1)(None, torch.tensor([[1.0, 2.0]]))
    tensor([[-inf, 2.]])
    """

    def __init__(
        self,
        *,
        temperature: ArrayLike = 1.0,
        top_k: ArrayLike | None = None,
        top_p: ArrayLike | None = None,
        min_p: ArrayLike | None = None,
        min_keep: ArrayLike = 1,
    ) -> None:
        self.options: dict[str, Any] = dict(
            temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, min_keep=min_keep
        )

    def __call__(self, input_ids: Tensor | None, scores: Tensor) -> Tensor:
        return filter_logits(scores, **self.options)


class _Sampler:
    """A logits processor that draws, and leaves `generate` only that token. It keeps the true scores if asked to."""

    def __init__(self, filters: dict[str, Any], rng: Rng, keeps_scores: bool) -> None:
        self.filters, self.rng, self.keeps_scores = filters, rng, keeps_scores
        self.scores: dict[int, Tensor] = {}  # by position, since assisted decoding comes to one several times

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.keeps_scores:
            self.scores[input_ids.shape[-1]] = filter_logits(scores, **self.filters)
        ids = sample(scores, num_samples=1, rng=self.rng, **self.filters)
        return scores.new_full(scores.shape, -math.inf).scatter_(-1, ids, 0.0)


def _with_state(rng: Rng) -> Rng:
    """A seed would give every step the same random number."""
    if (seeds := seeds_by_row(rng)) is not None:
        return [_with_state(each) for each in seeds]
    return generator(rng) if hasattr(rng, "__index__") else rng


def generate(
    model: Any,
    inputs: Tensor | None = None,
    generation_config: Any = None,
    *,
    min_keep: ArrayLike = 1,
    rng: Rng = None,
    **options: Any,
) -> Any:
    """`model.generate(inputs, generation_config, **options)`, with each token drawn by `sample`.

    Args:
        options: `temperature`, `top_k`, `top_p` and `min_p` go to `sample`, from here or from `generation_config`; the
            model's own defaults for them do not apply. The rest go to `model.generate`.
        min_keep, rng: As in `sample`.

    Returns:
        What `model.generate` does. Any `scores` in it are the filtered logits, as with `do_sample=True`.

    >>> smx.generate(model, torch.tensor([[1, 2]]), top_p=0.9, min_new_tokens=3, max_new_tokens=3).shape
    torch.Size([1, 5])
    """

    def setting(name: str, *defaults: object) -> Any:
        values = options.get(name), *(getattr(config, name, None) for config in (generation_config, *defaults))
        return next((value for value in values if value is not None), None)

    for name, off in (_UNSUPPORTED | _UNSUPPORTED_BY_DEFAULT_TOO).items():
        value = setting(name) if name in _UNSUPPORTED else setting(name, model.generation_config)
        if value not in (None, off):
            raise ValueError(f"{name} is {value}, which this cannot apply; call model.generate with a LogitsFilter")
    names = "temperature", "top_k", "top_p", "min_p"
    filters = {name: value for name in names if (value := setting(name)) is not None} | {"min_keep": min_keep}
    sampler = _Sampler(filters, _with_state(rng), bool(setting("output_scores", model.generation_config)))
    options = {name: value for name, value in options.items() if name not in names}
    options["logits_processor"] = [*(options.get("logits_processor") or ()), sampler]
    # Sampling the one token that is left is slower, but greedy search refuses several sequences.
    options["do_sample"] = (setting("num_return_sequences", model.generation_config) or 1) > 1
    output = model.generate(inputs, generation_config, **options)
    if getattr(output, "scores", None):
        first, renormalises = min(sampler.scores), setting("renormalize_logits", model.generation_config)
        scores = [sampler.scores[first + step] for step in range(len(output.scores))]
        output.scores = tuple(each.log_softmax(-1) if renormalises else each for each in scores)
    return output
