"""The sizes that a run can reach, and the memory budgets that divide its work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MemoryBudgets:
    micro_batch_tokens: int
    cache_tokens: int
    activation_checkpointing: bool
    offload: bool = False
    reuse_tokens: int = 0


@dataclass(frozen=True)
class Workload:
    """The largest that anything gets in this run."""

    longest_prompt: int
    max_new_tokens: int
    samples_per_prompt: int
    prompts_at_once: int
    multi_turn: bool = False
    """Whether samples are episodes. Each turn is then a prompt of its own, and KV is also kept between turns."""

    @property
    def longest_request(self) -> int:
        return self.longest_sequence if self.multi_turn else self.longest_prompt

    @property
    def cache_demand(self) -> int:
        """The tokens that let all samples run at once."""
        group = 3 * self.samples_per_prompt * self.longest_sequence if self.multi_turn else self.group_tokens
        return self.prompts_at_once * group

    @property
    def samples_at_once(self) -> int:
        return self.prompts_at_once * self.samples_per_prompt

    @property
    def longest_sequence(self) -> int:
        return self.longest_prompt + self.max_new_tokens

    @property
    def group_tokens(self) -> int:
        return self.longest_prompt + self.samples_per_prompt * self.max_new_tokens
