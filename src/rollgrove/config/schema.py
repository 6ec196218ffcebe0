"""Every setting. A field's docstring is its entry in docs/config.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_serializer, field_validator, model_validator

from rollgrove.config.algorithm import AlgorithmConfig, CriticConfig
from rollgrove.config.base import (
    Count,
    Decay,
    FunctionEntry,
    NonNegative,
    OneOrMore,
    Positive,
    Section,
    Share,
    Sources,
    Text,
    Whole,
)

FROM_PYTHON = "<python>"
"""Stands in the config for a model, data set or reward that was passed as an object."""

TrackerName = Literal["tensorboard", "wandb", "mlflow", "trackio"]


class LoraConfig(Section):
    rank: Count | None = None
    """Default: 16."""
    alpha: Positive | None = None
    """The adapter is scaled by alpha / rank. Default: twice the rank."""
    targets: Sources | None = None
    """The linear layers to adapt, by the ends of their names. Default: all in the decoder layers."""
    adapter: Text | None = None
    """A `peft` adapter to go on training, as a folder or a hub name. It brings its own rank, alpha and targets."""
    quantize: bool = False
    """Hold the frozen layers in 4 bits (QLoRA). Needs the `qlora` extra."""
    merge: bool = True
    """Write merged weights to `model/`, as well as the adapter to `adapter/`."""

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        for key in ("rank", "alpha", "targets") if self.adapter else ():
            if getattr(self, key) is not None:
                raise ValueError(f"model.lora.{key} is set, but model.lora.adapter brings its own. Remove one of them.")
        return self


class ModelConfig(Section):
    path: Text
    """A Hugging Face hub name or a folder."""
    lora: LoraConfig | None = None
    """Train an adapter, with the keys below. Default: train all weights."""
    overrides: dict[str, JsonValue] = Field(default_factory=dict)
    """Replaces entries of the model's `config.json`, such as `max_position_embeddings`."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model or its tokenizer."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the computation; weights and optimizer are always fp32. `auto` is bf16 on a GPU that has it, else fp32."""


class DataConfig(Section):
    train: Sources
    """Files, globs or hub data sets of prompts, read one after another."""
    eval: Sources | None = None
    """Held-out prompts, scored before, during and after training. Each entry is also reported on its own."""
    prompt_column: Text | None = None
    """Default: found by its name. A dot leads into a nested value."""
    answer_column: Text | None = None
    """Default: found by its name."""
    prompt_template: Text | None = None
    """Rewrites the user's message. `{prompt}` and `{column}` are filled in."""
    system_prompt: Text | None = None
    """Put before each prompt as a system message."""
    chat_template: bool = True
    """Make a text prompt one user message, if the tokenizer has a chat template."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    max_prompt_tokens: Count = 1024
    """The longest prompt, chat template included."""
    overlong: Literal["drop", "refuse", "cut_left", "cut_right", "cut_middle"] = "drop"
    """What becomes of a longer one: `drop`, `refuse`, `cut_left`, `cut_right` or `cut_middle`. The plan counts them."""
    shuffle: bool = True
    """Visit the rows in a new order each epoch."""
    drop_last: bool = False
    """Leave out an epoch's last step if it would be short."""


class RewardEntry(FunctionEntry):
    weight: float = 1.0
    """Its factor in the summed reward. At 0 it is only logged."""
    name: Text | None = None
    """Its name in the metrics, by default the function's."""
    concurrency: Count | None = None
    """For an async function, the most calls at one time (default 32)."""
    arguments: dict[str, Text | Annotated[tuple[Text], OneOrMore]] = Field(default_factory=dict)
    """For a function with other parameter names: what fills each, as in `{solution_str: completion}`."""


class RewardConfig(Section):
    functions: Annotated[tuple[RewardEntry, ...], OneOrMore, Field(min_length=1)]
    """Each entry is a function, or a mapping with the keys below."""
    timeout_s: Positive = 30.0
    """A call that takes longer has failed."""
    workers: Whole = 2
    """Processes that run the functions. At 0 they run in the trainer's own, for debugging or to keep state."""
    max_failure_rate: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """The run stops when a larger share of the latest samples fail or time out."""


