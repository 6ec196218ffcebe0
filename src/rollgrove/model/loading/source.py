"""Finding and checking a model's config and tokenizer without reading its weights, and loading the weights later."""

import contextlib
import copy
import logging
import re
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from rollgrove.config import FROM_PYTHON, Config
from rollgrove.config.schema import ModelConfig
from rollgrove.errors import InputError
from rollgrove.model.loading.adapter_files import find_file, read_saved_embeddings
from rollgrove.model.loading.embeddings import differ_in_size_from_files, with_embeddings
from rollgrove.model.loading.overrides import apply_overrides
from rollgrove.model.loading.turn_format import DummyChat, TurnEnd, find_thinking_formats, find_turn_end
from rollgrove.utils.text import error_summary, pluralize
from rollgrove.utils.thinking import KNOWN_FORMATS, ThinkingFormat

logger = logging.getLogger(__name__)

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class ModelSource:
    """A model that has been found and checked. Its weights are read only on request."""

    path: str
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]
    """The tokens that end a completion: the EOS tokens, and after `for_chat` also the chat template's end of turn."""
    parameters: int
    """The number of parameters."""
    user_model: PreTrainedModel | None
    """The object that the user passed as `model=`, if any."""
    meta_model: PreTrainedModel
    """A model for inspecting the layers. It is on the meta device, unless it is `user_model`."""
    trust_remote_code: bool
    end_of_turn_text: str | None = None
    """The text with which the chat template ends a turn, if that is not a single token."""
    thinking_formats: tuple[ThinkingFormat, ...] = KNOWN_FORMATS
    has_own_embeddings: bool = False
    """Whether the embeddings differ from those in the model's files, so that an adapter must be saved with them."""
    adapter_embeddings: Mapping[str, Tensor] = field(default_factory=dict)
    """The embedding weights that `model.lora.adapter` brings. `config` and `meta_model` already have their size."""
    stored_config: PreTrainedConfig | None = None
    """The config that fits the model's files, if `adapter_embeddings` has changed `config`."""
    adapter_generation_config: GenerationConfig | None = None
    """The generation config that `model.lora.adapter` brings. It replaces that of the base model."""

    def for_chat(self, config: Config) -> Self:
        """Return the source with the end of turn and the thinking formats that apply to this run's prompts."""
        chat = None
        turn_end = TurnEnd()
        if config.data.chat_template and self.tokenizer.chat_template:
            chat = DummyChat(self.tokenizer, config.data.chat_template_kwargs)
            turn_end = find_turn_end(chat)

        tags = config.rollout.thinking_tags
        if tags is None:
            formats = find_thinking_formats(self.tokenizer, chat)
        else:
            formats = (ThinkingFormat.from_tags(*tags),) if tags else ()
        stop_ids = self.stop_ids | turn_end.token_ids
        return replace(self, stop_ids=stop_ids, end_of_turn_text=turn_end.text, thinking_formats=formats)

    def for_templated_text(self, prompt_tokens: Sequence[int]) -> Self:
        """Return the source with the chat template's end of turn, if the user has applied that template to a prompt."""
        if not self.tokenizer.chat_template:
            return self
        turn_end = find_turn_end(DummyChat(self.tokenizer, {}))
        if turn_end.token_ids.isdisjoint(prompt_tokens):
            return self
        return replace(self, stop_ids=self.stop_ids | turn_end.token_ids)

    @property
    def context_length(self) -> int | None:
        """The longest sequence that the model is made for, or None if its config doesn't say."""
        config = self.config.get_text_config()
        limit: int | None = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        rope = getattr(config, "rope_parameters", None) or {}
        if limit and rope.get("rope_type") == "yarn" and rope.get("factor"):
            limit = max(limit, int(rope["factor"] * rope.get("original_max_position_embeddings", limit)))
        return limit if limit and limit > 0 else None

    def load(self, device: torch.device) -> PreTrainedModel:
        """Return the model on `device` in fp32, whatever precision it was saved in.

        At the usual learning rates, bf16 weights would round the updates away.
        """
        model = self.user_model
        if model is None:
            model = self._from_pretrained(dtype=torch.float32, config=copy.deepcopy(self.config))
            # Copy any memory-mapped weights. They can be unaligned, which changes the rounding of matmuls.
            for parameter in model.parameters():
                if not parameter.untyped_storage().resizable():
                    parameter.data = parameter.data.clone()
        torch.nn.Module.to(model, device, torch.float32)
        return model

    def load_mmap(self) -> PreTrainedModel:
        """Return the model in its saved precision. The weights are memory-mapped, so they are read only when used."""
        model = self.user_model
        if model is None:
            config = copy.deepcopy(self.stored_config or self.config)
            # The config may name a lower precision than the files have.
            config.dtype = None
            config.get_text_config().dtype = None
            model = self._from_pretrained(dtype="auto", config=config)
        return with_embeddings(model, self.adapter_embeddings)

    def export_auxiliary_files(self, model: PreTrainedModel, folder: Path) -> None:
        """Save what comes with a model besides its weights and config.json: tokenizer, generation config and code."""
        with quiet_transformers():
            _save_tokenizer(self.tokenizer, folder)
            # `save_pretrained` refuses settings that transformers loads, such as a temperature without `do_sample`.
            self._generation_config_to_save(model).to_json_file(
                folder / "generation_config.json", keys_to_pop=["compile_config"]
            )
        # A model can bring its own `generate`, which transformers loads but does not save.
        generate_file = find_file(self.path, "custom_generate/generate.py", download=False)
        if generate_file and generate_file.parent.resolve() != (folder / "custom_generate").resolve():
            shutil.copytree(generate_file.parent, folder / "custom_generate", dirs_exist_ok=True)

    def _generation_config_to_save(self, model: PreTrainedModel) -> GenerationConfig:
        """Return a copy of the model's generation config that stops at every token at which training stopped."""
        generation_config = copy.deepcopy(self.adapter_generation_config or model.generation_config)
        own_ids = _eos_token_list(generation_config)
        missing_ids = sorted(self.stop_ids.difference(own_ids))
        if missing_ids:
            generation_config.eos_token_id = own_ids + missing_ids
        return generation_config

    def _from_pretrained(self, **options: Any) -> PreTrainedModel:
        show_progress = sys.stderr.isatty() and not Path(self.path).is_dir() and not _is_in_hub_cache(self.path)
        logger.info("reading the weights of %s", self.path)
        start_time = time.monotonic()
        with _as_input_error(self.path, "its weights can't be read"), quiet_transformers(show_progress=show_progress):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.path, output_loading_info=True, trust_remote_code=self.trust_remote_code, **options
            )
        logger.info("read the weights of %s in %.1f s", self.path, time.monotonic() - start_time)

        model: PreTrainedModel = loaded[0]
        missing = sorted(loaded[1]["missing_keys"])
        if missing:
            raise InputError(
                f"model.path is {self.path}, whose files lack {pluralize(len(missing), 'weight')}, such as "
                f"{missing[0]}. They would be initialized at random. Use a complete causal language model."
            )
        return model


