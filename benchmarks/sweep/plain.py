"""The reference of the sweep: GRPO's log-probs and gradient from plain transformers, one sample at a time."""

import torch
from transformers import PreTrainedModel

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")


def plain_logprobs(model: PreTrainedModel, prompt_inputs: dict, completion: list[int]) -> torch.Tensor:
    inputs = {name: value for name, value in prompt_inputs.items() if name not in ("attention_mask", "labels")}
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([completion])[:, :-1]], 1)
    for name in inputs.keys() & _TOKEN_TYPES:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(completion) - 1))
    if "cross_attention_mask" in inputs:  # a new token sees the same images as the prompt's last token
        mask = inputs["cross_attention_mask"]
        inputs["cross_attention_mask"] = torch.cat([mask] + [mask[:, -1:]] * (len(completion) - 1), 1)
    logits = model(**inputs, use_cache=False).logits[0, -len(completion) :]
    return logits.float().log_softmax(-1)[range(len(completion)), completion]


def plain_step(model: PreTrainedModel, inputs: list[dict], samples: list[dict]) -> tuple[torch.Tensor, float]:
    """Return GRPO's gradient as one vector, and the largest error of the sampler's log-probs."""
    model.zero_grad()
    num_tokens = sum(len(sample["tokens"]) for sample in samples)
    errors = []
    for sample in samples:
        logprobs = plain_logprobs(model, inputs[sample["row_index"]], sample["tokens"])
        (-sample["advantage"] * logprobs.sum() / num_tokens).backward()
        errors.append(logprobs.detach() - torch.tensor(sample["logprobs"]))
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in model.parameters()]
    return torch.cat([gradient.flatten() for gradient in gradients]), float(torch.cat(errors).abs().max())


def weights_reached_by(model: PreTrainedModel, prompt_inputs: dict) -> set[str]:
    """Return the names of the weights that get a gradient from this prompt."""
    model.zero_grad()
    plain_logprobs(model, prompt_inputs, [5, 6]).sum().backward()
    return {name for name, weight in model.named_parameters() if weight.grad is not None}


def change_last_bits(model: PreTrainedModel) -> None:
    """Change each weight by about as much as rounding does."""
    for weight in model.parameters():
        weight.detach().mul_(1 + torch.finfo(torch.float32).eps * torch.randn_like(weight))
