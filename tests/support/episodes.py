"""A tokenizer, tool calls and an environment for tests of multi-turn episodes."""

import json
import string
import threading

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

# Like Qwen3's: it describes tools, and drops the thoughts of earlier turns.
TEMPLATE = (
    "{% if tools %}<s>system {{ tools | tojson }}<eos>{% endif %}{% for m in messages %}<s>{{ m.role }} "
    "{{ m.content.split('</think>')[-1] }}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}"
    "</tool_call>{% endfor %}<eos>\n{% endfor %}{% if add_generation_prompt %}<s>assistant {% endif %}"
)


def letters(template=TEMPLATE):
    """Return a tokenizer with one token for each character. Its one merge, "ab", reveals any re-tokenization."""
    tokens = ["<eos>", "<s>", *string.printable, "ab"]
    backend = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [("a", "b")]))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(tokens[:2])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    tokenizer.chat_template = template
    return tokenizer


def call(name, **arguments):
    """Return the text of a tool call."""
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Chatty:
    """An environment that answers every assistant turn, and rewards the share of digits in it."""

    def __init__(self, opening=None):
        self.opening = opening
        self.thread = threading.get_ident()

    def reset(self, row):
        return self.opening

    def step(self, completion):
        assert threading.get_ident() == self.thread
        return "=" * (1 + len(completion) % 7), sum(map(str.isdigit, completion)) / max(1, len(completion))
