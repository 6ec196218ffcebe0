"""The real engine and scheduler of a GPU, with the model left out. Each completion ends at a length that is given."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from rollgrove.model.cuda.inputs import PAGE_TOKENS, pages_for
from rollgrove.rollout.builtin.cuda.engine import CudaEngine, EngineState
from rollgrove.rollout.builtin.cuda.length_forecast import LengthStatistics
from rollgrove.rollout.builtin.cuda.scheduler import DECODE_STEPS
from rollgrove.rollout.requests import RequestState
from rollgrove.types import GenerationRequest, SamplingParams

STOP = 0
VOCABULARY = SimpleNamespace(stop_ids=frozenset([STOP]), text=lambda tokens, special=False: "")


@dataclass
class CountingRunner:
    """In the place of the ModelRunner. The scheduler learns a completion's length only when its stop token arrives."""

    lengths: dict = field(default_factory=dict)
    decode_steps: int = 0
    prefilled: int = 0
    kv_needed: int = 0
    kv_read: int = 0
    """At most: the kernel works through whole blocks, though it loads only the tokens that a row has."""

    def allocate_cache(self, pages):
        return pages

    def prefill(self, cache, schedule, max_tokens):
        self.prefilled += sum(len(prefill.tokens) - prefill.start for prefill in schedule.prefills)

    def decode(self, cache, sequences):
        steps = min(DECODE_STEPS, max(each.sampling.max_new_tokens - len(each.generated) for each in sequences))
        numbers = np.array([len(each.generated) for each in sequences])[:, None] + np.arange(1, steps + 1)
        ends = np.array([self.lengths[each.sample] for each in sequences])[:, None]
        contexts = (np.array([len(each.prompt) for each in sequences])[:, None] + numbers - 1) * (numbers <= ends)
        assert all(
            len(each.pages) * PAGE_TOKENS >= longest for each, longest in zip(sequences, contexts.max(1), strict=True)
        )
        self.decode_steps += steps
        self.kv_needed += int(contexts.sum())
        self.kv_read += int(pages_for(contexts).sum()) * PAGE_TOKENS
        own_tokens = np.array([1 + each.sample.index for each in sequences])[:, None]
        return np.where(numbers == ends, STOP, own_tokens), np.zeros(numbers.shape)


def simulate(lengths, prompt_tokens, max_new_tokens, cache_tokens, statistics=None):
    """`lengths` is [prompts, samples]. Returns the runner, with its counts."""
    runner = CountingRunner()
    statistics = statistics or LengthStatistics(max_new_tokens)
    engine = CudaEngine(EngineState(runner, statistics, pages_for(cache_tokens), 1, 1024, 16384), None)
    jobs = []
    for number, group in enumerate(lengths):
        request = GenerationRequest(
            [100 + number] * prompt_tokens, len(group), SamplingParams(max_new_tokens), (number,)
        )
        jobs.append(RequestState(request, VOCABULARY))
        runner.lengths |= zip(jobs[-1].samples, group, strict=True)
    arrivals = jobs
    while any(job.unfinished for job in jobs):
        engine.step(arrivals, 0)
        arrivals = []
    assert all(len(sample.trajectory.tokens) == length for sample, length in runner.lengths.items())
    return runner
