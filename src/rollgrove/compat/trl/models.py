"""The model of a TRL script: loading it, checking its adapter, saving it, and keeping its weights up to date."""

import logging
import time
import warnings
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import peft
import torch
from huggingface_hub import snapshot_download
from transformers import PreTrainedTokenizerBase, set_seed

from rollgrove.checkpoint.model_files import save_model
from rollgrove.checkpoint.rounding import EXPORT_DTYPES
from rollgrove.checkpoint.state import CheckpointReader
from rollgrove.compat.trl.arguments import GRPOConfig
from rollgrove.compat.trl.lora_targets import for_language_model
from rollgrove.config import FROM_PYTHON, Config
from rollgrove.config.model import ModelConfig
from rollgrove.errors import InputError
from rollgrove.model.loading.adapter_files import name_base_class
from rollgrove.model.loading.find import find_model
from rollgrove.model.loading.stored_layout import read_stored_layout
from rollgrove.model.lora import check_vllm_can_load, is_plain_lora
from rollgrove.model.policy import trained_names
from rollgrove.model.views import with_weights
from rollgrove.model.weights import WeightSource, cast_buckets
from rollgrove.utils.extras import quiet_bitsandbytes
from rollgrove.utils.runtime import on_callers_thread
from rollgrove.utils.text import error_summary

logger = logging.getLogger(__name__)

# Entries of `model_init_kwargs` that are ignored, because rollgrove chooses these settings itself.
_IGNORED_INIT_KWARGS = ("device_map", "attn_implementation", "use_cache", "low_cpu_mem_usage", "use_kernels")
# Entries of `model_init_kwargs` that say in which type the model is saved. The first one that is present counts.
_DTYPE_INIT_KWARGS = ("dtype", "torch_dtype")
# Entries of `model_init_kwargs` that say how to download the model.
_HUB_INIT_KWARGS = ("revision", "cache_dir", "token", "local_files_only")
_UNSUPPORTED_LORA_OPTIONS = ("use_dora", "lora_bias")
# The part that `peft` adds to the name of a weight in `modules_to_save`. A run knows the weight without it.
_SAVED_MODULE = ".modules_to_save.default."
# A prompt that the script has templated has an end of turn near its end. A whole prompt may be too long to tokenize.
_PROMPT_END_CHARACTERS = 100_000


