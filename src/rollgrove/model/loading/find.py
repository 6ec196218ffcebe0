"""Finding and checking a model's config and tokenizer, without reading its weights."""

import contextlib
import copy
import logging
import re
from dataclasses import replace
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from rollgrove.config import FROM_PYTHON
from rollgrove.config.model import ModelConfig
from rollgrove.errors import InputError
from rollgrove.model.loading.adapter_files import find_file, read_saved_embeddings
from rollgrove.model.loading.dequantization import quantization_in, remove_quantization
from rollgrove.model.loading.embeddings import differ_in_size_from_files, with_embeddings
from rollgrove.model.loading.model_class import (
    auto_class,
    causal_class_name,
    differs_from_causal_class,
    find_obstacle,
    is_wrapper,
)
from rollgrove.model.loading.overrides import apply_overrides
from rollgrove.model.loading.processor_files import set_up_processor_files, tokenizer_of_processor
from rollgrove.model.loading.source import ModelSource, as_input_error, eos_token_list, quiet_transformers
from rollgrove.model.loading.stored_layout import lacks_towers, read_config_entries

logger = logging.getLogger(__name__)

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find_model(
    settings: ModelConfig,
    model: PreTrainedModel | None = None,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None = None,
    *,
    needs_weights: bool = True,
) -> ModelSource:
    """Check the model at `model.path`, or the objects that the user passed instead. No weights are read.

    `tokenizer` may be a processor. Without `needs_weights`, a folder that has none is accepted. A plan for another
    machine never loads them.
    """
    if model is None:
        path = settings.path
        config = _read_config(path, settings.trust_remote_code, needs_weights)
        if settings.overrides:
            config = apply_overrides(config, path, settings.overrides)
        quantization = remove_quantization(config)
        if quantization:
            quantization.check(path)
        meta_model = _build_published_model(path, config, settings.trust_remote_code)
        notices = [quantization.notice(path)] if quantization else []
        generation_config = _read_generation_config(path)
    else:
        _check_user_model(model, settings)
        path = model.name_or_path or ""
        config = model.config
        meta_model = model
        quantization = None
        notices = _text_only_notices(model)
        generation_config = model.generation_config

    adapter_path = settings.lora.adapter if settings.lora else None
    processor = tokenizer if isinstance(tokenizer, ProcessorMixin) else None
    if isinstance(tokenizer, ProcessorMixin):
        tokenizer = tokenizer_of_processor(tokenizer)
    elif tokenizer is None and adapter_path:
        tokenizer = _read_adapter_tokenizer(adapter_path, path, config, settings.trust_remote_code)
    elif tokenizer is None:
        tokenizer = _read_tokenizer(path, settings.trust_remote_code)
    has_stored_processor = processor is None and is_wrapper(meta_model)
    processor_files = set_up_processor_files(tokenizer, [adapter_path, path]) if has_stored_processor else {}
    source = ModelSource(
        path=path or FROM_PYTHON,
        config=config,
        tokenizer=tokenizer,
        stop_ids=_eos_token_ids(tokenizer, generation_config, config.get_text_config()),
        parameters=sum(parameter.numel() for parameter in meta_model.parameters()),
        user_model=model,
        meta_model=meta_model,
        trust_remote_code=settings.trust_remote_code,
        user_processor=processor,
        processor_files=processor_files,
        quantization=quantization,
        notices=(*notices, *_adapter_notices(settings, meta_model)),
    )
    if settings.lora and model is not None:
        with quiet_transformers():
            source = replace(source, has_own_embeddings=differ_in_size_from_files(model))
    return _with_adapter_files(source, adapter_path) if adapter_path else source


