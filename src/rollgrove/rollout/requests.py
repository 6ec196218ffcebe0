"""A request in progress: its samples, their random streams, and when each one ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from transformers import PreTrainedTokenizerBase

from rollgrove.types import Request, Trajectory


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]

    def text(self, tokens: list[int], *, special: bool = False) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False))


class Job:
    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self.request = request
        self.vocabulary = vocabulary
        self.samples = [Sample(self, number) for number in request.numbers]
        self.unfinished = request.samples
        # A token holds at least a byte. One more, because decoders strip the space before a first token.
        self.stop_window = max((len(stop.encode()) + 1 for stop in request.sampling.stop), default=0)


class Sample:
    def __init__(self, job: Job, number: int) -> None:
        self.job, self.number = job, number
        self.stream = np.random.default_rng((*job.request.stream, number))
        self.trajectory = Trajectory()
        self.finished = False

    def append(self, token: int, logprob: float, version: int) -> None:
        trajectory, vocabulary, sampling = self.trajectory, self.job.vocabulary, self.job.request.sampling
        trajectory.tokens.append(token)
        trajectory.logprobs.append(logprob)
        trajectory.loss_mask.append(True)
        trajectory.versions.append(version)
        if token in vocabulary.stop_ids:
            trajectory.text, trajectory.finish_reason = vocabulary.text(trajectory.tokens[:-1]), "stop"
        elif stops := self._stop_strings():
            # The last token may run on past the stop string. It is trained whole, but the text ends there.
            text = vocabulary.text(trajectory.tokens)
            end = min((text.index(stop) + len(stop) for stop in stops if stop in text), default=len(text))
            trajectory.text, trajectory.finish_reason = text[:end], "stop"
        elif len(trajectory.tokens) == sampling.max_new_tokens:
            trajectory.text, trajectory.finish_reason = vocabulary.text(trajectory.tokens), "length"
        else:
            return
        self.finished = True
        self.job.unfinished -= 1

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
        job, earlier = self.job, self.trajectory.tokens
        if len(earlier) + len(tokens) >= job.request.sampling.max_new_tokens:
            return True
        if not job.vocabulary.stop_ids.isdisjoint(tokens):
            return True
        if not job.stop_window:
            return False
        text = job.vocabulary.text(earlier[-job.stop_window :] + tokens, special=True)
        # An incomplete character can garble the byte tokens around it, and so hide a stop string.
        return "\ufffd" in text or any(stop in text for stop in job.request.sampling.stop)

    def _stop_strings(self) -> list[str]:
        if not self.job.stop_window:
            return []
        # A window that opens inside a character can garble all the byte tokens after it, so step back to its start.
        for size in range(self.job.stop_window, self.job.stop_window + 4):
            tail = self.job.vocabulary.text(self.trajectory.tokens[-size:], special=True)
            if not tail.startswith("\ufffd"):
                break
        return [stop for stop in self.job.request.sampling.stop if stop in tail]


class Progress(NamedTuple):
    """What one step of an engine did."""

    samples: list[Sample]
    """The samples that got new tokens."""
    tokens: int


class Engine(Protocol):
    """Lives for one busy spell."""

    @property
    def keeps_kv(self) -> bool:
        """Whether it should outlast the spell, for episodes that are waiting for a tool."""

    def refresh(self) -> None:
        """The policy's weights have changed. Running samples keep their KV, and no other sample gets any of it."""

    def step(self, arrivals: Sequence[Job], version: int) -> Progress:
        """Take on new jobs, and give each running sample at least one more token."""
