"""Make rollgrove's samples end at their drawn lengths.

The tokens are changed where the engine hands them to a sample. So the scheduler learns of an end only when it comes,
as it does with a real model.
"""

import math
import random
from collections.abc import Callable

from gpu_models import END_OF_TEXT, MODELS
from gpu_work import Work, forced_token

from rollgrove.rollout.requests import SampleState


def _drawn_length(lengths: dict[int, list[int]], sample: SampleState) -> int:
    return lengths[sample.request_state.request.tokens[0]][sample.index]


def force_lengths(lengths: dict[int, list[int]], on_end: Callable[[], None] | None = None) -> None:
    """Patch `SampleState` for the rest of this process. `on_end` is called whenever a sample gets its last token."""
    append = SampleState.append
    extend = SampleState.extend

    def append_forced(sample, token, logprob, version):
        token = forced_token(token, len(sample.trajectory.tokens) + 1, _drawn_length(lengths, sample))
        append(sample, token, logprob, version)
        if on_end and token == END_OF_TEXT:
            on_end()

    def extend_forced(sample, tokens, logprobs, version):
        done = len(sample.trajectory.tokens)
        length = _drawn_length(lengths, sample)
        ends_by_chance = END_OF_TEXT in tokens
        if ends_by_chance:
            # The device has stopped this row, so the later tokens are not real. It goes on from the replaced token.
            tokens = tokens[: tokens.index(END_OF_TEXT) + 1]
            logprobs = logprobs[: len(tokens)]
        # Most calls pass straight through, so that the benchmark adds little to the host's work.
        if ends_by_chance or done + len(tokens) >= length:
            tokens = [forced_token(token, position, length) for position, token in enumerate(tokens, done + 1)]
        return extend(sample, tokens, logprobs, version)

    SampleState.append = append_forced
    SampleState.extend = extend_forced


def skip_sampling(work: Work, lengths: dict[int, list[int]]) -> None:
    """Patch `SampleState` so that its first token fills it with random tokens. This is for timing the learner alone."""
    append = SampleState.append
    rng = random.Random(2)
    uniform_logprob = -math.log(MODELS[work.model]["vocab_size"])

    def fill(sample, _tokens, _logprobs, version):
        for token in [*work.random_tokens(_drawn_length(lengths, sample) - 1, rng), END_OF_TEXT]:
            append(sample, token, uniform_logprob, version)
        return len(sample.trajectory.tokens)

    SampleState.append = fill
    SampleState.extend = fill
