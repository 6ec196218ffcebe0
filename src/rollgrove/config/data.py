"""The `data` config section."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, field_validator

from rollgrove.config.base import (
    NonEmptyStr,
    NonEmptyStrs,
    OneOrMore,
    PositiveInt,
    Section,
)
from rollgrove.utils.encoding import is_text_codec


class DataConfig(Section):
    """The `data` section: where the prompts come from, and how they are formatted."""

    train: Annotated[tuple[NonEmptyStr, ...], OneOrMore] = ()
    """The training dataset: files, globs or hub datasets of prompts, concatenated in order (verl: `train_files`).
    Required, unless the config has `tasks`."""
    eval: NonEmptyStrs | None = None
    """The eval (validation) sets, scored before, during and after training. Each entry also gets its own metrics (verl:
    `val_files`)."""
    encoding: NonEmptyStr | None = None
    """The encoding of text files that are not UTF-8 and have no byte order mark, such as `cp1251`. Default: a guess,
    which `rollgrove plan` names."""
    prompt_column: NonEmptyStr | None = None
    """The column that holds the prompt (verl: `prompt_key`). Use a dot for a nested value. Default: detected from the
    column names."""
    answer_column: NonEmptyStr | None = None
    """The column that holds the ground-truth answer. Default: detected from the column names."""
    image_column: NonEmptyStr | Literal[False] | None = None
    """The column that holds a row's image or its list of images (verl: `image_key`). `false` turns images off. Default:
    `images` or `image`, if the model reads images."""
    fetch_image_urls: bool = False
    """Whether to download the images that the data gives as `http` or `https` URLs."""
    max_image_pixels: PositiveInt = 64_000_000
    """The largest image that is accepted, as width × height. The model's processor makes accepted images smaller."""
    completion_column: NonEmptyStr | None = None
    """For `sft`: the column that holds the completion to train on. Default: `completion`, or else the assistant's turns
    in the prompt's messages."""
    min_reward: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """For `sft` on saved samples (rejection sampling): train only on the samples with at least this reward."""
    prompt_template: NonEmptyStr | None = None
    """A template that replaces the last user message. `{prompt}` and `{column}` are filled in."""
    system_prompt: NonEmptyStr | None = None
    """A system message to put before each prompt."""
    chat_template: bool = True
    """Whether to apply the tokenizer's chat template, if it has one. A text prompt then becomes one user message."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Extra variables for the chat template, such as `enable_thinking`."""
    chat_columns: Annotated[tuple[Literal["tools", "documents", "chat_template_kwargs"], ...], OneOrMore] = (
        "tools",
        "documents",
        "chat_template_kwargs",
    )
    """The columns that are passed to the chat template, in the rows that have them. `[]` passes only the messages."""
    bad_rows: Literal["refuse", "drop"] = "refuse"
    """The handling of rows that can't be used, such as those whose gold answer is missing or unreadable: list them all
    in an error (`refuse`), or leave them out with a notice (`drop`)."""
    max_prompt_tokens: PositiveInt = 1024
    """The maximum prompt length in tokens, including the chat template (verl, TRL: `max_prompt_length`)."""
    max_sequence_tokens: PositiveInt | None = None
    """For `sft`: the maximum length of a prompt with its completion, in tokens. A longer row is filtered out, or is an
    error with `data.overlong=refuse`. It is never truncated. Default: the model's context length (verl, TRL:
    `max_length`)."""
    overlong: Literal["drop", "refuse", "cut_left", "cut_right", "cut_middle"] = "drop"
    """The handling of longer prompts: filter them out (`drop`), raise an error (`refuse`), or truncate them
    (`cut_left`, `cut_right`, `cut_middle`). `rollgrove plan` counts them (verl: `filter_overlong_prompts`,
    `truncation`)."""
    shuffle: bool = True
    """Whether to shuffle the rows in each epoch."""
    drop_last: bool = False
    """Whether to drop the last step of an epoch if its batch is incomplete."""

    @field_validator("image_column", mode="before")
    @classmethod
    def _read_false(cls, value: object) -> object:
        """The command line gives text for a key that can be text."""
        return False if isinstance(value, str) and value.lower() == "false" else value

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        if name is not None and not is_text_codec(name):
            raise ValueError(
                f"data.encoding is {name}, which is not a text encoding that Python knows. Use a name such as cp1252, "
                "cp1251, shift_jis or gb18030."
            )
        return name
