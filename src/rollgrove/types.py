"""The few types that cross the layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

Row = Mapping[str, Any]
Metrics = dict[str, float | None]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Prompt:
    """One row of the data, as the model and the rewards see it."""

    row_index: int
    tokens: Sequence[int]
    text: str
    answer: Any
    row: Row


@dataclass(frozen=True)
class Sampling:
    """The whole definition of the distribution to sample from. Temperature 0 is greedy."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    """`samples` continuations of `tokens`. Sample `i` draws from the random stream `(*stream, i)`."""

    tokens: Sequence[int]
    samples: int
    sampling: Sampling
    stream: tuple[int, ...]


@dataclass
class Trajectory:
    """All that follows a prompt. The four lists have one entry a token."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    loss_mask: list[bool] = field(default_factory=list)
    """Whether the policy chose the token. Only those are trained."""
    versions: list[int] = field(default_factory=list)
    """The number of steps that the weights had behind them when they chose the token."""
    text: str = ""
    finish_reason: FinishReason = "length"


@dataclass(frozen=True)
class Score:
    """A trajectory's reward. It is None if a function failed (`error` says how) or none could judge."""

    reward: float | None
    fields: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None
    timed_out: bool = False


@dataclass
class Group:
    """A prompt with its samples. A sample without a reward has no advantage, and is not trained."""

    prompt: Prompt
    trajectories: list[Trajectory]
    scores: list[Score]
    advantages: list[float | None] = field(default_factory=list)

    @property
    def rewards(self) -> list[float | None]:
        return [score.reward for score in self.scores]


class Sampler(Protocol):
    @property
    def tokens_generated(self) -> int:
        """A running total, for progress displays."""

    async def generate(self, request: Request) -> list[Trajectory]:
        """Concurrent calls are batched together."""

    async def publish(self, version: int) -> None:
        """Make the learner's present weights live, as `version`."""


class Learner(Protocol):
    async def train(self, updates: Sequence[Sequence[Group]], lr: float) -> Metrics:
        """Make one optimizer update from each list of groups."""

    async def save(self, folder: Path) -> None:
        """Write all that `restore` needs."""

    async def restore(self, folder: Path) -> None: ...

    async def export(self, folder: Path) -> None:
        """Write the model for plain `transformers`."""
