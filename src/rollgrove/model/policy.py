"""A model as a function from tokens to log-probs: over a forest, or plainly, one sequence at a time."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollgrove.model.attention.interface import AttentionLayout
from rollgrove.model.attention.prefix_tree import Indices, PrefixTree, build_prefix_tree
from rollgrove.model.attention.tree_attention import TreeLayout
from rollgrove.model.cpu.linear import speed_up_linear_layers
from rollgrove.model.lm_head import LMHead, TokenGradFn
from rollgrove.model.upload import upload
from rollgrove.model.views import frozen_view


class TargetSequence(NamedTuple):
    """A token sequence, and the places in it whose log-probs are wanted. Place 0 has none."""

    tokens: Indices
    target_positions: Indices

    @property
    def inputs(self) -> Indices:
        """The tokens that predict a wanted one."""
        return self.tokens[: self.target_positions[-1]]


@dataclass(frozen=True)
class Policy:
    model: PreTrainedModel
    dtype: torch.dtype
    """Of the computation."""

    def logprobs(
        self,
        sequences: Sequence[TargetSequence],
        temperature: float,
        entropy: bool = False,
        token_grad_fn: TokenGradFn | None = None,
    ) -> Tensor:
        """Of the wanted tokens of all sequences, end to end, in fp32. `entropy` adds a row of entropies.

        `slopes` is a hint, which can save work and never changes a gradient.
        """
        raise NotImplementedError

    def values(self, sequences: Sequence[TargetSequence]) -> Tensor:
        """Of the state before each wanted token, from a model whose output layer has one row."""
        head = self.model.get_output_embeddings()
        return nn.functional.linear(self._states(sequences).float(), head.weight, head.bias)[:, 0]

    def _states(self, sequences: Sequence[TargetSequence]) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def sequence_logprobs(self, tokens: Sequence[int]) -> list[float]:
        """The log-probs of all but the first token, at temperature 1."""
        return self.logprobs([TargetSequence(np.array(tokens, np.int64), np.arange(1, len(tokens)))], 1.0).tolist()

    @property
    def device(self) -> torch.device:
        return self.model.device

    def autocast(self) -> torch.autocast:
        # A pass reads each weight once. The cache would only hold a cast copy of the whole model, even a sharded one.
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)

    def refresh_weights(self) -> None:
        """Call this after the weights have changed. A policy that computes with a copy of them updates that copy."""

    def for_sampling(self) -> Self:
        """Good until the weights next change."""
        model = frozen_view(self.model, self.dtype, detached=False)
        if self.dtype == torch.float32:
            speed_up_linear_layers(text_backbone(model))
        return replace(self, model=model)

    def snapshot(self) -> Self:
        """The policy as it is now, for good."""
        return replace(self, model=frozen_view(self.model, self.dtype, detached=True))


def trained_names(model: PreTrainedModel) -> list[str]:
    """All weights that text passes through, unless the caller has frozen them. An image encoder would only decay."""
    unused = {id(weight) for weight in model.base_model.parameters()}
    unused -= {id(weight) for weight in text_backbone(model).parameters()}
    return [name for name, weight in model.named_parameters() if weight.requires_grad and id(weight) not in unused]


def text_backbone(model: PreTrainedModel) -> nn.Module:
    """The language model without its output layer, and without any image or audio encoder."""
    body: nn.Module = model.base_model if model.config.get_text_config() is model.config else model.get_decoder()
    return body


@dataclass(frozen=True)
class TreePolicy(Policy):
    """The fast path. `model` is a view with our attention function."""

    def logprobs(
        self,
        sequences: Sequence[TargetSequence],
        temperature: float,
        entropy: bool = False,
        token_grad_fn: TokenGradFn | None = None,
    ) -> Tensor:
        targets = np.concatenate([sequence.tokens[sequence.target_positions] for sequence in sequences])
        return self.head().logprobs(*self._forward(sequences), targets, temperature, entropy, token_grad_fn)

    def _states(self, sequences: Sequence[TargetSequence]) -> Tensor:
        hidden, places = self._forward(sequences)
        return hidden.index_select(0, upload(places, self.device))

    def _forward(self, sequences: Sequence[TargetSequence]) -> tuple[Tensor, Indices]:
        """The forest's hidden states, and which of them predicts each wanted token."""
        tree = build_prefix_tree([sequence.inputs for sequence in sequences])
        hidden = self.hidden(tree.tokens, tree.positions, self.tree_layout(tree))
        places = [path[sequence.target_positions - 1] for path, sequence in zip(tree.paths, sequences, strict=True)]
        return hidden, np.concatenate(places)

    def tree_layout(self, tree: PrefixTree) -> AttentionLayout:
        return TreeLayout(tree, self.device)

    def hidden(self, tokens: Indices, positions: Indices, layout: AttentionLayout) -> Tensor:
        """The last hidden state of each token in a packed row."""
        return self.hidden_on_device(upload(np.stack([tokens, positions]), self.device), layout)

    def hidden_on_device(self, tokens_and_positions: Tensor, layout: AttentionLayout) -> Tensor:
        ids, position_ids = tokens_and_positions[:, None]
        with self.autocast():
            output = text_backbone(self.model)(input_ids=ids, position_ids=position_ids, use_cache=False, layout=layout)
        hidden: Tensor = output.last_hidden_state.squeeze(0)
        return hidden

    def head(self) -> LMHead:
        layer, config = self.model.get_output_embeddings(), self.model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        # A multimodal wrapper applies no cap, whatever its text config says.
        softcap = getattr(self.model.config, "final_logit_softcapping", None)
        return LMHead(layer.weight, layer.bias, scale, softcap, self.dtype)