def find_saved_model(settings: ModelConfig, config_path: Path | None, tokenizer_folder: Path | None) -> ModelSource:
    """Return the model that a run has trained, from the files that the run has saved. No weights are read.

    `config_path` is a config file or its folder. `tokenizer_folder` has the tokenizer and the generation config. What
    is None is taken from `settings.path`.
    """
    trust_remote_code = settings.trust_remote_code
    if config_path is None or tokenizer_folder is None:
        source = find_model(settings)
    else:
        with as_input_error(str(config_path), "it can't be used", "the model's config"), quiet_transformers():
            config = AutoConfig.from_pretrained(config_path, trust_remote_code=trust_remote_code)
        meta_model = _build_meta_model(settings.path, config, trust_remote_code)
        tokenizer = _read_saved_tokenizer(tokenizer_folder, config, trust_remote_code)
        stop_ids = _eos_token_ids(tokenizer, config.get_text_config())
        parameters = sum(parameter.numel() for parameter in meta_model.parameters())
        source = ModelSource(
            settings.path, config, tokenizer, stop_ids, parameters, None, meta_model, trust_remote_code
        )
        if settings.lora and settings.lora.adapter:
            source = _with_adapter_files(source, settings.lora.adapter)

    if tokenizer_folder and config_path is None:
        source = replace(source, tokenizer=_read_saved_tokenizer(tokenizer_folder, source.config, trust_remote_code))
    if tokenizer_folder:  # Its files already include those that came with an adapter.
        source = replace(source, path=str(tokenizer_folder), adapter_generation_config=None)
    if tokenizer_folder and is_wrapper(source.meta_model):
        paths = [str(tokenizer_folder), settings.path]  # The first release did not save the processor's files.
        source = replace(source, processor_files=set_up_processor_files(source.tokenizer, paths))
    generation_config = _read_generation_config(source.path)
    if generation_config:
        source.meta_model.generation_config = generation_config
    return replace(source, stop_ids=source.stop_ids | _eos_token_ids(generation_config))


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer_config.json").is_file()


def _read_saved_tokenizer(folder: Path, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    with as_input_error(str(folder), "it can't be loaded", "the run's tokenizer"), quiet_transformers():
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust_remote_code
        )
    if _has_no_vocabulary(tokenizer):
        raise InputError(f"the run's tokenizer is {folder}, but its vocabulary is missing. Restore it from a copy.")
    return tokenizer


def _has_no_vocabulary(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Without tokenizer files, transformers makes a tokenizer that knows only the special tokens."""
    return len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1


def _with_adapter_files(source: ModelSource, adapter_path: str) -> ModelSource:
    """Return the source with the embeddings and the generation config that were saved with an adapter."""
    embeddings = read_saved_embeddings(adapter_path, source.meta_model)
    if embeddings:
        meta_model = with_embeddings(source.meta_model, embeddings)
        source = replace(
            source,
            config=meta_model.config,
            stored_config=source.config,
            meta_model=meta_model,
            parameters=sum(parameter.numel() for parameter in meta_model.parameters()),
            adapter_embeddings=embeddings,
            has_own_embeddings=True,
        )
    generation_config = _read_generation_config(adapter_path)
    stop_ids = source.stop_ids | _eos_token_ids(generation_config)
    return replace(source, adapter_generation_config=generation_config, stop_ids=stop_ids)


def _check_user_model(model: object, settings: ModelConfig) -> None:
    if settings.overrides:
        raise InputError(
            "model.overrides is set, but the model passed as model= is already built. Pass the overrides to "
            "from_pretrained instead."
        )
    if not (isinstance(model, PreTrainedModel) and model.can_generate()):
        raise InputError(f"model= is a {type(model).__name__}. Pass a causal language model of transformers.")
    if getattr(model, "peft_config", None):
        raise InputError("model= already has a peft adapter. Pass the base model, and set model.lora.adapter.")
    if quantization_in(model.config.to_dict()):
        raise InputError(
            "the weights of model= are quantized and can't be trained. Give the model's name or folder in place of the "
            "object, so that it is dequantized on load, or use the unquantized model."
        )
    _check_trainable(model.name_or_path or FROM_PYTHON, model.config, model)


def _check_trainable(path: str, config: PreTrainedConfig, model: PreTrainedModel) -> None:
    if config.is_encoder_decoder:  # BART's causal class clears this in its own copy of the config
        raise InputError(f"model.path is {path}, an encoder-decoder model. Use a causal language model.")
    obstacle = find_obstacle(model)
    if obstacle:
        raise InputError(f"model.path is {path}, a {type(model).__name__}, {obstacle}.")


def _adapter_notices(settings: ModelConfig, model: PreTrainedModel) -> list[str]:
    if not (settings.lora and differs_from_causal_class(model)):
        return []
    return [
        f"the adapter is for {type(model).__name__}. To use it with PeftModel, load the base model with "
        f"{auto_class(model.config).__name__}: AutoModelForCausalLM gives a class whose weights have other names."
    ]


def _text_only_notices(model: PreTrainedModel) -> list[str]:
    """Say if a model object is only the language model of the wrapper that it was loaded from."""
    entries = read_config_entries(model.name_or_path or "")
    published_classes = entries.get("architectures")
    if is_wrapper(model) or "text_config" not in entries or not published_classes:
        return []
    if type(model).__name__ in published_classes:
        return []
    return [
        f"the model is a {type(model).__name__}, but {model.name_or_path} was published as {published_classes[0]}. "
        "It is trained and saved without the towers, and its adapter has other weight names than a server expects. To "
        "train the published class, give the model's name or folder in place of the object."
    ]


def _eos_token_ids(*sources: object) -> frozenset[int]:
    """Return the union of the objects' `eos_token_id`."""
    return frozenset(token for source in sources for token in eos_token_list(source))


def _read_config(path: str, trust_remote_code: bool, needs_weights: bool = True) -> PreTrainedConfig:
    if path == FROM_PYTHON:
        raise InputError("this run's model was a Python object. Pass it as model= again, or set model.path.")
    if Path(path).is_dir():
        _check_model_folder(path, needs_weights)
        problem = "its config.json can't be used"
    elif _HUB_NAME.fullmatch(path):
        logger.info("looking up %s on the Hugging Face hub, or in its local cache", path)
        problem = (
            "there is no such folder, and the hub gave no usable model of that name. Check the spelling and the "
            "network; a gated model needs `hf auth login`"
        )
    else:
        raise InputError(f"model.path is {path}, which is neither a folder nor a hub name like org/model.")

    with as_input_error(path, problem), quiet_transformers():
        config: PreTrainedConfig = AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
    logger.info("read the config of %s", path)
    return config


def _check_model_folder(path: str, needs_weights: bool) -> None:
    folder = Path(path)
    if not (folder / "config.json").is_file():
        message = f"model.path is {path}, which has no config.json, so it holds no model."
        if (folder / "model").is_dir():  # probably a run folder
            message += f" Did you mean {folder / 'model'}?"
        if (folder / "adapter_config.json").is_file():
            message += " An adapter goes in model.lora.adapter."
        raise InputError(message)
    if needs_weights and not any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES):
        raise InputError(f"model.path is {path}, which has no weights (model.safetensors). Copy the whole model.")


