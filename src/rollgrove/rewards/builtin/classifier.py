"""The `reward_model` reward, which scores a conversation with a sequence classifier."""

from collections.abc import Sequence
from typing import Any

from rollgrove.rewards.builtin.conversation import conversation_to_rate
from rollgrove.types import Message


def reward_model(
    completion: str,
    messages: Sequence[Message],
    model: str,
    device: str = "cpu",
    *,
    label: str | int | None = None,
    include_thinking: bool = False,
    trust_remote_code: bool = False,
    history: Sequence[Message] | None = None,
    response: str | None = None,
) -> float:
    """Return the model's one output, or else the probability of the class `label`.

    The input uses the model's chat template, or else is the pair (prompt, reply). A run supplies `history`, which is
    `messages` with the earlier turns of an episode.
    """
    # These are not at the top, so that a reward worker without a model starts quickly.
    import torch

    from rollgrove.rewards.builtin.classifier_loading import label_index, load_reward_model

    classifier, tokenizer = load_reward_model(model, device, trust_remote_code)
    index = label_index(model, classifier.config, label)
    inputs = _tokenize(tokenizer, conversation_to_rate(history or messages, completion, response, include_thinking))
    length = inputs["input_ids"].shape[1]
    limit = min(getattr(classifier.config, "max_position_embeddings", None) or length, tokenizer.model_max_length)
    if length > limit:
        raise ValueError(f"the input has {length:,} tokens, but {model} takes at most {limit:,}. It is not truncated.")

    with torch.inference_mode():
        logits = classifier(**inputs.to(device)).logits.float().flatten()
    if index is None:
        return float(logits)
    if classifier.config.problem_type == "multi_label_classification":
        return float(logits[index].sigmoid())
    return float(logits.softmax(0)[index])


def _tokenize(tokenizer: Any, conversation: list[Message]) -> Any:
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(conversation, tokenize=False)
        return tokenizer(text, add_special_tokens=False, return_tensors="pt", verbose=False)
    *earlier, reply = (message["content"] for message in conversation)
    return tokenizer(["\n\n".join(earlier)], [reply], return_tensors="pt", verbose=False)
