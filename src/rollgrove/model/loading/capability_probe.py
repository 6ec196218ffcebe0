"""Choosing between the fast and the plain path, and checking the parts of the CUDA path, by trying them."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollgrove.errors import InputError
from rollgrove.model.attention.interface import IMPLEMENTATION, AttentionOptions, UnsupportedAttention
from rollgrove.model.attention.prefix_tree import PrefixTree, build_prefix_tree
from rollgrove.model.attention.tree_attention import TreeLayout
from rollgrove.model.capabilities import ModelCapabilities, config_fallback_reason, fallback_policy
from rollgrove.model.cpu.linear import tune_for_training
from rollgrove.model.cuda.inspection import attention_shapes, makes_the_host_wait
from rollgrove.model.cuda.kernel_check import KernelCheck
from rollgrove.model.cuda.policy import CudaFeatures, CudaPolicy
from rollgrove.model.cuda.support import CudaSupport, find_support
from rollgrove.model.hardware import Hardware, is_out_of_memory
from rollgrove.model.policy import FallbackPolicy, TreePolicy, text_backbone
from rollgrove.model.views import model_view
from rollgrove.utils.text import error_summary

# Of the logits' spread. Rounding in fp32 stays about a hundred times below this.
_TOLERANCE = 2e-3
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Its rounding would look like a fault."""
    matmul = torch.backends.cuda.matmul
    usual, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = usual


@_without_tf32()
def probe_capabilities(model: PreTrainedModel, longest_sequence: int) -> ModelCapabilities:
    """The fastest correct way to run an fp32 model."""
    plain, tree = fallback_policy(model), _probe_tree(model, longest_sequence)
    with torch.no_grad():
        expected = [_logits(plain, tree.tokens[path]) for path in tree.paths]
        _check_causal(plain, tree, expected[0])
    obstacle = config_fallback_reason(model.config, longest_sequence)
    if obstacle is None:
        fast = TreePolicy(model_view(model, IMPLEMENTATION), torch.float32)
        tune_for_training(text_backbone(fast.model))
        try:
            obstacle = _probe_obstacle(fast, tree, expected, longest_sequence)
        except UnsupportedAttention as error:
            obstacle = str(error)
        except Exception as error:  # any code at all may be in a model
            if not _is_the_models_fault(error):
                raise
            obstacle = f"it fails on packed input ({error_summary(error)})"
    return (
        ModelCapabilities(None)
        if obstacle is None
        else ModelCapabilities(obstacle, _working_cache(plain, tree, expected[0]))
    )


def _is_the_models_fault(error: Exception) -> bool:
    """Only a failure inside the model's own code may choose the plain path. A bug of ours must stop the run."""
    if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError) or "same device" in str(error):
        return False
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    innermost = next(name for name in reversed(modules) if not name.startswith(("torch.", "contextlib")))
    return not innermost.startswith("rollgrove.")


@_without_tf32()
def find_cuda_support(
    model: PreTrainedModel, hardware: Hardware, run_check: Callable[[KernelCheck], dict[str, str]] = KernelCheck.run
) -> CudaSupport:
    """For an fp32 model on the fast path, on any device. `run_check` must run its argument on a GPU of the run."""
    stock = TreePolicy(model_view(model, IMPLEMENTATION), torch.float32)
    layers = attention_shapes(stock)
    support = find_support(model, layers, hardware)
    if makes_the_host_wait(stock):
        support = support.without_graphs("the model's layers exchange values with the host")
    if support.features.fused_modules:
        fused = CudaPolicy.build(model, torch.float32, CudaFeatures(frozenset(), fused_modules=True, graphs=False))
        tree = _probe_tree(model, longest_sequence=12)
        with torch.no_grad():
            states = [each.hidden(tree.tokens, tree.positions, each.tree_layout(tree)) for each in (fused, stock)]
        if attention_shapes(fused) != layers or not _agree(*states):
            support = support.without_fused_modules("our fused modules differ from this model's own")
    vocabulary, hidden_size = stock.head().weight.shape
    distinct = list(dict.fromkeys(replace(layer, scale=1.0) for layer in layers))
    check = KernelCheck(support.features.kernels, distinct, hidden_size, vocabulary, hardware.dtype, hardware.device)
    for kernel, problem in run_check(check).items():
        graphs = ", without CUDA graphs" if kernel == "paged_attention" else ""
        support = support.without_kernels(
            [kernel], f"torch operators replace the {kernel} kernel{graphs}, because it {problem}. Please report this"
        )
    return support


