"""Deciding whether a run reads images, and checking its settings for images against the model and the data."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from rollgrove.config import Config
from rollgrove.data.chat_template import ChatTemplate
from rollgrove.data.dataset import PromptDataset
from rollgrove.data.images.reading import ImageSetup
from rollgrove.data.images.tokens import ImageTokenizer
from rollgrove.episodes.endpoint.images import ImageInput
from rollgrove.errors import InputError
from rollgrove.model.loading.processor_files import processor_chat_template
from rollgrove.model.loading.source import ModelSource
from rollgrove.model.vision.processor import placeholder_id, reads_images
from rollgrove.preflight.data_sources import AddNotice
from rollgrove.preflight.earlier_runs import EarlierRun


class RunImages:
    """The processor that all tasks of a run share. It is loaded when the first image is found."""

    def __init__(self, model_source: ModelSource, earlier_runs: Sequence[EarlierRun], *, resumes: bool) -> None:
        """`resumes` is true if the run continues one of `earlier_runs`, and does not only take its weights."""
        self._source = model_source
        self._is_vlm = reads_images(model_source.config)
        began_without_images = bool(earlier_runs) and not any(
            run.plan.get("rendering", {}).get("reads_images") for run in earlier_runs
        )
        self._keeps_old_prompts = began_without_images and (resumes or not self._is_vlm)

    def setup_for(self, config: Config) -> ImageSetup:
        """Return the setup of the task that has this config."""
        column = config.data.image_column
        if column is False:
            return ImageSetup(reason="data.image_column is false", is_silent=True)
        if not self._is_vlm:
            reason = f"the model {self._source.path} reads only text"
            if column:
                raise InputError(f"data.image_column is {column}, but {reason}. Remove it, or use another model.")
            return ImageSetup(reason=reason, refuses_markers=not self._keeps_old_prompts)
        if self._keeps_old_prompts and not column:
            return ImageSetup(reason="this run began without images, and only a new run can read them")
        tokenizer = cache(partial(self._load_tokenizer, config))
        return ImageSetup(tokenizer, placeholder_id=placeholder_id(self._source.config))

    def _load_tokenizer(self, config: Config) -> ImageTokenizer:
        self._source = self._source.with_image_processor(config.model)
        processor = self._source.image_processor
        assert processor is not None
        if not (config.data.chat_template and self._source.tokenizer.chat_template):
            return ImageTokenizer(processor, None)

        template = ChatTemplate(self._source.tokenizer, config.data.chat_template_kwargs)
        if not template.writes_images:  # Some models have a template for text, and their processor has another.
            tokenizer = copy.copy(self._source.tokenizer)
            tokenizer.chat_template = _processor_template(self._source) or tokenizer.chat_template
            template = ChatTemplate(tokenizer, config.data.chat_template_kwargs)
        if not template.writes_images:
            raise InputError(
                f"the chat template of {self._source.path} does not write a content part of the type image. Correct "
                "the template, or set data.chat_template=false. To use only text, set data.image_column=false."
            )
        return ImageTokenizer(processor, template)

    def with_processor(self, model_source: ModelSource) -> ModelSource:
        """Return a later state of the source, with the processor if any row has needed it."""
        loaded = self._source
        return replace(model_source, image_processor=loaded.image_processor, image_settings=loaded.image_settings)


def image_input_for_requests(config: Config, setup: ImageSetup, add_notice: AddNotice) -> ImageInput | None:
    """Return how the endpoint takes images, or None if it takes only text. A client can send some at any time."""
    if setup.tokenizer is None:
        return None
    try:
        return ImageInput(setup.tokenizer(), config.data.max_image_pixels)
    except InputError as error:
        if config.model.processor_kwargs:
            raise
        add_notice(f"a request with an image will be refused: {error}")
        return None


def _processor_template(model_source: ModelSource) -> Any:
    if model_source.user_processor:
        return model_source.user_processor.chat_template
    return processor_chat_template(model_source.processor_files, model_source.path)


def check_task_image_settings(
    config: Config, datasets: Sequence[PromptDataset], add_notice: AddNotice, *, training: bool
) -> None:
    if any(dataset.images.rows for dataset in datasets):
        return
    if config.data.image_column and training:
        raise InputError(
            f"data.image_column is {config.data.image_column}, but no row has an image in such a column. Correct the "
            "name, or remove it."
        )
    unused = config.changed("data.fetch_image_urls", "data.max_image_pixels")
    if unused and not config.episode.agent:
        add_notice(f"{unused}: no effect, since no image is read from the data.")


def model_image_notices(
    config: Config, model_source: ModelSource, train_datasets: Sequence[PromptDataset]
) -> list[str]:
    """Return notices for the model's settings that have no effect. Raise if the vision tower would get no gradient."""
    reason = "no image is read from the data"
    if not reads_images(model_source.config):
        reason = f"the model {model_source.path} reads only text"
    has_agent = bool(config.episode.agent or any(task.episode and task.episode.get("agent") for task in config.tasks))
    agent_may_send_images = has_agent and model_source.image_processor is not None
    may_get_images = agent_may_send_images or any(dataset.images.rows for dataset in train_datasets)
    if config.model.train_vision and train_datasets and not may_get_images:
        if model_source.image_processor:
            reason = "only data.eval has images"
        raise InputError(f"model.train_vision is true, but {reason}, so no vision tower would learn. Remove it.")
    names = ("processor_kwargs", "image_cache_gb")
    changed = config.model.model_dump(include=set(names), exclude_defaults=True)
    unused = ", ".join(f"model.{name}" for name in names if changed.get(name, {}) != {})
    return [f"{unused}: no effect, since {reason}."] if unused and not model_source.image_processor else []
