"""A simulation of the CUDA engine and its scheduler, without a model. Each completion has a preset length."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from rollgrove.model.cuda.inputs import PAGE_TOKENS, pages_for
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.rollout.builtin.cuda.engine import CudaEngine, EngineState
from rollgrove.rollout.builtin.cuda.length_forecast import LengthStatistics
from rollgrove.rollout.builtin.cuda.scheduler import DECODE_STEPS
from rollgrove.rollout.requests import RequestState
from rollgrove.types import GenerationRequest, SamplingParams

STOP = 0
NO_TEXT = SimpleNamespace(added_tokens_decoder={}, decode=lambda tokens, **options: "")
DETOKENIZER = Detokenizer(NO_TEXT, frozenset([STOP]), thinking_formats=())


@dataclass
class CountingRunner:
    """A fake `ModelRunner` that counts work. The scheduler learns a completion's length only from its stop token."""

    lengths: dict = field(default_factory=dict)
    decode_steps: int = 0
    prefilled: int = 0
    kv_needed: int = 0
    kv_read: int = 0
    """An upper bound: the kernel iterates over whole pages, though it loads only the tokens that a row has."""

    def allocate_cache(self, pages):
        return pages

    def prefill(self, cache, schedule, max_tokens):
        self.prefilled += sum(len(prefill.tokens) - prefill.start for prefill in schedule.prefills)

    def decode(self, cache, sequences):
        steps = min(
            DECODE_STEPS, max(sequence.sampling.max_new_tokens - len(sequence.generated) for sequence in sequences)
        )
        numbers = np.array([len(sequence.generated) for sequence in sequences])[:, None] + np.arange(1, steps + 1)
        ends = np.array([self.lengths[sequence.sample] for sequence in sequences])[:, None]
        contexts = (np.array([len(sequence.prompt) for sequence in sequences])[:, None] + numbers - 1) * (
            numbers <= ends
        )
        assert all(
            len(sequence.pages) * PAGE_TOKENS >= longest
            for sequence, longest in zip(sequences, contexts.max(1), strict=True)
        )
        self.decode_steps += steps
        self.kv_needed += int(contexts.sum())
        self.kv_read += int(pages_for(contexts).sum()) * PAGE_TOKENS
        sample_tokens = np.array([1 + sequence.sample.index for sequence in sequences])[:, None]
        return np.where(numbers == ends, STOP, sample_tokens), np.zeros(numbers.shape)


def simulate(lengths, prompt_tokens, max_new_tokens, cache_tokens, statistics=None):
    """Generate completions with `lengths`, which is [prompts, samples]. Return the runner, which has the counts."""
    runner = CountingRunner()
    statistics = statistics or LengthStatistics(max_new_tokens)
    engine = CudaEngine(EngineState(runner, statistics, pages_for(cache_tokens), 1, 1024, 16384), None)
    request_states = []
    for number, group in enumerate(lengths):
        request = GenerationRequest(
            [100 + number] * prompt_tokens, len(group), SamplingParams(max_new_tokens), (number,)
        )
        request_states.append(RequestState(request, DETOKENIZER))
        runner.lengths |= zip(request_states[-1].samples, group, strict=True)
    arrivals = request_states
    while any(state.unfinished for state in request_states):
        engine.step(arrivals, 0)
        arrivals = []
    assert all(len(sample.trajectory.tokens) == length for sample, length in runner.lengths.items())
    return runner
