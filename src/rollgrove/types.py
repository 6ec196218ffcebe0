"""The types that cross the layers: what rollouts produce, what the learner consumes, and the protocols of both.

The sampler is the inference engine (verl's rollout), and the learner is the training side (verl's actor worker).
"""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from rollgrove.errors import RunError
from rollgrove.utils.checksums import Checksums
from rollgrove.utils.images import PromptImages
from rollgrove.utils.routing import Routing, RoutingSpan
from rollgrove.utils.thinking import CompletionParts

Floats = NDArray[np.float64]
Row = Mapping[str, Any]
Message = dict[str, Any]
Metrics = dict[str, float | None]
JsonRecord = Mapping[str, Any]
"""A line of a JSONL file in the run folder."""
FinishReason = Literal["stop", "length", "turns", "error"]

Column = Literal[
    "sampler_logprobs",
    "old_logprobs",
    "reference_logprobs",
    "teacher_logprobs",
    "entropy",
    "values",
    "advantages",
    "returns",
]
"""The name of an array with one value for each trained token.

- `sampler_logprobs`: the log-probs that the sampler reported (`rollout_log_probs` in verl). NaN where it had none.
- `old_logprobs`: the learner's log-probs under the weights at the start of the step.
- `reference_logprobs`: the log-probs of the reference model.
- `teacher_logprobs`: the log-probs of the teacher in on-policy distillation.
- `entropy`: the entropy of the current policy. It has a gradient, so it exists only during a training pass.
- `values`: the critic's values at the start of the step.
- `advantages` and `returns`: the results of the advantage estimator.
"""


@dataclass(frozen=True)
class Demonstration:
    """A sequence that SFT trains on. Both lists are [sequence length], and begin with the prompt's tokens."""

    tokens: Sequence[int]
    loss_mask: Sequence[bool]
    """True for the assistant's tokens, including the token that ends each of its turns."""
    images: PromptImages = ()


@dataclass(frozen=True)
class Prompt:
    """A row of the dataset, in the form that the model and the reward functions see."""

    row_index: int
    tokens: Sequence[int]
    text: str
    answer: Any
    row: Row
    messages: Sequence[Message] = ()
    dataset: str = ""
    source: str | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    """What the row passes to the chat template besides its messages, such as `tools`."""
    task: str | None = None
    """The name of the prompt's task, or None in a config without `tasks`."""
    demonstrations: Sequence[Demonstration] = ()
    """Under SFT, what the row trains on. That is one sequence, unless the chat template rewrites earlier turns."""
    images: PromptImages = ()

    @property
    def location(self) -> str:
        """The row's number and its task, for messages."""
        return f"row {self.row_index} of the task {self.task}" if self.task else f"row {self.row_index}"


@dataclass(frozen=True)
class SamplingParams:
    """The complete definition of the distribution to sample from. Temperature 0 is greedy decoding."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class GenerationRequest:
    """A request for `num_samples` completions of the prompt `tokens`."""

    tokens: Sequence[int]
    num_samples: int
    sampling: SamplingParams
    seed_key: tuple[int, ...]
    """Sample `i` has its own random stream, seeded with `(*seed_key, i)`. Batching can't change its tokens."""
    high_priority: bool = False
    """Whether the request is scheduled ahead of the waiting ones."""
    previous_turn_tokens: int | None = None
    """The number of `tokens` that an episode's previous turn has computed: 0 in its first turn, None if single-turn.

    Later turns are scheduled first. The KV of any cached prefix is reused, whatever this number is.
    """
    num_trained: int = 0
    """The samples whose index is below this number will be trained on."""
    first_sample: int = 0
    """The index of the first sample. It is above 0 if the request adds samples to an earlier one."""
    images: PromptImages = ()

    @property
    def sample_indices(self) -> range:
        return range(self.first_sample, self.first_sample + self.num_samples)


