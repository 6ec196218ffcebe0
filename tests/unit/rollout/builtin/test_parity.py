import pytest
import torch
from support.components import sample, uneven_groups
from support.models import FALLBACK, FAST, tiny_model
from support.parity import score_for

from rollgrove.types import GenerationRequest, SamplingParams


@pytest.mark.parametrize("family", FAST | FALLBACK)
def test_sampler_logprobs(family):
    model, sampling = tiny_model(family), SamplingParams(14, temperature=0.8)
    requests = [
        GenerationRequest(group.prompt.tokens, 5, sampling, (number,)) for number, group in enumerate(uneven_groups())
    ]
    groups = sample(model, requests, cache_tokens=170, stop_ids=(0, 5), prefill_tokens=16)
    pairs = [
        (request.tokens, completion.tokens)
        for request, group in zip(requests, groups, strict=True)
        for completion in group
    ]
    reported = torch.tensor([logprob for group in groups for completion in group for logprob in completion.logprobs])
    assert len({len(completion) for _, completion in pairs}) > 2
    assert (reported - torch.cat(score_for(family)(model, pairs, 0.8))).abs().max() < 1e-4
