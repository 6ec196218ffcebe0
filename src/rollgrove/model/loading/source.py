"""Finding a model: all that can be known without its weights, and then the weights."""

import contextlib
import copy
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from rollgrove.config import FROM_PYTHON
from rollgrove.config.schema import ModelConfig
from rollgrove.errors import InputError
from rollgrove.model.loading.overrides import apply_overrides
from rollgrove.utils.text import error_summary, pluralize

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class ModelSource:
    path: str
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]
    """The tokens that end a reply. Nothing else is taken from the model's generation settings."""
    parameters: int
    user_model: PreTrainedModel | None
    meta_model: PreTrainedModel
    """It has the model's layers, and need not have its weights."""
    trusted: bool

    @property
    def context_length(self) -> int | None:
        """The longest sequence that the model is made for."""
        config = self.config.get_text_config()
        limit: int | None = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        rope = getattr(config, "rope_parameters", None) or {}
        if limit and rope.get("rope_type") == "yarn" and rope.get("factor"):
            limit = max(limit, int(rope["factor"] * rope.get("original_max_position_embeddings", limit)))
        return limit if limit and limit > 0 else None

    def load(self, device: torch.device) -> PreTrainedModel:
        """The weights in fp32, whatever they were saved in: at the usual rates, bf16 would round updates away."""
        model = self.user_model
        if model is None:
            model = self._read_weights(dtype=torch.float32, config=copy.deepcopy(self.config))
            # Weights mapped from a file can be unaligned, which changes the rounding of matrix products.
            for parameter in model.parameters():
                if not parameter.untyped_storage().resizable():
                    parameter.data = parameter.data.clone()
        torch.nn.Module.to(model, device, torch.float32)
        return model

    def mapped(self) -> PreTrainedModel:
        """The weights as they were saved, which `transformers` leaves in their files until they are read."""
        if self.user_model is not None:
            return self.user_model
        config = copy.deepcopy(self.config)
        config.dtype = config.get_text_config().dtype = None  # it may name a lower precision than the files have
        return self._read_weights(dtype="auto", config=config)

    def export(self, model: PreTrainedModel, folder: Path) -> None:
        original, model.generation_config = model.generation_config, self._savable(model.generation_config)
        try:
            with _quiet():
                model.save_pretrained(folder)
                self.tokenizer.save_pretrained(folder)
        finally:
            model.generation_config = original

    def export_companions(self, model: PreTrainedModel, folder: Path) -> None:
        """All of `export` but the weights and their config."""
        with _quiet():
            self._savable(model.generation_config).save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

    def _savable(self, generation: GenerationConfig) -> GenerationConfig:
        try:
            generation.validate(strict=True)
        except ValueError:  # transformers loads such settings, but refuses to save them
            return GenerationConfig(eos_token_id=sorted(self.stop_ids))
        return generation

    def _read_weights(self, **options: Any) -> PreTrainedModel:
        downloading = sys.stderr.isatty() and not Path(self.path).is_dir() and not _is_cached(self.path)
        with _blaming(self.path, "its weights can't be read"), _quiet(progress=downloading):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.path, output_loading_info=True, trust_remote_code=self.trusted, **options
            )
        model: PreTrainedModel = loaded[0]
        if missing := sorted(loaded[1]["missing_keys"]):
            raise InputError(
                f"model.path is {self.path}, whose files lack {pluralize(len(missing), 'weight')}, such as {missing[0]}. "
                "They would be random. Use a complete causal language model."
            )
        return model