@dataclass
class Episode:
    """The details of a multi-turn trajectory, which has used tools, an environment or an agent."""

    prompt: Sequence[int]
    """The prompt's tokens, including any text that the environment has added to it."""
    turns: list[Message] = field(default_factory=list)
    """The messages after the prompt."""
    reward: float | None = None
    """The sum of the rewards that the environment returned, or the reward that the agent returned."""
    tool_calls: int = 0
    tool_errors: int = 0
    truncated_observations: int = 0
    """The number of tool results and environment messages that were longer than `episode.max_observation_tokens`."""
    error: str | None = None
    environment: Any = None
    """The environment object, in its state at the end of the episode."""
    messages_after_reset: Sequence[Message] = ()
    """The messages that `prompt` renders, if the environment's `reset` has added to the row's or replaced them."""
    turn_parts: dict[int, CompletionParts] = field(default_factory=dict)
    """The thinking and the response of each assistant turn that has thinking, by its index in `turns`."""
    forks: list["Trajectory"] = field(default_factory=list)
    """The other branches of an agent's conversation, such as a sub-agent, or the history before a summary.

    Each is a whole sequence, with an `Episode` of its own for its prompt and its messages. A sampled token that several
    branches share has `loss_mask` true in only one of them. The counts, rewards and errors are in this object alone.
    """
    exception_reward: float | None = None
    """The reward from `episode.exception_rewards`. It is the whole reward: no reward function is called."""
    by_agent: bool = False
    """Whether an agent has played the episode. Its messages are then its own, and need not contain the row's."""
    num_turns: int | None = None
    """The number of replies in all branches of an agent's episode. If it is None, the assistant turns are counted."""
    images: PromptImages = ()
    """The images of the whole sequence: `prompt`, and the trajectory's tokens after it."""


@dataclass
class Trajectory:
    """Everything that follows a prompt: one completion, or all turns of an episode. Each list is [tokens]."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """The sampler's log-prob of each token, or NaN where it can't supply one."""
    loss_mask: list[bool] = field(default_factory=list)
    """True for the tokens that the policy sampled. Only these are trained."""
    versions: list[int] = field(default_factory=list)
    """The weight version that sampled each token. A weight version is the number of finished training steps."""
    text: str = ""
    """The completion's text. In an episode, the text of the last assistant turn."""
    finish_reason: FinishReason = "length"
    episode: Episode | None = None
    parts: CompletionParts | None = None
    """`text`, split into the model's thinking and the rest. It is None if the text has no thinking."""
    own_images: PromptImages = ()
    """Under SFT, the images of this sequence, if the row has several sequences whose images differ."""
    routing: list[RoutingSpan] = field(default_factory=list, compare=False, repr=False)
    """The experts that the built-in sampler chose in a mixture of experts. The positions count the prompt too."""

    @property
    def reasoning(self) -> str:
        return self.parts.reasoning if self.parts else ""

    @property
    def response(self) -> str:
        """What the model said outside its thinking. It is empty if the completion ended before the thinking did."""
        return self.parts.response if self.parts else self.text

    @property
    def turns(self) -> list[Message]:
        """The messages after the prompt, branch by branch. A message that branches share is in the last of them."""
        if self.episode is None:
            return [{"role": "assistant", "content": self.text}]
        if not self.episode.forks:
            return self.episode.turns

        episodes = [branch.episode for branch in self.branches if branch.episode]
        conversations = [[*episode.messages_after_reset, *episode.turns] for episode in episodes]
        turns = []
        for index, (episode, conversation) in enumerate(zip(episodes, conversations, strict=True)):
            for length, turn in enumerate(episode.turns, len(episode.messages_after_reset) + 1):
                if all(later[:length] != conversation[:length] for later in conversations[index + 1 :]):
                    turns.append(turn)
        return turns

    @property
    def by_agent(self) -> bool:
        return self.episode is not None and self.episode.by_agent

    @property
    def num_sampled_tokens(self) -> int:
        """The number of tokens that the policy has sampled, in all branches."""
        return sum(sum(branch.loss_mask) for branch in self.branches)

    @property
    def completion_tokens(self) -> list[int]:
        """The tokens that count toward `rollout.max_new_tokens`. For an agent, the sampled ones of all branches."""
        if not self.by_agent:
            return self.tokens
        return [token for branch in self.branches for token in compress(branch.tokens, branch.loss_mask)]

    @property
    def branches(self) -> list["Trajectory"]:
        """The sequences of the episode, in the order in which they ended. The last one is this trajectory."""
        return [*self.episode.forks, self] if self.episode else [self]

    @property
    def environment_reward(self) -> float | None:
        return self.episode.reward if self.episode else None

    @property
    def environment(self) -> Any:
        return self.episode.environment if self.episode else None

    def prompt_tokens(self, prompt: Prompt) -> Sequence[int]:
        """Return the tokens that come before this trajectory."""
        return self.episode.prompt if self.episode else prompt.tokens

    def images(self, prompt: Prompt) -> PromptImages:
        """Return the images of the sequence that `prompt_tokens` and this trajectory make."""
        return self.episode.images if self.episode else self.own_images or prompt.images


