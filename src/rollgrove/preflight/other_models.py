"""The checks and the plan's lines for a run's other models: the teacher, the KL reference and the critic.

Only training needs these models, so `eval`, `try` and `export` work without them.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rollgrove.config.model import TeacherConfig
from rollgrove.errors import InputError
from rollgrove.model.loading.other_models import OtherModel, Role, find_other_model, other_model_paths
from rollgrove.model.loading.source import ModelSource
from rollgrove.plan.budgets import MemoryBudgets
from rollgrove.preflight.inputs import RunInputs
from rollgrove.preflight.memory_estimate import MemoryEstimate
from rollgrove.utils.text import LabelledLines, excerpt, format_bytes, pluralize

_LABELS: dict[Role, str] = {"teacher": "teacher", "reference": "KL ref", "critic": "critic"}


def with_other_models(inputs: RunInputs, *, for_target: bool = False, has_tokenizer: bool = True) -> RunInputs:
    """Return the inputs with the other models that the config names, each checked against the policy.

    A plan for other hardware (`for_target`) needs only their configs. `has_tokenizer` is false if it lacks the policy's
    tokenizer.
    """
    config = inputs.config
    policy = inputs.model_source
    models = {}
    notices = []
    for role, path in other_model_paths(config).items():
        trust = config.model.trust_remote_code
        can_compare = has_tokenizer
        try:
            model = find_other_model(role, path, trust, needs_weights=not for_target)
        except InputError as error:
            if not (for_target and "tokenizer" in str(error)):
                raise
            model = find_other_model(role, path, trust, policy.tokenizer, needs_weights=False)
            can_compare = False

        if can_compare:
            _check_vocabulary(model, policy)
            notices += _format_notices(model, inputs)
        else:
            notices.append(f"a tokenizer is missing, so the vocabulary of {model.key} was not checked.")
        notices += _same_model_notices(model, inputs)
        if policy.image_processor is not None:
            model = model.with_images_of(policy, config.model)
        notices += [notice for notice in model.source.notices if notice not in inputs.notices]
        models[role] = model
    return replace(inputs, other_models=models, notices=[*inputs.notices, *notices])


def other_model_lines(inputs: RunInputs, memory: MemoryEstimate, budgets: MemoryBudgets) -> LabelledLines:
    lines = []
    for role, model in inputs.other_models.items():
        source = model.source
        estimate = memory.other_models[role]
        size = format_bytes(estimate.weights_and_optimizer)
        if estimate.compute.run.num_ranks > 1:
            size += " on each rank"
        parts = [f"{source.path}: {source.config.model_type}, {source.parameters:,} parameters"]
        if role == "critic":
            parts.append("its score head is the value head" if model.has_score_head else "a value head of zeros")
            adapter = model.adapter(inputs.adapter)
            if adapter:
                parts.append(f"LoRA of rank {adapter.config.r} with {adapter.parameters:,} parameters")
            parts.append(f"{size} with its optimizer")
        else:
            parts.append(f"frozen, {size}, offloaded to host memory" if budgets.offload else f"frozen, {size}")
        if role == "teacher" and inputs.config.teacher:
            parts.append(_describe_term(inputs.config.teacher))
        if estimate.capabilities.fallback_reason:
            parts.append(describe_fallback(role, estimate.capabilities.fallback_reason))
        lines.append((_LABELS[role], "; ".join(parts)))
    return lines


def describe_fallback(role: Role, reason: str) -> str:
    """Say that a model uses the fallback path: its own forward pass, one sequence at a time."""
    effect = "it and the policy train on" if role == "critic" else "it scores"
    return f"it uses the fallback path, because {reason}, so {effect} one sample at a time"


def other_models_json(inputs: RunInputs, memory: MemoryEstimate) -> dict[str, Any]:
    """Return the part of `plan --json` that has the other models. It is empty for a run that has none."""
    models = {
        role: {
            "path": model.source.path,
            "model_type": model.source.config.model_type,
            "parameters": model.source.parameters,
            "memory": memory.other_models[role].weights_and_optimizer,
            "fast_path": memory.other_models[role].capabilities.fallback_reason is None,
        }
        for role, model in inputs.other_models.items()
    }
    return {"other_models": models} if models else {}


def _describe_term(teacher: TeacherConfig) -> str:
    text = f"its term has weight {teacher.weight:g}"
    return f"{text}, with log-ratios clipped to ±{teacher.clip:g}" if teacher.clip else text


def _check_vocabulary(model: OtherModel, policy: ModelSource) -> None:
    """Refuse a model that would read the policy's token ids as other tokens."""
    source = model.source
    own_ids = source.tokenizer.get_vocab()
    policy_ids = policy.tokenizer.get_vocab()
    # A reward model often has an added padding token. That is harmless, since a critic only reads the policy's tokens.
    tokens = policy_ids if model.role == "critic" else policy_ids | own_ids
    different = [token for token in tokens if own_ids.get(token) != policy_ids.get(token)]
    if different:
        token = min(different, key=lambda each: (tokens[each], each))
        raise InputError(
            f"{model.key} is {source.path}, which has another vocabulary than model.path. They differ in "
            f"{pluralize(len(different), 'token')}: for example, {excerpt(token)} has {_id_text(own_ids.get(token))} "
            f"there, and {_id_text(policy_ids.get(token))} in model.path. It must read the policy's token ids, so use "
            "a model with the same tokenizer."
        )

    needed_rows = min(max(policy_ids.values()) + 1, policy.vocabulary_rows)
    if source.vocabulary_rows < needed_rows:
        raise InputError(
            f"{model.key} is {source.path}, whose embeddings have {source.vocabulary_rows:,} rows, but the vocabulary "
            f"has {needed_rows:,} tokens. Use a model that was trained with all of them."
        )


def _id_text(token_id: int | None) -> str:
    return "no id" if token_id is None else f"id {token_id}"


def _format_notices(model: OtherModel, inputs: RunInputs) -> list[str]:
    """Say if the model expects another format than that of the policy's sequences, which it reads unchanged."""
    config = inputs.config
    policy = inputs.model_source
    notices = []
    if config.data.chat_template and model.source.tokenizer.chat_template != policy.tokenizer.chat_template:
        notices.append(
            f"{model.key} has another chat template than model.path. It reads the prompts in the template of "
            "model.path, and may do worse in that format."
        )
    own_ids = model.source.for_chat(config).stop_ids
    if not config.data.chat_template:  # the prompts may have a template's text, which adds to the policy's stop ids
        own_ids = model.source.for_templated_text(sorted(policy.stop_ids)).stop_ids
    if model.role != "critic" and own_ids != policy.stop_ids:
        own_tokens = policy.tokenizer.convert_ids_to_tokens(sorted(own_ids))
        policy_tokens = policy.tokenizer.convert_ids_to_tokens(sorted(policy.stop_ids))
        notices.append(
            f"{model.key} ends a turn with {excerpt(own_tokens)}, and model.path with {excerpt(policy_tokens)}. The "
            "policy may learn not to stop, so watch the length of its completions."
        )
    return notices


def _same_model_notices(model: OtherModel, inputs: RunInputs) -> list[str]:
    has_trained_adapter = inputs.adapter is not None and inputs.adapter.settings.adapter is not None
    is_same_folder = Path(model.source.path).resolve() == Path(inputs.model_source.path).resolve()
    if model.role != "teacher" or has_trained_adapter or not is_same_folder:
        return []
    return [
        "teacher.path is the same model as model.path, so it has nothing new to teach. Its term only pulls the "
        "student back towards that model."
    ]
