"""Building the inputs of a rollgrove run from the arguments, datasets, rewards and tools of a TRL script."""

import json
import math
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from rollgrove.compat.diagnostics import Diagnostics
from rollgrove.compat.trl.arguments import GRPOConfig
from rollgrove.compat.trl.attributes import as_list
from rollgrove.compat.trl.batch_sizes import convert_batch_sizes
from rollgrove.compat.trl.calling import Function
from rollgrove.compat.trl.datasets import (
    PLACEHOLDER_PROMPT_COLUMN,
    StreamCache,
    join_rows,
    named_sets,
    read_ahead_notices,
    read_rows,
)
from rollgrove.compat.trl.environments import EnvironmentAdapter, as_tool
from rollgrove.compat.trl.images import image_settings
from rollgrove.compat.trl.messages import MessageParser
from rollgrove.compat.trl.models import UserModel
from rollgrove.compat.trl.rewards import Reward, RewardContext, as_reward_function, check_reward_signature, reward_name
from rollgrove.compat.trl.translate import translate
from rollgrove.config import FROM_PYTHON, Config
from rollgrove.config.overrides import flatten_overrides
from rollgrove.errors import InputError
from rollgrove.model.vision.processor import reads_images
from rollgrove.preflight.inputs import load_inputs
from rollgrove.preflight.user_objects import UserObjects, collect_user_objects
from rollgrove.types import Row


@dataclass(frozen=True)
class RunInputs:
    """Everything that is needed to start one training or evaluation run."""

    config: Config
    user_objects: UserObjects
    num_rows: int
    trl_steps_per_step: Fraction
    """The amount by which one rollgrove step advances TRL's `global_step`."""
    diagnostics: Diagnostics
    eval_sets: Mapping[str, range]
    """The row indices of each named eval set, after the sets are concatenated."""