def _probe_tree(model: PreTrainedModel, longest_sequence: int) -> PrefixTree:
    """Two branches of one prompt, and a second tree."""
    length = max(4, min(12, longest_sequence))
    tokens = np.random.default_rng(0).integers(model.config.get_text_config().vocab_size, size=(3, length))
    tokens[1, : length // 2] = tokens[0, : length // 2]
    return build_prefix_tree(list(tokens))


def _logits(plain: FallbackPolicy, tokens: np.ndarray) -> Tensor:
    return plain.call(torch.from_numpy(tokens[None]).to(plain.device), len(tokens), use_cache=False)[0][0]


def _agree(logits: Tensor, expected: Tensor) -> bool:
    return bool((logits - expected).abs().max() <= _TOLERANCE * expected.std())


def _check_causal(plain: FallbackPolicy, tree: PrefixTree, expected: Tensor) -> None:
    if not expected.isfinite().all():
        raise InputError("model.path holds a model whose logits are not finite. Its weights are damaged.")
    half = len(expected) // 2
    if not _agree(_logits(plain, tree.tokens[tree.paths[0][:half]]), expected[:half]):
        raise InputError(
            f"model.path holds a {plain.model.config.model_type} model whose tokens see later tokens, so it can't "
            "generate text. Use a causal language model."
        )


class _Watched(TreeLayout):
    windows: frozenset[int | None] = frozenset()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        self.windows |= {options.window}
        return super().attend(query, key, value, options)


def _probe_obstacle(fast: TreePolicy, tree: PrefixTree, expected: list[Tensor], longest_sequence: int) -> str | None:
    layout = _Watched(tree, fast.device)
    with torch.enable_grad(), _embeddings_of(fast.model) as embeddings:
        hidden = fast.hidden(tree.tokens, tree.positions, layout)
        # However small a leak between branches is, it shows as a gradient that isn't exactly zero.
        (influence,) = torch.autograd.grad(hidden[-1, 0], embeddings[0])
    if not layout.windows:
        return "it doesn't use the attention interface of transformers"
    strangers = np.flatnonzero(tree.ends < len(tree.tokens))
    if influence[0, strangers].any():
        return "it mixes tokens outside attention, so packed samples would leak into each other"
    config = fast.model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if slides and window and window < longest_sequence and layout.windows == {None}:
        return "it applies its sliding window only through the mask"
    if {name for name, _ in fast.model.get_output_embeddings().named_parameters()} - {"weight", "bias"}:
        return "its output layer has further parameters"
    logits = fast.head().frozen().logits(hidden)
    if not all(_agree(logits[path], wanted) for path, wanted in zip(tree.paths, expected, strict=True)):
        return "its logits on packed input differ from those of its own forward pass"
    return None


@contextmanager
def _embeddings_of(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    seen: list[Tensor] = []

    def keep(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        seen.append(output.detach().requires_grad_())
        return seen[-1].clone()

    with model.get_input_embeddings().register_forward_hook(keep):
        yield seen


@torch.no_grad()
def _working_cache(plain: FallbackPolicy, tree: PrefixTree, expected: Tensor) -> str | None:
    """The name under which the model's own cache gives the right logits. Without one, sampling recomputes."""
    tokens = torch.from_numpy(tree.tokens[tree.paths[0]]).to(plain.device).expand(2, -1)
    try:
        output = plain.call(tokens, 1, use_cache=True)[1]
        name = next(name for name in _CACHE_NAMES if name in output)
        cached, cache, logits = replace(plain, cache_name=name), None, []
        for length in range(len(expected) - 2, len(expected) + 1):
            latest, cache = cached.next_logits(tokens[:, :length], cache)
            logits.append(latest[1])
    except Exception:  # any code at all may be in a model
        return None
    return name if _agree(torch.stack(logits), expected[-3:]) else None
