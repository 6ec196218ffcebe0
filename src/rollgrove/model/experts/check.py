"""Comparing our grouped experts with the model's own, when the model is loaded."""

import copy

import torch
from torch import nn

from rollgrove.errors import InputError
from rollgrove.model.comparison import outputs_agree
from rollgrove.model.experts.grouped import GroupedExperts
from rollgrove.model.experts.stock import fused_experts, projection_names

_TOKENS = 4


@torch.no_grad()
def check_grouped_experts(model: nn.Module) -> None:
    """Raise `InputError` unless each class of experts gives the same outputs both ways. `model` is in fp32."""
    for stock in {type(module): module for module in fused_experts(model).values()}.values():
        weight = stock.get_parameter(projection_names(stock)[0])
        generator = torch.Generator().manual_seed(0)
        hidden = torch.randn(_TOKENS, weight.shape[1 if stock.is_transposed else 2], generator=generator)
        top_k = torch.rand(_TOKENS, len(weight), generator=generator).topk(min(2, len(weight)))
        inputs = [tensor.to(weight.device) for tensor in (hidden, top_k.indices, top_k.values)]

        shared_weights = {id(parameter): parameter for parameter in stock.parameters()}
        grouped = GroupedExperts(copy.deepcopy(stock, shared_weights))
        if not outputs_agree(grouped(*inputs), stock(*inputs)):
            raise InputError(
                f"model.path holds a model whose experts ({type(stock).__name__}) give other results through "
                "rollgrove's grouped products than through their own code, so it can't be trained. Please report this."
            )