class RolloutConfig(Section):
    samples_per_prompt: Count = 8
    """The size of a group."""
    max_new_tokens: Count = 512
    """A reply that reaches this length ends with finish reason `length`."""
    temperature: Positive = 1.0
    """Divides the logits, in sampling and in training alike."""
    top_p: Share = 1.0
    """Sample from the likeliest tokens that together hold this much probability."""
    top_k: Count | None = None
    """Sample from this many of the likeliest tokens. Applies before `top_p`."""
    stop: Annotated[tuple[Text, ...], OneOrMore] = ()
    """A reply ends after any of these strings."""
    cache_tokens: Count | None = None
    """The size of the sampler's KV cache. Default: fitted to memory."""
    cuda_graphs: bool = True
    """Replay the built-in sampler's decode steps as CUDA graphs. Turn it off only to find a fault."""
    max_staleness: Whole = 0
    """How many steps sampling may run ahead of learning, and so the greatest age of a token. 0 is synchronous."""
    engine: Literal["builtin", "vllm"] = "builtin"
    """The sampler: `builtin` or `vllm`."""
    workers: Whole = 0
    """Samplers with devices of their own. At 0 the learner's devices sample, then train."""


class EpisodeConfig(Section):
    tools: Annotated[tuple[Text, ...], OneOrMore] = ()
    """Functions that the model may call: `calculator`, `file.py:function` or `package.module:function`."""
    environment: FunctionEntry | None = None
    """A class with `reset` and `step` that answers each reply, named like a function."""
    max_turns: Count = 8
    """The model's replies in one episode. All of its tokens together are limited by `rollout.max_new_tokens`."""
    max_turn_tokens: Count | None = None
    """A single reply that reaches this length ends the episode."""
    max_observation_tokens: Count = 256
    """What a tool or the environment returns is cut to this length."""
    timeout_s: Positive = 30.0
    """For each call of a tool or the environment."""
    concurrency: Count = 512
    """The most episodes that are open at one time."""

    @property
    def active(self) -> bool:
        return bool(self.tools or self.environment)

    @model_validator(mode="after")
    def _limits_need_episodes(self) -> Self:
        for key, value in self if not self.active else ():
            if value != type(self).model_fields[key].default:
                raise ValueError(
                    f"episode.{key} is set, but there are no episode.tools or episode.environment. Remove it."
                )
        return self


class TtrlConfig(Section):
    votes_per_prompt: Count = 64
    """Replies that vote on the answer. The first `rollout.samples_per_prompt` of them are trained on."""
    early_stop: bool = False
    """Sample the votes in rounds, and leave out those that could no longer change the winner."""
    extractor: FunctionEntry | None = None
    """Reads a reply's vote: a built-in grader or your function. Default: the reward's grader, or else `math`."""


class TrainConfig(Section):
    epochs: Count | None = None
    """Passes over the data; 1 if `steps` is not set either."""
    steps: Count | None = None
    """The number of steps, in place of `epochs`."""
    prompts_per_step: Count = 8
    """Prompts sampled with the same weights."""
    prompts_per_update: Count | None = None
    """Prompts in one optimizer update. Default: the whole step."""
    passes: Count = 1
    """How often a step goes through its updates, in the same order."""
    lr: Positive = 1e-6
    """AdamW's peak learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after warm-up."""
    schedule_by: Literal["step", "update"] = "step"
    """How often the rate changes, and so what `warmup_steps` counts."""
    warmup_steps: NonNegative = 0
    """The rate rises from 0 over this many steps. Below 1 it is a share of the run, rounded down."""
    min_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of `lr` that the schedule falls toward."""
    betas: Annotated[tuple[Decay, Decay], OneOrMore] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay, on all trained weights."""
    max_grad_norm: Positive | None = 1.0
    """A longer gradient is scaled down to this norm. `null` turns that off."""
    max_logprob_gap: Positive | None = None
    """The run stops if sampler and learner differ by more. Default: 0.05 in fp32, 0.3 in bf16."""
    micro_batch_tokens: Count | None = None
    """Tokens in one forward pass; a longer sample goes alone. Default: fitted to memory."""
    activation_checkpointing: bool | None = None
    """Recompute whole layers in the backward pass. Default: when memory needs it."""
    reuse_tokens: Whole | None = None
    """Tokens whose results the sampler keeps for the learner, on a CPU in one process. Default: fitted to memory."""
    offload: bool | None = None
    """Keep the optimizer and the KL reference in host memory while the GPU samples. Default: when memory needs it."""
    workers: Count = 1
    """Learner processes, each with one device. More than 1 runs FSDP2 on Ray."""

    @field_validator("warmup_steps")
    @classmethod
    def _count_or_share(cls, value: float) -> float:
        if value > 1 and value % 1:
            raise ValueError(f"train.warmup_steps is {value}. Give a whole number, or a share of the run below 1.")
        return value

    @field_serializer("warmup_steps")
    def _whole_as_such(self, value: float) -> int | float:
        return value if value % 1 else int(value)

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs is not None and self.steps is not None:
            raise ValueError(
                f"train.epochs is {self.epochs} and train.steps is {self.steps}, but only one thing can end the run. "
                "Remove one of them."
            )
        return self


