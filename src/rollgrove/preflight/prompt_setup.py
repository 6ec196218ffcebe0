"""Setting up the rendering of a run's prompts: checking `data.chat_template_kwargs`, and fixing the template's date."""

import itertools
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from transformers import PreTrainedTokenizerBase

from rollgrove.config import Config
from rollgrove.data.cells import BadRow, PromptTemplate
from rollgrove.data.chat_template import DUMMY_QUESTION, REFERENCE_DATE, ChatTemplate
from rollgrove.data.columns import normalize_name
from rollgrove.data.dataset import TemplateDates
from rollgrove.data.prompts import PromptSetup
from rollgrove.data.rendering import PromptRenderer, common_prefix_length
from rollgrove.data.sft.demonstrations import DemonstrationSetup
from rollgrove.data.sft.replies import TurnMarkers
from rollgrove.errors import InputError
from rollgrove.model.loading.source import ModelSource
from rollgrove.preflight.data_sources import AddNotice
from rollgrove.preflight.earlier_runs import EarlierRun
from rollgrove.preflight.user_objects import UserObjects

# Every field of this date differs from that of REFERENCE_DATE.
_OTHER_DATE = datetime(1998, 12, 22, 13, 24, 35)
_MAX_RUN_AGE_DAYS = 3650
# The template's words before a date tell it from a date in the user's text.
_CONTEXT_CHARACTERS = 12
_SAMPLES_TO_SEARCH = 4


def set_up_prompts(
    config: Config,
    model_source: ModelSource,
    tool_schemas: Sequence[dict[str, Any]],
    earlier_runs: Sequence[EarlierRun],
    user_objects: UserObjects,
    add_notice: AddNotice,
) -> PromptSetup:
    """Return the setup for a run's datasets. A run that continues one of `earlier_runs` takes over its date."""
    renderer = PromptRenderer(model_source.tokenizer, config.data, tool_schemas)
    template = renderer.template
    if template:
        # A resumed run must keep its settings, including those that an earlier release accepted.
        accepted = {name for run in earlier_runs for name in run.experiment.get("data.chat_template_kwargs", {})}
        if user_objects.allows_unread_template_kwargs:
            accepted.update(config.data.chat_template_kwargs)
        _check_template_kwargs(template, config.data.chat_template_kwargs, accepted, add_notice)

    dates = None
    changes = []
    if tool_schemas:
        changes.append("the tools are described by the schemas of transformers.utils.get_json_schema")
    if template and template.reads_date:
        stored_dates = [run.dates for run in earlier_runs if run.dates]
        dates = stored_dates[0] if stored_dates else TemplateDates(renderer.date, REFERENCE_DATE)
        if not stored_dates and earlier_runs and earlier_runs[0].is_version_1 and _writes_date(renderer):
            date = _find_version_1_date(earlier_runs[0], renderer, model_source.tokenizer)
            if date is None:
                date = datetime.fromtimestamp(int((earlier_runs[0].folder.path / "run.json").stat().st_mtime))
                changes.append("the date in the prompts was not stored, and is taken from the time of run.json")
            # Hash the real date, as the run did before, so that its fingerprints and `eval/test_id` stay the same.
            dates = TemplateDates(date, date)
        renderer = renderer.with_date(dates.prompt)
        if _writes_date(renderer):
            add_notice(f"the chat template writes the date. It stays {dates.prompt:%Y-%m-%d} for the whole run.")

    version_1_renderer = renderer.as_in_version_1() if any(run.is_version_1 for run in earlier_runs) else None
    vocab_size = model_source.config.get_text_config().vocab_size
    demonstrations = _set_up_demonstrations(config, model_source) if config.is_sft else None
    return PromptSetup(config.data, renderer, vocab_size, dates, version_1_renderer, changes, demonstrations)


