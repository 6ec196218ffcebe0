"""Recognising one prompt in the saved samples of different steps and runs."""

import json
from collections.abc import Mapping
from typing import Any

import xxhash

from rollgrove.utils.saved_images import saved_digests

_INSTRUCTION_ROLES = ("system", "developer")


def prompt_key(sample: Mapping[str, Any]) -> str:
    """Return a hash of what a saved sample was asked: its messages, its images and the gold answer.

    The key does not depend on the row number, the name of the dataset, the system prompt, the chat template or the
    tokenizer. It does depend on `data.prompt_template`, which is part of the saved text.

    Only the first sample of a group is sure to have `messages`, so take a group's key from that sample. Without
    `messages`, as in the first release, the conversation is the one user message in `prompt`. An agent's
    sample has saved its key, because its `messages` are the agent's and not the row's.
    """
    if isinstance(sample.get("prompt_key"), str):
        return str(sample["prompt_key"])
    messages = sample.get("messages") or [{"role": "user", "content": sample.get("prompt")}]
    conversation = [
        [message.get("role"), str(message.get("content")).strip()]
        for message in messages
        if message.get("role") not in _INSTRUCTION_ROLES
    ]
    # Under TTRL, `answer` is the majority vote, which changes from step to step.
    gold_answer = sample.get("label", sample.get("answer"))
    return xxhash.xxh3_64_hexdigest(json.dumps([conversation, gold_answer, *saved_digests(sample)]).encode())
