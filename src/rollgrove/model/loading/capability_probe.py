"""The capability probe: a test of a newly loaded model, which decides between the fast path and the fallback path.

The fast path runs a prefix tree: sequences packed into one row, so that a shared prefix appears once. The fallback path
is the model's own forward pass, one sequence at a time. The probe runs both on a small input, and compares the results.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollgrove.errors import InputError
from rollgrove.model.attention.interface import AttentionLayout, AttentionOptions, UnsupportedAttention
from rollgrove.model.attention.prefix_tree import Indices, PrefixTree
from rollgrove.model.capabilities import ModelCapabilities, config_fallback_reason, fallback_policy
from rollgrove.model.comparison import example_tree, outputs_agree, without_tf32
from rollgrove.model.device import CheckRunner, device_tuning, run_check_here
from rollgrove.model.experts.check import check_grouped_experts
from rollgrove.model.fallback_policy import FallbackPolicy
from rollgrove.model.hardware import Hardware, is_out_of_memory
from rollgrove.model.loading.decoding_probe import probe_decoding
from rollgrove.model.loading.fallback_image_probe import probe_fallback_images
from rollgrove.model.policy import TreePolicy
from rollgrove.model.recurrent.interface import Recurrence
from rollgrove.model.recurrent.stock_reference import running_as_reference
from rollgrove.model.sizes import layer_settings
from rollgrove.model.vision.encoder import ImageEncoder
from rollgrove.model.vision.probe import probe_images
from rollgrove.model.vision.tower import output_layer, text_backbone
from rollgrove.utils.text import error_summary


@without_tf32()
def probe_capabilities(
    model: PreTrainedModel,
    hardware: Hardware,
    longest_sequence: int,
    run_check: CheckRunner = run_check_here,
    image_encoder: ImageEncoder | None = None,
) -> ModelCapabilities:
    """Return the fastest correct way to run the model on `hardware`. `model` is in fp32, and may be on any device."""
    check_grouped_experts(model)
    stock = fallback_policy(model)
    tree = example_tree(model, longest_sequence)
    with torch.no_grad(), running_as_reference(model.config):
        expected_logits = [_stock_logits(stock, tree.tokens[path]) for path in tree.paths]
        _check_causal(stock, tree, expected_logits[0])

    fallback_reason = config_fallback_reason(model.config, longest_sequence)
    if fallback_reason is None:
        fallback_reason = _try_fast_path(model, tree, expected_logits, longest_sequence)
    if image_encoder is not None:
        interface = probe_images(model, image_encoder.processor)
        if isinstance(interface, str):
            fallback_reason = fallback_reason or interface
        else:
            image_encoder = replace(image_encoder, interface=interface)
    if fallback_reason is not None:
        sequences = [tree.tokens[path] for path in tree.paths]
        _check_backward(stock, sequences[0])
        decoding = probe_decoding(stock, sequences, expected_logits, longest_sequence)
        if image_encoder is not None:
            decoding = probe_fallback_images(stock, decoding, image_encoder.processor)
        return ModelCapabilities(fallback_reason, decoding, image_encoder=image_encoder)
    fast_path = device_tuning(hardware.device).find_fast_path(model, hardware, run_check)
    return ModelCapabilities(None, fast_path=fast_path, image_encoder=image_encoder)


def _try_fast_path(
    model: PreTrainedModel, tree: PrefixTree, expected_logits: list[Tensor], longest_sequence: int
) -> str | None:
    """Return why the model can't use the fast path, or None if it can."""
    if output_layer(model) in text_backbone(model).modules():
        return "its decoder can't run without its output layer"
    policy = device_tuning(model.device).fast_path_for_probe().policy(model, torch.float32).for_training()
    try:
        return _find_difference(policy, tree, expected_logits, longest_sequence)
    except UnsupportedAttention as error:
        return str(error)
    except Exception as error:  # a model's code can raise anything
        if not _is_raised_by_model_code(error):
            raise
        return f"it fails on packed input ({error_summary(error)})"


def _is_raised_by_model_code(error: Exception) -> bool:
    """Return whether the model's own code failed, which selects the fallback path. Our own bugs must stop the run."""
    if _is_device_failure(error):
        return False
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    innermost = next(name for name in reversed(modules) if not name.startswith(("torch.", "contextlib")))
    return not innermost.startswith("rollgrove.")


