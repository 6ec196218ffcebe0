"""The state of a request during generation, the stop conditions of its samples, and the `Engine` protocol."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from rollgrove.errors import InputError
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.rollout.routing import SampleRouting
from rollgrove.types import FinishReason, GenerationRequest, Trajectory
from rollgrove.utils.images import with_image_keys
from rollgrove.utils.thinking import ThinkingFormat

# A tokenizer decodes the bytes of an incomplete UTF-8 character to this.
_REPLACEMENT_CHARACTER = "\ufffd"
_MAX_BYTES_PER_CHARACTER = 4
# Logits that are divided by a smaller temperature can overflow fp32.
_MIN_TEMPERATURE = 1e-30


def check_request(request: GenerationRequest, longest_sequence: int) -> None:
    """Reject a request that would make an engine step fail, and with it all other requests of the batch."""
    sampling = request.sampling
    if not 1 <= len(request.tokens) <= longest_sequence:
        raise InputError(f"a prompt must have 1 to {longest_sequence:,} tokens, but has {len(request.tokens):,}.")
    if sampling.max_new_tokens < 1:
        raise InputError(f"the limit of new tokens must be at least 1, but is {sampling.max_new_tokens}.")
    if request.previous_turn_tokens is not None and len(request.tokens) + sampling.max_new_tokens > longest_sequence:
        raise InputError(
            f"a prompt of {len(request.tokens):,} tokens and up to {sampling.max_new_tokens:,} new tokens don't fit "
            f"into the context of {longest_sequence:,} tokens. Shorten the prompt, or lower the limit."
        )
    if not (sampling.temperature == 0 or sampling.temperature >= _MIN_TEMPERATURE):
        raise InputError(f"temperature must be 0 or at least {_MIN_TEMPERATURE}, but is {sampling.temperature}.")
    if sampling.top_k is not None and sampling.top_k < 1:
        raise InputError(f"top_k must be at least 1, but is {sampling.top_k}. Leave it out to keep all tokens.")


class RequestState:
    """A request that is being generated, with the state of each of its samples."""

    def __init__(self, request: GenerationRequest, detokenizer: Detokenizer, routing_replay: bool = False) -> None:
        self.request = request
        self.routing_replay = routing_replay
        self.detokenizer = detokenizer
        self.samples = [SampleState(self, index) for index in request.sample_indices]
        self.unfinished = request.num_samples
        """The number of samples that have not finished."""
        self.stop_strings = list(request.sampling.stop)
        if detokenizer.end_of_turn_text:
            self.stop_strings.append(detokenizer.end_of_turn_text)
        self.stop_window = max((len(stop.encode()) + 1 for stop in self.stop_strings), default=0)
        """The number of trailing tokens to search for a stop string, or 0 if there are no stop strings.

        A token has at least one byte. One more token is needed because decoders strip a space before the first token.
        """

    @cached_property
    def keyed_prompt(self) -> Sequence[int]:
        """The prompt as prefix trees and KV caches must compare it: each image's tokens are its key."""
        request = self.request
        return with_image_keys(request.tokens, request.images).tolist() if request.images else request.tokens

    @cached_property
    def thinking_opened_by_prompt(self) -> ThinkingFormat | None:
        return self.detokenizer.thinking_opened_by(self.request.tokens)