class RunInputsBuilder:
    """The arguments, rewards, tools and environment of a trainer, as they are when `train` or `evaluate` is called."""

    def __init__(
        self,
        args: GRPOConfig,
        model: UserModel,
        trainer_kwargs: Callable[[], dict[str, Any]],
        tools: Sequence[Function] | None,
        environment: EnvironmentAdapter | None,
        streams: StreamCache,
    ) -> None:
        self._args = args
        self._model = model
        self._environment = environment
        self._streams = streams
        self._tools = [as_tool(tool) for tool in tools or ()]
        if self._environment:
            self._tools += self._environment.tools
        self._reads_images = reads_images(model.config) and self._overrides.get("data.image_column") is not False
        parser = MessageParser(model.tokenizer, self._tools)
        self._reward_context = RewardContext(trainer_kwargs, parser, self._reads_images)
        self._rewards: dict[str, tuple[Function, float]] = {}
        """The function and the weight of each reward, by name."""

    @property
    def reward_names(self) -> list[str]:
        return list(self._rewards)

    @property
    def reward_functions(self) -> tuple[Function, ...]:
        return tuple(function for function, _ in self._rewards.values())

    def add_rewards(self, reward_funcs: Any, reward_processing_classes: Any, names: Sequence[str] = ()) -> None:
        """Add the script's rewards. If `names` has one name for each, those replace the rewards' own."""
        rewards = as_list(reward_funcs)
        tokenizers = as_list(reward_processing_classes)
        if len(names) != len(rewards):
            names = [reward_name(reward) for reward in rewards]
        weights = self._args.reward_weights
        for argument, values in (("reward_weights", weights), ("reward_processing_classes", tokenizers)):
            if values and len(values) != len(rewards):
                raise InputError(
                    f"{argument} has {len(values)} entries, but reward_funcs has {len(rewards)}. Pass one entry for "
                    "each reward."
                )

        for index, reward in enumerate(rewards):
            tokenizer = tokenizers[index] if tokenizers else None
            trust_remote_code = self._model.settings.trust_remote_code
            function = as_reward_function(reward, tokenizer, self._chat_template_kwargs(), trust_remote_code)
            weight = float(weights[index]) if weights else 1.0
            self._add_reward(names[index], function, weight)
        if not (self._rewards or (self._environment and self._environment.has_reward)):
            raise InputError("there is no reward. Pass reward_funcs, or an environment_factory that has get_reward.")

    def add_environment_reward(self) -> None:
        """Add the environment's `get_reward` if it has one."""
        if self._environment and self._environment.has_reward:
            self._add_reward(self._environment.name, self._environment.reward, weight=1.0)

    def check(self, train_dataset: Any, eval_dataset: Any) -> None:
        """Run all checks that don't need the model's weights, so that mistakes are reported before those load."""
        inputs = self._translate(train_dataset, eval_dataset, extra_settings={}, training=True)
        if not self._model.is_loaded:
            # The translated config expects a model object. There is none yet, so check against the model's files.
            kept = inputs.config.model.model_dump(include={"device", "processor_kwargs"})
            model_config = self._model.settings.model_copy(update=kept)
            config = inputs.config.model_copy(update={"model": model_config})
            with inputs.diagnostics.explain_translated_keys():
                load_inputs(config, inputs.user_objects, training=True)

    def build(
        self, train_dataset: Any, eval_dataset: Any, *, run_folder: Path, adapter_folder: Path, training: bool
    ) -> RunInputs:
        """Return the inputs of a run, and load the model if necessary.

        `train_dataset` is None for an evaluation. It can also be None in training, if the environment writes the
        prompts.
        """
        lora = None
        if self._model.has_adapter:
            lora = {"adapter": str(adapter_folder), "quantize": self._model.quantize, "merge": False}
        extra_settings = {"output": str(run_folder), "model.lora": lora}
        inputs = self._translate(train_dataset, eval_dataset, extra_settings, training=training)
        inputs.user_objects.model = self._model.base_model()
        return inputs

    def _translate(
        self, train_dataset: Any, eval_dataset: Any, extra_settings: Mapping[str, Any], *, training: bool
    ) -> RunInputs:
        args = self._args
        has_environment = self._environment is not None
        eval_rows, eval_sets = self._read_eval_rows(eval_dataset)
        # A config needs data.train, even for an evaluation.
        train_rows = self._read_train_rows(train_dataset) if training else eval_rows
        for name, (function, _) in self._rewards.items():
            check_reward_signature(function, name, list(train_rows[0]), has_environment=has_environment)

        translation = translate(args, len(train_rows), multi_turn=bool(self._tools) or has_environment)
        diagnostics = translation.diagnostics
        if training:
            diagnostics.notices += read_ahead_notices("train_dataset", train_dataset)
            diagnostics.notices += read_ahead_notices("eval_dataset", eval_dataset)
        diagnostics.notices += _prefill_notices(train_rows[0])
        user_objects = self._collect_user_objects(train_rows, eval_rows)

        settings = dict(translation.settings)
        if not eval_rows:
            settings = {key: value for key, value in settings.items() if not key.startswith("eval.")}
        settings["model.path"] = FROM_PYTHON
        settings |= self._prompt_settings(train_rows[0], diagnostics)
        settings |= self._image_settings(train_rows, diagnostics, training=training)
        settings |= self._model.run_settings(settings.get("rollout.engine"), diagnostics.notices.append)
        settings |= extra_settings
        self._add_model_notices(diagnostics)
        if not isinstance(args.rollgrove, dict | None):
            raise InputError(
                "the argument rollgrove must be a dict of config keys and values, such as {'train.workers': 4}."
            )

        config = diagnostics.build_config(settings, user_objects.overrides, args.rollgrove or {})
        self._model.use_run_config(config, train_rows[0].get("prompt"))
        user_objects.notices = diagnostics.notices
        user_objects.allows_unread_template_kwargs = True  # TRL also passes them to the templates of reward models
        user_objects.overrides = {}  # the config includes them now
        trl_steps_per_step = translation.batch_sizes.trl_steps_per_step
        return RunInputs(config, user_objects, len(train_rows), trl_steps_per_step, diagnostics, eval_sets)

    def _collect_user_objects(self, train_rows: Sequence[Row], eval_rows: Sequence[Row]) -> UserObjects:
        rewards = [
            {"function": Reward(function, name, self._reward_context), "name": name, "weight": weight}
            for name, (function, weight) in self._rewards.items()
        ]
        return collect_user_objects(
            model=None,
            tokenizer=self._model.processor or self._model.tokenizer,
            data={"data.train": train_rows, "data.eval": eval_rows or None},
            reward=rewards,
            tools=self._tools or None,
            environment=self._environment.episode_class if self._environment else None,
        )

    def _read_eval_rows(self, eval_dataset: Any) -> tuple[Sequence[Row], dict[str, range]]:
        """Return the concatenated rows of all eval sets, and the row indices of each set that has a name."""
        sets: list[Sequence[Row]] = []
        ranges = {}
        for name, eval_set in named_sets(eval_dataset).items():
            start = sum(map(len, sets))
            source = self._streams.from_start(eval_set)
            sets.append(
                read_rows("eval_dataset", source, max_stream_rows=None, has_environment=bool(self._environment))
            )
            if isinstance(eval_dataset, Mapping):
                ranges[name] = range(start, start + len(sets[-1]))
        return join_rows(sets), ranges

    def _read_train_rows(self, dataset: Any) -> Sequence[Row]:
        """Return the training rows. A streaming dataset is read as far as `max_steps` needs."""
        args = self._args
        sizes = convert_batch_sizes(args, Diagnostics({}))  # `translate` reports the errors and notices later
        if dataset is None and not self._environment:
            raise InputError("there is no train_dataset. Pass one, or an environment_factory that writes the prompts.")
        dataset = self._streams.from_start(dataset)
        has_length = isinstance(dataset, Sized)
        if not has_length and args.max_steps <= 0:
            raise InputError("train_dataset has no length, so num_train_epochs can't be used. Set max_steps.")

        max_rows = None
        if args.max_steps > 0:
            max_rows = math.ceil(args.max_steps / sizes.trl_steps_per_step) * sizes.prompts_per_step
        if not has_length and args.shuffle_dataset and hasattr(dataset, "shuffle"):
            dataset = dataset.shuffle(seed=args.seed)
        if dataset is None:  # the environment writes the prompts, so one step of empty rows is enough
            dataset = [{}] * sizes.prompts_per_step
        return read_rows("train_dataset", dataset, max_stream_rows=max_rows, has_environment=bool(self._environment))

    def _prompt_settings(self, first_row: Row, diagnostics: Diagnostics) -> dict[str, Any]:
        """Return the `data.*` settings for prompts. As in TRL, only conversational prompts get the chat template."""
        column = PLACEHOLDER_PROMPT_COLUMN if self._environment else "prompt"
        is_conversational = not isinstance(first_row[column], str)
        template = json.dumps(self._model.tokenizer.chat_template)
        kwargs = self._chat_template_kwargs()
        used = {name: value for name, value in kwargs.items() if is_conversational and name in template}
        unused = kwargs.keys() - used.keys()
        if unused:
            diagnostics.notices.append(
                f"chat_template_kwargs has {', '.join(sorted(unused))}, which no chat template of this run reads."
            )
        return {
            "data.prompt_column": column,
            "data.chat_template": is_conversational,
            "data.chat_template_kwargs": used,
        }

    @property
    def _overrides(self) -> dict[str, Any]:
        """The settings in the argument `rollgrove`, by dotted key."""
        return dict(flatten_overrides([self._args.rollgrove])) if isinstance(self._args.rollgrove, dict) else {}

    def _image_settings(self, rows: Sequence[Row], diagnostics: Diagnostics, *, training: bool) -> dict[str, Any]:
        if not self._reads_images:
            return {}
        model = self._model
        if not model.is_loaded or "model.train_vision" in self._overrides:
            return image_settings(rows, None)
        if model.has_adapter:  # A PeftModel may have an adapter on its tower, which an evaluation needs too.
            return image_settings(rows, model.module.get_base_model())
        settings = image_settings(rows, model.module if training else None)
        if settings.get("model.train_vision"):
            diagnostics.notices.append(
                "as in TRL, the vision tower is trained too. A frozen one is faster, since it runs only once for an "
                "image: rollgrove={'model.train_vision': False}."
            )
        return settings

    def _add_model_notices(self, diagnostics: Diagnostics) -> None:
        if getattr(self._model.config, "router_aux_loss_coef", 0) and self._args.router_aux_loss_coef is None:
            diagnostics.notices.append("unlike TRL, rollgrove adds no load-balancing loss for the model's MoE routers.")
        if self._model.ignored_init_kwargs:
            names = ", ".join(self._model.ignored_init_kwargs)
            diagnostics.notices.append(
                f"rollgrove chooses these itself, and ignores them in model_init_kwargs: {names}"
            )

    def _chat_template_kwargs(self) -> dict[str, Any]:
        kwargs = self._args.chat_template_kwargs
        return kwargs if isinstance(kwargs, dict) else {}

    def _add_reward(self, name: str, function: Function, weight: float) -> None:
        if name in self._rewards:  # make the name unique with the reward's position
            name = f"{name}_{len(self._rewards) + 1}"
        self._rewards[name] = (function, weight)


def _prefill_notices(first_row: Row) -> list[str]:
    """Return a notice if the prompts end with an assistant message, which TRL's versions treat differently."""
    prompt = first_row.get("prompt")
    last_message = prompt[-1] if isinstance(prompt, list) and prompt else None
    if not (isinstance(last_message, Mapping) and last_message.get("role") == "assistant"):
        return []
    return [
        "the first prompt ends with an assistant message, which the model continues (prefill). TRL 1.20 would close "
        "that message, and start another one."
    ]