def find_model(
    settings: ModelConfig, model: PreTrainedModel | None = None, tokenizer: PreTrainedTokenizerBase | None = None
) -> ModelSource:
    """Check the model that the settings name, or the objects given in its place. Reads no weights."""
    path, trusted = settings.path, settings.trust_remote_code
    if model is not None and settings.overrides:
        raise InputError("model.overrides is set, but model= is already built. Pass them to from_pretrained.")
    if model is None:
        config = _read_config(path, trusted)
        config = apply_overrides(config, path, settings.overrides) if settings.overrides else config
        with _blaming(path, "it is not a causal language model"), _quiet(), torch.device("meta"):
            shell = AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=trusted)
        generation = None
        with contextlib.suppress(OSError, ValueError), _quiet():
            generation = GenerationConfig.from_pretrained(path)
    elif isinstance(model, PreTrainedModel) and model.can_generate():
        config, shell, generation, path = model.config, model, model.generation_config, model.name_or_path or ""
    else:
        raise InputError(f"model= is a {type(model).__name__}. Pass a causal language model of transformers.")
    if getattr(shell, "peft_config", None):
        raise InputError("model= has an adapter of peft in it. Pass the base model, and set model.lora.adapter.")
    if config.is_encoder_decoder:
        raise InputError(f"model.path is {path}, an encoder-decoder model. Use a causal language model.")
    if getattr(config, "quantization_config", None):
        raise InputError(f"model.path is {path}, whose weights are quantized and can't be trained. Use the original.")
    if tokenizer is None:
        tokenizer = _read_tokenizer(path, trusted)
    stop_ids: set[int] = set()
    for source in (tokenizer, generation, config.get_text_config()):
        ids = getattr(source, "eos_token_id", None)
        stop_ids.update([ids] if isinstance(ids, int) else ids or ())
    parameters = sum(parameter.numel() for parameter in shell.parameters())
    return ModelSource(path or FROM_PYTHON, config, tokenizer, frozenset(stop_ids), parameters, model, shell, trusted)


def _read_config(path: str, trusted: bool) -> PreTrainedConfig:
    folder = Path(path)
    if path == FROM_PYTHON:
        raise InputError("this run's model was a Python object. Pass it as model= again, or set model.path.")
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            hint = f" Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
            hint += " An adapter goes in model.lora.adapter." * (folder / "adapter_config.json").is_file()
            raise InputError(f"model.path is {path}, which has no config.json, so it holds no model.{hint}")
        if not any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES):
            raise InputError(f"model.path is {path}, which has no weights (model.safetensors). Copy the whole model.")
    elif not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path):
        raise InputError(f"model.path is {path}, which is neither a folder nor a hub name like org/model.")
    problem = "its config.json can't be used"
    if not folder.is_dir():
        problem = (
            "there is no such folder, and the hub gave no usable model of that name. Check the spelling and the "
            "network; a gated model needs `hf auth login`"
        )
    with _blaming(path, problem), _quiet():
        config: PreTrainedConfig = AutoConfig.from_pretrained(path, trust_remote_code=trusted)
    return config


def _is_cached(name: str) -> bool:
    files = ("model.safetensors", "model.safetensors.index.json")
    return any(isinstance(try_to_load_from_cache(name, file), str) for file in files)


def _read_tokenizer(path: str, trusted: bool) -> PreTrainedTokenizerBase:
    if not path:
        raise InputError("model= was not loaded from a name or folder, so its tokenizer is unknown. Pass tokenizer=.")
    with _blaming(path, "its tokenizer can't be loaded"), _quiet():
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(path, trust_remote_code=trusted)
    # Without tokenizer files, transformers makes one that knows only the special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise InputError(f"model.path is {path}, which has no tokenizer files. Save the tokenizer there too.")
    return tokenizer


@contextlib.contextmanager
def _blaming(path: str, problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, JSON, safetensors and each model's own checks all raise their own kinds
        if "trust_remote_code" in str(error):
            problem = "it needs Python code of its own. Read that code, and if you trust it set model.trust_remote_code"
        raise InputError(f"model.path is {path}, but {problem}. ({error_summary(error)})") from error


@contextlib.contextmanager
def _quiet(progress: bool = False) -> Iterator[None]:
    logging = transformers.logging
    verbosity, hide = logging.get_verbosity(), logging.is_progress_bar_enabled() and not progress
    logging.set_verbosity_error()
    if hide:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hide:
            logging.enable_progress_bar()
