"""A request in progress: its samples, their random streams, and when each one ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from transformers import PreTrainedTokenizerBase

from rollgrove.types import GenerationRequest, Trajectory


@dataclass(frozen=True)
class Detokenizer:
    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]

    def text(self, tokens: list[int], *, special: bool = False) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False))


class RequestState:
    def __init__(self, request: GenerationRequest, detokenizer: Detokenizer) -> None:
        self.request = request
        self.detokenizer = detokenizer
        self.samples = [SampleState(self, number) for number in request.sample_indices]
        self.unfinished = request.num_samples
        # A token holds at least a byte. One more, because decoders strip the space before a first token.
        self.stop_window = max((len(stop.encode()) + 1 for stop in request.sampling.stop), default=0)


class SampleState:
    def __init__(self, request_state: RequestState, number: int) -> None:
        self.request_state, self.index = request_state, number
        self.rng = np.random.default_rng((*request_state.request.seed_key, number))
        self.trajectory = Trajectory()
        self.finished = False

    def append(self, token: int, logprob: float, version: int) -> None:
        trajectory, detokenizer, sampling = (
            self.trajectory,
            self.request_state.detokenizer,
            self.request_state.request.sampling,
        )
        trajectory.tokens.append(token)
        trajectory.logprobs.append(logprob)
        trajectory.loss_mask.append(True)
        trajectory.versions.append(version)
        if token in detokenizer.stop_ids:
            trajectory.text, trajectory.finish_reason = detokenizer.text(trajectory.tokens[:-1]), "stop"
        elif stops := self._stop_strings():
            # The last token may run on past the stop string. It is trained whole, but the text ends there.
            text = detokenizer.text(trajectory.tokens)
            end = min((text.index(stop) + len(stop) for stop in stops if stop in text), default=len(text))
            trajectory.text, trajectory.finish_reason = text[:end], "stop"
        elif len(trajectory.tokens) == sampling.max_new_tokens:
            trajectory.text, trajectory.finish_reason = detokenizer.text(trajectory.tokens), "length"
        else:
            return
        self.finished = True
        self.request_state.unfinished -= 1

    def extend(self, tokens: list[int], logprobs: list[float], version: int) -> int:
        """Append tokens up to the one that ends the sample, exactly as `append` would. Returns how many it took."""
        trajectory = self.trajectory
        if not self._may_end_in(tokens):
            trajectory.tokens += tokens
            trajectory.logprobs += logprobs
            trajectory.loss_mask += [True] * len(tokens)
            trajectory.versions += [version] * len(tokens)
            return len(tokens)
        before = len(trajectory.tokens)
        for token, logprob in zip(tokens, logprobs, strict=True):
            self.append(token, logprob, version)
            if self.finished:
                break
        return len(trajectory.tokens) - before

    def _may_end_in(self, tokens: list[int]) -> bool:
        """A quick test, which decodes once for all of `tokens`. It may say yes wrongly, but never no."""
        request_state, earlier = self.request_state, self.trajectory.tokens
        if len(earlier) + len(tokens) >= request_state.request.sampling.max_new_tokens:
            return True
        if not request_state.detokenizer.stop_ids.isdisjoint(tokens):
            return True
        if not request_state.stop_window:
            return False
        text = request_state.detokenizer.text(earlier[-request_state.stop_window :] + tokens, special=True)
        # An incomplete character can garble the byte tokens around it, and so hide a stop string.
        return "\ufffd" in text or any(stop in text for stop in request_state.request.sampling.stop)

    def _stop_strings(self) -> list[str]:
        if not self.request_state.stop_window:
            return []
        # A window that opens inside a character can garble all the byte tokens after it, so step back to its start.
        for size in range(self.request_state.stop_window, self.request_state.stop_window + 4):
            tail = self.request_state.detokenizer.text(self.trajectory.tokens[-size:], special=True)
            if not tail.startswith("\ufffd"):
                break
        return [stop for stop in self.request_state.request.sampling.stop if stop in tail]


class EngineOutput(NamedTuple):
    """What one step of an engine did."""

    samples: list[SampleState]
    """The samples that got new tokens."""
    tokens: int


class Engine(Protocol):
    """Lives for one busy spell."""

    @property
    def keeps_kv(self) -> bool:
        """Whether it should outlast the spell, for episodes that are waiting for a tool."""

    def refresh(self) -> None:
        """The policy's weights have changed. Running samples keep their KV, and no other sample gets any of it."""

    def step(self, arrivals: Sequence[RequestState], version: int) -> EngineOutput:
        """Take on new jobs, and give each running sample at least one more token."""