class UserModel:
    """The `model` argument of the trainer, with its tokenizer and its LoRA and quantization settings.

    The script keeps its own model object. A run either trains that object in place, or trains a copy whose weights
    `copy_weights_from` writes back.
    """

    def __init__(
        self, model: Any, tokenizer: Any, args: GRPOConfig, peft_config: Any, quantization_config: Any
    ) -> None:
        init_kwargs = dict(args.model_init_kwargs) if isinstance(args.model_init_kwargs, dict) else {}
        quantization_config = init_kwargs.pop("quantization_config", None) or quantization_config
        if getattr(quantization_config, "dequantize", False):  # a quantized model is dequantized in any case
            quantization_config = None
        self._model_or_name = model
        self._peft_config = peft_config
        self._seed = args.seed
        self._trains_vision = False
        self.ignored_init_kwargs = [name for name in init_kwargs if name in _IGNORED_INIT_KWARGS]
        self.is_from_name = isinstance(model, str | Path)
        self.has_adapter = peft_config is not None or isinstance(model, peft.PeftModel)
        self.quantize = bool(quantization_config) and self.is_from_name

        self._fp32_weights: dict[str, torch.Tensor] = {}
        """The exact values of the trained weights that `module` holds in a lower precision, by their names in it."""

        self._lora_config = _check_adapter(model, peft_config)
        if self.quantize:
            _check_quantization(quantization_config, has_adapter=self.has_adapter, bf16=bool(args.bf16))
        if getattr(model, "is_quantized", False):
            raise InputError("the model is already quantized. Pass its name and a quantization_config to the trainer.")
        if not self.is_from_name and (init_kwargs or quantization_config):
            warnings.warn(
                "the model is already loaded, so model_init_kwargs and quantization_config have no effect.",
                stacklevel=3,
            )

        trust_remote_code = bool(args.trust_remote_code or init_kwargs.get("trust_remote_code"))
        if self.is_from_name:
            loading_kwargs = (*_IGNORED_INIT_KWARGS, *_DTYPE_INIT_KWARGS, *_HUB_INIT_KWARGS, "trust_remote_code")
            overrides = {name: value for name, value in init_kwargs.items() if name not in loading_kwargs}
            path = _resolve_model_path(str(model), init_kwargs)
            self.settings = ModelConfig(path=path, overrides=overrides, trust_remote_code=trust_remote_code)
            self._source = find_model(self.settings, None, tokenizer)
        else:
            self.settings = ModelConfig(path=FROM_PYTHON, trust_remote_code=trust_remote_code)
            self._source = find_model(self.settings, _without_adapter(model), tokenizer)
        self.tokenizer: PreTrainedTokenizerBase = self._source.tokenizer
        self.processor = self._source.user_processor
        self.config = self._source.config
        self._export_dtype = self._requested_dtype(init_kwargs)

    def _requested_dtype(self, init_kwargs: dict[str, Any]) -> str:
        """Return the `model.export_dtype` of the type in which TRL would load the model, and therefore save it."""
        key = next((key for key in _DTYPE_INIT_KWARGS if key in init_kwargs), None)
        dtype: torch.dtype | str
        if not self.is_from_name:
            dtype = self._source.meta_model.dtype
        elif key is None:
            dtype = torch.float32
        elif init_kwargs[key] in ("auto", None):
            dtype = self.config.dtype or torch.float32
        else:
            dtype = init_kwargs[key]

        for name, export_dtype in EXPORT_DTYPES.items():
            if str(dtype) in (name, str(export_dtype), str(export_dtype).removeprefix("torch.")):
                return name
        if key:
            self.ignored_init_kwargs.append(key)
        return "fp32"

    def run_settings(self, engine: str | None, add_notice: Callable[[str], None]) -> dict[str, Any]:
        """Return the settings that a run needs for this model. `engine` is the one that the arguments ask for."""
        settings = {"model.export_dtype": self._export_dtype}
        if self.is_from_name:  # The run gets a model object, so it does not know what the files were like.
            for notice in self._source.notices:
                add_notice(notice)
        if engine == "vllm" and self._lora_config and self._lora_config.modules_to_save:
            add_notice("the built-in sampler is used in place of vLLM, because vLLM can't load modules_to_save.")
            settings["rollout.engine"] = "builtin"
        elif engine == "vllm" and self._lora_config and self._lora_config.target_parameters:
            add_notice("the built-in sampler is used in place of vLLM, because the adapter has target_parameters.")
            settings["rollout.engine"] = "builtin"
        return settings

    def use_run_config(self, config: Config, first_prompt: Any) -> None:
        """Check the adapter against a run's config, and take the saved model's type and stop tokens from it."""
        if self._lora_config and config.rollout.engine == "vllm":
            check_vllm_can_load(self._lora_config)
        self._export_dtype = config.model.export_dtype
        self._trains_vision = config.model.train_vision
        self._source = self._source.for_chat(config)
        if isinstance(first_prompt, str):
            last_tokens = self.tokenizer.encode(first_prompt[-_PROMPT_END_CHARACTERS:], verbose=False)
            self._source = self._source.for_templated_text(last_tokens)

    @property
    def is_loaded(self) -> bool:
        """Whether the weights are loaded: either the script passed a model object, or `module` has been used."""
        return "module" in vars(self) or not self.is_from_name

    @cached_property
    def module(self) -> Any:
        """The `transformers` or `peft` model. Weights load on first use, so that all other checks come first."""
        if not self.is_from_name:
            model = self._model_or_name
        elif self.has_adapter:
            model = self._source.load_mmap()
        else:
            model = self._source.load(torch.device("cpu"))
        if self._peft_config is None:
            return model

        peft_config = self._peft_config if self._trains_vision else for_language_model(self._peft_config, model)
        set_seed(self._seed)
        try:
            with quiet_bitsandbytes():
                return peft.get_peft_model(model, peft_config)
        except (TypeError, ValueError) as error:
            raise InputError(f"peft_config does not fit the model ({error_summary(error)}).") from error

    def base_model(self) -> Any:
        """Return the model without its adapter. It shares its weights with `module`."""
        return _without_adapter(self.module)

    def save(self, folder: Path) -> None:
        """Save the adapter, or the whole model if there is no adapter, with the tokenizer and the generation config."""
        if self.has_adapter:
            self.module.save_pretrained(str(folder), state_dict=self._exact_state_dict())
            name_base_class(folder, self.module.get_base_model())
        else:
            stored = read_stored_layout(self.module, self._source.path)
            save_model(self.module, folder, EXPORT_DTYPES[self._export_dtype], stored)
        self._source.export_auxiliary_files(self.module, folder)

    def save_adapter_for_run(self, folder: Path) -> None:
        """Save the adapter for a run to load. Resized embeddings are left out: the base model has them."""
        self.module.save_pretrained(str(folder), state_dict=self._exact_state_dict(), save_embedding_layers=False)

    def _exact_state_dict(self) -> dict[str, torch.Tensor]:
        """Return the weights of `module`, with the trained ones unrounded, unless the script has changed them since."""
        state_dict = self.module.state_dict()
        weights = dict(self.module.get_base_model().named_parameters())
        exact_by_id = {id(weights[name]): exact for name, exact in self._fp32_weights.items() if name in weights}
        for name, weight in self.module.named_parameters(remove_duplicate=False):
            exact = exact_by_id.get(id(weight))
            if exact is not None and torch.equal(exact.to(weight), weight):
                state_dict[name] = exact
        return state_dict  # type: ignore[no-any-return]

    def check_trainable(self) -> None:
        """Raise `InputError` if the model has an adapter, and the trainable weights are not exactly the adapter's."""
        if not self.has_adapter:
            return
        for name, weight in self.module.named_parameters():
            if weight.requires_grad != (".lora_" in name or _SAVED_MODULE in name):
                status = "trainable" if weight.requires_grad else "frozen"
                raise InputError(
                    f"{name} is {status}, which is not supported: rollgrove trains all weights of an adapter, and no "
                    "other weights. Load the adapter with is_trainable=True."
                )

    def restore_initial_weights(self) -> None:
        """Undo full fine-tuning by reloading the initial weights. A resumed run needs them.

        They are its KL reference, for example.
        """
        if self.is_from_name and not self.has_adapter:
            saved = self._source.load_mmap().state_dict()
            if all(saved[name].shape == weight.shape for name, weight in self.module.state_dict().items()):
                self.module.load_state_dict(saved)

    async def copy_weights_from(self, learner: WeightSource) -> None:
        """Copy the trained weights from `learner`, the run's training side, into the script's model.

        This is needed whenever the run trains a copy: for an adapter, and for any model that is trained on Ray.
        """
        logger.debug("copying the trained weights into the script's model")
        model = self.module.get_base_model() if self.has_adapter else self.module
        trainable = {name: torch.float32 for name, weight in model.named_parameters() if weight.requires_grad}
        for dtypes in cast_buckets(model, trainable):
            names = {name.replace(_SAVED_MODULE, "."): name for name in dtypes}
            weights = await learner.gather_weights(dict.fromkeys(names, torch.float32))
            for run_name, weight in weights.items():
                await on_callers_thread(self._overwrite, model, names[run_name], weight)

    def read_weights_from(self, checkpoint: Path) -> None:
        """Copy the trained weights from a rollgrove checkpoint of this model into the script's model."""
        model = self.module.get_base_model() if self.has_adapter else self.module
        reader = CheckpointReader(checkpoint, model)
        text_weights = set(trained_names(model))
        for name, weight in model.named_parameters():
            key = f"weight/{name.replace(_SAVED_MODULE, '.')}"
            if name in text_weights or key in reader.file_by_tensor:  # a frozen tower is not in a checkpoint
                self._overwrite(model, name, reader.read({key: weight.shape})[key])

    def _overwrite(self, model: torch.nn.Module, name: str, weight: torch.Tensor) -> None:
        parameter = model.get_parameter(name)
        dtype = torch.float32
        if _SAVED_MODULE in name and parameter.dtype != torch.float32:
            # Unlike a LoRA layer, such a module casts neither its input nor its output, so it must keep its type.
            dtype = parameter.dtype
            self._fp32_weights[name] = weight.to("cpu", copy=True)
        parameter.data = weight.to(parameter.device, dtype, copy=True)


