"""Checking and tokenising every row, once, before any weights load."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from rollgrove.config.schema import DataConfig
from rollgrove.data.readers import Record
from rollgrove.errors import InputError
from rollgrove.text import count, excerpt, first_line
from rollgrove.types import Prompt


@dataclass(frozen=True)
class Dataset:
    prompts: list[Prompt]
    rows: int
    fingerprint: str

    @property
    def longest(self) -> int:
        return max(len(prompt.tokens) for prompt in self.prompts)


def build_dataset(
    key: str, records: Iterable[Record], tokenizer: PreTrainedTokenizerBase, config: DataConfig, *, needs_answer: bool
) -> Dataset:
    prompts, digest, rows = [], hashlib.sha256(), 0
    for rows, (where, row) in enumerate(records, 1):
        prompt, answer = row.get("prompt"), row.get("answer")
        if not prompt or not isinstance(prompt, str | list):
            raise InputError(f"{where} has no prompt. Its columns are {excerpt(list(row))}; add one named prompt.")
        if needs_answer and (answer is None or not str(answer).strip()):
            raise InputError(f"{where} has no answer, which the reward needs. Add one, or remove the row.")
        try:
            if isinstance(prompt, str) and not (config.chat_template and tokenizer.chat_template):
                tokens = tokenizer.encode(prompt)
            else:
                messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
                text = str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
                tokens, prompt = tokenizer.encode(text, add_special_tokens=False), messages[-1]["content"]
        except Exception as error:  # a chat template can raise anything
            raise InputError(f"{where} has a prompt that can't be tokenised: {first_line(error)}") from None
        digest.update(json.dumps([tokens, row], default=str).encode())
        if len(tokens) <= config.max_prompt_tokens:
            answer = str(answer) if isinstance(answer, int | float) else answer
            prompts.append(Prompt(rows - 1, tokens, prompt, answer, row))
    if not prompts:
        raise InputError(f"{key} has {count(rows, 'row')}, and none within data.max_prompt_tokens. Raise that limit.")
    return Dataset(prompts, rows, digest.hexdigest())
