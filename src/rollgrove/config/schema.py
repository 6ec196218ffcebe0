"""The config schema. Each field's docstring becomes its entry in docs/config.md.

The sampler is the inference engine (verl's rollout). The learner is the training side (verl's actor worker).
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_serializer, field_validator, model_validator

from rollgrove.config.algorithm import AlgorithmConfig, CriticConfig
from rollgrove.config.base import (
    AdamBeta,
    FunctionEntry,
    NonEmptyStr,
    NonNegativeFloat,
    NonNegativeInt,
    OneOrMore,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    Section,
)
from rollgrove.config.best_metric import BestMetric
from rollgrove.config.curriculum import CurriculumConfig
from rollgrove.config.data import DataConfig
from rollgrove.config.learning_signal import check_learning_signal
from rollgrove.config.model import ModelConfig, TeacherConfig
from rollgrove.config.reward import RewardConfig
from rollgrove.config.rollout import EpisodeConfig, RolloutConfig
from rollgrove.config.tasks import TASK_SECTIONS, TaskConfig, as_task_list, check_tasks

FROM_PYTHON = "<python>"
"""The placeholder in a config for a model, dataset or reward that was passed as a Python object."""

TrackerName = Literal["tensorboard", "wandb", "mlflow", "trackio"]


class TtrlConfig(Section):
    """The `ttrl` section: test-time RL, where a majority vote replaces the ground-truth answer."""

    votes_per_prompt: PositiveInt = 64
    """The number of completions in the majority vote of test-time RL (`n_votes_per_prompt` in TTRL's code). The first
    `rollout.samples_per_prompt` of them are trained on."""
    early_stop: bool = False
    """Whether to sample the voting completions in rounds, and stop when the remaining ones can no longer change the
    majority answer."""
    extractor: FunctionEntry | None = None
    """The function that extracts the answer from a completion: your own, or a grader (a built-in reward that checks
    answers, such as `gsm8k`). Default: the grader in `reward.functions` if there is one, otherwise `math`."""


class TrainConfig(Section):
    """The `train` section: run length, batch sizes, the optimizer and the learner's memory."""

    epochs: PositiveInt | None = None
    """The number of epochs (verl: `total_epochs`; TRL: `num_train_epochs`). Default: 1, unless `steps` is set."""
    steps: PositiveInt | None = None
    """The total number of training steps, instead of `epochs` (verl: `total_training_steps`)."""
    prompts_per_step: PositiveInt = 8
    """The rollout batch size, in prompts. All of them are sampled with the same weights (verl: `train_batch_size`)."""
    prompts_per_update: PositiveInt | None = None
    """The mini-batch size: prompts per optimizer update (verl: `ppo_mini_batch_size`). Default: the whole step."""
    passes: PositiveInt = 1
    """The number of passes over a step's mini-batches, always in the same order (verl: `ppo_epochs`; TRL:
    `num_iterations`)."""
    lr: PositiveFloat = 1e-6
    """The peak learning rate of AdamW (TRL: `learning_rate`)."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate schedule after warm-up: `constant`, `linear` or `cosine` (verl, TRL: `lr_scheduler_type`)."""
    schedule_by: Literal["step", "update"] = "step"
    """The unit of the learning rate schedule and of `warmup_steps`: a `step`, or an optimizer `update`."""
    warmup_steps: NonNegativeFloat = 0
    """Learning rate warmup: the number of steps over which the learning rate rises from 0. A value below 1 is a
    fraction of the run, rounded down (TRL: `warmup_ratio`)."""
    min_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The learning rate that the schedule decays toward, as a fraction of `lr`."""
    betas: Annotated[tuple[AdamBeta, AdamBeta], OneOrMore] = (0.9, 0.999)
    """AdamW's beta1 and beta2."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay. It applies to all trained weights."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradient clipping: the maximum gradient norm (verl: `grad_clip`). `null` turns clipping off."""
    max_logprob_gap: PositiveFloat | None = None
    """The limit on training-inference mismatch. The run stops if the mean absolute difference between the sampler's and
    the learner's log-probs is larger. Default: 0.05 in fp32, 0.3 in bf16."""
    micro_batch_tokens: PositiveInt | None = None
    """The micro-batch size for gradient accumulation, in tokens. A longer sample gets a micro-batch to itself (verl:
    `ppo_max_token_len_per_gpu`). Default: chosen to fit the free memory."""
    activation_checkpointing: bool | None = None
    """Gradient checkpointing: recompute whole layers in the backward pass (TRL: `gradient_checkpointing`). Default: on
    if memory requires it."""
    reuse_tokens: NonNegativeInt | None = None
    """The size of the activation cache, in tokens: the sampler keeps these activations for the learner to reuse. Used
    only on the CPU, in single-process runs. Default: chosen to fit the free memory."""
    offload: bool | None = None
    """CPU offload: keep the optimizer state and the reference model in host memory while the GPU generates. Default: on
    if memory requires it."""
    workers: PositiveInt = 1
    """The number of learner ranks (the data-parallel world size), each with one device. More than 1 uses FSDP2 on
    Ray."""

    @field_validator("warmup_steps")
    @classmethod
    def _check_warmup_steps(cls, value: float) -> float:
        if value > 1 and value % 1:
            raise ValueError(f"train.warmup_steps is {value}. Use a whole number, or a fraction of the run below 1.")
        return value

    @field_serializer("warmup_steps")
    def _serialize_warmup_steps(self, value: float) -> int | float:
        """Write a whole number as an int: 4, not 4.0."""
        return value if value % 1 else int(value)

    @model_validator(mode="after")
    def _check_run_length(self) -> Self:
        if self.epochs is not None and self.steps is not None:
            raise ValueError(
                f"train.epochs is {self.epochs} and train.steps is {self.steps}, but only one thing can end the run. "
                "Remove one of them."
            )
        return self


class EvalConfig(Section):
    """The `eval` section: when and how `data.eval` is scored."""

    every: NonNegativeInt = 10
    """The number of steps between evaluations (verl: `test_freq`; TRL: `eval_steps`). With 0, evaluation runs only
    before and after training."""
    at_start: bool = True
    """Whether to evaluate before the first step (verl: `val_before_train`; TRL: `eval_on_start`)."""
    samples_per_prompt: PositiveInt = 1
    """The number of completions to score for each eval prompt (verl: `val_kwargs.n`)."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature for evaluation. 0 means greedy decoding."""
    top_p: PositiveFraction = 1.0
    """Top-p sampling for evaluation. It is not inherited from `rollout.top_p`."""
    top_k: PositiveInt | None = None
    """Top-k sampling for evaluation. It is not inherited from `rollout.top_k`."""

    @model_validator(mode="after")
    def _check_greedy_options(self) -> Self:
        if self.temperature != 0:
            return self
        for key, default in (("samples_per_prompt", 1), ("top_p", 1.0), ("top_k", None)):
            if getattr(self, key) != default:
                raise ValueError(
                    f"eval.{key} is {getattr(self, key)}, but eval.temperature is 0 (greedy), so all completions of a "
                    f"prompt are the same. Set eval.temperature above 0, or eval.{key} to {default or 'null'}."
                )
        return self


class CheckpointConfig(Section):
    """The `checkpoint` section: when resumable checkpoints are saved."""

    every: NonNegativeInt = 10
    """The number of steps between checkpoints (verl: `save_freq`; TRL: `save_steps`). 0 turns off saving by step count.
    The last step is always saved."""
    minutes: PositiveFloat | None = 30.0
    """The time between checkpoints: a step is also saved if it ends this many minutes after the last checkpoint."""
    keep: PositiveInt | None = 2
    """The number of most recent checkpoints to keep (TRL: `save_total_limit`). `null` keeps all."""
    keep_best: NonEmptyStr | None = None
    """A metric, such as `eval/reward`. The step with its best value is saved and kept in addition, as `RUN:best` (TRL:
    `metric_for_best_model`). The highest value is best, or the lowest if the name ends in `loss`. To choose that
    yourself, write `max:` or `min:` before the name."""
    save_model: bool = False
    """Whether each checkpoint also gets a Hugging Face folder, like the run's `model/` and `adapter/` (verl: `hf_model`
    in `save_contents`)."""

    @property
    def best_metric(self) -> BestMetric | None:
        return BestMetric.parse(self.keep_best) if self.keep_best else None


class LogConfig(Section):
    """The `log` section: saved rollouts and experiment trackers."""

    rollout_mb: NonNegativeFloat = 4.0
    """The size limit for the completions that each step saves, in megabytes. Only whole groups are saved. Those with
    the worst reward, the best reward and a failure are always saved. 0 saves none."""
    trackers: Annotated[tuple[TrackerName, ...], OneOrMore] = ()
    """Experiment trackers that also receive the metrics: `tensorboard`, `wandb`, `mlflow` or `trackio`. Each needs the
    extra with the same name (verl: `trainer.logger`; TRL: `report_to`)."""
    project: NonEmptyStr | None = None
    """The project name in trackers, or the experiment name in MLflow. Default: the tracker's environment variable if it
    is set, otherwise `rollgrove`."""
    name: NonEmptyStr | None = None
    """The run name in trackers and reports (verl: `experiment_name`; TRL: `run_name`). Default: the name of the run
    folder."""


class ClusterConfig(Section):
    """The `cluster` section: Ray and fault tolerance."""

    address: NonEmptyStr | None = None
    """The address of a Ray cluster to join: `host:port` or `auto`. Default: `RAY_ADDRESS` if it is set, otherwise a
    private Ray instance on this machine."""
    timeout_s: PositiveFloat = 300.0
    """The heartbeat timeout, in seconds. A worker or server that shows no progress for this long counts as hung."""
    max_restarts: NonNegativeInt = 3
    """The number of times that the learner's ranks, and each rollout worker, may be restarted after a failure."""


class VllmConfig(Section):
    """The `vllm` section, which applies if `rollout.engine` is `vllm`."""

    urls: Annotated[tuple[Annotated[str, Field(pattern=r"^https?://[^/\s]+")], ...], OneOrMore] = ()
    """The URLs of vLLM servers that are already running (server mode). Default: rollgrove starts the servers."""
    python: NonEmptyStr | None = None
    """The Python interpreter or virtual environment in which vLLM is installed. Default: the one that runs
    rollgrove."""
    tensor_parallel: PositiveInt = 1
    """The tensor parallel size: GPUs per server (verl: `tensor_model_parallel_size`)."""
    args: Annotated[tuple[NonEmptyStr, ...], OneOrMore] = ()
    """Extra command-line flags for the servers, such as `--enforce-eager`."""


class _TaskSections(Section):
    """The sections in which a task may have keys of its own."""

    data: DataConfig
    reward: RewardConfig
    episode: EpisodeConfig
    rollout: RolloutConfig


def _with_default_reward(tree: dict[str, Any], *, has_ttrl: bool) -> dict[str, Any]:
    """Fill in `reward.functions` for TTRL and for environments, which have a default reward."""
    reward = tree.get("reward", {})
    episode = tree.get("episode")
    has_environment = isinstance(episode, dict) and episode.get("environment")
    if not isinstance(reward, dict) or not (has_ttrl or has_environment):
        return tree
    return tree | {"reward": {"functions": ["math" if has_ttrl else "environment"]} | reward}


class Config(Section):
    """The settings of a run. Create one with `load_config`."""

    version: Literal[1] = 1
    """The version of the config format."""
    output: NonEmptyStr | None = None
    """The run folder (TRL: `output_dir`). If it already holds this run, the run resumes. Default: a new folder under
    `runs/`."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The random seed for data shuffling and for all sampling."""
    model: ModelConfig
    tasks: Annotated[tuple[TaskConfig, ...], BeforeValidator(as_task_list)] = ()
    data: DataConfig = Field(default=DataConfig(), validate_default=True)
    reward: RewardConfig = RewardConfig()
    curriculum: CurriculumConfig | None = None
    rollout: RolloutConfig = RolloutConfig()
    episode: EpisodeConfig = EpisodeConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    critic: CriticConfig = CriticConfig()
    teacher: TeacherConfig | None = None
    ttrl: TtrlConfig | None = None
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    cluster: ClusterConfig = ClusterConfig()
    vllm: VllmConfig = VllmConfig()

    @model_validator(mode="before")
    @classmethod
    def _add_default_reward(cls, tree: Any) -> Any:
        if not isinstance(tree, dict) or tree.get("tasks"):  # Each task gets its own default, in `for_task`.
            return tree
        return _with_default_reward(tree, has_ttrl=tree.get("ttrl") is not None)

    @field_validator("data")
    @classmethod
    def _check_has_training_data(cls, data: DataConfig, info: ValidationInfo) -> DataConfig:
        if not data.train and info.data.get("tasks") == ():  # `tasks` is absent from `info` if it is invalid.
            raise ValueError("data.train is missing. Set it to a file of prompts.")
        return data

    @field_validator("reward")
    @classmethod
    def _check_reward_weights(cls, reward: RewardConfig) -> RewardConfig:
        if reward.functions and not any(entry.weight for entry in reward.functions):
            raise ValueError("every entry of reward.functions has weight 0, so there is no reward. Give one a weight.")
        return reward

    @model_validator(mode="after")
    def _check_episode_limits(self) -> Self:
        """With tasks, the top level may have just the limits, for the tasks that have tools or an environment."""
        task_episodes = [task.episode for task in self.tasks]
        if self.episode.active or any(each.get("tools") or each.get("environment") for each in task_episodes):
            return self
        for key, value in self.episode:
            if value != type(self.episode).model_fields[key].default:
                raise ValueError(
                    f"episode.{key} is set, but there are no episode.tools or episode.environment. Remove it."
                )
        return self

    @model_validator(mode="after")
    def _check_learning_signal(self) -> Self:
        if self.tasks:
            check_tasks(self.tasks, self.changed_keys(*TASK_SECTIONS))
        else:
            check_learning_signal(self)
        return self

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        if self.rollout.samples_per_prompt == 1 and self.algorithm.compares_samples:
            raise ValueError(
                f"rollout.samples_per_prompt is 1, but {self.algorithm.name} compares samples of one prompt with each "
                "other, so nothing would be learned. Set it to 2 or more (8 is usual), or use algorithm.name=ppo."
            )
        has_environment_reward = any(entry.function == "environment" for entry in self.reward.functions)
        if has_environment_reward and not (self.episode.environment or self.tasks):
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
                "samples of rollout.samples_per_prompt are taken from the votes. Raise ttrl.votes_per_prompt, or "
                "lower rollout.samples_per_prompt."
            )
        if self.rollout.top_k == 1:
            raise ValueError(
                "rollout.top_k is 1, so all samples of a prompt are the same and nothing would be learned. "
                "Raise it, or leave it out."
            )
        return self

    @property
    def task_names(self) -> list[str | None]:
        """The names of the tasks. A config without `tasks` is one task, whose name is None."""
        return [task.name for task in self.tasks] or [None]

    def for_task(self, name: str | None) -> "Config":
        """Return the config of one task: it has no `tasks`, and the task's keys replace those of the top level."""
        if not self.tasks:
            return self
        task = next(task for task in self.tasks if task.name == name)
        tree = {
            section: getattr(self, section).model_dump(mode="json", exclude_defaults=True) | getattr(task, section)
            for section in TASK_SECTIONS
        }
        if not (tree["episode"].get("tools") or tree["episode"].get("environment")):
            tree["episode"] = task.episode  # The top level's limits are for the tasks that have episodes.
        sections = _TaskSections.model_validate(_with_default_reward(tree, has_ttrl=self.ttrl is not None))
        return self.model_copy(update={"tasks": (), **dict(sections)})

    def task_configs(self) -> list["Config"]:
        return [self.for_task(name) for name in self.task_names]

    @property
    def has_eval_data(self) -> bool:
        return any(config.data.eval for config in self.task_configs())

    @property
    def max_new_tokens(self) -> int:
        """The largest `rollout.max_new_tokens` of any task."""
        return max(config.rollout.max_new_tokens for config in self.task_configs())

    @property
    def is_sft(self) -> bool:
        return self.algorithm.name == "sft"

    @property
    def samples_completions(self) -> bool:
        """Whether the run needs a sampler. SFT needs one only to evaluate with reward functions."""
        return not self.is_sft or any(config.reward.functions for config in self.task_configs())

    @property
    def importance(self) -> Literal["none", "truncate", "mask", "bypass"]:
        """The value of `algorithm.importance`, with `auto` resolved."""
        if self.algorithm.importance == "auto":
            return "truncate" if self.rollout.max_staleness else "none"
        return self.algorithm.importance

    def changed(self, *prefixes: str) -> str:
        """Return the keys that start with one of `prefixes` and differ from their defaults, joined with commas."""
        return ", ".join(self.changed_keys(*prefixes))

    def changed_keys(self, *prefixes: str) -> list[str]:
        """Return the keys of `changed` as a list. An optional section that is turned on is listed by its name."""
        defaults = Config.model_construct(model=self.model, algorithm=AlgorithmConfig(name=self.algorithm.name)).flat()
        keys = []
        for key, value in self.flat().items():
            if key.startswith(prefixes) and key not in defaults:
                keys.append(key.partition(".")[0])
            elif key.startswith(prefixes) and value != defaults[key]:
                keys.append(key)
        return list(dict.fromkeys(keys))

    def for_saving(self) -> dict[str, Any]:
        """Return all settings as nested JSON values, without the `algorithm` keys that come from the preset.

        If those keys were saved, they would override the preset when the user later changes `algorithm.name`.
        """
        tree = self.model_dump(mode="json")
        saved_keys = ("name", *self.algorithm.overridden())
        tree["algorithm"] = {key: tree["algorithm"][key] for key in saved_keys}
        return tree

    def flat(self) -> dict[str, Any]:
        """Return all settings as JSON values, under the keys that overrides use, such as `section.key`.

        `tasks` has only the names. What a task sets itself is under `tasks.NAME.`.
        """
        tree = self.model_dump(mode="json")
        flat = _flatten(tree | {"tasks": [task.name for task in self.tasks]})
        for task in tree["tasks"]:
            prefix = f"tasks.{task.pop('name')}."
            flat |= {prefix + key: value for key, value in _flatten(task).items()}
        return flat


def _flatten(tree: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flat[name] = value
    return flat