def _set_up_demonstrations(config: Config, model_source: ModelSource) -> DemonstrationSetup:
    """Return the setup of SFT. `model_source` must have the chat template's end of turn, from `for_chat`."""
    template = config.data.prompt_template
    column = config.data.completion_column or "completion"
    if template and normalize_name(column) in map(normalize_name, PromptTemplate(template).fields):
        raise InputError(
            f"data.prompt_template has {{{column}}}, so each prompt would give its completion away. Remove it."
        )

    tokenizer = model_source.tokenizer
    stops = [tokenizer.eos_token, model_source.end_of_turn_text]
    stops += [tokenizer.decode([token]) for token in sorted(model_source.stop_ids)]
    stop_texts = list(dict.fromkeys(str(stop) for stop in stops if stop))
    if not stop_texts:
        raise InputError(
            f"model.path is {model_source.path}, which has no end-of-text token, so SFT can't teach it to end a "
            "completion. Set the eos_token of its tokenizer."
        )

    max_tokens = config.data.max_sequence_tokens
    context_length = model_source.context_length
    if max_tokens and context_length and max_tokens > context_length:
        raise InputError(
            f"data.max_sequence_tokens is {max_tokens:,}, but the model has only {context_length:,} positions. Lower "
            "it, or leave it out."
        )
    return DemonstrationSetup(
        tokenizer,
        TurnMarkers(stop_texts, eos=stop_texts[0], thinking_formats=model_source.thinking_formats),
        max_tokens=max_tokens or context_length,
        limit_name="data.max_sequence_tokens" if max_tokens else "the model's context length",
        optional_in=["data.eval"] if config.reward.functions else [],
    )


def _check_template_kwargs(
    template: ChatTemplate, kwargs: dict[str, Any], accepted: set[str], add_notice: AddNotice
) -> None:
    """Raise InputError for a key that the template never reads. One of the `accepted` keys only gets a notice."""
    for name, value in kwargs.items():
        if name not in template.variables:
            message = (
                f"data.chat_template_kwargs has {name}, which the model's chat template never reads."
                f"{template.variable_hint(name)}"
            )
            if name not in accepted:
                raise InputError(message)
            add_notice(message)
        elif isinstance(value, str) and value.lower() in ("true", "false"):
            as_boolean: dict[str, Any] = {name: value.lower() == "true"}
            if template.try_render([DUMMY_QUESTION], **as_boolean) != template.try_render([DUMMY_QUESTION]):
                add_notice(
                    f"data.chat_template_kwargs.{name} is the text {value!r}, which the chat template does not take "
                    f"for the value {value.lower()}. Remove the quotes."
                )


def _dummy_prompt(renderer: PromptRenderer, date: datetime) -> str:
    try:
        return renderer.with_date(date).text(renderer.messages("0"))
    except BadRow:
        return ""


def _writes_date(renderer: PromptRenderer) -> bool:
    return _dummy_prompt(renderer, REFERENCE_DATE) != _dummy_prompt(renderer, _OTHER_DATE)


def _find_version_1_date(
    run: EarlierRun, renderer: PromptRenderer, tokenizer: PreTrainedTokenizerBase
) -> datetime | None:
    """Return the day that the stored prompts of a version 1 run show, or None if they show none."""
    # The plan has the first prompt as a Python literal, without its middle if it is long.
    texts = [text.replace("\\n", "") for label, text in run.plan.get("in_words", []) if label == "prompt"]
    for sample in itertools.islice(run.samples(), _SAMPLES_TO_SEARCH):
        texts.append(str(tokenizer.decode(sample["prompt_tokens"])))
    stored_text = _letters_and_digits("".join(texts))

    first = _dummy_prompt(renderer, REFERENCE_DATE)
    second = _dummy_prompt(renderer, _OTHER_DATE)
    start = max(0, common_prefix_length(first, second) - _CONTEXT_CHARACTERS)
    suffix_length = common_prefix_length(first[::-1], second[::-1])
    # The run may have begun in a time zone that is ahead of this one.
    latest = renderer.date.replace(hour=0, minute=0, second=0) + timedelta(days=2)
    for age in range(_MAX_RUN_AGE_DAYS):
        date = latest - timedelta(days=age)
        text = _dummy_prompt(renderer, date)
        if _letters_and_digits(text[start : len(text) - suffix_length]) in stored_text:
            return date
    return None


def _letters_and_digits(text: str) -> str:
    """Remove the spaces and punctuation, which decoding and quoting may have changed."""
    return re.sub(r"\W", "", text)
