"""Our versions of the recurrent modules of `transformers`. They follow the pass's layout, and not the row's order.

Each has the stock module's own parameters and layers under the same names, so LoRA and sharding work as before.
The capability probe compares the result with the stock model's.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from rollgrove.model.attention.interface import AttentionLayout, UnsupportedAttention
from rollgrove.model.recurrent.interface import DeltaInputs, DeltaScan, Recurrence

_L2_NORM_EPSILON = 1e-6


class _RecurrentModule(nn.Module):
    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        for name, member in (*stock.named_parameters(recurse=False), *stock.named_children()):
            setattr(self, name, member)

    def forward(self, hidden_states: Tensor, layout: AttentionLayout | None = None, **_: Any) -> Tensor:
        """Return the layer's output. It has the shape of `hidden_states`, which is [1, tokens, hidden size]."""
        if layout is None:
            raise UnsupportedAttention("its layers don't pass keyword arguments on to the recurrent modules")
        assert layout.recurrence is not None
        return self._mix(hidden_states, layout.recurrence)

    def _mix(self, hidden: Tensor, recurrence: Recurrence) -> Tensor:
        raise NotImplementedError


class ShortConvolution(_RecurrentModule):
    """LFM2's convolution, with a gate before it and another after it."""

    conv: nn.Conv1d
    in_proj: nn.Linear
    out_proj: nn.Linear

    def _mix(self, hidden: Tensor, recurrence: Recurrence) -> Tensor:
        input_gate, output_gate, inputs = self.in_proj(hidden).squeeze(0).chunk(3, -1)
        mixed = _convolve(self.conv, input_gate * inputs, recurrence)
        output: Tensor = self.out_proj((output_gate * mixed).unsqueeze(0))
        return output


class GatedDeltaNet(_RecurrentModule):
    """Qwen3.5's linear attention: a convolution, the gated delta rule, and a gated norm."""

    A_log: Tensor
    dt_bias: Tensor
    conv1d: nn.Conv1d
    norm: nn.Module
    in_proj_qkv: nn.Linear
    in_proj_z: nn.Linear
    in_proj_b: nn.Linear
    in_proj_a: nn.Linear
    out_proj: nn.Linear

    def __init__(self, stock: Any, scan: DeltaScan) -> None:
        super().__init__(stock)
        self.scan = scan
        self.activation = ACT2FN[stock.activation]
        self.key_heads: int = stock.num_k_heads
        self.key_size: int = stock.head_k_dim
        self.heads: int = stock.num_v_heads
        self.value_size: int = stock.head_v_dim

    def _mix(self, hidden: Tensor, recurrence: Recurrence) -> Tensor:
        projected, gate, beta, time_step = self._project(hidden)
        mixed = self.activation(_convolve(self.conv1d, projected, recurrence))
        key_width = self.key_heads * self.key_size
        query, key, value = mixed.split([key_width, key_width, self.heads * self.value_size], -1)
        inputs = DeltaInputs(
            query=self._normalized_heads(query, length=self.key_size**-0.5),
            key=self._normalized_heads(key, length=1.0),
            value=value.unflatten(1, (self.heads, self.value_size)),
            log_decay=-self.A_log.float().exp() * nn.functional.softplus(time_step.float() + self.dt_bias),
            beta=beta.float().sigmoid(),
        )
        read = recurrence.delta_rule(inputs, self.scan)
        gated = self.norm(read.reshape(-1, self.value_size), gate.reshape(-1, self.value_size))
        output: Tensor = self.out_proj(gated.view(1, len(read), -1))
        return output

    def _project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """Return the convolution's input, the output gate, and the logits of beta and of the time step, by token."""
        layers = self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a
        return tuple(layer(hidden).squeeze(0) for layer in layers)

    def _normalized_heads(self, states: Tensor, length: float) -> Tensor:
        """Return [tokens, heads, key size], with vectors of this length. Consecutive heads share a key head."""
        vectors = torch.unflatten(states, 1, (self.key_heads, 1, self.key_size)).float()
        scale = length * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + _L2_NORM_EPSILON)
        return (vectors * scale).to(states.dtype).expand(-1, -1, self.heads // self.key_heads, -1).flatten(1, 2)


class InterleavedGatedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's version, which has two joined projections whose outputs are ordered by key head."""

    in_proj_qkvz: nn.Linear
    in_proj_ba: nn.Linear

    def _project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        by_key_head = (hidden.shape[1], self.key_heads, -1)
        value_width = self.heads // self.key_heads * self.value_size
        widths = [self.key_size, self.key_size, value_width, value_width]
        *convolved, gate = self.in_proj_qkvz(hidden).view(by_key_head).split(widths, -1)
        beta, time_step = self.in_proj_ba(hidden).view(by_key_head).chunk(2, -1)
        return torch.cat([part.flatten(1) for part in convolved], 1), gate, beta.flatten(1), time_step.flatten(1)


def _convolve(layer: nn.Conv1d, inputs: Tensor, recurrence: Recurrence) -> Tensor:
    output = recurrence.convolve(inputs, layer.weight.squeeze(1))
    return output if layer.bias is None else (output + layer.bias).to(output.dtype)


def replace_recurrent_modules(view: nn.Module, scan: DeltaScan) -> None:
    """Swap our modules into a view: a second module tree that shares the model's weights."""
    for name, child in view.named_children():
        match type(child).__name__:
            case "Qwen3_5GatedDeltaNet" | "Qwen3_5MoeGatedDeltaNet":
                view.add_module(name, GatedDeltaNet(child, scan))
            case "Qwen3NextGatedDeltaNet":
                view.add_module(name, InterleavedGatedDeltaNet(child, scan))
            case "Lfm2ShortConv" | "Lfm2MoeShortConv":
                view.add_module(name, ShortConvolution(child))
            case _:
                replace_recurrent_modules(child, scan)
