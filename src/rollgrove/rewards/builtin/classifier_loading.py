"""Check and load a reward model: a sequence classifier, or a PEFT adapter together with its base model."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedConfig
from transformers.utils.hub import has_file
from transformers.utils.peft_utils import find_adapter_config_file

from rollgrove.utils.extras import quiet_bitsandbytes
from rollgrove.utils.text import error_summary, excerpt

# The last layer of a classification head, as the model families name it.
_OUTPUT_LAYER = re.compile(r"base_model\.model\.(?:score|classifier|classification_head)(?:\.out_proj)?\.weight")


def check_reward_model(
    model: str, device: str, trust_remote_code: bool = False, label: str | int | None = None
) -> None:
    """Check the model's config and the options, without loading a whole model. Raise `ValueError` if one is wrong."""
    try:
        config = _read_config(model, trust_remote_code)
        torch.empty(0, device=device)
    except Exception as error:  # the hub and torch raise many types of error
        if "trust_remote_code" in str(error):
            raise _needs_trust(model) from None
        raise ValueError(f"{model} can't be loaded on {device} ({error_summary(error)})") from None

    # transformers would load its own class for this model type instead, without the model's head.
    has_own_code = "AutoModelForSequenceClassification" in getattr(config, "auto_map", {})
    has_own_class = not all(hasattr(transformers, name) for name in config.architectures or ())
    if has_own_code and has_own_class and not trust_remote_code:
        raise _needs_trust(model)
    label_index(model, config, label)


def label_index(model: str, config: PreTrainedConfig, label: str | int | None) -> int | None:
    """Return the position of the class `label`, a name or a number. Return None for a model with one output."""
    if config.num_labels == 1:
        if label is not None:
            raise ValueError(f"label is {label}, but {model} has one output, which is its score. Remove label")
        return None

    names = {int(index): str(name) for index, name in (config.id2label or {}).items()}
    classes = excerpt(list(names.values()))
    if label is None:
        raise ValueError(
            f"{model} has {config.num_labels} outputs, {classes}. Set reward_model's option label to the class whose "
            "probability is the reward"
        )
    for index, name in names.items():
        if label in (index, name):
            return index
    raise ValueError(f"label is {label}, but the classes of {model} are {classes}. Give one of them, or its number")


@cache
def load_reward_model(model: str, device: str, trust_remote_code: bool) -> tuple[Any, Any]:
    """Return the classifier and its tokenizer. Each process loads them once."""
    return load_classifier(model, device, trust_remote_code), load_tokenizer(model, trust_remote_code)


def load_classifier(model: str, device: str, trust_remote_code: bool) -> Any:
    """Return the model, with its adapter if it is one. Raise `ValueError` if some weights would be random."""
    adapter = _adapter_config(model)
    options: dict[str, Any] = {}
    adapter_weights: Mapping[str, torch.Tensor] = {}
    if adapter:
        adapter_weights = _adapter_weights(model)
        options = {
            "config": _read_config(model, trust_remote_code),
            "revision": adapter.revision,
            "ignore_mismatched_sizes": True,  # the adapter may replace the base model's head by one of another size
        }
    # transformers would warn that the head is missing, though the adapter has it. Missing weights are checked below.
    verbosity = transformers.logging.get_verbosity()
    if adapter:
        transformers.logging.set_verbosity_error()
    try:
        loaded: Any = AutoModelForSequenceClassification.from_pretrained(
            adapter.base_model_name_or_path if adapter else model,
            dtype=torch.float32 if device == "cpu" else "auto",
            output_loading_info=True,
            trust_remote_code=trust_remote_code,
            **options,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    classifier, loading_info = loaded

    not_loaded = {*loading_info["missing_keys"], *(name for name, *_ in loading_info["mismatched_keys"])}
    missing = sorted(name for name in not_loaded if _saved_weight(adapter_weights, name) is None)
    if missing:
        raise ValueError(
            f"{model} lacks the weight {missing[0]}, so it is not a trained reward model, and its scores "
            "would be random"
        )
    if adapter:
        classifier = _add_adapter(classifier, model, adapter_weights, trust_remote_code)
    return classifier.to(device).eval()


def load_tokenizer(model: str, trust_remote_code: bool) -> Any:
    """Return the model's tokenizer. An adapter that has none uses its base model's."""
    adapter = _adapter_config(model)
    if adapter and not has_file(model, "tokenizer_config.json"):
        tokenizer = AutoTokenizer.from_pretrained(
            adapter.base_model_name_or_path, revision=adapter.revision, trust_remote_code=trust_remote_code
        )
    else:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
    # Without tokenizer files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise ValueError(f"{model} has no tokenizer files. Save the tokenizer there too")
    return tokenizer


def _needs_trust(model: str) -> ValueError:
    return ValueError(
        f"{model} needs Python code of its own. Read that code, and if you trust it set trust_remote_code"
    )


def _read_config(model: str, trust_remote_code: bool) -> Any:
    """Return the classifier's config. An adapter's number of outputs is that of the head which it holds."""
    adapter = _adapter_config(model)
    if adapter is None or has_file(model, "config.json"):
        config = AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
    else:
        config = AutoConfig.from_pretrained(
            adapter.base_model_name_or_path, revision=adapter.revision, trust_remote_code=trust_remote_code
        )
    if adapter:
        heads = [weight for name, weight in _adapter_weights(model).items() if _OUTPUT_LAYER.fullmatch(name)]
        if heads:
            config.num_labels = len(heads[0])
        elif adapter.task_type == "CAUSAL_LM":
            raise ValueError("it is the adapter of a language model, and has no classification head")
    return config


def _adapter_config(model: str) -> Any:
    """Return the PEFT config if the model is only an adapter, and None if it has whole weights."""
    folder = Path(model)
    has_whole_weights = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    if has_whole_weights or find_adapter_config_file(model) is None:
        return None
    from peft import PeftConfig  # it takes seconds to import

    return PeftConfig.from_pretrained(model)


def _adapter_weights(model: str) -> Mapping[str, torch.Tensor]:
    from peft.utils.save_and_load import load_peft_weights

    return dict(load_peft_weights(model, device="cpu"))


def _saved_weight(adapter_weights: Mapping[str, torch.Tensor], name: str) -> torch.Tensor | None:
    """Return the adapter's whole copy of the base model's weight `name`, if it has one."""
    module, _, parameter = name.rpartition(".")
    for key in (name, f"{module}.base_layer.{parameter}"):
        if f"base_model.model.{key}" in adapter_weights:
            return adapter_weights[f"base_model.model.{key}"]
    return None


def _add_adapter(base: Any, model: str, adapter_weights: Mapping[str, torch.Tensor], trust_remote_code: bool) -> Any:
    """Prepare the base model as the adapter's training did, and load the adapter onto it."""
    from peft import PeftModel

    tokenizer = load_tokenizer(model, trust_remote_code)
    embeddings = base.get_input_embeddings().weight
    name = next(name for name, weight in base.named_parameters() if weight is embeddings)
    saved_embeddings = _saved_weight(adapter_weights, name)
    num_tokens = max(len(tokenizer), len(embeddings)) if saved_embeddings is None else len(saved_embeddings)
    if num_tokens != len(embeddings):
        base.resize_token_embeddings(num_tokens)
    if getattr(base.config, "pad_token_id", None) is None:  # the score is read at the last token that is not padding
        base.config.pad_token_id = tokenizer.pad_token_id
    with quiet_bitsandbytes():
        return PeftModel.from_pretrained(base, model)
