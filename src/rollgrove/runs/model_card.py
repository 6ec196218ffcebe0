"""The model card (README.md) of an export: what was trained, and what was measured at that step.

A card is often published. So it has no local paths and no arguments of the user's functions, which may hold keys. All
text from the user is in code spans or code blocks, where Markdown and HTML have no effect.
"""

import contextlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import PurePath
from typing import Any

import yaml

from rollgrove.config import FROM_PYTHON, Config
from rollgrove.errors import InputError
from rollgrove.runs.best import read_best
from rollgrove.runs.folder import Checkpoint, RunFolder
from rollgrove.runs.parent import read_parent
from rollgrove.runs.stage import read_stage
from rollgrove.utils.redaction import Redactor, without_credentials
from rollgrove.utils.text import escape_control_characters

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_CACHE_FOLDER = re.compile(r"/models--(\w[\w.-]*?)--(\w[\w.-]*)/snapshots/\w+$")
_TRAINING_KEYS = ("train.lr", "train.schedule", "train.prompts_per_step", "train.prompts_per_update", "seed")
_SAMPLING_KEYS = ("rollout.samples_per_prompt", "rollout.temperature", "ttrl.votes_per_prompt")
_PROMPT_KEYS = ("data.system_prompt", "data.prompt_template", "data.chat_template_kwargs", "rollout.stop")
_METHOD_NAMES = {"sft": "supervised fine-tuning (SFT)", "distill": "on-policy distillation"}
_METHOD_TAGS = {"sft": "supervised-fine-tuning", "distill": "distillation"}
_TEXT_LOADER = "AutoModelForCausalLM"
_PIPELINE_TAGS = {
    _TEXT_LOADER: "text-generation",
    "AutoModelForImageTextToText": "image-text-to-text",
    "AutoModelForMultimodalLM": "any-to-any",
}
_ANY_TASK = r"(?:tasks/[\w-]+/)?"
_TRAINING_METRIC = re.compile(rf"{_ANY_TASK}(?:reward/mean|reward/parts/.*|length/mean|length/truncated|kl|teacher/kl)")
_SFT_METRIC = re.compile(rf"{_ANY_TASK}(?:loss|length/mean)")
_EVAL_METRIC = re.compile(
    rf"{_ANY_TASK}eval/(?:(?:(?:set|source)/.+/)?(?:loss|reward|reward_stderr|acc|(?:pass|maj)@\d+|prompts)"
    r"|parts/.*|length/mean)"
)


@dataclass(frozen=True)
class ExportedFiles:
    """What the card says about the export itself."""

    kind: str
    """`model`, `merged` or `adapter`."""
    dtype: str
    base_model: str | None
    lora: Mapping[str, Any] | None
    """The adapter's rank, alpha and so on."""
    stop_tokens: Sequence[str]
    warnings: Sequence[str]
    """The warnings that concern those who use the model."""
    loader: str = _TEXT_LOADER
    """The `AutoModelFor...` class of transformers that loads the model, or the adapter's base model."""


def model_card(run: RunFolder, config: Config, checkpoint: Checkpoint, exported: ExportedFiles) -> str:
    """Return the text of the card."""
    return _Card(run, config, checkpoint, exported).text()


