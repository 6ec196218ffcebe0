"""`Policy`: the wrapper that runs a model and returns log-probs. The actor, the reference model and the critic use it.

- `TreePolicy` is the fast path. It runs a prefix tree: sequences packed into one row, with a shared prefix stored once.
- `FallbackPolicy`, in a file of its own, is the fallback path: the model's own forward pass, one sequence at a time.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollgrove.model.attention.interface import AttentionLayout
from rollgrove.model.attention.prefix_tree import Indices, PrefixTree, build_prefix_tree
from rollgrove.model.attention.tree_attention import TreeLayout
from rollgrove.model.device import device_tuning
from rollgrove.model.lm_head import LMHead, TokenGradFn, logit_softcap
from rollgrove.model.upload import upload
from rollgrove.model.views import frozen_view
from rollgrove.model.vision.encoder import ImageEncoder
from rollgrove.model.vision.packed_row import PackedRow, RowImages
from rollgrove.model.vision.tower import (
    output_layer,
    text_backbone,
    use_stock_attention,
    vision_weights,
    weights_outside_decoder,
)
from rollgrove.types import TrainSample
from rollgrove.utils.images import PromptImages, with_image_keys
from rollgrove.utils.routing import Routing

TokenMasks = Sequence[NDArray[np.bool_]]
"""Several subsets of a micro-batch's target tokens. Each mask is [targets]."""


class TargetSequence(NamedTuple):
    """A token sequence, and the positions of its targets: the tokens whose log-probs are needed."""

    tokens: Indices
    target_positions: Indices
    """Ascending, and above 0, since nothing predicts the first token."""
    images: PromptImages = ()
    routing: Routing | None = None
    """The sampler's experts. A policy never reads them: `learner/routing.py` does."""

    @classmethod
    def from_sample(cls, sample: TrainSample) -> "TargetSequence":
        return cls(sample.tokens, np.flatnonzero(sample.loss_mask), sample.images, sample.routing)

    @property
    def inputs(self) -> Indices:
        """The tokens that the model must read: all those before the last target. An image's tokens are its key."""
        return with_image_keys(self.tokens[: self.target_positions[-1]], self.images)


@dataclass(frozen=True)
class Policy:
    model: PreTrainedModel
    dtype: torch.dtype
    """The precision of the computation, which can be lower than that of the weights."""
    image_encoder: ImageEncoder | None = field(default=None, kw_only=True)
    """None in a run without images."""

    def with_image_encoder(self, image_encoder: ImageEncoder | None) -> Self:
        if image_encoder is self.image_encoder:
            return self
        use_stock_attention(self.model)
        return replace(self, image_encoder=image_encoder)

    def logprobs(
        self,
        sequences: Sequence[TargetSequence],
        temperature: float,
        entropy: bool = False,
        token_grad_fn: TokenGradFn | None = None,
    ) -> Tensor:
        """Return the fp32 log-probs of all targets, one sequence after another, as [targets].

        With `entropy` the result is [2, targets], and its second row has the entropies. `token_grad_fn` is an optional
        early source of the loss's gradient. It can save a pass over the logits, and never changes the gradient.
        """
        raise NotImplementedError

    def values(self, sequences: Sequence[TargetSequence]) -> Tensor:
        """Return a critic's value of the state before each target, as [targets]. Its output layer has size 1."""
        head = output_layer(self.model)
        return nn.functional.linear(self._hidden_before_targets(sequences).float(), head.weight, head.bias)[:, 0]

    def _hidden_before_targets(self, sequences: Sequence[TargetSequence]) -> Tensor:
        """Return the last hidden state of the token before each target, as [targets, hidden size]."""
        raise NotImplementedError

    @torch.no_grad()
    def sequence_logprobs(self, tokens: Sequence[int], images: PromptImages = ()) -> list[float]:
        """Return the log-probs of all tokens but the first, at temperature 1."""
        sequence = TargetSequence(np.array(tokens, np.int64), np.arange(1, len(tokens)), images)
        return self.logprobs([sequence], temperature=1.0).tolist()

    @property
    def device(self) -> torch.device:
        return self.model.device

    def autocast(self) -> torch.autocast:
        # A pass reads each weight once. Autocast's cache would only hold a cast copy of the whole model, even when the
        # model is sharded.
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)

    def for_training(self, reuse_tokens: int = 0) -> Self:
        """Return the policy tuned for backward passes.

        It may reuse the sampler's activations for up to `reuse_tokens` tokens (`train.reuse_tokens`).
        """
        return self

    def training_pass(self, sequences: Sequence[TargetSequence]) -> AbstractContextManager[TokenMasks]:
        """Return the context for one forward and backward pass over `sequences`.

        The context yields the subsets of the targets whose log-probs must be compared with the sampler's separately,
        because a mean over all targets would hide an error in them.
        """
        return nullcontext(())

    def before_weights_change(self) -> None:
        """Drop anything that was computed with the current weights."""

    def refresh_weights(self) -> None:
        """Call this after the weights have changed. A policy that computes with a copy of them updates that copy."""

    def for_sampling(self) -> Self:
        """Return a frozen policy for generation. It is valid until the weights change."""
        model = frozen_view(self.model, self.dtype, detached=False)
        device_tuning(self.device).tune_for_inference(text_backbone(model), self.dtype)
        return replace(self, model=model)

    def snapshot(self) -> Self:
        """Return a frozen copy of the policy, which later updates don't change."""
        return replace(self, model=frozen_view(self.model, self.dtype, detached=True))


