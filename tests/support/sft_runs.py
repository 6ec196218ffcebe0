"""A tiny chat model and rows for SFT, and SFT's loss the plain way, without any of rollgrove's code."""

import torch

from support.chat_models import byte_tokenizer
from support.models import tiny_model
from support.reference import logprobs
from support.sft_data import assistant, user

# Like Qwen3's template, this one drops the thinking of earlier turns.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content if loop.last else message.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONVERSATIONS = [
    [user("1+1="), assistant("2")],
    [user("1+2="), assistant("3"), user("and 4?"), assistant("That makes 7 in all.")],
    [user("2+2="), assistant("<think>two twos</think>4"), user("sure?"), assistant("<think>hm</think>yes")],
    [{"role": "system", "content": "Be brief."}, user("9+9="), assistant("18")],
]
ROWS = [{"messages": messages} for messages in CONVERSATIONS]


def save_sft_model(folder):
    tokenizer = byte_tokenizer(TEMPLATE)
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    model = tiny_model(vocab_size=len(tokenizer), attention_dropout=0.0, max_position_embeddings=512, **ids)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def assistant_turns(rows):
    """Return the tokens from which each assistant's turn is sampled, and the turn's own."""
    tokenizer = byte_tokenizer(TEMPLATE)
    pairs = []
    for messages in (row["messages"] for row in rows):
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, tokenize=False)
                pairs.append((tokenizer.encode(prompt), tokenizer.encode(message["content"] + "<|im_end|>")))
    return pairs


def plain_loss(model, rows):
    """Return the mean cross-entropy, from one padded batch that has a sequence for each turn."""
    return -torch.cat(logprobs(model, assistant_turns(rows))).mean()
