"""Collecting a sample's routing while it is generated. `utils/routing.py` describes the record."""

import numpy as np
import torch

from rollgrove.model.experts.routing import routing_digests
from rollgrove.utils.routing import RoutingSpan, RoutingValues


class SampleRouting:
    """The experts of the tokens that an engine has computed for one sample. For a dense model it stays empty."""

    def __init__(self, prompt_length: int, generated: list[int], for_replay: bool) -> None:
        """`generated` is the sample's own list of tokens, not a copy. Without `for_replay`, only digests are kept."""
        self.for_replay = for_replay
        self._prompt_length = prompt_length
        self._generated = generated
        # Both are keyed by their first position.
        self._of_prompt: dict[int, RoutingValues] = {}
        self._of_predictions: dict[int, RoutingValues] = {}

    def add_prefill(self, start: int, experts: RoutingValues) -> None:
        """Note the experts [tokens, layers, experts per token] of the prompt's tokens from `start` on.

        A preempted sample is prefilled again. That is ignored, since its tokens were sampled from the first pass.
        """
        if self.for_replay and not self._generated and len(experts):
            self._of_prompt[start] = experts

    def add_decode(self, experts: RoutingValues) -> None:
        """Note the experts of the tokens that predict the next tokens. Call this before those are appended."""
        # A view would keep the whole batch's array in memory.
        self._of_predictions[self._last_position] = experts.copy()

    def add_last_tokens(self, experts: RoutingValues) -> None:
        """Note the experts of a pass that ends with the sequence's last token. Surplus rows are padding on the left."""
        experts = experts[-(self._last_position + 1) :]
        self.add_prefill(self._last_position + 1 - len(experts), experts[:-1])
        self.add_decode(experts[-1:])

    def take_spans(self) -> list[RoutingSpan]:
        """Return the record of the finished sample. The samples of a request may share the array of their prompt."""
        if not self._of_predictions:
            return []
        values = np.concatenate(list(self._of_predictions.values()))[: len(self._generated)]
        assert len(values) == len(self._generated), "the engine has not recorded the experts of every token"
        if not self.for_replay:
            values = routing_digests(torch.from_numpy(values)).numpy()
        spans = [RoutingSpan(start, experts) for start, experts in self._of_prompt.items()]
        self._of_prompt = {}
        self._of_predictions = {}
        return [RoutingSpan(self._prompt_length - 1, values), *spans]

    @property
    def _last_position(self) -> int:
        return self._prompt_length + len(self._generated) - 1