def _build_published_model(path: str, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """Return the meta model. If a wrapper's files lack its towers, `config` is changed to name the text-only class."""
    model = _build_meta_model(path, config, trust_remote_code)
    _check_trainable(path, config, model)
    if differs_from_causal_class(model) and lacks_towers(model, path):
        config.architectures = [*(config.architectures or ()), str(causal_class_name(config))]
        return _build_meta_model(path, config, trust_remote_code)
    return model


def _build_meta_model(path: str, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    with as_input_error(path, "it is not a causal language model"), quiet_transformers(), torch.device("meta"):
        model: PreTrainedModel = auto_class(config, trust_remote_code).from_config(
            copy.deepcopy(config), trust_remote_code=trust_remote_code
        )
    return model


def _read_generation_config(path: str) -> GenerationConfig | None:
    """Return the model's generation config, or None if it has no usable one."""
    try:
        with quiet_transformers():
            return GenerationConfig.from_pretrained(path)
    except (OSError, ValueError):
        return None


def _read_tokenizer(path: str, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    if not path:
        raise InputError("model= was not loaded from a name or folder, so its tokenizer is unknown. Pass tokenizer=.")
    with as_input_error(path, "its tokenizer can't be loaded"), quiet_transformers():
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
    if _has_no_vocabulary(tokenizer):
        raise InputError(f"model.path is {path}, which has no tokenizer files. Save the tokenizer there too.")
    return tokenizer


def _read_adapter_tokenizer(
    adapter_path: str, base_path: str, config: PreTrainedConfig, trust_remote_code: bool
) -> PreTrainedTokenizerBase:
    """Return the tokenizer that an adapter was trained with. What its folder lacks is taken from the base model."""
    if not any(find_file(adapter_path, name) for name in _VOCABULARY_FILES):
        base_tokenizer = _read_tokenizer(base_path, trust_remote_code)
        template_file = find_file(adapter_path, "chat_template.jinja")
        if template_file:
            base_tokenizer.chat_template = template_file.read_text("utf-8-sig")
        return base_tokenizer

    with as_input_error(adapter_path, "its tokenizer can't be loaded", "model.lora.adapter"), quiet_transformers():
        # An adapter has no config.json, from which transformers would choose the tokenizer's class.
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            adapter_path, config=config, trust_remote_code=trust_remote_code
        )
    if not tokenizer.chat_template:
        with contextlib.suppress(InputError):  # the base model need not have a tokenizer
            tokenizer.chat_template = _read_tokenizer(base_path, trust_remote_code).chat_template
    return tokenizer
