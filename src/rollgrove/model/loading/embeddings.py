"""A model's input embeddings and LM head: the two layers that are resized when tokens are added."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollgrove.model.views import with_weights
from rollgrove.model.vision.tower import output_layer


def embedding_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """Return the weights of the input embeddings and the LM head by name. A tied weight has both of its names."""
    layers = (model.get_input_embeddings(), output_layer(model))
    weight_ids = {id(weight) for layer in layers if layer is not None for weight in layer.parameters()}
    return {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if id(weight) in weight_ids}


def has_tied_embeddings(model: PreTrainedModel) -> bool:
    """Return whether the LM head uses the weight of the input embeddings, whatever the config says."""
    return output_layer(model).weight is model.get_input_embeddings().weight


def with_untied_head(meta_model: PreTrainedModel) -> PreTrainedModel:
    """Return a copy of a meta model whose LM head has a weight of its own."""
    untied = with_weights(meta_model, lambda _, weight: weight.detach(), trainable=False)
    head = output_layer(untied)
    head.weight = nn.Parameter(torch.empty_like(head.weight))
    untied.config.tie_word_embeddings = False
    untied.config.get_text_config().tie_word_embeddings = False
    return untied


def merged_meta_model(base: PreTrainedModel, lora_model: PreTrainedModel) -> PreTrainedModel:
    """Return the meta model that `base` becomes when the adapter of `lora_model` is merged into it."""
    if has_tied_embeddings(base) and not has_tied_embeddings(lora_model):
        return with_untied_head(base)  # `modules_to_save` has trained a copy of the tied weight
    return base


def with_embeddings(model: PreTrainedModel, replacements: Mapping[str, Tensor]) -> PreTrainedModel:
    """Return a view of the model with other values for the named embedding weights. Their number of rows may differ."""
    if not replacements:
        return model

    def new_weight(name: str, weight: Tensor) -> Tensor:
        return replacements[name].to(weight.device) if name in replacements else weight.detach()

    view = with_weights(model, new_weight, trainable=True)
    vocabulary_size = len(view.get_input_embeddings().weight)  # type: ignore[arg-type]
    view.config.get_text_config().vocab_size = vocabulary_size
    view.get_input_embeddings().num_embeddings = vocabulary_size  # type: ignore[assignment]
    output_layer(view).out_features = vocabulary_size
    return view


def differ_in_size_from_files(model: PreTrainedModel) -> bool:
    """Return whether a model object's embeddings may have been resized since it was loaded.

    The answer is also true if the model's files are gone, since nothing else would then keep the embeddings.
    """
    if not model.name_or_path:
        return False
    try:
        saved_config = type(model.config).from_pretrained(model.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return True
    return bool(saved_config.get_text_config().vocab_size != model.config.get_text_config().vocab_size)
