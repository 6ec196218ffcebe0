"""The whole config, and the checks across its sections. Each field's docstring becomes its entry in docs/config.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, ValidationInfo, field_validator, model_validator

from rollgrove.config.algorithm import AlgorithmConfig, CriticConfig
from rollgrove.config.base import (
    NonEmptyStr,
    Section,
)
from rollgrove.config.cluster import ClusterConfig, VllmConfig
from rollgrove.config.curriculum import CurriculumConfig
from rollgrove.config.data import DataConfig
from rollgrove.config.episode_checks import check_episode, has_effect
from rollgrove.config.learning_signal import check_learning_signal
from rollgrove.config.model import ModelConfig, TeacherConfig
from rollgrove.config.outputs import CheckpointConfig, LogConfig
from rollgrove.config.reward import RewardConfig
from rollgrove.config.rollout import EpisodeConfig, RolloutConfig
from rollgrove.config.sandbox import SandboxConfig, check_sandbox_is_used
from rollgrove.config.tasks import TASK_SECTIONS, TaskConfig, as_task_list, check_tasks
from rollgrove.config.train import EvalConfig, TrainConfig
from rollgrove.config.ttrl import TtrlConfig

FROM_PYTHON = "<python>"
"""The placeholder in a config for a model, dataset or reward that was passed as a Python object."""


class _TaskSections(Section):
    """The sections in which a task may have keys of its own."""

    data: DataConfig
    reward: RewardConfig
    episode: EpisodeConfig
    rollout: RolloutConfig


def _with_default_reward(tree: dict[str, Any], *, has_ttrl: bool, is_distill: bool) -> dict[str, Any]:
    """Fill in `reward.functions` for TTRL, environments and agents, which have a default reward.

    Distillation needs no reward, so there an agent doesn't have to return one.
    """
    reward = tree.get("reward", {})
    episode = tree.get("episode")
    has_environment = isinstance(episode, dict) and (
        episode.get("environment") or (episode.get("agent") and not is_distill)
    )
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
    sandbox: SandboxConfig = SandboxConfig()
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
        algorithm = tree.get("algorithm")
        is_distill = isinstance(algorithm, dict) and algorithm.get("name") == "distill"
        return _with_default_reward(tree, has_ttrl=tree.get("ttrl") is not None, is_distill=is_distill)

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
        check_episode(self.episode, [task.episode for task in self.tasks])
        return self

    @model_validator(mode="after")
    def _check_learning_signal(self) -> Self:
        if self.tasks:
            check_tasks(self.tasks, self.changed_keys(*TASK_SECTIONS))
        else:
            check_learning_signal(self)
        return self

    @model_validator(mode="after")
    def _check_sandbox_is_used(self) -> Self:
        try:
            configs = self.task_configs()
        except ValidationError:  # `load_config` reports this, with the task's name
            return self
        used_parts = [self.sandbox.used_by(config.reward.functions, config.episode.tools) for config in configs]
        check_sandbox_is_used(self.sandbox, used_parts)
        return self

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        if self.rollout.samples_per_prompt == 1 and self.algorithm.compares_samples:
            raise ValueError(
                f"rollout.samples_per_prompt is 1, but {self.algorithm.name} compares samples of one prompt with each "
                "other, so nothing would be learned. Set it to 2 or more (8 is usual), or use algorithm.name=ppo."
            )
        has_environment_reward = any(entry.function == "environment" for entry in self.reward.functions)
        if has_environment_reward and not (self.episode.environment or self.episode.agent or self.tasks):
            raise ValueError(
                "reward.functions has environment, but episode.environment is not set. Set it, or episode.agent."
            )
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
        # A limit of the top level is only for the tasks whose episodes have such a limit.
        episode = tree["episode"]
        tree["episode"] = {key: episode[key] for key in episode if key in task.episode or has_effect(key, episode)}
        tree = _with_default_reward(tree, has_ttrl=self.ttrl is not None, is_distill=self.algorithm.name == "distill")
        sections = _TaskSections.model_validate(tree)
        sandbox = self.sandbox.used_by(sections.reward.functions, sections.episode.tools)
        return self.model_copy(update={"tasks": (), "sandbox": sandbox, **dict(sections)})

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
