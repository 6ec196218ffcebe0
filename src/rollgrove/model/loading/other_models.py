"""Finding and loading a run's other models: the teacher, the KL reference and the critic, if the config names them.

Each is loaded as a meta model (on torch's meta device, with shapes but no memory) and memory-mapped weights. The
learner's ranks fill in their own shards from these, so no process holds a second copy.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rollgrove.config import Config
from rollgrove.config.model import LoraConfig, ModelConfig
from rollgrove.errors import InputError
from rollgrove.model.device import CheckRunner
from rollgrove.model.hardware import Hardware
from rollgrove.model.loading.embeddings import embedding_weights, with_embeddings
from rollgrove.model.loading.find import find_model
from rollgrove.model.loading.initial_model import InitialModel, from_mmap_model
from rollgrove.model.loading.source import ModelSource
from rollgrove.model.loading.value_head import add_value_head, is_classifier, read_score_head
from rollgrove.model.lora import Adapter, find_adapter
from rollgrove.model.views import frozen_view
from rollgrove.model.vision.processor import reads_images

Role = Literal["teacher", "reference", "critic"]
KEYS: Mapping[Role, str] = {"teacher": "teacher.path", "reference": "algorithm.kl_reference", "critic": "critic.path"}


def other_model_paths(config: Config) -> dict[Role, str]:
    paths: dict[Role, str | None] = {
        "teacher": config.teacher.path if config.teacher else None,
        "reference": config.algorithm.kl_reference,
        "critic": config.critic.path,
    }
    return {role: path for role, path in paths.items() if path}


@dataclass(frozen=True)
class OtherModel:
    """One of the other models, found and checked. Its weights are read only on request."""

    role: Role
    source: ModelSource
    _adapters: dict[LoraConfig, Adapter] = field(default_factory=dict)
    """The results of `adapter`. `plan --hardware` asks for them many times."""

    @property
    def key(self) -> str:
        return KEYS[self.role]

    @property
    def has_score_head(self) -> bool:
        return not self.source.has_lm_head

    def with_images_of(self, policy: ModelSource, settings: ModelConfig) -> Self:
        """Return the model with its own processor, which must give an image the same tokens as the policy's does."""
        if not reads_images(self.source.config):
            raise InputError(
                f"{self.key} is {self.source.path}, a text model, but the data has images, or an agent may send some. "
                "Use a vision-language model of the same family as model.path, or set data.image_column=false."
            )
        train_vision = settings.train_vision and self.role == "critic"
        own_settings = settings.model_copy(update={"train_vision": train_vision, "lora": None})
        with _errors_about(self.key):
            source = self.source.with_image_processor(own_settings)
        assert source.image_processor is not None and policy.image_processor is not None
        if source.image_processor.example_expansions() != policy.image_processor.example_expansions():
            raise InputError(
                f"{self.key} is {source.path}, whose processor gives an image other tokens than that of model.path. It "
                "must read the policy's tokens, so use a model with the same image settings."
            )
        return replace(self, source=source)

    def adapter(self, policy_adapter: Adapter | None) -> Adapter | None:
        """Return the model's own LoRA adapter. A critic gets a new one like the policy's, and a frozen model none."""
        if self.role != "critic" or policy_adapter is None:
            return None
        peft_config = policy_adapter.config
        settings = LoraConfig(rank=peft_config.r, alpha=peft_config.lora_alpha, targets=policy_adapter.settings.targets)
        if settings not in self._adapters:
            source = self.source
            train_vision = bool(source.image_settings and source.image_settings.train_vision)
            try:
                self._adapters[settings] = find_adapter(settings, source.meta_model, source.path, train_vision)
            except InputError as error:
                raise InputError(
                    f"critic.path is {self.source.path}, which gets a LoRA adapter like the policy's, but {error}"
                ) from error
        quantize = policy_adapter.settings.quantize
        return replace(self._adapters[settings], settings=settings.model_copy(update={"quantize": quantize}))

    def load(
        self, policy: InitialModel, hardware: Hardware, longest_sequence: int, seed: int, run_check: CheckRunner
    ) -> InitialModel:
        """Return the meta model and its weights, after testing which optimizations it can use."""
        with _errors_about(self.key):
            mmap_model = self.source.load_mmap()
            if self.role != "critic":
                mmap_model = _with_at_most_rows(mmap_model, policy.source.vocabulary_rows)
            adapter = self.adapter(policy.adapter)
            loaded = from_mmap_model(
                self.source,
                mmap_model,
                adapter,
                hardware,
                longest_sequence,
                seed,
                in_process=False,
                run_check=run_check,
            )
        if self.role == "critic":
            return self._as_critic(loaded)
        return replace(loaded, model=frozen_view(loaded.model, hardware.dtype, detached=False))

    def _as_critic(self, loaded: InitialModel) -> InitialModel:
        """Return the model with a value head, and without the weights of its LM head."""
        score_head = read_score_head(self.source, download=True) if self.has_score_head else {}
        weights = dict(loaded.weights)
        value_head = add_value_head(loaded.model)
        for name, weight in value_head.items():
            weights[name] = score_head.get(name.rpartition(".")[2], torch.zeros(weight.shape))
        return replace(
            loaded,
            weights={name: weights[name] for name, _ in loaded.model.named_parameters()},
            base_weights={name: weight for name, weight in loaded.base_weights.items() if name not in value_head},
        )


