"""The CPU engine's scheduler, which decides which samples run, and gives them prompt slots and rows of the KV cache.

A slot holds the KV of one prompt, and a row holds the KV of one completion.

Samples of one request that have generated the same tokens so far form one branch. A branch is one row of the decode
batch, so its tokens are computed once. It splits when its samples first get different tokens.

A sample of a single-turn request is admitted only if it has room to reach its token limit. The turns of episodes seldom
come near their limits, so in a multi-turn run the cache is resized to the lengths that are running now. A turn that no
longer fits is preempted: it waits again, and the tokens that it has generated become part of its prompt.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from rollgrove.model.cpu.activation_cache import NOT_CACHED
from rollgrove.rollout.builtin.cpu.kv_cache import Capacity, KVCache
from rollgrove.rollout.requests import RequestState, SampleState
from rollgrove.types import GenerationRequest
from rollgrove.utils.routing import RoutingValues

# A turn of an episode is admitted if it has room for this many new tokens.
_TURN_RESERVE_TOKENS = 128
# The longest wait of a turn for others with which it can share a prefill pass, in decode steps.
_MAX_PREFILL_DELAY = 16


@dataclass
class PrefilledPrompt:
    """A prompt whose KV is in the cache."""

    slot: int
    length: int
    last_hidden: Tensor
    """[1, hidden size]: the hidden state of the last token, from which each sample's first token is drawn."""
    activation_row: int = NOT_CACHED
    """The last token's row in the activation cache, which keeps activations for reuse in training."""
    experts: RoutingValues | None = None
    """In a mixture of experts, the experts of the last tokens: those that the prefill has computed."""


@dataclass
class Branch:
    """Samples of one request that have generated the same tokens so far."""

    samples: list[SampleState]
    slot: int
    """The prompt's slot in the KV cache."""
    prompt_length: int
    """The number of tokens in the slot. After a preemption, they include the start of the completion."""
    activation_row: int
    """The row in the activation cache of the last token that has been through the model."""
    has_current_kv: bool = True
    """False if the weights have changed while it ran. Its KV must then not enter the prefix cache."""

    @property
    def request(self) -> GenerationRequest:
        return self.samples[0].request_state.request

    @property
    def completion(self) -> list[int]:
        return self.samples[0].trajectory.tokens

    @property
    def cached_tokens(self) -> int:
        """The number of tokens in its row. The newest token has no KV yet."""
        return len(self.request.tokens) + len(self.completion) - self.prompt_length - 1

    @property
    def is_trained(self) -> bool:
        """Whether the learner will train on any of the samples. They are sorted, and the trained ones come first."""
        return self.samples[0].index < self.request.num_trained


def tokens_to_prefill(request_state: RequestState) -> Sequence[int]:
    """Return the tokens of a waiting request's slot: its prompt, and what it has generated if it was preempted."""
    if _can_be_preempted(request_state.request):
        return [*request_state.keyed_prompt, *request_state.samples[0].trajectory.tokens]
    return request_state.keyed_prompt


def _can_be_preempted(request: GenerationRequest) -> bool:
    return request.previous_turn_tokens is not None and request.num_samples == 1


