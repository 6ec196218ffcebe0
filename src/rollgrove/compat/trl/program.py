"""A program's arguments and objects together, as a config and what goes with it."""

import json
import math
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from rollgrove.compat.diagnostics import Diagnostics
from rollgrove.compat.trl import functions
from rollgrove.compat.trl.arguments import GRPOConfig
from rollgrove.compat.trl.datasets import read_rows
from rollgrove.compat.trl.models import Model
from rollgrove.compat.trl.rounds import read_rounds
from rollgrove.compat.trl.translate import translate
from rollgrove.config import FROM_PYTHON, Config
from rollgrove.errors import InputError
from rollgrove.preflight.inputs import load_inputs
from rollgrove.preflight.user_objects import UserObjects, collect_user_objects
from rollgrove.types import Row


@dataclass(frozen=True)
class TranslatedRun:
    config: Config
    given: UserObjects
    rows: int
    pace: Fraction
    diagnostics: Diagnostics


class Program:
    def __init__(
        self,
        args: GRPOConfig,
        model: Model,
        offered: Callable[[], dict[str, Any]],
        tools: Sequence[Callable[..., Any]] | None,
        environment_factory: Any,
    ) -> None:
        self._args, self._model = args, model
        self._environments = None if environment_factory is None else functions.Environments(environment_factory)
        self._tools = [*map(functions.as_tool, tools or ()), *(self._environments.tools if self._environments else ())]
        self._context = functions.Context(offered, [tool.__name__ for tool in self._tools])
        self._rewards: dict[str, tuple[functions.Function, float]] = {}

    @property
    def reward_names(self) -> list[str]:
        return list(self._rewards)

    @property
    def reward_functions(self) -> tuple[functions.Function, ...]:
        return tuple(function for function, _ in self._rewards.values())

    def add_rewards(self, rewards: Any, tokenizers: Any) -> None:
        rewards = _listed(rewards)
        lists = {"reward_weights": self._args.reward_weights, "reward_processing_classes": _listed(tokenizers)}
        for name, values in lists.items():
            if values and len(values) != len(rewards):
                raise InputError(
                    f"{name} has {len(values)} entries, and reward_funcs has {len(rewards)}. Make them agree."
                )
        for at, reward in enumerate(rewards):
            tokenizer, weight = (_listed(tokenizers) or [None] * len(rewards))[at], self._args.reward_weights
            function = functions.as_function(reward, tokenizer, self._template_kwargs())
            self._add(functions.reward_name(reward), function, float(weight[at]) if weight else 1.0)
        if self._environments and self._environments.scores:
            self._add(self._environments.name, self._environments.reward, 1.0)
        if not self._rewards:
            raise InputError("there is no reward. Pass reward_funcs, or an environment_factory that has get_reward.")

    def check(self, train: Any, eval_datasets: Any) -> None:
        """All that shows before the weights are loaded."""
        job = self._job(train, eval_datasets, {})
        if not self._model.is_loaded:
            here = self._model.settings.model_copy(update={"device": job.config.model.device})
            with job.diagnostics.in_their_words():
                load_inputs(job.config.model_copy(update={"model": here}), job.given, training=True)

    def job(self, train: Any, eval_datasets: Any, output: Path, adapter: Path) -> TranslatedRun:
        """Without `train` it is an evaluation, unless the environment writes the prompts."""
        lora = {"adapter": str(adapter), "quantize": self._model.quantize, "merge": False}
        job = self._job(
            train, eval_datasets, {"output": str(output), "model.lora": lora if self._model.has_adapter else None}
        )
        job.given.model = self._model.base()
        return job

    def _job(self, train: Any, eval_datasets: Any, more: Mapping[str, Any]) -> TranslatedRun:
        args, environments = self._args, self._environments
        parts = (
            eval_datasets.values()
            if isinstance(eval_datasets, Mapping)
            else []
            if eval_datasets is None
            else [eval_datasets]
        )
        scored = [row for part in parts for row in read_rows("eval_dataset", part, None, bool(environments))]
        rows = scored if train is None and scored and not environments else self._training_rows(train)
        for name, (function, _) in self._rewards.items():
            functions.check_parameters(function, name, list(rows[0]), bool(environments))

        translation = translate(args, len(rows), episodes=bool(self._tools or environments))
        rewards = [
            {"function": functions.Reward(function, name, self._context), "name": name, "weight": weight}
            for name, (function, weight) in self._rewards.items()
        ]
        data = {"data.train": rows, "data.eval": scored or None}
        episode = environments.episode if environments else None
        given = collect_user_objects(None, self._model.tokenizer, data, rewards, None, self._tools or None, episode)
        settings = {key: value for key, value in translation.settings.items() if scored or not key.startswith("eval.")}
        settings |= {"model.path": FROM_PYTHON, **self._prompts(rows[0], translation.diagnostics), **more}
        if getattr(self._model.config, "router_aux_loss_coef", 0) and args.router_aux_loss_coef is None:
            translation.diagnostics.notices.append("unlike TRL, this adds no loss that balances the model's experts.")
        if unused := self._model.unused_options:
            translation.diagnostics.notices.append(
                f"decided here, whatever model_init_kwargs says: {', '.join(unused)}"
            )
        if not isinstance(args.rollgrove, dict | None):
            raise InputError("rollgrove should be a mapping from our keys to values, as in {'train.workers': 4}.")
        config = translation.diagnostics.config(settings, given.overrides, args.rollgrove or {})
        given.notices, given.overrides = translation.diagnostics.notices, {}
        return TranslatedRun(config, given, len(rows), translation.rounds.pace, translation.diagnostics)

    def _training_rows(self, dataset: Any) -> Sequence[Row]:
        rounds, steps = read_rounds(self._args, Diagnostics({})), self._args.max_steps
        if dataset is None and not self._environments:
            raise InputError("there is no train_dataset. Pass one, or an environment_factory that writes the prompts.")
        if not isinstance(dataset, Sized) and steps <= 0:
            raise InputError("train_dataset has no length, so it has no epochs. Set max_steps.")
        needed = math.ceil(steps / rounds.pace) * rounds.prompts if steps > 0 else None
        if not isinstance(dataset, Sized) and self._args.shuffle_dataset and hasattr(dataset, "shuffle"):
            dataset = dataset.shuffle(seed=self._args.seed)
        rows = [{}] * rounds.prompts if dataset is None else dataset
        return read_rows("train_dataset", rows, needed, bool(self._environments))

    def _prompts(self, first: Row, diagnostics: Diagnostics) -> dict[str, Any]:
        column = functions.STAND_IN_COLUMN if self._environments else "prompt"
        chats, template = not isinstance(first[column], str), json.dumps(self._model.tokenizer.chat_template)
        read = {name: value for name, value in self._template_kwargs().items() if chats and name in template}
        if unread := self._template_kwargs().keys() - read.keys():
            diagnostics.notices.append(f"chat_template_kwargs has {', '.join(sorted(unread))}, which nothing reads.")
        return {"data.prompt_column": column, "data.chat_template": chats, "data.chat_template_kwargs": read}

    def _template_kwargs(self) -> dict[str, Any]:
        return self._args.chat_template_kwargs if isinstance(self._args.chat_template_kwargs, dict) else {}

    def _add(self, name: str, function: functions.Function, weight: float) -> None:
        self._rewards[f"{name}_{len(self._rewards) + 1}" if name in self._rewards else name] = function, weight


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
