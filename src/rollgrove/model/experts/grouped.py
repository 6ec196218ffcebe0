"""The module that runs a layer's experts in the run's precision, through grouped products.

The stock module computes in the dtype of its weights, whatever autocast says. With LoRA, `peft` adds the update to all
experts' weights in each pass. Here the tokens pass through A and B instead, as they do in a linear layer.

A row is one token in one of its experts. A view is a second module tree that shares the model's weights.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from rollgrove.model.experts.linear import GroupedLinear
from rollgrove.model.experts.products import GroupedProducts
from rollgrove.model.experts.router_lora import LoraRouter
from rollgrove.model.experts.stock import is_fused_experts, projection_names, unwrap_lora


class _SortedRows(NamedTuple):
    """The rows of a pass, sorted by expert. Before sorting, each token's rows are side by side."""

    experts: Tensor
    """[rows]: the expert of each sorted row."""
    order: Tensor
    """[rows]: the place that each sorted row had before."""
    inverse: Tensor
    """[rows]: the place that each row has after sorting."""
    ends: Tensor
    """[experts]: the index just past each expert's rows."""

    @classmethod
    def of(cls, chosen: Tensor, num_experts: int) -> Self:
        """Sort the rows of `chosen` [tokens, experts per token]. No value is read on the host."""
        experts, order = chosen.flatten().sort(stable=True)
        inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        all_experts = torch.arange(num_experts, dtype=experts.dtype, device=order.device)
        return cls(experts, order, inverse, torch.searchsorted(experts, all_experts, right=True, out_int32=True))


class _SelectRows(torch.autograd.Function):
    """`inputs[indices]`, where each input is selected equally often. `readers` lists the outputs of each in turn.

    torch's own backward pass would add with atomics: in an order that varies, and in bf16.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, indices: Tensor, readers: Tensor) -> Tensor:
        ctx.save_for_backward(readers)
        ctx.num_inputs = len(inputs)
        return inputs.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (readers,) = ctx.saved_tensors
        grad = grad.index_select(0, readers)
        if len(grad) > ctx.num_inputs:
            grad = torch.unflatten(grad, 0, (ctx.num_inputs, -1)).sum(1)
        return grad, None, None


_select_rows: Callable[[Tensor, Tensor, Tensor], Tensor] = _SelectRows.apply


class _Projection(nn.Module):
    """One fused weight of the experts, with its bias and its LoRA update. It takes them out of the stock module."""

    def __init__(self, stock: Any, name: str, lora: Any | None) -> None:
        super().__init__()
        weight = _take(stock, name)
        self.num_experts = weight.shape[0]
        self.base = GroupedLinear(weight, "in_out" if stock.is_transposed else "out_in", self.num_experts)
        self.bias = _take(stock, f"{name}_bias") if stock.has_bias else None
        self.lora_scaling = None
        if lora is not None:
            self.lora_scaling = lora.scaling["default"]
            self.lora_down = GroupedLinear(lora.lora_A["default"].weight, "lora_a", self.num_experts)
            self.lora_up = GroupedLinear(lora.lora_B["default"].weight, "lora_b", self.num_experts)

    def forward(self, inputs: Tensor, rows: _SortedRows) -> Tensor:
        outputs: Tensor = self.base(inputs, rows.ends)
        if self.bias is not None:
            outputs.add_(self.bias.index_select(0, rows.experts))
        if self.lora_scaling is not None:
            outputs.add_(self.lora_up(self.lora_down(inputs, rows.ends) * self.lora_scaling, rows.ends))
        return outputs


def _take(module: nn.Module, name: str) -> Any:
    value = getattr(module, name)
    delattr(module, name)
    return value


class GroupedExperts(nn.Module):
    """A replacement for a module of fused experts in a view, over the same parameters."""

    def __init__(self, module: nn.Module) -> None:
        """`module` is the stock module, or `peft`'s wrapper of it. It can't be used afterwards."""
        super().__init__()
        stock, lora = unwrap_lora(module)
        self.up, self.down = (_Projection(stock, name, lora.get(name)) for name in projection_names(stock))
        self.num_experts: int = self.up.num_experts
        self.stock = stock
        """The stock module without its fused weights. It still has the model's own activation function."""
        self.on_routing: Callable[[Tensor], None] | None = None
        """A callback that gets the chosen experts of each pass."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Return [tokens, hidden size]. The router's choice and its weights are [tokens, experts per token]."""
        if self.on_routing is not None:
            self.on_routing(top_k_index)
        device_type = hidden_states.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else hidden_states.dtype

        rows = _SortedRows.of(top_k_index, self.num_experts)
        states = _select_rows(hidden_states.to(dtype), rows.order // top_k_index.shape[1], rows.inverse)
        states = self.up(states, rows)
        states = self.stock._apply_gate(states) if self.stock.has_gate else self.stock.act_fn(states)
        states = self.down(states.to(dtype), rows)
        if getattr(self.stock, "has_post_expert_norm", False):
            states = self.stock._apply_post_expert_norm(states, rows.experts).to(dtype)
        states = _select_rows(states, rows.inverse, rows.order)

        weighted_sums = torch.bmm(top_k_weights.to(dtype)[:, None], states.view(*top_k_index.shape, -1))
        return weighted_sums.squeeze(1).to(hidden_states.dtype)


def group_experts(view: nn.Module) -> None:
    """Replace each module of fused experts in place, and each router that has LoRA weights."""
    for name, child in view.named_children():
        stock, lora = unwrap_lora(child)
        if is_fused_experts(stock):
            view.add_module(name, GroupedExperts(child))
        elif lora:
            view.add_module(name, LoraRouter(child))
        else:
            group_experts(child)


def use_grouped_products(view: nn.Module, products: GroupedProducts) -> None:
    for module in view.modules():
        if isinstance(module, GroupedLinear):
            module.products = products