@dataclass(frozen=True)
class Score:
    """The result of the reward functions for one trajectory."""

    reward: float | None
    """The total reward. It is None if a reward function failed (see `error`), or if every function returned None."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The value of each reward function, under `function`, and the extra values it returned, under `function/field`."""
    error: str | None = None
    timed_out: bool = False
    weights: Mapping[str, float] = field(default_factory=dict, compare=False)
    """The weight of each function that has a term in `reward`. Its value is in `fields`, under the same name."""
    is_penalty: bool = False
    """Whether `reward` is from `episode.exception_rewards`. Such a sample has no fields, and is a wrong answer."""

    def field_value(self, name: str) -> Any:
        """Return `fields[name]`. If the function returned a plain number, that number stands for any of its fields."""
        if self.is_penalty:
            return 0.0
        function = name.partition("/")[0]
        available = [field for field in self.fields if field.startswith(f"{function}/")]
        if name not in self.fields and available:
            raise RunError(f"algorithm.resample_by is {name}, but the reward gave {', '.join(available)}. Choose one.")
        return self.fields.get(name, self.fields[function])


@dataclass(frozen=True)
class Vote:
    """The majority vote by which TTRL chose a group's pseudo-label. It is only used for logging."""

    answer: str | None
    sample_answers: Sequence[str | None]
    """The answer of each voting sample, or None if no answer could be extracted from it."""
    count: int
    """The number of votes for `answer`."""
    tokens: int
    """The number of tokens that all voting samples generated, including the samples that are not trained."""
    metrics: Metrics
    tally: Sequence[tuple[str, int]] = ()
    """The first answer of each cluster of equivalent answers, and the cluster's votes. The largest comes first."""
    label: Any = None
    """The true answer, if the row has one."""


@dataclass
class Group:
    """A prompt with its trajectories and their scores. A trajectory without a reward is not trained."""

    prompt: Prompt
    trajectories: list[Trajectory]
    scores: list[Score]
    vote: Vote | None = None
    greedy: tuple[Trajectory, Score] | None = None
    """The greedy completion, whose reward is ReMax's baseline."""
    advantages: list[float | None] = field(init=False)
    """The mean advantage over each trajectory's tokens, for logging. It is None until the group is trained."""

    def __post_init__(self) -> None:
        self.advantages = [None] * len(self.trajectories)

    @property
    def rewards(self) -> list[float | None]:
        return [score.reward for score in self.scores]

    @property
    def all_scores(self) -> list[Score]:
        """The scores of the trajectories, and of the greedy completion if there is one."""
        if self.greedy is None:
            return list(self.scores)
        return [*self.scores, self.greedy[1]]

    def rewards_differ(self, field_name: str | None = None) -> bool:
        """Return whether the rewards differ within the group. With `field_name`, compare that field of the scores."""
        scores = [score for score in self.scores if score.reward is not None]
        values = {score.field_value(field_name) if field_name else score.reward for score in scores}
        return len(values - {None}) > 1