def find_other_model(
    role: Role,
    path: str,
    trust_remote_code: bool,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    needs_weights: bool = True,
) -> OtherModel:
    """Check a model's config and tokenizer, as `find_model` does for the policy. `tokenizer` replaces its own."""
    key = KEYS[role]
    if Path(path, "adapter_config.json").is_file() and not Path(path, "config.json").is_file():
        raise InputError(
            f"{key} is {path}, which is a LoRA adapter and not a whole model. Merge it into its base model first: a "
            "run's model/ folder and `rollgrove export` have merged weights."
        )
    with _errors_about(key):
        settings = ModelConfig(path=path, trust_remote_code=trust_remote_code)
        source = find_model(settings, tokenizer=tokenizer, needs_weights=needs_weights)
    if not is_classifier(source.config):
        return OtherModel(role, source)

    if role != "critic":
        raise InputError(f"{key} is {path}, a classifier, which gives no log-probs. Use a causal language model.")
    if source.config.num_labels != 1:
        raise InputError(
            f"critic.path is {path}, a classifier with {source.config.num_labels} labels, but a critic has one output. "
            "Use a reward model with num_labels=1, or a causal language model."
        )
    read_score_head(source, download=False)
    return OtherModel(role, _without_lm_head(source))


def _without_lm_head(source: ModelSource) -> ModelSource:
    """Return a classifier's source, which loads as a causal language model. A tied LM head takes no memory."""
    config = copy.deepcopy(source.config)
    config.tie_word_embeddings = True
    config.get_text_config().tie_word_embeddings = True
    parameters = sum(weight.numel() for weight in source.meta_model.base_model.parameters())
    return replace(source, config=config, parameters=parameters, has_lm_head=False)


def _with_at_most_rows(model: PreTrainedModel, num_rows: int) -> PreTrainedModel:
    """Remove the padding rows that the policy lacks. They would take probability in the softmax."""
    weights: dict[str, Tensor] = embedding_weights(model)
    cut_weights = {name: weight.detach()[:num_rows] for name, weight in weights.items() if len(weight) > num_rows}
    return with_embeddings(model, cut_weights)


@contextmanager
def _errors_about(key: str) -> Iterator[None]:
    """Make the errors of the code that loads the policy name `key` instead of `model.path`."""
    try:
        yield
    except InputError as error:
        if not str(error).startswith("model.path "):
            raise
        raise InputError(key + str(error).removeprefix("model.path")) from error