def trained_names(model: PreTrainedModel, train_vision: bool = False) -> list[str]:
    """Return the names of the weights that are trained, which excludes those that the caller has frozen.

    A tower that gets no gradient is left out too, since weight decay would shrink it.
    """
    frozen = weights_outside_decoder(model).keys() - (vision_weights(model) if train_vision else ())
    return [name for name, weight in model.named_parameters() if weight.requires_grad and name not in frozen]


@dataclass(frozen=True)
class TreePolicy(Policy):
    """The policy of the fast path. It merges the sequences into a prefix tree, and runs that as one packed row.

    `model` is a view: a second module tree that shares the stock model's weights, and uses our attention function.
    """

    def logprobs(
        self,
        sequences: Sequence[TargetSequence],
        temperature: float,
        entropy: bool = False,
        token_grad_fn: TokenGradFn | None = None,
    ) -> Tensor:
        targets = np.concatenate([sequence.tokens[sequence.target_positions] for sequence in sequences])
        head = self.head()
        hidden, hidden_indices = self._forward(sequences)
        return head.logprobs(hidden, hidden_indices, targets, temperature, entropy, token_grad_fn)

    def _hidden_before_targets(self, sequences: Sequence[TargetSequence]) -> Tensor:
        hidden, hidden_indices = self._forward(sequences)
        return hidden.index_select(0, upload(hidden_indices, self.device))

    def _forward(self, sequences: Sequence[TargetSequence]) -> tuple[Tensor, Indices]:
        """Return the tree's hidden states [tree tokens, hidden size], and the index of the one before each target."""
        tree = build_prefix_tree([sequence.inputs for sequence in sequences])
        images = [RowImages(sequence.images, path) for sequence, path in zip(sequences, tree.paths, strict=True)]
        hidden = self.hidden(tree.tokens, tree.positions, self.tree_layout(tree), images)
        return hidden, predicting_indices(tree, sequences)

    def tree_layout(self, tree: PrefixTree) -> AttentionLayout:
        return TreeLayout(tree, self.device)

    def hidden(
        self, tokens: Indices, positions: Indices, layout: AttentionLayout, images: Sequence[RowImages] = ()
    ) -> Tensor:
        """Return the last hidden state of each token of a packed row, as [tokens, hidden size]."""
        images = [sequence for sequence in images if sequence.images]
        if not images:
            return self.hidden_on_device(upload(np.stack([tokens, positions]), self.device), layout)
        assert self.image_encoder is not None
        with self.autocast():
            arguments = PackedRow(self.model, self.image_encoder, tokens, positions, images).decoder_arguments(layout)
        return self._run_decoder(**arguments)

    def indivisible_prefix(self, images: PromptImages) -> int:
        """Return how many of a prompt's first tokens must be computed in one pass, unless all of them are cached.

        Bidirectional attention within an image takes its keys from the pass, and not from a KV cache.
        """
        if not images or self.image_encoder is None or not self.image_encoder.interface.is_bidirectional:
            return 0
        return images[-1].spans[-1].stop

    def position_shift(self, images: PromptImages) -> int:
        """Return what a decode step must add to the position of a token that comes after these images."""
        if not images or self.image_encoder is None or not self.image_encoder.interface.has_mrope:
            return 0
        with self.autocast():
            return self.image_encoder.position_shift(self.model, images)

    def hidden_on_device(self, tokens_and_positions: Tensor, layout: AttentionLayout) -> Tensor:
        """Do the same as `hidden`, for text alone: an input of shape [2, tokens] that is already on the device."""
        input_ids, position_ids = tokens_and_positions[:, None]
        return self._run_decoder(input_ids=input_ids, position_ids=position_ids, layout=layout)

    def _run_decoder(self, **arguments: Any) -> Tensor:
        with self.autocast():
            output = text_backbone(self.model)(**arguments, use_cache=False)
        hidden: Tensor = output.last_hidden_state.squeeze(0)
        return hidden

    def head(self) -> LMHead:
        layer = output_layer(self.model)
        config = self.model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return LMHead(layer.weight, layer.bias, scale, logit_softcap(self.model.config), self.dtype)


def predicting_indices(tree: PrefixTree, sequences: Sequence[TargetSequence]) -> Indices:
    """Return, for each target, the index in the tree of the token that predicts it."""
    paths = zip(tree.paths, sequences, strict=True)
    return np.concatenate([path[sequence.target_positions - 1] for path, sequence in paths])