@dataclass(frozen=True)
class FallbackPolicy(Policy):
    """The model's own forward pass, with nothing shared, packed or padded."""

    rope_switch: int | None = None
    """LongRoPE encodes every position differently once the input is longer than this."""
    cache_name: str | None = None
    """What the model calls its generation cache, if it has one that works."""
    lockstep: bool = False
    """Every sequence takes the same number of passes, as the ranks of a sharded model must."""

    def logprobs(
        self,
        sequences: Sequence[TargetSequence],
        temperature: float,
        entropy: bool = False,
        token_grad_fn: TokenGradFn | None = None,
    ) -> Tensor:
        parts = []
        for tokens, places in sequences:
            # A token sampled before the switch must be scored as it was sampled.
            early = places <= (self.rope_switch or 0)
            for some in (places[early], places[~early]):
                if len(some):
                    parts.append(self._score(TargetSequence(tokens, some), temperature, entropy))
                elif self.lockstep and self.rope_switch:
                    parts.append(
                        self._score(TargetSequence(tokens, np.ones(1, np.int64)), temperature, entropy)[..., :0]
                    )
        return torch.cat(parts, -1)

    def _states(self, sequences: Sequence[TargetSequence]) -> Tensor:
        states = []
        for sequence in sequences:
            with self.autocast():
                output = text_backbone(self.model)(
                    torch.tensor(sequence.inputs, device=self.device)[None], use_cache=False
                )
            states.append(output.last_hidden_state[0, torch.from_numpy(sequence.target_positions - 1)])
        return torch.cat(states)

    def call(self, tokens: Tensor, last: int, **options: Any) -> tuple[Tensor, Any]:
        """The fp32 logits after each of the `last` tokens, and the model's whole output."""
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            options["logits_to_keep"] = last
        with self.autocast():
            output = self.model(input_ids=tokens, **options)
        return output.logits[:, -last:].float(), output

    def next_logits(self, tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """Logits for the token after `tokens`, and a cache. `cache` is None, or covers all but the last token."""
        if self.cache_name is None:
            return self.call(tokens, 1, use_cache=False)[0][:, 0], None
        if cache is None or tokens.shape[1] - 1 == self.rope_switch:
            logits, output = self.call(tokens, 1, use_cache=True)
        else:
            logits, output = self.call(tokens[:, -1:], 1, use_cache=True, **{self.cache_name: cache})
        return logits[:, 0], output[self.cache_name]

    def _score(self, sequence: TargetSequence, temperature: float, entropy: bool) -> Tensor:
        tokens, places = (torch.tensor(array, device=self.device) for array in sequence)
        first, last = int(sequence.target_positions[0]), int(sequence.target_positions[-1])
        logits, _ = self.call(tokens[None, :last], last - first + 1, use_cache=False)
        logprobs = (logits[0] / temperature).log_softmax(-1)
        chosen = logprobs[places - first, tokens[places]]
        return torch.stack([chosen, -(logprobs.exp() * logprobs).sum(-1)[places - first]]) if entropy else chosen
