"""The `reward` config section."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from rollgrove.config.base import (
    FunctionEntry,
    NonEmptyStr,
    NonNegativeInt,
    OneOrMore,
    PositiveFloat,
    PositiveInt,
    Section,
)


class RewardEntry(FunctionEntry):
    """An entry of `reward.functions`."""

    weight: float = 1.0
    """The function's weight in the total reward, which is a weighted sum. With weight 0 its score is only logged (TRL:
    `reward_weights`)."""
    name: NonEmptyStr | None = None
    """The name to use in the metrics. Default: the function's name."""
    concurrency: PositiveInt | None = None
    """The maximum number of concurrent calls of an async function. Default: 32."""
    arguments: dict[str, NonEmptyStr | Annotated[tuple[NonEmptyStr], OneOrMore]] = Field(default_factory=dict)
    """A mapping from the function's parameter names to the values that rollgrove provides, such as `{solution_str:
    completion}`. Use it if the function has other parameter names."""


class RewardConfig(Section):
    """The `reward` section: the reward functions, and how they are run."""

    functions: Annotated[tuple[RewardEntry, ...], OneOrMore] = ()
    """The reward functions (TRL: `reward_funcs`). Each entry is a function's name, or a mapping with the keys below.
    Required, except for `sft` and `distill`, which only measure rewards."""
    timeout_s: PositiveFloat = 30.0
    """The timeout for one reward call, in seconds. A call that takes longer counts as failed."""
    workers: NonNegativeInt = 2
    """The number of processes that run the reward functions. With 0 they run in the trainer's process, which helps with
    debugging and with functions that keep state."""
    max_failure_rate: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """The fraction of recent samples whose reward may fail or time out. Above it, the run stops."""
    max_memory_gb: PositiveFloat | None = None
    """The memory that a reward worker may take after it has loaded its functions, in GB. Above it, the call fails and
    the worker is replaced. Default: half of the memory that is free when the run starts, and at least 4."""

    @model_validator(mode="after")
    def _check_memory_cap(self) -> Self:
        if self.max_memory_gb is not None and not self.workers:
            raise ValueError(
                "reward.max_memory_gb is set, but with reward.workers=0 there are no worker processes to limit. "
                "Remove one of them."
            )
        return self
