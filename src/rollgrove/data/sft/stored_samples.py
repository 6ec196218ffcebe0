"""A sample that a run or an evaluation has saved, as a row for SFT (rejection sampling)."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from rollgrove.data.cells import BadRow, contains_ignoring_spaces
from rollgrove.data.chat_columns import AddNote
from rollgrove.data.records import SourceRow
from rollgrove.errors import InputError
from rollgrove.types import Demonstration, Prompt, Row
from rollgrove.utils.redaction import HIDDEN
from rollgrove.utils.saved_images import saved_images, without_repeated_placeholders
from rollgrove.utils.text import excerpt

_TOKEN_FIELDS = ("prompt_tokens", "tokens", "loss_mask")
# The fields that `Prompt.row` keeps.
_ROW_FIELDS = ("step", "dataset", "row_index", "sample", "reward")
_ENDING_NOTES = {
    "length": "the saved sample was truncated at its length limit, so it is trained without an end of turn.",
    "turns": "the saved episode was truncated at episode.max_turns.",
    "error": "the saved episode ended with an error.",
}


def is_stored_sample(row: Row) -> bool:
    return all(name in row for name in (*_TOKEN_FIELDS, "text", "finish_reason"))


def read_stored_sample(
    record: SourceRow, row_index: int, tokenizer: PreTrainedTokenizerBase, vocab_size: int, add_note: AddNote
) -> Prompt:
    """Return a prompt with the sample's own token ids and loss mask. Raise InputError for another vocabulary."""
    sample = record.row
    prompt_tokens, tokens, loss_mask = (sample[name] for name in _TOKEN_FIELDS)
    if not all(map(_is_list_of_ids, (prompt_tokens, tokens, loss_mask))) or len(tokens) != len(loss_mask):
        raise BadRow("is a damaged sample: it needs lists of token ids, and a loss_mask for each of its tokens.")
    if not prompt_tokens or not any(loss_mask):
        raise BadRow("is a sample with nothing to train on: it has no prompt, or no token that the model sampled.")

    try:
        images = saved_images(sample)
    except ValueError as error:
        raise BadRow(f"is a damaged sample: {error}.") from None

    as_shown = {**sample, "prompt_tokens": without_repeated_placeholders(prompt_tokens, images)}
    mismatch = _find_vocabulary_mismatch(as_shown, tokenizer, vocab_size)
    if mismatch:
        raise InputError(
            f"{record.location} was sampled by a model with another vocabulary than model.path: {mismatch}. Use a "
            "model with the same tokenizer, or copy the samples' texts into rows with a prompt and a completion."
        )
    if str(sample["finish_reason"]) in _ENDING_NOTES:
        add_note(f"{_ENDING_NOTES[sample['finish_reason']]} data.min_reward can leave out those with a low reward.")
    texts = str([sample.get(name) for name in ("prompt", "text", "turns", "messages")])
    if HIDDEN in texts and HIDDEN not in tokenizer.decode([*prompt_tokens, *tokens]):
        add_note(
            "a secret was redacted in the saved text. The token ids still hold it, so the model is trained on it. To "
            "prevent that, remove these lines."
        )

    whole_mask = [False] * len(prompt_tokens) + list(map(bool, loss_mask))
    demonstration = Demonstration([*prompt_tokens, *tokens], whole_mask, images)
    text = str(sample.get("prompt", ""))
    row = {name: sample.get(name) for name in _ROW_FIELDS}
    messages = [{"role": "user", "content": text}]
    answer = sample.get("label", sample.get("answer"))  # under TTRL, `answer` is the majority vote
    return Prompt(row_index, prompt_tokens, text, answer, row, messages, demonstrations=[demonstration], images=images)


def _is_list_of_ids(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, int) and item >= 0 for item in value)


def _last_reply(sample: Row) -> Any:
    """Return the text that the sample's tokens end with. An agent's `text` may be one that it has written itself."""
    if sample.get("branch") is None:
        return sample.get("text")
    turns = sample.get("turns")
    return turns[-1].get("content") if isinstance(turns, list) and turns and isinstance(turns[-1], dict) else None


def _find_vocabulary_mismatch(sample: Row, tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> str | None:
    """Describe a token id that the model lacks, or a saved text that the ids do not decode to."""
    largest = max(*sample["prompt_tokens"], *sample["tokens"])
    if largest >= vocab_size:
        return f"it has the token {largest}, and the model has only {vocab_size:,} tokens"

    texts = (
        ("rendered_prompt", sample.get("rendered_prompt"), "prompt_tokens"),
        ("text", _last_reply(sample), "tokens"),
    )
    for text_field, text, token_field in texts:
        if not text:
            continue
        # A completion can end in the middle of a character.
        parts = str(text).replace("\ufffd", HIDDEN).split(HIDDEN)
        decoded = ""
        for skip_special in (True, False):
            options = {"skip_special_tokens": skip_special, "clean_up_tokenization_spaces": False}
            decoded = str(tokenizer.decode(sample[token_field], **options))
            if all(contains_ignoring_spaces(decoded, part) for part in parts):
                break
        else:
            return f"its {text_field} is {excerpt(text, 80)}, but its ids give {excerpt(decoded, 80)}"
    return None
