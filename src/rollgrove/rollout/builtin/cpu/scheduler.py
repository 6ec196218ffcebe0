"""The CPU engine's scheduler, which decides which samples run, and gives them prompt slots and rows of the KV cache.

A slot holds the KV of one prompt, and a row holds the KV of one completion.

Samples of one request that have generated the same tokens so far form one branch. A branch is one row of the decode
batch, so its tokens are computed once. It splits when its samples first get different tokens.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from rollgrove.model.cpu.activation_cache import NOT_CACHED
from rollgrove.rollout.builtin.cpu.kv_cache import KVCache
from rollgrove.rollout.requests import RequestState, SampleState
from rollgrove.types import GenerationRequest


@dataclass
class PrefilledPrompt:
    """A prompt whose KV is in the cache."""

    slot: int
    last_hidden: Tensor
    """[1, hidden size]: the hidden state of the last token, from which each sample's first token is drawn."""
    activation_row: int = NOT_CACHED
    """The last token's row in the activation cache, which keeps activations for reuse in training."""


@dataclass
class Branch:
    """Samples of one request that have generated the same tokens so far."""

    samples: list[SampleState]
    slot: int
    """The prompt's slot in the KV cache."""
    activation_row: int
    """The row in the activation cache of the last token that has been through the model."""

    @property
    def request(self) -> GenerationRequest:
        return self.samples[0].request_state.request

    @property
    def completion(self) -> list[int]:
        return self.samples[0].trajectory.tokens

    @property
    def is_trained(self) -> bool:
        """Whether the learner will train on any of the samples. They are sorted, and the trained ones come first."""
        return self.samples[0].index < self.request.num_trained


class CpuScheduler:
    """The waiting queue and the running batch. A sample is admitted only if it can finish, so none is preempted."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._waiting: deque[SampleState] = deque()
        self.running: list[Branch] = []
        """The decode batch. Branch i has row i of the KV cache."""
        self.prefilled: dict[RequestState, PrefilledPrompt] = {}
        """The prompts that were prefilled with the current weights, from which waiting samples can start."""

    def add(self, request_state: RequestState) -> None:
        """Queue a request's samples. High-priority requests, and later turns of an episode, go to the front."""
        request = request_state.request
        if request.high_priority or request.previous_turn_tokens:
            self._waiting.extendleft(request_state.samples)
        else:
            self._waiting.extend(request_state.samples)

    def admit(self) -> tuple[dict[RequestState, list[SampleState]], dict[RequestState, int]]:
        """Take samples from the front of the queue for as long as the KV cache has room.

        Returns the admitted samples of each request, and a slot for each of those requests that needs a prefill.
        """
        if not self.running and self._waiting[0].request_state not in self.prefilled:
            # A request that jumped the queue could otherwise wait forever for the slot of a request behind it.
            self.prefilled.clear()
        free_slots = self._free_slots()
        # Every sample counts as a row, since each may end up in a branch of its own.
        free_rows = self._cache.capacity.rows - sum(len(branch.samples) for branch in self.running)

        admitted: dict[RequestState, list[SampleState]] = defaultdict(list)
        new_slots: dict[RequestState, int] = {}
        for _ in range(min(free_rows, len(self._waiting))):
            request_state = self._waiting[0].request_state
            if request_state not in self.prefilled and request_state not in new_slots:
                if len(new_slots) == len(free_slots):
                    break
                new_slots[request_state] = free_slots[len(new_slots)]
            admitted[request_state].append(self._waiting.popleft())
        return admitted, new_slots

    def postprocess(self, batch: Sequence[Branch]) -> None:
        """Form the next decode batch, after each sample of `batch` has got a token.

        Finished samples are dropped, and a branch whose samples got different tokens is split.
        """
        self.prefilled = {state: prompt for state, prompt in self.prefilled.items() if state.unfinished}
        branches = [(row, child) for row, branch in enumerate(batch) for child in _split_by_last_token(branch)]
        self.running = self._assign_rows(branches)

    def _free_slots(self) -> list[int]:
        used_slots = {branch.slot for branch in self.running}
        used_slots.update(prompt.slot for prompt in self.prefilled.values())
        return sorted(set(range(self._cache.capacity.slots)) - used_slots)

    def _assign_rows(self, branches: Sequence[tuple[int, Branch]]) -> list[Branch]:
        """Pack the branches into the first rows of the KV cache, and return them in row order.

        Each branch comes with the row that holds its KV now. It stays there if it can, and is copied otherwise.
        """
        num_rows = len(branches)
        branch_by_row: dict[int, Branch] = {}
        to_move = []
        for row, branch in branches:
            if row < num_rows and row not in branch_by_row:
                branch_by_row[row] = branch
            else:
                to_move.append((row, branch))

        free_rows = [row for row in range(num_rows) if row not in branch_by_row]
        copies = []
        for new_row, (old_row, branch) in zip(free_rows, to_move, strict=True):
            branch_by_row[new_row] = branch
            cached_tokens = len(branch.completion) - 1  # the newest token has no KV yet
            if cached_tokens > 0:
                copies.append((old_row, new_row, cached_tokens))
        if copies:
            sources, targets, lengths = zip(*copies, strict=True)
            self._cache.copy_rows(sources, targets, max(lengths))
        return [branch_by_row[row] for row in range(num_rows)]


def _split_by_last_token(branch: Branch) -> list[Branch]:
    """Return a branch for each distinct last token among the unfinished samples."""
    samples_by_token = defaultdict(list)
    for sample in sorted(branch.samples, key=lambda sample: sample.index):
        if not sample.finished:
            samples_by_token[sample.trajectory.tokens[-1]].append(sample)
    return [Branch(samples, branch.slot, branch.activation_row) for samples in samples_by_token.values()]