def _check_quantization(config: Any, *, has_adapter: bool, bf16: bool) -> None:
    """Refuse any quantization but NF4 with LoRA, and warn about options that have no effect."""
    if not (has_adapter and getattr(config, "load_in_4bit", False)):
        raise InputError("quantization_config is supported only with load_in_4bit=True and a peft_config.")
    if config.bnb_4bit_quant_type != "nf4" or config.llm_int8_skip_modules:
        raise InputError(
            "quantization_config is supported only with bnb_4bit_quant_type='nf4', and without llm_int8_skip_modules."
        )
    # With stacklevel=4, a warning points at the script's line that builds the trainer.
    if config.bnb_4bit_use_double_quant:
        warnings.warn("bnb_4bit_use_double_quant: no effect in rollgrove. The scales stay in fp32.", stacklevel=4)
    if config.bnb_4bit_compute_dtype not in (torch.float32, torch.bfloat16 if bf16 else None):
        warnings.warn("bnb_4bit_compute_dtype: no effect in rollgrove. All layers follow args.bf16.", stacklevel=4)


def _check_adapter(model: Any, peft_config: Any) -> Any:
    """Refuse any adapter but a single plain LoRA adapter. Return its config, or None if there is no adapter."""
    if isinstance(model, peft.PeftModel):
        if peft_config is not None or list(model.peft_config) != ["default"]:
            raise InputError(
                "a PeftModel must have only its default adapter, and can't be combined with a peft_config. Merge the "
                "other adapters into the base model."
            )
        peft_config = model.peft_config["default"]
    if peft_config is None:
        return None

    if not is_plain_lora(peft_config):
        raise InputError("peft_config must be a LoraConfig whose init_lora_weights is True, False or 'gaussian'.")
    unsupported = [name for name in _UNSUPPORTED_LORA_OPTIONS if getattr(peft_config, name, None)]
    if peft_config.bias != "none":
        unsupported.append("bias")
    if unsupported:
        raise InputError(f"peft_config sets {', '.join(unsupported)}, but only plain LoRA is supported.")
    if peft_config.trainable_token_indices:
        raise InputError(
            "peft_config sets trainable_token_indices, which is not supported. To learn new tokens, use "
            "modules_to_save=['embed_tokens', 'lm_head'] instead."
        )
    return peft_config


def _without_adapter(model: Any) -> Any:
    """Return a second model object that has no adapter and shares the base weights. `model` keeps its adapter."""
    if not isinstance(model, peft.PeftModel):
        return model
    view: Any = with_weights(model, lambda _, weight: weight.detach(), trainable=False)  # type: ignore[arg-type]
    return view.unload()


def _resolve_model_path(name: str, init_kwargs: dict[str, Any]) -> str:
    """Return `name`, or the folder that it was downloaded to if `init_kwargs` has hub options such as a revision."""
    hub_kwargs = {
        key: init_kwargs[key] for key in _HUB_INIT_KWARGS if init_kwargs.get(key) not in (None, False, "main")
    }
    try:
        if not hub_kwargs or Path(name).is_dir():
            return name
        logger.info("downloading the model %s", name)
        started = time.monotonic()
        path = str(snapshot_download(name, **hub_kwargs))
    except Exception as error:  # huggingface_hub raises many exception types
        raise InputError(
            f"the model {name} can't be downloaded with the options in model_init_kwargs ({error_summary(error)})."
        ) from error
    logger.info("downloaded the model %s in %.1f s", name, time.monotonic() - started)
    return path