class _Card:
    def __init__(self, run: RunFolder, config: Config, checkpoint: Checkpoint, exported: ExportedFiles) -> None:
        self._run = run
        self._config = config
        self._checkpoint = checkpoint
        self._exported = exported
        self._run_info = run.read_run_info() or {}
        self._experiment = self._run_info["experiment"]
        self._redact = Redactor(config.flat())
        self._parent = read_parent(self._run_info)
        self._stage = read_stage(self._run_info)
        # A branch starts with a copy of its parent's checkpoint. Its own settings had no effect on those weights.
        self._is_inherited = self._parent is not None and checkpoint.step <= self._parent.step

    def text(self) -> str:
        sections = [self._metadata(), *self._introduction(), *self._usage(), *self._training(), *self._results()]
        return "\n\n".join(sections) + "\n"

    def _metadata(self) -> str:
        """Return the front matter, which the hub reads."""
        is_adapter = self._exported.kind == "adapter"
        tags = ["rollgrove", _METHOD_TAGS.get(self._config.algorithm.name, "reinforcement-learning")]
        if not self._is_inherited:
            tags.append(self._config.algorithm.name)
        metadata = {
            "library_name": "peft" if is_adapter else "transformers",
            "pipeline_tag": _PIPELINE_TAGS[self._exported.loader],
            "tags": tags,
        }
        base_model = _public_name(self._exported.base_model or "")
        if _HUB_NAME.fullmatch(base_model):
            metadata["base_model"] = self._redact(base_model)
        return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---"

    def _introduction(self) -> list[str]:
        exported = self._exported
        base_model = self._code(_public_name(exported.base_model)) if exported.base_model else "a model without a name"
        subject = {
            "model": f"This is {base_model}, trained",
            "merged": f"This is {base_model} with a merged LoRA adapter, which was trained",
            "adapter": f"This is a LoRA adapter for {base_model}, trained",
        }[exported.kind]
        text = (
            f"{subject} with {self._method()}. It has the weights of step {self._checkpoint.step}, in "
            f"{exported.dtype}, as exported by rollgrove {version('rollgrove')}."
        )
        lora = self._config.model.lora
        if lora and lora.adapter:
            text += f" Training continued the adapter {self._code(_public_name(lora.adapter))}."
        stage = self._stage
        if stage:
            text += (
                f" Before that, the model was trained with {_method_name(stage.algorithm)}: this stage began with the "
                f"weights of step {stage.step} of {self._code(PurePath(stage.path).name)}, and counts its steps from 1."
            )
        parent = self._parent
        if parent:
            text += f" The run branched from step {parent.step} of {self._code(PurePath(parent.path).name)}. "
            if self._is_inherited:
                text += "These are that run's weights, so its settings and data are not known here."
            else:
                text += "The steps up to that one may have had other settings and data than those below."
        return [f"# {self._code(self._config.log.name or self._run.path.name)}, step {self._checkpoint.step}", text]

    def _method(self) -> str:
        config = self._config
        name = config.algorithm.name
        if self._is_inherited:  # A branch can't change to or from SFT or distillation.
            return _METHOD_NAMES.get(name, "reinforcement learning")
        methods = [_method_name(name)]
        if config.ttrl:
            methods.append("TTRL")
        if config.teacher and name != "distill":
            methods.append(_METHOD_NAMES["distill"])
        return " and ".join(methods)

    def _loading_example(self) -> str:
        loader = self._exported.loader
        folder = '"path/to/this/folder"'
        if self._exported.kind != "adapter":
            return f"from transformers import {loader}\n\nmodel = {loader}.from_pretrained({folder})"
        if loader == _TEXT_LOADER:
            loader = "AutoPeftModelForCausalLM"
            return f"from peft import {loader}\n\nmodel = {loader}.from_pretrained({folder})"
        # Readers must see the loader: AutoModelForCausalLM may give a text-only class, whose weights have other names.
        return (
            f"from peft import PeftConfig, PeftModel\nfrom transformers import {loader}\n\n"
            f"folder = {folder}\n"
            f"base = {loader}.from_pretrained(PeftConfig.from_pretrained(folder).base_model_name_or_path)\n"
            "model = PeftModel.from_pretrained(base, folder)"
        )

    def _usage(self) -> list[str]:
        exported = self._exported
        keys = [_task_key(task, key) for task in self._config.task_names for key in _PROMPT_KEYS]
        keys.append("model.processor_kwargs")
        settings = {key: self._experiment[key] for key in keys if self._experiment.get(key)}
        if not self._experiment.get("data.chat_template", True):
            settings["data.chat_template"] = False
        advice = "In training, prompts were formatted and completions ended as follows. Do the same when you generate."
        if self._is_inherited:
            advice = "The branch formats prompts and ends completions as follows. Its parent may have done otherwise."
        sections = [
            "## Use",
            f"```python\n{self._loading_example()}\n```",
            advice,
            self._block(settings | {"stop_tokens": list(exported.stop_tokens)}),
        ]
        if exported.warnings:
            sections += ["The export gave these warnings:", self._block(list(exported.warnings))]
        return sections

    def _training(self) -> list[str]:
        if self._is_inherited:
            return []
        experiment = self._experiment
        plan = self._run_info["plan"]
        prompts_by_task = {entry["name"]: entry["prompts"] for entry in plan.get("tasks", ())}
        settings: dict[str, Any] = {}
        for task in self._config.task_names:
            settings |= self._task_settings(task, prompts_by_task.get(task, plan.get("prompts")))
        if self._config.curriculum:
            settings["curriculum"] = self._config.curriculum.model_dump(mode="json")
        settings["algorithm.name"] = experiment["algorithm.name"]
        for key, value in plan.get("algorithm", {}).items():
            settings[f"algorithm.{key}"] = PurePath(value).name if isinstance(value, str) else value
        if self._config.algorithm.has_critic:
            settings |= {key: experiment.get(key) for key in ("critic.lr", "critic.warmup_steps")}
        settings |= {key: _public_name(experiment[key]) for key in ("teacher.path", "critic.path") if key in experiment}
        settings |= {key: experiment.get(key) for key in ("teacher.weight", *_TRAINING_KEYS)}
        if not self._config.is_sft:
            settings |= {key: experiment.get(key) for key in _SAMPLING_KEYS}
        settings["model.train_vision"] = experiment.get("model.train_vision")
        settings |= {"model.lora": self._exported.lora, "model.overrides": experiment.get("model.overrides") or None}
        return ["## Training", self._block({key: value for key, value in settings.items() if value is not None})]

    def _task_settings(self, task: str | None, num_prompts: int | None) -> dict[str, Any]:
        def stored(key: str) -> Any:
            return self._experiment.get(_task_key(task, key))

        config = self._config.for_task(task)
        rewards = [{"function": entry["function"], "weight": entry["weight"]} for entry in stored("reward.functions")]
        settings = {
            "weight": stored("weight"),
            "data.train": list(map(_public_name, config.data.train)),
            "data.min_reward": stored("data.min_reward"),
            "prompts": num_prompts,
            "reward.functions": rewards if config.algorithm.trains_on_rewards else None,
            "episode.tools": stored("episode.tools") or None,
            "episode.agent": (stored("episode.agent") or {}).get("function"),
            "episode.mcp_servers": len(config.episode.mcp_servers) or None,  # commands and URLs are private
            "episode.environment": (stored("episode.environment") or {}).get("function"),
            "rollout.max_new_tokens": None if config.is_sft else stored("rollout.max_new_tokens"),
        }
        return {_task_key(task, key): value for key, value in settings.items()}

    def _results(self) -> list[str]:
        step = self._checkpoint.step
        records = {record.get("step"): record for record in self._run.history(skip_damaged=True)}
        record = {**self._checkpoint.metrics, **records.get(step, {})}
        sections = ["## Results"]
        if any(map(_EVAL_METRIC.fullmatch, record)):
            columns = {f"Step {step}": record}
            if _are_comparable(records.get(0, {}), record):
                columns = {"Before this stage" if self._stage else "Before training": records[0], **columns}
            sections += [self._evaluation_text(record, records), self._table(_EVAL_METRIC, columns)]
        else:
            sections.append(f"Step {step} was not evaluated.")

        with contextlib.suppress(InputError):  # A damaged best.json is no reason to refuse the export.
            best = read_best(self._run.path)
            if best and best.step == step:
                sections.append(
                    f"This step was selected as the best by {self._code(best.metric)}. That score is therefore likely "
                    "to be better than a score on new prompts."
                )
        text = f"The training samples of step {step}, which were generated before that step's update:"
        if self._config.is_sft:
            text = f"The training rows of step {step}:"
        pattern = _SFT_METRIC if self._config.is_sft else _TRAINING_METRIC
        return [*sections, text, self._table(pattern, {f"Step {step}": record})]

    def _evaluation_text(self, record: Mapping[str, Any], records: Mapping[Any, Mapping[str, Any]]) -> str:
        """Describe the evaluation in `record`. Name its data and settings only if they are those of the config."""
        text = "The run's evaluation, with the weights before any rounding for this export"
        # A resume or a branch may change them, so the config describes only the evaluations since the latest start.
        resumed_step = self._run_info["plan"].get("resumes_after_step")
        since_start = [each for step, each in records.items() if resumed_step is None or step > resumed_step]
        if not self._config.has_eval_data or not any(_are_comparable(each, record) for each in since_start):
            return f"{text}:"
        settings = self._config.eval
        names = [name for config in self._config.task_configs() for name in config.data.eval or ()]
        datasets = ", ".join(self._code(_public_name(name)) for name in names)
        if not self._config.samples_completions:
            return f"{text}, on {datasets}:"
        return f"{text}, on {datasets} (temperature {settings.temperature:g}, n = {settings.samples_per_prompt}):"

    def _table(self, pattern: re.Pattern[str], columns: Mapping[str, Mapping[str, Any]]) -> str:
        """Return a table of the last column's metrics whose names match `pattern`."""
        rows = [["Metric", *columns], ["---"] * (1 + len(columns))]
        for name in filter(pattern.fullmatch, list(columns.values())[-1]):
            values = [_number(record.get(name)) for record in columns.values()]
            rows.append([self._code(name).replace("|", "\\|"), *values])
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)

    def _code(self, text: str) -> str:
        """Return the text as a code span on one line."""
        text = escape_control_characters(" ".join(self._without_secrets(text).replace("`", "'").split()))
        return f"`{text}`"

    def _block(self, value: Any) -> str:
        """Return a value as YAML, in a code block that no text inside it can close."""
        text = yaml.safe_dump(self._without_secrets(value), sort_keys=False, allow_unicode=True, width=math.inf)
        longest_run = max(map(len, re.findall("`+", text)), default=0)
        fence = "`" * max(3, longest_run + 1)
        return f"{fence}yaml\n{escape_control_characters(text)}{fence}"

    def _without_secrets(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._without_secrets(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._without_secrets, value))
        return without_credentials(self._redact(value)) if isinstance(value, str) else value


def _method_name(algorithm: str) -> str:
    return _METHOD_NAMES.get(algorithm, algorithm.upper())


def _task_key(task: str | None, key: str) -> str:
    """Return the key under which the `experiment` of run.json has a task's setting."""
    return f"tasks.{task}.{key}" if task else key


def _are_comparable(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Return whether two metrics records have evaluations with the same data, settings and version of the scores."""
    return "eval/test_id" in first and all(
        first.get(key) == second.get(key) for key in ("eval/test_id", "eval/version")
    )


def _public_name(name: str) -> str:
    """Return a hub name as it is, and of a path or a URL only the last part."""
    if name == FROM_PYTHON:
        return "a Python object"
    in_cache = _HUB_CACHE_FOLDER.search(name)
    if in_cache:
        return f"{in_cache[1]}/{in_cache[2]}"
    is_path = os.path.isabs(name) or name.startswith((".", "~")) or "://" in name  # noqa: PTH117
    return PurePath(name.partition("?")[0]).name if is_path else name


def _number(value: Any) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4g}" if isinstance(value, float) else ""
