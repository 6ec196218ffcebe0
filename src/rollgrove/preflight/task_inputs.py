"""Loading one task's functions and data. A config without `tasks` is one task.

The extractor is the function that finds a completion's final answer, for majority voting. A notice is an informational
line that is printed before a run.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rollgrove.config import Config
from rollgrove.config.tasks import about_task
from rollgrove.data.cells import IMAGE_MARKER
from rollgrove.data.dataset import PromptDataset
from rollgrove.data.prompts import AnswerUsage, PromptSetup
from rollgrove.episodes.agents.loading import load_agent
from rollgrove.episodes.chat_format import ChatFormat
from rollgrove.episodes.loading import load_environment, load_tools, tool_notices
from rollgrove.episodes.setup import EpisodeSetup
from rollgrove.errors import InputError
from rollgrove.model.loading.source import ModelSource
from rollgrove.preflight.agent_setup import set_up_agent, unseen_prompt_notices
from rollgrove.preflight.data_sources import (
    AddNotice,
    DataSource,
    open_data_sources,
    reward_answer_usage,
    ttrl_label_usage,
)
from rollgrove.preflight.earlier_runs import EarlierRun
from rollgrove.preflight.image_setup import RunImages, check_task_image_settings, image_input_for_requests
from rollgrove.preflight.prompt_setup import set_up_prompts
from rollgrove.preflight.user_objects import UserObjects
from rollgrove.rewards.functions import AnswerExtractor, LoadedFunction, load_extractor, load_rewards
from rollgrove.rewards.signature_checks import signature_notices


@dataclass(frozen=True)
class TaskInputs:
    """Everything that one task refers to, loaded and checked."""

    name: str | None
    config: Config
    """The result of `Config.for_task`."""
    rewards: list[LoadedFunction]
    extractor: AnswerExtractor | None
    episodes: EpisodeSetup | None
    train_dataset: PromptDataset | None
    eval_datasets: list[PromptDataset]

    @property
    def datasets(self) -> list[PromptDataset]:
        return [self.train_dataset, *self.eval_datasets] if self.train_dataset else self.eval_datasets


@contextlib.contextmanager
def naming_task(name: str | None) -> Iterator[None]:
    """Put the task's name before the message of an InputError."""
    try:
        yield
    except InputError as error:
        error.args = (about_task(name, str(error)),)
        raise


class TaskLoader:
    """Loads a task in two parts: its functions, which is quick, and then its data, which needs the tokenizer."""

    def __init__(
        self, name: str | None, config: Config, user_objects: UserObjects, add_notice: AddNotice, *, training: bool
    ) -> None:
        self.name = name
        self.config = config
        self._user_objects = user_objects
        self._add_run_notice = add_notice
        self._training = training

        functions = user_objects.functions
        self._sources = open_data_sources(config, user_objects, self._add_notice, training=training)
        # Under SFT, the rewards score only the eval sets.
        columns = self._sources[-1 if config.is_sft else 0].peek_columns()
        self._rewards = load_rewards(config, functions, columns)
        for reward, entry in zip(self._rewards, config.reward.functions, strict=True):
            if not entry.arguments:
                self._add_notice(*signature_notices(reward))
        self._extractor = load_extractor(config, self._rewards, functions, columns)
        self._tools = load_tools(config, functions)
        self._add_notice(*tool_notices(self._tools))
        self._environment = load_environment(config, functions)
        if self._environment:
            self._add_notice(*self._environment.notices)
        self._agent = load_agent(config, functions)

    def load_data(
        self, model_source: ModelSource, earlier_runs: Sequence[EarlierRun], images: RunImages
    ) -> tuple[TaskInputs, bool]:
        """Return the task's inputs, and whether its prompts are rendered with the chat template."""
        schemas = [tool.schema for tool in self._tools]
        setup = set_up_prompts(self.config, model_source, schemas, earlier_runs, self._user_objects, self._add_notice)
        setup = replace(setup, images=images.setup_for(self.config))
        episodes = self._set_up_episodes(model_source, setup)

        datasets = []
        for source in self._sources:
            dataset = source.build(setup, self._answer_usage(source), self._add_notice)
            if self.name:
                dataset.task = self.name
                dataset.name = f"{self.name}/{dataset.name}"
            datasets.append(dataset)
            marker = setup.renderer.leading_special_token(dataset[0].text.replace(IMAGE_MARKER, ""))
            if marker:
                self._add_notice(
                    f"the first prompt of {source.key} already has the chat template's {marker}. The template is "
                    "applied again; to prevent that, set data.chat_template=false."
                )
        check_task_image_settings(self.config, datasets, self._add_notice, training=self._training)
        if self._agent:
            self._add_notice(*unseen_prompt_notices(self._agent, datasets[0][0]))
        train_dataset = datasets.pop(0) if self._training else None
        inputs = TaskInputs(self.name, self.config, self._rewards, self._extractor, episodes, train_dataset, datasets)
        return inputs, setup.renderer.uses_chat_template

    def _set_up_episodes(self, model_source: ModelSource, setup: PromptSetup) -> EpisodeSetup | None:
        renderer = setup.renderer
        if not self.config.episode.active:
            return None
        if self._tools and not renderer.describes_tools:
            self._add_notice(
                "the model's chat template has no support for tools, so each prompt's first message describes them."
            )
        if self.config.is_sft and not self._rewards:  # The tools are only described. Nothing calls them.
            return None

        if self._agent:
            image_input = image_input_for_requests(self.config, setup.images, self._add_notice)
            return set_up_agent(
                self._agent, self.config, self._rewards, model_source, renderer, self._add_notice, image_input
            )
        chat_format = ChatFormat(model_source, renderer, setup.images.tokenizer)
        episodes = EpisodeSetup(self.config.episode, chat_format, self._tools, self._environment)
        chat_format.check(self._tools)
        reward_inputs = {name for reward in self._rewards for name in reward.parameters.inputs}
        if self._environment and reward_inputs.isdisjoint({"environment_reward", "environment"}):
            self._add_notice(
                "the environment's own rewards are not used. To use them, add environment to reward.functions."
            )
        return episodes

    def _answer_usage(self, source: DataSource) -> AnswerUsage:
        if source.key == "data.train" and self.config.ttrl and self._extractor:
            return ttrl_label_usage(self._extractor)
        environment_reads_answer = self._environment is not None and "answer" in self._environment.reset_inputs
        usage = reward_answer_usage(self._rewards, self._extractor, environment_reads_answer)
        if self._agent and "answer" in self._agent.inputs:
            return replace(usage, read_answers=True, required=usage.required or self._agent.needs_answer)
        return usage

    def _add_notice(self, *notices: str) -> None:
        for notice in notices:
            self._add_run_notice(about_task(self.name, notice))
