"""A byte-level tokenizer for any chat template, and a tiny model that has learned fixed completions."""

import importlib.util
import re
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support.models import tiny_model

CHATML = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HELLO = [{"role": "user", "content": "hi"}]
# Found without importing trl, which takes seconds.
TRL_TEMPLATES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted(Path(importlib.util.find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))
}


def markers_in(text):
    """Return the tags that a real tokenizer for this text would have as special tokens."""
    return sorted(set(re.findall(r"<[^<>\s'\"{}~+]+>|\[/?[A-Z_]{4,}\]", text)))


def byte_tokenizer(template=CHATML, eos="<|im_end|>", special=None):
    """Return a tokenizer with a token for each byte. By default, the template's tags are its special tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<bos>", eos, *(markers_in(template or "") if special is None else special)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token=eos, pad_token="<bos>", chat_template=template
    )


def save_chat_model(folder, tokenizer, completions=(), prompt=None):
    """Save a tiny model. It has learned to continue `prompt`, by default the chat HELLO, with `completions`."""
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    model = tiny_model(vocab_size=len(tokenizer), initializer_range=0.02, attention_dropout=0.0, **ids)
    if completions:
        prompt = prompt or tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, tokenize=False)
        batch = tokenizer([prompt + completion for completion in completions], padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        labels[:, : len(tokenizer.encode(prompt))] = -100
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for _ in range(120):
            model(batch.input_ids, attention_mask=batch.attention_mask, labels=labels).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