def find_model(
    settings: ModelConfig,
    model: PreTrainedModel | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    needs_weights: bool = True,
) -> ModelSource:
    """Check the model at `model.path`, or the objects that the user passed instead. No weights are read.

    Without `needs_weights`, a folder that has none is accepted. A plan for another machine never loads them.
    """
    if model is None:
        path = settings.path
        config = _read_config(path, settings.trust_remote_code, needs_weights)
        if settings.overrides:
            config = apply_overrides(config, path, settings.overrides)
        meta_model = _build_meta_model(path, config, settings.trust_remote_code)
        generation_config = _read_generation_config(path)
    else:
        _check_user_model(model, settings)
        path = model.name_or_path or ""
        config = model.config
        meta_model = model
        generation_config = model.generation_config

    _check_trainable(path, config, meta_model)
    adapter_path = settings.lora.adapter if settings.lora else None
    if tokenizer is None and adapter_path:
        tokenizer = _read_adapter_tokenizer(adapter_path, path, config, settings.trust_remote_code)
    elif tokenizer is None:
        tokenizer = _read_tokenizer(path, settings.trust_remote_code)
    source = ModelSource(
        path=path or FROM_PYTHON,
        config=config,
        tokenizer=tokenizer,
        stop_ids=_eos_token_ids(tokenizer, generation_config, config.get_text_config()),
        parameters=sum(parameter.numel() for parameter in meta_model.parameters()),
        user_model=model,
        meta_model=meta_model,
        trust_remote_code=settings.trust_remote_code,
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
        with _as_input_error(str(config_path), "it can't be used", "the model's config"), quiet_transformers():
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
    generation_config = _read_generation_config(source.path)
    if generation_config:
        source.meta_model.generation_config = generation_config
    return replace(source, stop_ids=source.stop_ids | _eos_token_ids(generation_config))


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer_config.json").is_file()


def _read_saved_tokenizer(folder: Path, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    with _as_input_error(str(folder), "it can't be loaded", "the run's tokenizer"), quiet_transformers():
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust_remote_code
        )
    if _has_no_vocabulary(tokenizer):
        raise InputError(f"the run's tokenizer is {folder}, but its vocabulary is missing. Restore it from a copy.")
    return tokenizer


def _has_no_vocabulary(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Without tokenizer files, transformers makes a tokenizer that knows only the special tokens."""
    return len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1


def _save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Save a tokenizer. A failure to write, such as a full disk, raises `OSError`."""
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:
        if "(os error " in str(error):  # the `tokenizers` library reports the system's error only as text
            raise OSError(str(error)) from error
        raise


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


def _check_trainable(path: str, config: PreTrainedConfig, model: PreTrainedModel) -> None:
    if getattr(model, "peft_config", None):
        raise InputError("model= already has a peft adapter. Pass the base model, and set model.lora.adapter.")
    if config.is_encoder_decoder:
        raise InputError(f"model.path is {path}, an encoder-decoder model. Use a causal language model.")
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"model.path is {path}, whose weights are quantized and can't be trained. Use the unquantized model."
        )


def _eos_token_ids(*sources: object) -> frozenset[int]:
    """Return the union of the objects' `eos_token_id`."""
    return frozenset(token for source in sources for token in _eos_token_list(source))


def _eos_token_list(source: object) -> list[int]:
    """Return an object's `eos_token_id`, which may be missing, one id, or a list."""
    eos_token_id = getattr(source, "eos_token_id", None)
    return [eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id or ())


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

    with _as_input_error(path, problem), quiet_transformers():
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


def _build_meta_model(path: str, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    with _as_input_error(path, "it is not a causal language model"), quiet_transformers(), torch.device("meta"):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(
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
    with _as_input_error(path, "its tokenizer can't be loaded"), quiet_transformers():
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

    with _as_input_error(adapter_path, "its tokenizer can't be loaded", "model.lora.adapter"), quiet_transformers():
        # An adapter has no config.json, from which transformers would choose the tokenizer's class.
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            adapter_path, config=config, trust_remote_code=trust_remote_code
        )
    if not tokenizer.chat_template:
        with contextlib.suppress(InputError):  # the base model need not have a tokenizer
            tokenizer.chat_template = _read_tokenizer(base_path, trust_remote_code).chat_template
    return tokenizer


def _is_in_hub_cache(name: str) -> bool:
    files = ("model.safetensors", "model.safetensors.index.json")
    return any(isinstance(try_to_load_from_cache(name, file), str) for file in files)


@contextlib.contextmanager
def _as_input_error(path: str, problem: str, key: str = "model.path") -> Iterator[None]:
    """Turn any exception into an `InputError` that names the setting, its value `path`, and the problem."""
    try:
        yield
    except Exception as error:  # the hub, JSON, safetensors and each model's checks raise different exception types
        if "trust_remote_code" in str(error):
            problem = "it needs Python code of its own. Read that code, and if you trust it set model.trust_remote_code"
        raise InputError(f"{key} is {path}, but {problem}. ({error_summary(error)})") from error


@contextlib.contextmanager
def quiet_transformers(*, show_progress: bool = False) -> Iterator[None]:
    """Hide the warnings of `transformers`, and its progress bars unless `show_progress` is set."""
    hf_logging = transformers.logging
    verbosity = hf_logging.get_verbosity()
    hide_progress = hf_logging.is_progress_bar_enabled() and not show_progress
    hf_logging.set_verbosity_error()
    if hide_progress:
        hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        hf_logging.set_verbosity(verbosity)
        if hide_progress:
            hf_logging.enable_progress_bar()
