"""Test each CUDA optimization when the model is loaded, on that model and on the run's GPU."""

from dataclasses import replace

import torch
from transformers import PreTrainedModel

from rollgrove.model.comparison import example_tree, outputs_agree
from rollgrove.model.cuda.fast_path import CudaFastPath, select_fast_path
from rollgrove.model.cuda.inspection import attention_shapes, makes_the_host_wait
from rollgrove.model.cuda.kernel_check import KernelCheck
from rollgrove.model.cuda.operators import DECODE_KERNELS
from rollgrove.model.cuda.policy import CudaFeatures, CudaPolicy
from rollgrove.model.device import CheckRunner
from rollgrove.model.experts.stock import fused_experts
from rollgrove.model.fast_path import fast_path_view
from rollgrove.model.hardware import Hardware
from rollgrove.model.policy import TreePolicy
from rollgrove.model.recurrent.sizes import RecurrentSizes


def check_fast_path(model: PreTrainedModel, hardware: Hardware, run_check: CheckRunner) -> CudaFastPath:
    """Return the optimizations that the model can use and that pass their test. `model` is in fp32, on any device."""
    stock = TreePolicy(fast_path_view(model), torch.float32)
    layers = attention_shapes(stock)
    fast_path = select_fast_path(model, layers, hardware)
    if makes_the_host_wait(stock):
        fast_path = fast_path.without_graphs("the model's layers exchange values with the host")
    if fast_path.features.fused_modules:
        fused = CudaPolicy.build(model, torch.float32, CudaFeatures(frozenset(), fused_modules=True, graphs=False))
        if not _same_hidden_states(fused, stock) or attention_shapes(fused) != layers:
            fast_path = fast_path.without_fused_modules("our fused modules differ from this model's own")

    vocab_size, hidden_size = stock.head().weight.shape
    distinct_layers = list(dict.fromkeys(replace(layer, scale=1.0, kv_source=None) for layer in layers))
    recurrent = RecurrentSizes.from_config(model.config)
    kernels = fast_path.features.kernels - (frozenset() if recurrent.layers else {"recurrent"})
    kernels -= frozenset() if fused_experts(model) else {"grouped_matmul"}
    check = KernelCheck(kernels, distinct_layers, hidden_size, vocab_size, hardware.dtype, hardware.device, recurrent)
    for kernel, problem in run_check(check).items():
        graphs_note = ", without CUDA graphs" if kernel in DECODE_KERNELS else ""
        notice = f"torch operators replace the {kernel} kernel{graphs_note}, because it {problem}. Please report this"
        fast_path = fast_path.without_kernel(kernel, notice)
    return fast_path


@torch.no_grad()
def _same_hidden_states(policy: TreePolicy, stock: TreePolicy) -> bool:
    """Return whether `policy` gives the same hidden states as the unchanged `transformers` model, on a small tree."""
    tree = example_tree(stock.model)
    actual = policy.hidden(tree.tokens, tree.positions, policy.tree_layout(tree))
    expected = stock.hidden(tree.tokens, tree.positions, stock.tree_layout(tree))
    return outputs_agree(actual, expected)
