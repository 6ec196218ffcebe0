"""The largest sizes that a run can reach, and its budgets: the memory settings that divide its work."""

from dataclasses import dataclass

# A multi-turn sample needs KV cache for its prompt, for its new turn, and for what is kept between turns.
MULTI_TURN_KV_FACTOR = 3


@dataclass(frozen=True)
class MemoryBudgets:
    """The values of `rollout.cache_tokens` and of the `train` settings with the other fields' names.

    The user sets each one, or `fit_budgets` chooses it from the free memory. The field names are stored in run.json.
    """

    micro_batch_tokens: int
    cache_tokens: int
    activation_checkpointing: bool
    offload: bool = False
    reuse_tokens: int = 0
    """The number of tokens whose activations are kept from sampling, so that training need not compute them again."""


@dataclass(frozen=True)
class Workload:
    """The upper limits of what a run samples at one time. All lengths are in tokens."""

    longest_prompt: int
    max_new_tokens: int
    samples_per_prompt: int
    prompts_at_once: int
    multi_turn: bool = False
    """Whether samples are episodes. Each turn is then a request of its own, and KV is also kept between turns."""
    sequence_limit: int | None = None
    """The longest prompt and completion together. With tasks, it may be less than the sum of the two limits."""

    @property
    def longest_request(self) -> int:
        """The longest input that the sampler must prefill."""
        return self.longest_sequence if self.multi_turn else self.longest_prompt

    @property
    def cache_demand(self) -> int:
        """The tokens of KV cache that let all samples run at once."""
        if self.multi_turn:
            return MULTI_TURN_KV_FACTOR * self.samples_at_once * self.longest_sequence
        return self.prompts_at_once * self.group_tokens

    @property
    def samples_at_once(self) -> int:
        return self.prompts_at_once * self.samples_per_prompt

    @property
    def longest_sequence(self) -> int:
        return self.sequence_limit or self.longest_prompt + self.max_new_tokens

    @property
    def group_tokens(self) -> int:
        """The most tokens in a group, with its prompt counted once."""
        return self.longest_prompt + self.samples_per_prompt * self.max_new_tokens
