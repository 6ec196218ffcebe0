"""A model that has been found and checked: loading its weights, and saving the files that come with them."""

import contextlib
import copy
import logging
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
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from rollgrove.config import FROM_PYTHON, Config
from rollgrove.config.model import ModelConfig
from rollgrove.errors import InputError
from rollgrove.model.loading.adapter_files import find_file
from rollgrove.model.loading.dequantization import Quantization
from rollgrove.model.loading.embeddings import with_embeddings
from rollgrove.model.loading.model_class import auto_class
from rollgrove.model.loading.processor_files import ProcessorFiles, has_processor
from rollgrove.model.loading.turn_format import DummyChat, TurnEnd, find_thinking_formats, find_turn_end
from rollgrove.model.vision.cache import ImageCache
from rollgrove.model.vision.encoder import ImageEncoder
from rollgrove.model.vision.processor import ImageProcessor, load_processor
from rollgrove.utils.text import error_summary, pluralize
from rollgrove.utils.thinking import KNOWN_FORMATS, ThinkingFormat

logger = logging.getLogger(__name__)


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
    processor_files: ProcessorFiles = field(default_factory=dict)
    """The files of the processor, if the model has a vision or audio tower. They are saved with the model."""
    quantization: Quantization | None = None
    """The quantization of the model's files. `config` describes the model after they are dequantized."""
    notices: tuple[str, ...] = ()
    """Lines to print before the model is used."""
    has_own_embeddings: bool = False
    """Whether the embeddings differ from those in the model's files, so that an adapter must be saved with them."""
    adapter_embeddings: Mapping[str, Tensor] = field(default_factory=dict)
    """The embedding weights that `model.lora.adapter` brings. `config` and `meta_model` already have their size."""
    stored_config: PreTrainedConfig | None = None
    """The config that fits the model's files, if `adapter_embeddings` has changed `config`."""
    adapter_generation_config: GenerationConfig | None = None
    """The generation config that `model.lora.adapter` brings. It replaces that of the base model."""
    has_lm_head: bool = True
    """False for a reward model, whose files have a score head instead."""
    user_processor: Any = None
    """The `transformers` processor that the user passed as `tokenizer=`, if any."""
    image_processor: ImageProcessor | None = None
    """None until `with_image_processor` is called, which a run with images does."""
    image_settings: ModelConfig | None = None

    def with_image_processor(self, settings: ModelConfig) -> Self:
        """Return the source of a run that has images."""
        if self.image_processor is not None:
            return self
        kwargs = settings.processor_kwargs
        processor = self.user_processor
        if processor is None:
            processor = self._load_processor(settings)
        return replace(self, image_processor=ImageProcessor(processor, self.config, kwargs), image_settings=settings)

    def _load_processor(self, settings: ModelConfig) -> Any:
        """Load the processor whose files the run saves: that of `model.lora.adapter` if it has one, or the model's."""
        key = "model.path"
        path = self.path
        if settings.lora and settings.lora.adapter and has_processor(settings.lora.adapter):
            key = "model.lora.adapter"
            path = settings.lora.adapter
        if path == FROM_PYTHON:
            raise InputError("the data has images, but the processor of model= is unknown. Pass it as tokenizer=.")
        with as_input_error(path, "its processor for images can't be loaded", key), quiet_transformers():
            return load_processor(path, self.config, self.tokenizer, settings.processor_kwargs, self.trust_remote_code)

    def new_image_encoder(self) -> ImageEncoder | None:
        """Return an encoder with an empty cache, for newly loaded weights, or None in a run without images."""
        if self.image_processor is None or self.image_settings is None:
            return None
        cache = ImageCache(int(self.image_settings.image_cache_gb * 1e9))
        return ImageEncoder(self.image_processor, self.image_settings.train_vision, cache)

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
    def vocabulary_rows(self) -> int:
        """The number of rows of the embedding table. Those beyond the tokenizer's last id are padding."""
        return int(self.config.get_text_config().vocab_size)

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
            model = self._read_weights(copy.deepcopy(self.config), torch.float32)
            # Copy any memory-mapped weights. They can be unaligned, which changes the rounding of matmuls.
            for parameter in model.parameters():
                if not parameter.untyped_storage().resizable():
                    parameter.data = parameter.data.clone()
        torch.nn.Module.to(model, device)
        torch.nn.Module.float(model)  # `to` would also make complex buffers real, such as the RoPE of Llama 4's tower
        return model

    def load_mmap(self) -> PreTrainedModel:
        """Return the model in its saved precision. The weights are memory-mapped, so they are read only when used."""
        model = self.user_model
        if model is None:
            model = self._read_weights(copy.deepcopy(self.stored_config or self.config), "auto")
        return with_embeddings(model, self.adapter_embeddings)

    def export_auxiliary_files(self, model: PreTrainedModel, folder: Path) -> None:
        """Save what comes with the weights and config.json: tokenizer, processor, generation config and code."""
        with quiet_transformers():
            _save_tokenizer(self.tokenizer, folder)
            if self.user_processor:  # after the tokenizer, since only its chat template may know of images
                self.user_processor.save_pretrained(folder)
            # `save_pretrained` refuses settings that transformers loads, such as a temperature without `do_sample`.
            self._generation_config_to_save(model).to_json_file(
                folder / "generation_config.json", keys_to_pop=["compile_config"]
            )
        for name, content in self.processor_files.items():
            (folder / name).write_bytes(content)
        # A model can bring its own `generate`, which transformers loads but does not save.
        generate_file = find_file(self.path, "custom_generate/generate.py", download=False)
        if generate_file and generate_file.parent.resolve() != (folder / "custom_generate").resolve():
            shutil.copytree(generate_file.parent, folder / "custom_generate", dirs_exist_ok=True)

    def _generation_config_to_save(self, model: PreTrainedModel) -> GenerationConfig:
        """Return a copy of the model's generation config that stops at every token at which training stopped."""
        generation_config = copy.deepcopy(self.adapter_generation_config or model.generation_config)
        own_ids = eos_token_list(generation_config)
        missing_ids = sorted(self.stop_ids.difference(own_ids))
        if missing_ids:
            generation_config.eos_token_id = own_ids + missing_ids
        return generation_config

    def _read_weights(self, config: PreTrainedConfig, dtype: torch.dtype | str) -> PreTrainedModel:
        """Return the model in `dtype`. Dequantized weights have a precision of their own."""
        if self.quantization:
            with as_input_error(self.path, "its weights can't be dequantized"), quiet_transformers():
                return self.quantization.load(self._from_pretrained, config)
        if dtype == "auto":  # The config may name a lower precision than the files have.
            config.dtype = None
            config.get_text_config().dtype = None
        return self._from_pretrained(dtype=dtype, config=config)

    def _from_pretrained(self, **options: Any) -> PreTrainedModel:
        show_progress = sys.stderr.isatty() and not Path(self.path).is_dir() and not _is_in_hub_cache(self.path)
        logger.info("reading the weights of %s", self.path)
        start_time = time.monotonic()
        with as_input_error(self.path, "its weights can't be read"), quiet_transformers(show_progress=show_progress):
            loaded: Any = auto_class(self.config, self.trust_remote_code).from_pretrained(
                self.path, output_loading_info=True, trust_remote_code=self.trust_remote_code, **options
            )
        logger.info("read the weights of %s in %.1f s", self.path, time.monotonic() - start_time)

        model: PreTrainedModel = loaded[0]
        missing = sorted(loaded[1]["missing_keys"])
        if not self.has_lm_head:
            missing = [name for name in missing if name.startswith(f"{model.base_model_prefix}.")]
        if missing:
            raise InputError(
                f"model.path is {self.path}, whose files lack {pluralize(len(missing), 'weight')}, such as "
                f"{missing[0]}. They would be initialized at random. Use a complete causal language model."
            )
        return model


def _save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Save a tokenizer. A failure to write, such as a full disk, raises `OSError`."""
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:
        if "(os error " in str(error):  # the `tokenizers` library reports the system's error only as text
            raise OSError(str(error)) from error
        raise


def eos_token_list(source: object) -> list[int]:
    """Return an object's `eos_token_id`, which may be missing, one id, or a list."""
    eos_token_id = getattr(source, "eos_token_id", None)
    return [eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id or ())


def _is_in_hub_cache(name: str) -> bool:
    files = ("model.safetensors", "model.safetensors.index.json")
    return any(isinstance(try_to_load_from_cache(name, file), str) for file in files)


@contextlib.contextmanager
def as_input_error(path: str, problem: str, key: str = "model.path") -> Iterator[None]:
    """Turn any exception into an `InputError` that names the setting, its value `path`, and the problem."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub, JSON, safetensors and each model's checks raise different exception types
        if "trust_remote_code" in str(error):
            problem = "it needs Python code of its own. Read that code, and if you trust it set model.trust_remote_code"
        elif isinstance(error, ImportError):
            problem = "it needs a package that is not installed"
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
