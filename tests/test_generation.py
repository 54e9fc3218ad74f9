"""Decoding in transformers' `generate`, on a tiny random model."""

import pytest
import torch
from torch.testing import assert_close

import softmaxx as smx

PROMPTS = torch.tensor([[1, 2, 3], [4, 5, 6]])
SCORED = {"max_new_tokens": 5, "output_scores": True, "return_dict_in_generate": True}


@pytest.mark.parametrize("options", [{}, {"num_return_sequences": 2}, {"renormalize_logits": True}], ids=str)
def test_scores_are_those_of_the_filtered_distribution(model, options):
    output = smx.generate(model, PROMPTS, top_k=9, temperature=0.5, rng=0, suppress_tokens=[29], **SCORED, **options)
    logits = model(output.sequences).logits[:, 2:-1, :29]
    logs = (logits / 0.5).where(logits >= logits.topk(9).values[..., -1:], -torch.inf).log_softmax(-1)
    found = model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)
    assert_close(found, logs.gather(-1, output.sequences[:, 3:, None])[..., 0])


def test_each_sequence_can_have_its_seed(model):
    tokens = smx.generate(model, PROMPTS[[0, 0, 0]], rng=[7, 7, 8], max_new_tokens=9, min_new_tokens=9)
    assert tokens[0].equal(tokens[1]) and not tokens[0].equal(tokens[2])
    assert len(tokens[0].unique()) > 6
    assert smx.generate(model, PROMPTS[:1], rng=7, max_new_tokens=9, min_new_tokens=9)[0].equal(tokens[0])


def test_beams(model):
    options = SCORED | {"num_beams": 3, "num_return_sequences": 3}
    narrow = smx.LogitsFilter(top_p=0.01, min_keep=2)
    output = model.generate(PROMPTS[:1], do_sample=True, top_k=0, logits_processor=[narrow], **options)
    assert len(output.sequences.unique(dim=0)) == 3 and output.sequences_scores.min() > -10
    with pytest.raises(ValueError, match="LogitsFilter"):
        smx.generate(model, PROMPTS, **options)


def test_a_configuration_applies_or_raises(model):
    from transformers import GenerationConfig, WatermarkingConfig

    config = GenerationConfig(do_sample=True, top_k=1, **SCORED)
    output = smx.generate(model, PROMPTS, config)
    assert output.sequences.equal(model.generate(PROMPTS, config).sequences) and len(output.scores) == 5
    for options in {"typical_p": 0.5}, {"watermarking_config": WatermarkingConfig()}, {"do_sample": False}:
        with pytest.raises(ValueError, match="which this cannot apply"):
            smx.generate(model, PROMPTS, **options)
