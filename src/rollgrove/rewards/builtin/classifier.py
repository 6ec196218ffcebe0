"""The `reward_model` reward, which scores a conversation with a sequence classifier that has one output."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from rollgrove.types import Message
from rollgrove.utils.text import error_summary


def reward_model(completion: str, messages: Sequence[Message], model: str, device: str = "cpu") -> float:
    """Return the model's score. The input uses its chat template, or else is the pair (prompt, completion)."""
    import torch  # not at the top, so that a reward worker without a model starts quickly

    classifier, tokenizer = load_reward_model(model, device)
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template([*messages, {"role": "assistant", "content": completion}], tokenize=False)
        inputs = tokenizer(text, add_special_tokens=False, return_tensors="pt", verbose=False)
    else:
        prompt = "\n\n".join(message["content"] for message in messages)
        inputs = tokenizer([prompt], [completion], return_tensors="pt", verbose=False)

    length = inputs["input_ids"].shape[1]
    limit = min(getattr(classifier.config, "max_position_embeddings", None) or length, tokenizer.model_max_length)
    if length > limit:
        raise ValueError(f"the input has {length:,} tokens, but {model} takes at most {limit:,}. It is not truncated.")
    with torch.inference_mode():
        return float(classifier(**inputs.to(device)).logits)


@cache
def load_reward_model(model: str, device: str) -> tuple[Any, Any]:
    """Return the classifier and its tokenizer. Each process loads them once."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    dtype = torch.float32 if device == "cpu" else "auto"
    loaded: Any = AutoModelForSequenceClassification.from_pretrained(
        model, dtype=dtype, output_loading_info=True, trust_remote_code=False
    )
    classifier, loading_info = loaded
    missing_weights = sorted(loading_info["missing_keys"])
    if missing_weights:
        raise ValueError(
            f"{model} lacks the weight {missing_weights[0]}, so it is not a trained reward model, and its scores "
            "would be random"
        )
    return classifier.to(device).eval(), AutoTokenizer.from_pretrained(model, trust_remote_code=False)


def check_reward_model(model: str, device: str) -> None:
    """Check the model's config and the device, without loading the weights. Raise `ValueError` if one is wrong."""
    import torch
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        torch.empty(0, device=device)
    except Exception as error:  # the hub and torch raise many types of error
        raise ValueError(f"{model} can't be loaded on {device} ({error_summary(error)})") from None
    if config.num_labels != 1:
        raise ValueError(f"{model} has {config.num_labels} outputs, but a reward model must have exactly one")
