"""A program's model, which stays its own object, and ours to train."""

import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import peft
import torch
from huggingface_hub import snapshot_download
from transformers import PreTrainedTokenizerBase, set_seed

from rollgrove.compat.trl.arguments import GRPOConfig
from rollgrove.config import FROM_PYTHON
from rollgrove.config.schema import ModelConfig
from rollgrove.errors import InputError
from rollgrove.model.loading.source import find_model
from rollgrove.model.lora import is_plain_lora
from rollgrove.model.views import with_weights
from rollgrove.model.weights import WeightSource, cast_buckets
from rollgrove.utils.runtime import on_callers_thread
from rollgrove.utils.text import error_summary

_DECIDED_HERE = (
    *("dtype", "torch_dtype", "device_map", "attn_implementation", "use_cache", "low_cpu_mem_usage", "use_kernels"),
    "trust_remote_code",
)
_OF_THE_HUB = ("revision", "cache_dir", "token", "local_files_only")


class Model:
    def __init__(self, given: Any, tokenizer: Any, args: GRPOConfig, peft_config: Any, quantization: Any) -> None:
        options = dict(args.model_init_kwargs) if isinstance(args.model_init_kwargs, dict) else {}
        quantization = options.pop("quantization_config", None) or quantization
        self._given, self._peft_config, self._seed = given, peft_config, args.seed
        self.unused_options = [name for name in options if name in _DECIDED_HERE and name != "trust_remote_code"]
        self.by_name = isinstance(given, str | Path)
        self.has_adapter = peft_config is not None or isinstance(given, peft.PeftModel)
        self.quantize = bool(quantization) and self.by_name
        self._check_adapter(args.disable_dropout)
        if self.quantize:
            self._check_quantization(quantization, bool(args.bf16))
        if getattr(given, "is_quantized", False):
            raise InputError("the model is already quantized. Pass its name, and quantization_config, to the trainer.")
        if not self.by_name and (options or quantization):
            warnings.warn("the model is already loaded, so the arguments for loading it have no effect.", stacklevel=3)

        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # of a processor
        trusted = bool(args.trust_remote_code or options.get("trust_remote_code"))
        if self.by_name:
            overrides = {name: value for name, value in options.items() if name not in (*_DECIDED_HERE, *_OF_THE_HUB)}
            self.settings = ModelConfig(
                path=_located(str(given), options), overrides=overrides, trust_remote_code=trusted
            )
            self._source = find_model(self.settings, None, tokenizer)
        else:
            self.settings = ModelConfig(path=FROM_PYTHON, trust_remote_code=trusted)
            self._source = find_model(self.settings, _without_adapter(given), tokenizer)
        self.tokenizer: PreTrainedTokenizerBase = self._source.tokenizer
        self.config = self._source.config

    @property
    def is_loaded(self) -> bool:
        return "object" in vars(self) or not self.by_name

    @cached_property
    def object(self) -> Any:
        """Loaded on first use, so that all else is checked first."""
        model = self._given
        if self.by_name:
            model = self._source.mapped() if self.has_adapter else self._source.load(torch.device("cpu"))
        if self._peft_config is None:
            return model
        set_seed(self._seed)
        try:
            return peft.get_peft_model(model, self._peft_config)
        except ValueError as error:
            raise InputError(f"peft_config does not fit the model ({error_summary(error)}).") from error

    def base(self) -> Any:
        return _without_adapter(self.object)

    def save(self, folder: Path) -> None:
        """The adapter, if there is one, and else the model."""
        if not self.has_adapter:
            self._source.export(self.object, folder)
            return
        self.object.save_pretrained(str(folder))
        self.tokenizer.save_pretrained(folder)

    def save_bare_adapter(self, folder: Path) -> None:
        """For a run to read. Resized embeddings come with the base."""
        self.object.save_pretrained(str(folder), save_embedding_layers=False)

    def check_trainable(self) -> None:
        weights = self.object.named_parameters() if self.has_adapter else ()
        if odd := [name for name, weight in weights if weight.requires_grad != (".lora_" in name)]:
            raise InputError(
                f"{odd[0]} is {'frozen' if '.lora_' in odd[0] else 'trainable'}, which can't be honoured: all of an "
                "adapter is trained, and nothing else. Load one with is_trainable=True."
            )

    def forget_training(self) -> None:
        """A resumed run needs the starting weights, for one as its KL reference."""
        if self.by_name and not self.has_adapter:
            saved = self._source.mapped().state_dict()
            if all(saved[name].shape == weight.shape for name, weight in self.object.state_dict().items()):
                self.object.load_state_dict(saved)

    async def take_weights(self, learner: WeightSource) -> None:
        """Where the run trains a copy: the adapter, or any model on Ray."""
        model = self.object.get_base_model() if self.has_adapter else self.object
        trained = {name: torch.float32 for name, weight in model.named_parameters() if weight.requires_grad}
        for dtypes in cast_buckets(model, trained):
            for name, weight in (await learner.gather_weights(dtypes)).items():
                await on_callers_thread(_overwrite, model.get_parameter(name), weight)

    def _check_quantization(self, config: Any, bf16: bool) -> None:
        if not (self.has_adapter and getattr(config, "load_in_4bit", False)):
            raise InputError("quantization_config can be honoured only with load_in_4bit and a peft_config.")
        if config.bnb_4bit_quant_type != "nf4" or config.llm_int8_skip_modules:
            raise InputError("quantization_config can be honoured only with bnb_4bit_quant_type='nf4', on all layers.")
        if config.bnb_4bit_use_double_quant:
            warnings.warn("bnb_4bit_use_double_quant: no effect here. The scales stay in fp32.", stacklevel=4)
        if config.bnb_4bit_compute_dtype not in (torch.float32, torch.bfloat16 if bf16 else None):
            warnings.warn("bnb_4bit_compute_dtype: no effect here. All layers follow args.bf16.", stacklevel=4)

    def _check_adapter(self, disable_dropout: bool) -> None:
        config = self._peft_config
        if isinstance(self._given, peft.PeftModel):
            if config is not None or list(self._given.peft_config) != ["default"]:
                raise InputError("a PeftModel can have only its default adapter, and no peft_config. Merge the others.")
            config = self._given.peft_config["default"]
        if config is None:
            return
        if not is_plain_lora(config):
            raise InputError("peft_config can be honoured only as a LoraConfig with a plain init_lora_weights.")
        beyond = ("use_dora", "modules_to_save", "target_parameters", "trainable_token_indices", "lora_bias")
        if names := [name for name in beyond if getattr(config, name, None)] + ["bias"] * (config.bias != "none"):
            raise InputError(
                f"peft_config has {', '.join(names)}, which can't be honoured: only plain LoRA is trained."
            )
        if config.lora_dropout and not disable_dropout:
            raise InputError(
                f"peft_config has lora_dropout={config.lora_dropout}, which can't be honoured: the policy that is "
                "trained must be the one that was sampled. Set it to 0."
            )


def _overwrite(parameter: torch.Tensor, weight: torch.Tensor) -> None:
    parameter.data = weight.to(parameter.device, copy=True)


def _without_adapter(model: Any) -> Any:
    """The same weights. The program's own object keeps its adapter."""
    if not isinstance(model, peft.PeftModel):
        return model
    twin: Any = with_weights(model, lambda _, weight: weight.detach(), trainable=False)  # type: ignore[arg-type]
    return twin.unload()


def _located(name: str, options: dict[str, Any]) -> str:
    hub = {key: options[key] for key in _OF_THE_HUB if options.get(key) not in (None, False, "main")}
    try:
        return str(snapshot_download(name, **hub)) if hub and not Path(name).is_dir() else name
    except Exception as error:  # the hub raises its own kinds
        raise InputError(
            f"the model {name} can't be fetched as model_init_kwargs say ({error_summary(error)})."
        ) from error