def _is_device_failure(error: Exception) -> bool:
    return is_out_of_memory(error) or isinstance(error, torch.AcceleratorError) or "same device" in str(error)


def _stock_logits(stock: FallbackPolicy, tokens: Indices) -> Tensor:
    """Return the logits [tokens, vocabulary] of the model's own forward pass."""
    input_ids = torch.from_numpy(tokens[None]).to(stock.device)
    try:
        logits, _ = stock.forward(input_ids, len(tokens), use_cache=False)
    except Exception as error:  # a model's code can raise anything
        if _is_device_failure(error):
            raise
        raise InputError(
            f"model.path holds a {stock.model.config.model_type} model whose own forward pass fails on text alone "
            f"({error_summary(error)}). Use a model that can continue a text prompt."
        ) from error
    return logits[0]


def _check_causal(stock: FallbackPolicy, tree: PrefixTree, logits: Tensor) -> None:
    """Refuse a model whose logits for the first half of a sequence depend on its second half."""
    if not logits.log_softmax(-1).amax(-1).isfinite().all():
        raise InputError("model.path holds a model whose logits are not finite. Its weights are damaged.")
    half = len(logits) // 2
    if not outputs_agree(_stock_logits(stock, tree.tokens[tree.paths[0][:half]]), logits[:half]):
        raise InputError(
            f"model.path holds a {stock.model.config.model_type} model whose tokens see later tokens, as in an "
            "encoder or a prefix language model. Use a causal language model."
        )


@torch.enable_grad()
def _check_backward(stock: FallbackPolicy, tokens: Indices) -> None:
    """Refuse a model that has no backward pass outside training mode, which would turn its dropout on."""
    with _capturing_embeddings(stock.model) as embeddings:
        logits = _stock_logits(stock, tokens)
    try:
        if embeddings:
            torch.autograd.grad(logits[-1, 0], embeddings[0], allow_unused=True)
    except Exception as error:  # a model's code can raise anything
        if _is_device_failure(error):
            raise
        raise InputError(
            f"model.path holds a {stock.model.config.model_type} model whose own backward pass fails with dropout "
            f"turned off ({error_summary(error)}). Use another model."
        ) from error


@dataclass
class _WindowRecorder:
    """A wrapper of the object that computes attention (`AttentionLayout`). It records each call's sliding window."""

    layout: AttentionLayout
    windows: set[int | None] = field(default_factory=set)

    @property
    def recurrence(self) -> Recurrence | None:
        return self.layout.recurrence

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        self.windows.add(options.window)
        return self.layout.attend(query, key, value, options)


def _find_difference(
    policy: TreePolicy, tree: PrefixTree, expected_logits: list[Tensor], longest_sequence: int
) -> str | None:
    """Return a way in which the fast path would differ from the model's own forward pass, or None."""
    recorder = _WindowRecorder(policy.tree_layout(tree))
    with torch.enable_grad(), _capturing_embeddings(policy.model) as embeddings:
        hidden = policy.hidden(tree.tokens, tree.positions, recorder)
        # However small a leak between sequences is, it shows as a gradient that is not exactly zero.
        (influence,) = torch.autograd.grad(hidden[-1, 0], embeddings[0])
    if not recorder.windows:
        return "it doesn't use the attention interface of transformers"

    not_ancestors_of_last_token = np.flatnonzero(tree.ends < len(tree.tokens))
    if influence[0, not_ancestors_of_last_token].any():
        return "it mixes tokens outside attention, so packed samples would leak into each other"

    config = policy.model.config.get_text_config()
    window = min(layer_settings(config, "sliding_window"), default=None)
    has_sliding_layers = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if has_sliding_layers and window and window < longest_sequence and recorder.windows == {None}:
        return "it applies its sliding window only through the mask"

    if {name for name, _ in output_layer(policy.model).named_parameters()} - {"weight", "bias"}:
        return "its output layer has further parameters"
    logits = policy.head().frozen().logits(hidden)
    for path, expected in zip(tree.paths, expected_logits, strict=True):
        if not outputs_agree(logits[path], expected):
            return "its logits on packed input differ from those of its own forward pass"
    return None


@contextmanager
def _capturing_embeddings(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """Yield a list that collects the embedding layer's outputs, as leaf tensors that require a gradient."""
    captured: list[Tensor] = []

    def capture(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        captured.append(output.detach().requires_grad_())
        return captured[-1].clone()

    with model.get_input_embeddings().register_forward_hook(capture):
        yield captured