class EvalConfig(Section):
    every: Whole = 10
    """Steps between evaluations. At 0, evaluate only before and after training."""
    at_start: bool = True
    """Evaluate before the first step."""
    samples_per_prompt: Count = 1
    """Replies scored for each prompt."""
    temperature: NonNegative = 0.0
    """0 is greedy."""
    top_p: Share = 1.0
    """As `rollout.top_p`, which evaluation does not inherit."""
    top_k: Count | None = None
    """As `rollout.top_k`, which evaluation does not inherit."""

    @model_validator(mode="after")
    def _greedy_has_no_options(self) -> Self:
        for key, neutral in (("samples_per_prompt", 1), ("top_p", 1.0), ("top_k", None)):
            if self.temperature == 0 and getattr(self, key) != neutral:
                raise ValueError(
                    f"eval.{key} is {getattr(self, key)}, but eval.temperature is 0, so every reply to a prompt is the "
                    f"same. Set eval.temperature above 0, or eval.{key} to {neutral or 'null'}."
                )
        return self


class CheckpointConfig(Section):
    every: Whole = 10
    """Steps between checkpoints; 0 for none by count. The last step is always saved."""
    minutes: Positive | None = 30.0
    """Also save after a step that ends this long after the last checkpoint."""
    keep: Count | None = 2
    """How many of the newest to keep. `null` keeps all."""


class LogConfig(Section):
    rollout_mb: NonNegative = 4.0
    """Each step saves whole groups up to this many megabytes, and at least one. 0 saves none."""
    trackers: Annotated[tuple[TrackerName, ...], OneOrMore] = ()
    """Also send the metrics to `tensorboard`, `wandb`, `mlflow` or `trackio`. Each needs the extra of its name."""
    project: Text | None = None
    """The trackers' project, or MLflow's experiment. Default: the tracker's own variable, or else `rollgrove`."""
    name: Text | None = None
    """The run's name in trackers and reports. Default: that of its folder."""


class ClusterConfig(Section):
    address: Text | None = None
    """The Ray cluster to join: `host:port` or `auto`. Default: `RAY_ADDRESS`, or else a private Ray on this machine."""
    timeout_s: Positive = 300.0
    """A worker or server that gives no sign of progress for this long is frozen."""
    max_restarts: Whole = 3
    """How often the learner's ranks, and each sampler, may be replaced."""


class VllmConfig(Section):
    urls: Annotated[tuple[Annotated[str, Field(pattern=r"^https?://[^/\s]+")], ...], OneOrMore] = ()
    """Servers that are already running. Default: rollgrove starts its own."""
    python: Text | None = None
    """The interpreter, or the virtual environment, that has vLLM. Default: rollgrove's own."""
    tensor_parallel: Count = 1
    """GPUs for each server."""
    args: Annotated[tuple[Text, ...], OneOrMore] = ()
    """Further flags for the servers, such as `--enforce-eager`."""