class SampleState:
    """A completion that is being generated. Every engine adds tokens through it, so they all stop in the same way."""

    def __init__(self, request_state: RequestState, index: int) -> None:
        self.request_state = request_state
        self.index = index
        self.rng = np.random.default_rng((*request_state.request.seed_key, index))
        self.trajectory = Trajectory()
        prompt_length = len(request_state.request.tokens)
        self.routing = SampleRouting(prompt_length, self.trajectory.tokens, request_state.routing_replay)
        self.finished = False

    def append(self, token: int, logprob: float, version: int) -> None:
        """Add a token. Finish the sample at a stop token, a stop string or the length limit."""
        trajectory = self.trajectory
        trajectory.tokens.append(token)
        trajectory.logprobs.append(logprob)
        trajectory.loss_mask.append(True)
        trajectory.versions.append(version)

        if token in self.request_state.detokenizer.stop_ids:
            self.finish("stop")
            return

        stop_strings = self._matching_stop_strings()
        if stop_strings:
            self.finish("stop", stop_strings)
        elif len(trajectory.tokens) == self.request_state.request.sampling.max_new_tokens:
            self.finish("length")

    def extend(self, tokens: list[int], logprobs: list[float], version: int) -> int:
        """Add tokens until the sample finishes, exactly as repeated `append` calls would. Return the number added."""
        trajectory = self.trajectory
        if not self._may_finish_within(tokens):
            trajectory.tokens += tokens
            trajectory.logprobs += logprobs
            trajectory.loss_mask += [True] * len(tokens)
            trajectory.versions += [version] * len(tokens)
            return len(tokens)

        previous_length = len(trajectory.tokens)
        for token, logprob in zip(tokens, logprobs, strict=True):
            self.append(token, logprob, version)
            if self.finished:
                break
        return len(trajectory.tokens) - previous_length

    def finish(self, reason: FinishReason, stop_strings: Sequence[str] = ()) -> None:
        """End the sample, and decode it. `stop_strings` are those that its last token has completed."""
        request_state = self.request_state
        detokenizer = request_state.detokenizer
        trajectory = self.trajectory
        tokens = trajectory.tokens
        if tokens[-1] in detokenizer.stop_ids:
            tokens = tokens[:-1]

        trajectory.text = self._cut_at_stop_string(detokenizer.text(tokens), stop_strings)
        text_with_markers = trajectory.text
        if detokenizer.has_special_tokens(tokens):
            text_with_markers = self._cut_at_stop_string(detokenizer.text(tokens, special=True), stop_strings)
        trajectory.parts = detokenizer.split_thinking(text_with_markers, request_state.thinking_opened_by_prompt)
        trajectory.finish_reason = reason
        trajectory.routing = self.routing.take_spans()
        self.finished = True
        request_state.unfinished -= 1

    def _cut_at_stop_string(self, text: str, stop_strings: Sequence[str]) -> str:
        """Remove what the last token has beyond the stop string. The whole token is trained all the same.

        A stop string of the user's stays in the text. The chat template's end of turn doesn't, like a stop token.
        """
        end = len(text)
        for stop in stop_strings:
            if stop in text:
                kept_length = len(stop) if stop in self.request_state.request.sampling.stop else 0
                end = min(end, text.index(stop) + kept_length)
        return text[:end]

    def _may_finish_within(self, new_tokens: list[int]) -> bool:
        """Return whether one of `new_tokens` could finish the sample.

        This is fast because it decodes only once. It can give false positives, but never false negatives.
        """
        request_state = self.request_state
        sampling = request_state.request.sampling
        old_tokens = self.trajectory.tokens
        if len(old_tokens) + len(new_tokens) >= sampling.max_new_tokens:
            return True
        if not request_state.detokenizer.stop_ids.isdisjoint(new_tokens):
            return True
        if not request_state.stop_window:
            return False

        text = request_state.detokenizer.text(old_tokens[-request_state.stop_window :] + new_tokens, special=True)
        # An incomplete character can corrupt the decoding of the byte tokens around it, and so hide a stop string.
        return _REPLACEMENT_CHARACTER in text or any(stop in text for stop in request_state.stop_strings)

    def _matching_stop_strings(self) -> list[str]:
        """Return the stop strings that occur in the text of the last tokens."""
        window = self.request_state.stop_window
        if not window:
            return []

        # A window that starts inside a character can corrupt the decoding of all byte tokens after it. Widen the
        # window until it starts at a character boundary.
        for size in range(window, window + _MAX_BYTES_PER_CHARACTER):
            tail = self.request_state.detokenizer.text(self.trajectory.tokens[-size:], special=True)
            if not tail.startswith(_REPLACEMENT_CHARACTER):
                break
        return [stop for stop in self.request_state.stop_strings if stop in tail]


class EngineOutput(NamedTuple):
    """The result of one engine step."""

    samples: list[SampleState]
    """The samples that got new tokens."""
    tokens: int
    """The total number of new tokens."""


class Engine(Protocol):
    """The part of the built-in sampler that batches requests and runs the model. It owns the KV cache.

    The sampler creates an engine when requests arrive, and drops it when all have finished, which frees the cache.
    """

    @property
    def keeps_kv(self) -> bool:
        """Whether to keep the engine while it is idle, because it has the KV of episodes that wait for a tool."""

    def weights_changed(self) -> None:
        """Handle a change of the policy's weights. Running samples keep their KV, but no other sample may reuse it."""

    def abort(self, request_states: Collection[RequestState]) -> None:
        """Stop sampling these requests, and free their KV. Ignore those that have finished or were never added."""

    def step(self, arrivals: Sequence[RequestState], version: int) -> EngineOutput:
        """Add the new requests in `arrivals`, and generate at least one token for each running sample."""
