"""A config's functions, model and data, checked against each other. No weights are read."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rollgrove.algorithms.algorithm import Algorithm, load_algorithm
from rollgrove.cluster.session import caller_is_connected, join_ray, require_ray
from rollgrove.config import Config
from rollgrove.data.columns import names_prompt
from rollgrove.data.dataset import PromptDataset
from rollgrove.data.prompts import AnswerUsage, PromptBuilder
from rollgrove.data.readers.sources import given_rows, read_source, source_names
from rollgrove.data.records import RowLocation, SourceRow
from rollgrove.data.rendering import PromptRenderer
from rollgrove.episodes.chat_format import ChatFormat
from rollgrove.episodes.loading import load_environment, load_tools
from rollgrove.episodes.runner import EpisodeSetup
from rollgrove.errors import InputError
from rollgrove.model.capabilities import expected_capabilities
from rollgrove.model.hardware import Hardware, find_hardware, visible_gpus
from rollgrove.model.loading.source import ModelSource, find_model
from rollgrove.model.lora import Adapter, find_adapter
from rollgrove.plan.budgets import Workload
from rollgrove.plan.placement import Placement
from rollgrove.preflight.memory_estimate import MemoryEstimate, estimate_memory
from rollgrove.preflight.user_objects import UserObjects
from rollgrove.rewards.functions import AnswerExtractor, LoadedFunction, load_extractor, load_rewards
from rollgrove.rewards.signature_checks import signature_notices
from rollgrove.utils.progress_bar import with_progress
from rollgrove.utils.text import excerpt


@dataclass(frozen=True)
class RunInputs:
    config: Config
    model_source: ModelSource
    adapter: Adapter | None
    algorithm: Algorithm | None
    """None for an evaluation, which trains nothing."""
    hardware: Hardware
    rewards: list[LoadedFunction]
    extractor: AnswerExtractor | None
    episodes: EpisodeSetup | None
    train_dataset: PromptDataset | None
    eval_datasets: list[PromptDataset]
    notices: list[str]

    @property
    def trained_parameters(self) -> int:
        return self.adapter.parameters if self.adapter else self.model_source.parameters

    def estimate_memory(self, prompts: int, samples_per_prompt: int) -> MemoryEstimate:
        """Given what training samples at one time, which is 0 where there is none."""
        config, evaluated = self.config, sum(map(len, self.eval_datasets))
        added = self.episodes.added_to_prompt if self.episodes else 0
        workload = Workload(
            longest_prompt=max(dataset.longest for dataset in (self.train_dataset, *self.eval_datasets) if dataset)
            + added,
            max_new_tokens=config.rollout.max_new_tokens,
            samples_per_prompt=max(samples_per_prompt, config.eval.samples_per_prompt if evaluated else 0),
            prompts_at_once=max(prompts, evaluated),
            multi_turn=self.episodes is not None,
        )
        if (context := self.model_source.context_length) is not None and workload.longest_sequence > context:
            room = context - workload.longest_prompt
            cure = f"Set it to {room:,} or less, or lower" if room > 0 else "Lower it and"
            raise InputError(
                f"rollout.max_new_tokens is {workload.max_new_tokens:,} and the longest prompt has {workload.longest_prompt:,} "
                f"tokens, but the model has only {context:,} positions. {cure} data.max_prompt_tokens."
            )
        return estimate_memory(
            self.model_source.config,
            self.model_source.parameters,
            workload,
            self.hardware,
            trains=self.train_dataset is not None,
            reference=self.algorithm is not None and self.algorithm.needs_reference_model,
            capabilities=expected_capabilities(self.model_source.meta_model, self.hardware, workload.longest_sequence),
            adapter=self.adapter.parameters if self.adapter else 0,
            quantized=self.adapter is not None and self.adapter.settings.quantize,
            placement=Placement(config) if self.train_dataset else None,
        )


def load_inputs(config: Config, user_objects: UserObjects, *, training: bool) -> RunInputs:
    """Quick checks come first, so that a slip is not found only after a million rows."""
    notices: dict[str, None] = {}

    def records(key: str, source: str) -> Iterator[SourceRow]:
        if key in user_objects.rows:
            return given_rows(key, user_objects.rows[key])
        return read_source(key, source, partial(names_prompt, config.data), notices.setdefault)

    eval_datasets = zip(source_names(config.data.eval or ()), config.data.eval or (), strict=True)
    parts = [("data.eval", name, records("data.eval", source)) for name, source in eval_datasets]
    if training:
        files = [records("data.train", source) for source in config.data.train]
        parts.insert(0, ("data.train", "train", itertools.chain(*files)))
    key, name, rows = parts[0]
    first = list(itertools.islice(rows, 1))
    parts[0] = key, name, itertools.chain(first, rows)

    columns = [str(column) for record in first for column in record.row]
    rewards = load_rewards(config, user_objects.functions, columns)
    for reward, entry in zip(rewards, config.reward.functions, strict=True):
        notices.update(dict.fromkeys(() if entry.arguments else signature_notices(reward)))
    extractor = load_extractor(config, rewards, user_objects.functions, columns)
    tools, environment = load_tools(config, user_objects.functions), load_environment(config, user_objects.functions)
    algorithm = load_algorithm(config.algorithm) if training else None
    hardware = _workers_hardware(Placement(config)) if training else find_hardware(config.model)
    source = find_model(config.model, user_objects.model, user_objects.tokenizer)
    adapter = find_adapter(config.model.lora, source.meta_model, source.path) if config.model.lora else None
    if not source.stop_ids and not config.rollout.stop:
        notices["the model has no end-of-text token, so every reply runs to the limit. Set rollout.stop."] = None

    renderer, episodes = PromptRenderer(source.tokenizer, config.data, [tool.schema for tool in tools]), None
    if config.episode.active:
        episodes = EpisodeSetup(
            config.episode, ChatFormat(source.tokenizer, renderer, source.stop_ids), tools, environment
        )
        episodes.chat.check(tools)
    if tools and not renderer.describes_tools:
        notices["the model's chat template knows no tools, so each prompt's first message describes them."] = None
    if environment and not any({"environment_reward", "environment"} & each.parameters.taken for each in rewards):
        notices["the environment's own rewards are not used. To use them, add environment to reward.functions."] = None
    vocabulary = source.config.get_text_config().vocab_size
    environment_reads_answer = environment is not None and "answer" in environment.taken
    datasets: list[PromptDataset] = []
    for key, name, rows in parts:
        voting = extractor if config.ttrl and key == "data.train" else None
        answers = _labels(voting, notices) if voting else _answers(rewards, extractor, environment_reads_answer)
        builder = PromptBuilder(config.data, renderer, vocabulary, answers)
        with with_progress(f"checking {key}", rows, lambda record: record.done) as watched:
            datasets.append(builder.build(key, name, watched))
        if marker := renderer.template_marker(datasets[-1][0].text):
            cure = "The template is applied again; to prevent that, set data.chat_template=false."
            notices[f"the first prompt of {key} already has the chat template's {marker}. {cure}"] = None
    train = datasets.pop(0) if training else None
    return RunInputs(
        config, source, adapter, algorithm, hardware, rewards, extractor, episodes, train, datasets, list(notices)
    )


def _workers_hardware(placement: Placement) -> Hardware:
    """The device of one worker."""
    placement.check(caller_is_connected())
    if placement.on_ray:
        require_ray(placement)
    if placement.on_ray and (placement.address or caller_is_connected()):
        with join_ray(placement.address):
            from rollgrove.cluster.resources import inspect_worker_hardware

            hardware = inspect_worker_hardware(placement)
    elif (hardware := find_hardware(placement.config.model)).device.type == "cuda":
        placement.check_gpus(len(visible_gpus()))
    if hardware.device.type == "cpu":  # they may all be on one machine
        return replace(hardware, free_bytes=hardware.free_bytes // placement.num_devices)
    return hardware


def _answers(rewards: Sequence[LoadedFunction], extractor: AnswerExtractor | None, needed: bool) -> AnswerUsage:
    graders = [
        (reward.name, extractor.grader if extractor and reward is extractor.reads_for else reward.traits.grader)
        for reward in rewards
        if reward.traits.grader
    ]

    def check(place: RowLocation, answer: Any) -> None:
        for name, grader in graders:
            if not grader.can_read(answer):
                raise InputError(
                    f"{place} has the answer {excerpt(answer, 100)}, which the reward {name} can't read, so no reply "
                    "could match it. Correct it, or choose another reward or data.answer_column."
                )

    wanted = needed or any("answer" in reward.parameters.taken for reward in rewards)
    return AnswerUsage(wanted, needed or any("answer" in reward.parameters.required for reward in rewards), check=check)


def _labels(extractor: AnswerExtractor, notices: dict[str, None]) -> AnswerUsage:
    """Under TTRL they feed only metrics, so a bad one stops nothing."""
    unreadable: list[RowLocation] = []

    def check(place: RowLocation, answer: Any) -> None:
        if not unreadable and not extractor.grader.can_read(answer):
            unreadable.append(place)
            notices[f"some labels can't be read, first at {place}, which makes the ttrl metrics less exact."] = None

    return AnswerUsage(wanted=True, hidden=True, check=check)