class Config(Section):
    version: Literal[1] = 1
    """The version of this format."""
    output: Text | None = None
    """The run folder. The same folder resumes. Default: a new one under `runs/`."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the order of the rows and every sample."""
    model: ModelConfig
    data: DataConfig
    reward: RewardConfig
    rollout: RolloutConfig = RolloutConfig()
    episode: EpisodeConfig = EpisodeConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    critic: CriticConfig = CriticConfig()
    ttrl: TtrlConfig | None = None
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    cluster: ClusterConfig = ClusterConfig()
    vllm: VllmConfig = VllmConfig()

    @model_validator(mode="before")
    @classmethod
    def _default_reward(cls, tree: Any) -> Any:
        if not (isinstance(tree, dict) and isinstance(tree.get("reward", {}), dict)):
            return tree
        environment = isinstance(episode := tree.get("episode"), dict) and episode.get("environment")
        default = "math" if tree.get("ttrl") is not None else "environment" if environment else None
        return tree | {"reward": {"functions": [default]} | tree.get("reward", {})} if default else tree

    @field_validator("reward")
    @classmethod
    def _some_weight(cls, reward: RewardConfig) -> RewardConfig:
        if not any(entry.weight for entry in reward.functions):
            raise ValueError("every entry of reward.functions has weight 0, so there is no reward. Give one a weight.")
        return reward

    @model_validator(mode="after")
    def _something_to_learn_from(self) -> Self:
        if self.rollout.samples_per_prompt == 1 and self.algorithm.compares_samples:
            raise ValueError(
                f"rollout.samples_per_prompt is 1, but {self.algorithm.name} compares samples of one prompt with each "
                "other, so nothing would be learned. Set it to 2 or more (8 is usual), or use algorithm.name=ppo."
            )
        if not self.episode.environment and any(entry.function == "environment" for entry in self.reward.functions):
            raise ValueError("reward.functions has environment, but episode.environment is not set. Set it.")
        if self.critic != CriticConfig() and not self.algorithm.has_critic:
            key = next(key for key, value in self.critic if value != getattr(CriticConfig(), key))
            raise ValueError(
                f"critic.{key} is set, but algorithm.advantage is {self.algorithm.advantage}, which has no critic. "
                "Remove it, or use algorithm.name=ppo."
            )
        if self.ttrl and self.ttrl.votes_per_prompt < self.rollout.samples_per_prompt:
            raise ValueError(
                f"ttrl.votes_per_prompt is {self.ttrl.votes_per_prompt}, but the {self.rollout.samples_per_prompt} "
                "samples of rollout.samples_per_prompt are taken from the voters. Raise the first, or lower the second."
            )
        if self.rollout.top_k == 1:
            raise ValueError(
                "rollout.top_k is 1, so all samples of a prompt are the same and nothing would be learned. "
                "Raise it, or leave it out."
            )
        return self

    @property
    def importance(self) -> Literal["none", "truncate", "mask", "bypass"]:
        """`algorithm.importance`, resolved."""
        if self.algorithm.importance == "auto":
            return "truncate" if self.rollout.max_staleness else "none"
        return self.algorithm.importance

    def changed(self, *prefixes: str) -> str:
        """The keys that begin so and are not at their defaults, as a list in words."""
        preset = AlgorithmConfig(name=self.algorithm.name)
        defaults = Config.model_construct(model=self.model, data=self.data, reward=self.reward, algorithm=preset).flat()
        return ", ".join(k for k, value in self.flat().items() if k.startswith(prefixes) and value != defaults[k])

    def for_saving(self) -> dict[str, Any]:
        """Every setting, except the parts that the preset gives. Spelled out, they would override any other preset."""
        tree = self.model_dump(mode="json")
        return tree | {"algorithm": {key: tree["algorithm"][key] for key in ("name", *self.algorithm.overridden())}}

    def flat(self) -> dict[str, Any]:
        """The settings as JSON values, by dotted key."""
        flat: dict[str, Any] = {}
        for name, value in self.model_dump(mode="json").items():
            flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
        return flat
