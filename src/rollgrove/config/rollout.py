"""The `rollout` and `episode` config sections.

The sampler is the inference engine (verl's rollout). The learner is the training side (verl's actor worker).
"""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from rollgrove.config.base import (
    FunctionEntry,
    NonEmptyStr,
    NonNegativeInt,
    OneOrMore,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    Section,
)
from rollgrove.config.mcp import McpServerConfig

EPISODE_SOURCES = ("agent", "tools", "mcp_servers", "environment")
"""The keys of `episode` that make rollouts multi-turn. Its other keys are limits."""


class RolloutConfig(Section):
    """The `rollout` section: generating completions for training."""

    samples_per_prompt: PositiveInt = 8
    """The group size: completions per prompt (verl: `rollout.n`; TRL: `num_generations`)."""
    max_new_tokens: PositiveInt = 512
    """The maximum completion length in tokens. A completion that reaches it is truncated, with finish reason `length`
    (verl: `max_response_length`; TRL: `max_completion_length`)."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature. The learner also divides its logits by it."""
    top_p: PositiveFraction = 1.0
    """Nucleus (top-p) sampling: sample from the most likely tokens that together have this probability."""
    top_k: PositiveInt | None = None
    """Top-k sampling: sample from this many of the most likely tokens. It is applied before `top_p`."""
    stop: Annotated[tuple[NonEmptyStr, ...], OneOrMore] = ()
    """Stop strings. A completion ends after any of them."""
    thinking_tags: Annotated[tuple[NonEmptyStr, ...], OneOrMore] | None = None
    """The two markers around the model's thinking, such as `["<plan>", "</plan>"]`. Graders don't read the thinking.
    `[]` means that no text is thinking. Default: the usual tags, and those of the model's tokenizer and chat
    template."""
    cache_tokens: PositiveInt | None = None
    """The size of the built-in sampler's KV cache, in tokens. A hybrid model's recurrent states are part of it, and
    each counts as the tokens that take as much memory. Default: chosen to fit the free memory."""
    cuda_graphs: bool = True
    """Whether the built-in sampler runs its decode steps as CUDA graphs. Turn it off only for debugging."""
    max_staleness: NonNegativeInt = 0
    """Async (off-policy) training: the number of steps that generation may run ahead of training, which is also the
    maximum age of a token, in steps. 0 means synchronous training."""
    engine: Literal["builtin", "vllm"] = "builtin"
    """The inference engine that generates completions: `builtin` or `vllm` (verl: `rollout.name`; TRL: `use_vllm`)."""
    workers: NonNegativeInt = 0
    """The number of rollout workers with dedicated devices (disaggregated). With 0, generation is colocated: the
    learner's devices generate, then train."""

    @field_validator("thinking_tags")
    @classmethod
    def _check_thinking_tags(cls, tags: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if tags and (len(tags) != 2 or tags[0] in tags[1] or tags[1] in tags[0]):
            raise ValueError(
                f"rollout.thinking_tags is {list(tags)}. Give a start marker and an end marker, of which neither "
                'contains the other, such as ["<think>", "</think>"].'
            )
        return tags


class EpisodeConfig(Section):
    """The `episode` section: multi-turn rollouts with an agent, tools or an environment."""

    agent: FunctionEntry | None = None
    """Your own agent: a function that gets `base_url` and `api_key`, and calls the model through OpenAI's API. Name it
    as `file.py:function` or `package.module:function`."""
    tools: Annotated[tuple[NonEmptyStr, ...], OneOrMore] = ()
    """Tool calling: the functions that the model may call, as `calculator`, `file.py:function` or
    `package.module:function`."""
    mcp_servers: Annotated[tuple[McpServerConfig, ...], OneOrMore] = ()
    """MCP (Model Context Protocol) servers whose tools the model may call. Each is a command such as
    `python server.py`, a URL, or a mapping with the keys below. It needs the `mcp` extra."""
    environment: FunctionEntry | None = None
    """A multi-turn environment: a class with `reset` and `step` that responds to each assistant turn. Name it in the
    same way as a function."""
    max_turns: PositiveInt = 8
    """The maximum number of assistant turns in an episode. `rollout.max_new_tokens` limits the total tokens of the
    episode."""
    max_turn_tokens: PositiveInt | None = None
    """The maximum length of one assistant turn, in tokens. A turn that reaches it ends the episode."""
    max_observation_tokens: PositiveInt = 256
    """The maximum length of a tool result or an environment observation, in tokens. Longer ones are truncated."""
    max_context_tokens: PositiveInt | None = None
    """The maximum length of an agent's conversation, in tokens. It decides how much memory the run needs. Default:
    `data.max_prompt_tokens`, plus `rollout.max_new_tokens`, plus 4,096 for the agent's own messages, if the model has
    that many positions."""
    exception_rewards: dict[NonEmptyStr, float] = Field(default_factory=dict)
    """The reward of an agent that raises one of these exceptions, such as `{ModelBehaviorError: -1}`. Use it for faults
    of the model. Any other exception fails the episode, which is then not trained."""
    timeout_s: PositiveFloat = 30.0
    """The timeout for one call of a tool or the environment, in seconds. For an agent, it is the longest time without
    an open request."""
    concurrency: PositiveInt = 512
    """The maximum number of episodes that run at the same time."""

    @property
    def active(self) -> bool:
        """Whether rollouts are multi-turn episodes."""
        return any(getattr(self, key) for key in EPISODE_SOURCES)
