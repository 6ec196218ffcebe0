"""Reading files that were saved from a wrapper's text-only class, in which the weights have other names.

A wrapper holds a language model and a vision or audio tower. Qwen3.5's wrapper has `model.language_model.layers.0`,
where its text-only class has `model.layers.0`. The first release trained the text-only class, so its checkpoints and
adapters have those names.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from transformers import PreTrainedModel

from rollgrove.model.loading.model_class import is_wrapper
from rollgrove.model.vision.tower import output_layer

_DECODER = "model."
_LM_HEAD = "lm_head."


@dataclass(frozen=True)
class Renaming:
    """The way from the weight names in some file to those of a model. By default, nothing is renamed."""

    prefixes: Mapping[str, str] = field(default_factory=dict)
    """For the start of a name in the text-only class, the start of that name in the wrapper."""

    @classmethod
    def into_wrapper(cls, model: PreTrainedModel) -> Self:
        """Return the renaming from the model's text-only class. It is empty for a model that is no wrapper."""
        if not is_wrapper(model):
            return cls()
        names = {module: name for name, module in model.named_modules()}
        decoder, _, _ = names[model.get_input_embeddings()].rpartition(".")
        return cls({_DECODER: f"{decoder}.", _LM_HEAD: f"{names[output_layer(model)]}."})

    @classmethod
    def for_names(cls, saved_names: Iterable[str], model: PreTrainedModel) -> Self:
        """Return the renaming that saved weights need. It is empty unless they come from the text-only class."""
        renaming = cls.into_wrapper(model)
        modules = dict(model.named_modules())
        for name in saved_names:
            module_name = name.partition(".lora_")[0] if ".lora_" in name else name.rpartition(".")[0]
            if module_name not in modules and renaming(module_name) in modules:
                return renaming
        return cls()

    def __bool__(self) -> bool:
        return bool(self.prefixes)

    def __call__(self, name: str) -> str:
        """Return the model's name of a saved weight or module."""
        return _replace_prefix(name, self.prefixes)

    def saved_name(self, name: str) -> str | None:
        """Return the saved name of the model's weight or module. Return None for a part of a tower, which had none."""
        if self and not f"{name}.".startswith(tuple(self.prefixes.values())):
            return None
        return _replace_prefix(name, {new: old for old, new in self.prefixes.items()})


def _replace_prefix(name: str, prefixes: Mapping[str, str]) -> str:
    for old, new in prefixes.items():
        if f"{name}.".startswith(old):
            return (new + f"{name}.".removeprefix(old)).removesuffix(".")
    return name
