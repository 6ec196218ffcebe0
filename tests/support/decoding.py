"""A check of the built-in sampler's log-probs against the reference implementation."""

import shutil

import pytest
import torch

from rollgrove.types import GenerationRequest, SamplingParams
from support import reference
from support.components import sample

PROMPTS = [[4, 5, 6, 7, 8, 9, 10, 11, 12], [4, 5, 11], [12]]
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


def assert_logprobs_match_reference(model, temperature=0.3, tolerance=1e-4, **options):
    """Sample and check the log-probs. At a low temperature, completions share a prefix for a while."""
    requests = [GenerationRequest(prompt, 9, SamplingParams(70, temperature), (n,)) for n, prompt in enumerate(PROMPTS)]
    for prompt, completions in zip(PROMPTS, sample(model, requests, **options), strict=True):
        expected = torch.cat(
            reference.logprobs(model, [(prompt, completion.tokens) for completion in completions], temperature)
        )
        assert [p for completion in completions for p in completion.logprobs] == pytest.approx(
            expected.tolist(), abs=tolerance
        )
