"""A config's functions, model and data, checked against each other. No weights are read."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rollgrove.cluster.session import caller_is_connected, joined, require_ray
from rollgrove.config import Config
from rollgrove.data.columns import names_prompt
from rollgrove.data.dataset import Dataset
from rollgrove.data.prompts import Answers, PromptBuilder
from rollgrove.data.readers.sources import given_rows, read_source, source_names
from rollgrove.data.records import Place, Record
from rollgrove.data.rendering import Renderer
from rollgrove.episodes.chat_format import Chat
from rollgrove.episodes.loading import load_environment, load_tools
from rollgrove.episodes.runner import Episodes
from rollgrove.errors import InputError
from rollgrove.learner.custom import OwnParts, load_own_parts
from rollgrove.model.capabilities import expected_route
from rollgrove.model.hardware import Hardware, find_hardware, visible_gpus
from rollgrove.model.loading.source import ModelSource, find_model
from rollgrove.model.lora import Adapter, find_adapter
from rollgrove.plan.budgets import Workload
from rollgrove.plan.placement import Placement
from rollgrove.preflight.memory_estimate import Footprint, estimate_footprint
from rollgrove.preflight.user_objects import Given
from rollgrove.rewards.functions import Extractor, Function, load_extractor, load_rewards
from rollgrove.rewards.signature_checks import foreign_habits
from rollgrove.utils.progress_bar import with_progress
from rollgrove.utils.text import excerpt


@dataclass(frozen=True)
class Inputs:
    config: Config
    source: ModelSource
    adapter: Adapter | None
    own: OwnParts
    hardware: Hardware
    rewards: list[Function]
    extractor: Extractor | None
    episodes: Episodes | None
    train: Dataset | None
    held_out: list[Dataset]
    notices: list[str]

    @property
    def trained_parameters(self) -> int:
        return self.adapter.parameters if self.adapter else self.source.parameters

    def footprint(self, prompts: int, samples_per_prompt: int) -> Footprint:
        """Given what training samples at one time, which is 0 where there is none."""
        config, evaluated = self.config, sum(map(len, self.held_out))
        added = self.episodes.added_to_prompt if self.episodes else 0
        work = Workload(
            longest_prompt=max(dataset.longest for dataset in (self.train, *self.held_out) if dataset) + added,
            max_new_tokens=config.rollout.max_new_tokens,
            samples_per_prompt=max(samples_per_prompt, config.eval.samples_per_prompt if evaluated else 0),
            prompts_at_once=max(prompts, evaluated),
            turns=self.episodes is not None,
        )
        if (context := self.source.context) is not None and work.longest_sequence > context:
            room = context - work.longest_prompt
            cure = f"Set it to {room:,} or less, or lower" if room > 0 else "Lower it and"
            raise InputError(
                f"rollout.max_new_tokens is {work.max_new_tokens:,} and the longest prompt has {work.longest_prompt:,} "
                f"tokens, but the model has only {context:,} positions. {cure} data.max_prompt_tokens."
            )
        return estimate_footprint(
            self.source.config,
            self.source.parameters,
            work,
            self.hardware,
            trains=self.train is not None,
            reference=config.algorithm.kl_coef > 0,
            route=expected_route(self.source.shell, self.hardware, work.longest_sequence),
            adapter=self.adapter.parameters if self.adapter else 0,
            quantized=self.adapter is not None and self.adapter.settings.quantize,
            placement=Placement(config) if self.train else None,
        )


def load_inputs(config: Config, given: Given, *, training: bool) -> Inputs:
    """Quick checks come first, so that a slip is not found only after a million rows."""
    notices: dict[str, None] = {}

    def records(key: str, source: str) -> Iterator[Record]:
        if key in given.rows:
            return given_rows(key, given.rows[key])
        return read_source(key, source, partial(names_prompt, config.data), notices.setdefault)

    held_out = zip(source_names(config.data.eval or ()), config.data.eval or (), strict=True)
    parts = [("data.eval", name, records("data.eval", source)) for name, source in held_out]
    if training:
        files = [records("data.train", source) for source in config.data.train]
        parts.insert(0, ("data.train", "train", itertools.chain(*files)))
    key, name, rows = parts[0]
    first = list(itertools.islice(rows, 1))
    parts[0] = key, name, itertools.chain(first, rows)

    columns = [str(column) for record in first for column in record.row]
    rewards = load_rewards(config, given.functions, columns)
    for reward, entry in zip(rewards, config.reward.functions, strict=True):
        notices.update(dict.fromkeys(() if entry.arguments else foreign_habits(reward)))
    extractor = load_extractor(config, rewards, given.functions, columns)
    tools, environment = load_tools(config, given.functions), load_environment(config, given.functions)
    own = load_own_parts(config.algorithm) if training else OwnParts()
    hardware = _workers_hardware(Placement(config)) if training else find_hardware(config.model)
    source = find_model(config.model, given.model, given.tokenizer)
    adapter = find_adapter(config.model.lora, source.shell, source.path) if config.model.lora else None
    if not source.stop_ids and not config.rollout.stop:
        notices["the model has no end-of-text token, so every reply runs to the limit. Set rollout.stop."] = None

    renderer, episodes = Renderer(source.tokenizer, config.data, [tool.schema for tool in tools]), None
    if config.episode.active:
        episodes = Episodes(config.episode, Chat(source.tokenizer, renderer, source.stop_ids), tools, environment)
        episodes.chat.check(tools)
    if tools and not renderer.describes_tools:
        notices["the model's chat template knows no tools, so each prompt's first message describes them."] = None
    if environment and not any({"environment_reward", "environment"} & each.parameters.taken for each in rewards):
        notices["the environment's own rewards are not used. To use them, add environment to reward.functions."] = None
    vocabulary = source.config.get_text_config().vocab_size
    environment_reads_answer = environment is not None and "answer" in environment.taken
    datasets: list[Dataset] = []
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
    return Inputs(config, source, adapter, own, hardware, rewards, extractor, episodes, train, datasets, list(notices))


def _workers_hardware(placement: Placement) -> Hardware:
    """The device of one worker."""
    placement.check(caller_is_connected())
    if placement.on_ray:
        require_ray(placement)
    if placement.on_ray and (placement.address or caller_is_connected()):
        with joined(placement.address):
            from rollgrove.cluster.resources import survey

            hardware = survey(placement)
    elif (hardware := find_hardware(placement.config.model)).device.type == "cuda":
        placement.check_gpus(len(visible_gpus()))
    if hardware.device.type == "cpu":  # they may all be on one machine
        return replace(hardware, free_bytes=hardware.free_bytes // placement.devices)
    return hardware


def _answers(rewards: Sequence[Function], extractor: Extractor | None, needed: bool) -> Answers:
    graders = [
        (reward.name, extractor.grader if extractor and reward is extractor.reads_for else reward.traits.grader)
        for reward in rewards
        if reward.traits.grader
    ]

    def check(place: Place, answer: Any) -> None:
        for name, grader in graders:
            if not grader.can_read(answer):
                raise InputError(
                    f"{place} has the answer {excerpt(answer, 100)}, which the reward {name} can't read, so no reply "
                    "could match it. Correct it, or choose another reward or data.answer_column."
                )

    wanted = needed or any("answer" in reward.parameters.taken for reward in rewards)
    return Answers(wanted, needed or any("answer" in reward.parameters.required for reward in rewards), check=check)


def _labels(extractor: Extractor, notices: dict[str, None]) -> Answers:
    """Under TTRL they feed only metrics, so a bad one stops nothing."""
    unreadable: list[Place] = []

    def check(place: Place, answer: Any) -> None:
        if not unreadable and not extractor.grader.can_read(answer):
            unreadable.append(place)
            notices[f"some labels can't be read, first at {place}, which makes the ttrl metrics less exact."] = None

    return Answers(wanted=True, hidden=True, check=check)