class CpuScheduler:
    """The waiting queue and the running batch."""

    def __init__(self, cache: KVCache, refit: Callable[[Capacity], Capacity] | None) -> None:
        """Create the scheduler. `refit` returns a capacity for the lengths of a demand. With None, it is fixed."""
        self._cache = cache
        self._refit = refit
        self._delayed_tokens = 0
        """The tokens that waiting samples would have got by now, if their prefill had not been delayed."""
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

    def abort(self, request_states: Collection[RequestState]) -> None:
        """Remove the samples of these requests, which frees their slots and rows."""
        aborted = set(request_states)
        self._waiting = deque(sample for sample in self._waiting if sample.request_state not in aborted)
        self._remove_running(aborted)

    def weights_changed(self) -> None:
        self.prefilled.clear()
        for branch in self.running:
            branch.has_current_kv = False

    def make_room_for_decode(self, save: Callable[[Branch, int], None]) -> None:
        """Resize the cache if a row is full, and preempt turns until the others fit.

        `save(branch, row)` is called for each preempted turn, while its KV is still in the cache.
        """
        if self._refit is None or not self.running:
            return
        capacity = self._capacity_for(self._demand())
        while capacity is None:
            # The turn with the fewest tokens is the cheapest to compute again.
            rows = [row for row, branch in enumerate(self.running) if _can_be_preempted(branch.request)]
            row = min(rows, key=lambda row: self.running[row].prompt_length + self.running[row].cached_tokens)
            (sample,) = self.running[row].samples
            save(self.running[row], row)
            self._remove_running({sample.request_state})
            self._waiting.appendleft(sample)
            capacity = self._capacity_for(self._demand())
        self._resize(capacity)

    def admit(self) -> tuple[dict[RequestState, list[SampleState]], dict[RequestState, int]]:
        """Take samples from the front of the queue for as long as the KV cache has room.

        Returns the admitted samples of each request, and a slot for each of those requests that needs a prefill.
        """
        if not self._waiting:
            return {}, {}
        if not self.running and self._waiting[0].request_state not in self.prefilled:
            # A request that jumped the queue could otherwise wait forever for the slot of a request behind it.
            self.prefilled.clear()
        num_samples, capacity = self._plan_admission()
        if self._delays_prefill(num_samples):
            return {}, {}
        self._resize(capacity)

        admitted: dict[RequestState, list[SampleState]] = defaultdict(list)
        for _ in range(num_samples):
            sample = self._waiting.popleft()
            admitted[sample.request_state].append(sample)
        free_slots = sorted(set(range(capacity.slots)) - self._used_slots())
        new_requests = [request_state for request_state in admitted if request_state not in self.prefilled]
        return admitted, dict(zip(new_requests, free_slots, strict=False))

    def postprocess(self, batch: Sequence[Branch]) -> None:
        """Form the next decode batch, after each sample of `batch` has got a token.

        Finished samples are dropped, and a branch whose samples got different tokens is split.
        """
        self.prefilled = {state: prompt for state, prompt in self.prefilled.items() if state.unfinished}
        branches = [(row, child) for row, branch in enumerate(batch) for child in _split_by_last_token(branch)]
        self.running = self._assign_rows(branches)

    def _plan_admission(self) -> tuple[int, Capacity]:
        """Return how many samples from the front of the queue fit into the cache, and the capacity that they need."""
        capacity = self._cache.capacity
        demand = self._demand()
        has_slot = set(self.prefilled)
        for num_samples, sample in enumerate(self._waiting):
            request = sample.request_state.request
            generated = len(sample.trajectory.tokens)
            demand = Capacity(
                slots=demand.slots + int(sample.request_state not in has_slot),
                prompt_length=max(demand.prompt_length, len(request.tokens) + generated),
                rows=demand.rows + 1,
                completion_length=max(demand.completion_length, _reserved_tokens(request, generated)),
            )
            has_slot.add(sample.request_state)
            needed_capacity = self._capacity_for(demand)
            if needed_capacity is None:
                return num_samples, capacity
            capacity = needed_capacity
        return len(self._waiting), capacity

    def _delays_prefill(self, num_samples: int) -> bool:
        """Return whether the first `num_samples` of the queue should wait, to share a prefill with later arrivals.

        Turns arrive one by one, and even the smallest pass reads all weights, as a decode step does. So they wait until
        the tokens that they have missed would fill a decode step.
        """
        if self._refit is None:
            return False
        self._delayed_tokens += num_samples
        is_urgent = any(sample.request_state.request.high_priority for sample in islice(self._waiting, num_samples))
        if self._delayed_tokens < min(len(self.running), _MAX_PREFILL_DELAY) and not is_urgent:
            return True
        self._delayed_tokens = 0
        return False

    def _demand(self) -> Capacity:
        """Return the smallest capacity for the running branches and the prefilled prompts."""
        prompts = [(state.request, prompt.length) for state, prompt in self.prefilled.items()]
        prompts += [(branch.request, branch.prompt_length) for branch in self.running]
        completion_lengths = [_reserved_tokens(request, length - len(request.tokens)) for request, length in prompts]
        completion_lengths += [branch.cached_tokens + 1 for branch in self.running]
        return Capacity(
            slots=len(self._used_slots()),
            prompt_length=max((length for _, length in prompts), default=0),
            # Every sample counts as a row, since each may end up in a branch of its own.
            rows=sum(len(branch.samples) for branch in self.running),
            completion_length=max(completion_lengths, default=0),
        )

    def _capacity_for(self, demand: Capacity) -> Capacity | None:
        """Return a capacity that holds `demand`, which is the current one if possible, or None if there is none."""
        capacity = self._cache.capacity
        if self._refit is None:  # it was fitted to the longest lengths of the run
            return capacity if demand.slots <= capacity.slots and demand.rows <= capacity.rows else None
        if not capacity.holds(demand):
            capacity = self._refit(demand)
        return capacity if capacity.holds(demand) else None

    def _resize(self, capacity: Capacity) -> None:
        """Give the cache this capacity, and move the prompts that are in use to its first slots."""
        if capacity == self._cache.capacity:
            return
        kept_slots = sorted(self._used_slots())
        self._cache.resize(capacity, kept_slots, len(self.running))
        new_slots = {old_slot: new_slot for new_slot, old_slot in enumerate(kept_slots)}
        for branch in self.running:
            branch.slot = new_slots[branch.slot]
        for prompt in self.prefilled.values():
            prompt.slot = new_slots[prompt.slot]

    def _used_slots(self) -> set[int]:
        return {branch.slot for branch in self.running} | {prompt.slot for prompt in self.prefilled.values()}

    def _remove_running(self, request_states: set[RequestState]) -> None:
        self.prefilled = {state: prompt for state, prompt in self.prefilled.items() if state not in request_states}
        rows = enumerate(self.running)
        kept = [(row, branch) for row, branch in rows if branch.samples[0].request_state not in request_states]
        self.running = self._assign_rows(kept)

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
            if branch.cached_tokens > 0:
                copies.append((old_row, new_row, branch.cached_tokens))
        if copies:
            sources, targets, lengths = zip(*copies, strict=True)
            self._cache.copy_rows(sources, targets, max(lengths))
        return [branch_by_row[row] for row in range(num_rows)]


def _reserved_tokens(request: GenerationRequest, generated: int) -> int:
    """Return the length of row that a sample needs to be admitted, if it has `generated` tokens already."""
    remaining = request.sampling.max_new_tokens - generated
    return min(remaining, _TURN_RESERVE_TOKENS) if _can_be_preempted(request) else remaining


def _split_by_last_token(branch: Branch) -> list[Branch]:
    """Return a branch for each distinct last token among the unfinished samples."""
    samples_by_token = defaultdict(list)
    for sample in sorted(branch.samples, key=lambda sample: sample.index):
        if not sample.finished:
            samples_by_token[sample.trajectory.tokens[-1]].append(sample)
    return [
        Branch(samples, branch.slot, branch.prompt_length, branch.activation_row, branch.has_current_kv)
        for samples in samples_by_token.values()
    ]