@dataclass(frozen=True)
class RolloutBatch:
    """The rollouts of one training step."""

    groups: list[Group]
    replaced: list[Group] = field(default_factory=list)
    """The groups that dynamic sampling filtered out. They are logged, but not trained."""
    logprob_check_group: Group | None = None
    """Samples from the current weights, for a step in which no trained token may be comparable.

    They give the metric `logprob_gap`: the mean absolute difference between the sampler's and the learner's log-probs.
    """


@dataclass(frozen=True, eq=False)
class TrainSample:
    """A sequence to train on. This is all that the learner knows about the data: it sees no groups and no rewards."""

    tokens: NDArray[np.int64]
    """[sequence length]: the token ids of the prompt and the completion."""
    loss_mask: NDArray[np.bool_]
    """[sequence length]: true for the tokens that are trained."""
    columns: dict[Column, Floats]
    """Per-token values, each [trained tokens]. Rollouts supply `sampler_logprobs`, and later stages add columns."""
    weight_version: int | None
    """The weight version that sampled the first token. Later tokens used its KV cache, even after a weight update."""
    episode_id: tuple[int, int]
    """The trajectory that the sample comes from: the index of its group in the step, and its index in the group.

    The branches of an agent's episode are consecutive samples with the same id. The loss treats them as one sample.
    """
    task: str | None = None
    images: PromptImages = ()
    routing: Routing | None = None

    @property
    def num_trained_tokens(self) -> int:
        return int(np.count_nonzero(self.loss_mask))


@dataclass(frozen=True)
class StepParams:
    """The training settings that change from step to step."""

    weight_version: int
    """The version of the weights at the start of the step, which is the number of finished steps."""
    learning_rates: Sequence[float]
    """The learning rate of each optimizer update of a full step."""
    kl_coef: float
    trains_policy: bool = True
    """False during the critic's warm-up."""


class Sampler(Protocol):
    """The inference side of a run: the built-in sampler, or a pool of rollout workers."""

    @property
    def tokens_generated(self) -> int:
        """The running total of generated tokens, for progress displays."""

    async def generate(self, request: GenerationRequest) -> list[Trajectory]:
        """Return the request's completions. Concurrent calls are batched together."""

    async def release_memory(self) -> None:
        """Free the KV cache if the sampler shares a device with the learner, which is about to train."""

    async def update_weights(self, version: int) -> None:
        """Sample from the learner's current weights from now on, and label their tokens with `version`."""


RolloutFn = Callable[[Prompt, GenerationRequest], Awaitable[list[Trajectory]]]
"""A function that produces a request's trajectories: single completions, or whole episodes."""


class Learner(Protocol):
    """The training side of a run: the policy, its optimizer, and the reference model and critic if there are any."""

    @property
    def is_intact(self) -> bool:
        """False after a failure that has lost the weights, or that came between two updates of a step."""

    async def compute_columns(self, samples: Sequence[TrainSample], names: Collection[Column]) -> None:
        """Add these columns to the samples, by forward passes of the policy, the reference model or the critic."""

    async def train(
        self, updates: Sequence[Sequence[TrainSample]], step_params: StepParams, check_samples: Sequence[TrainSample]
    ) -> Metrics:
        """Make one optimizer update from each list of samples, and repeat that `train.passes` times.

        `check_samples` are not trained. They are used to compare the sampler's log-probs with the learner's, if no
        trained token can be: all are stale or have no sampler log-prob, or only the critic is trained.
        """

    async def save(self, folder: Path) -> Checksums:
        """Write the weights and the optimizer state into `folder`, and return the checksums of the files."""

    async def restore(self, folder: Path) -> None:
        """Load what `save` has written."""

    @property
    def export_formats(self) -> Sequence[str]:
        """The formats that the run exports: `model`, `adapter`, or both. The last one is the main result."""

    async def export(self, export_format: str, folder: Path, *, is_final: bool = True) -> list[str]:
        """Write a model that `transformers` can load, or an adapter that `peft` can load. Return any warnings.

        The final export also brings a model object that the user passed in up to date.
        """
