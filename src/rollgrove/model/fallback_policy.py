"""The `Policy` (the wrapper that runs a model and returns log-probs) of the fallback path."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.comparison import BANNED_LOGIT
from rollgrove.model.fallback_images import model_inputs
from rollgrove.model.lm_head import TokenGradFn
from rollgrove.model.policy import Policy, TargetSequence
from rollgrove.model.vision.tower import decoder_arguments, output_layer, text_backbone
from rollgrove.utils.images import PromptImages


@dataclass(frozen=True)
class Decoding:
    """What a model's own forward pass can do in sampling, as the probe has found. The defaults suit every model."""

    cache_name: str | None = None
    """The keyword under which the model takes its cache. Without one, each new token recomputes the whole sequence."""
    state_bytes: int = 0
    """The size of the cache for a sequence of one token. It is large if the model has recurrent layers."""
    batches: bool = False
    """Whether sequences of equal length can share a batch."""
    selects_rows: bool = False
    """Whether the cache can copy and remove rows. A prompt is then prefilled once, and finished samples leave."""
    padding: Literal["masked", "masked in prefill"] | None = None
    """How sequences of different lengths share a batch, if they can. Mamba takes no mask once it has a cache."""
    caches_images: bool = False
    """Whether the cache also works for sequences with images."""


@dataclass(frozen=True)
class FallbackPolicy(Policy):
    """The policy of the fallback path: the model's own forward pass. It scores one sequence at a time."""

    rope_switch: int | None = None
    """The input length above which LongRoPE encodes every position differently."""
    decoding: Decoding = field(default_factory=Decoding)
    lockstep: bool = False
    """Whether every sequence must take the same number of passes, as on the ranks of a sharded model."""

    def logprobs(
        self,
        sequences: Sequence[TargetSequence],
        temperature: float,
        entropy: bool = False,
        token_grad_fn: TokenGradFn | None = None,
    ) -> Tensor:
        parts = []
        for sequence in sequences:
            positions = sequence.target_positions
            # A token that was sampled before LongRoPE's switch must be scored with the short frequencies too.
            is_before_switch = positions <= (self.rope_switch or 0)
            for part_positions in (positions[is_before_switch], positions[~is_before_switch]):
                if len(part_positions):
                    parts.append(self._score(sequence._replace(target_positions=part_positions), temperature, entropy))
                elif self.lockstep and self.rope_switch:
                    dummy = self._score(TargetSequence(sequence.tokens, np.ones(1, np.int64)), temperature, entropy)
                    parts.append(dummy[..., :0])
        return torch.cat(parts, -1)

    def _hidden_before_targets(self, sequences: Sequence[TargetSequence]) -> Tensor:
        states = []
        for sequence in sequences:
            tokens, images = self._inputs_of(sequence)
            with self.autocast(), model_inputs(self.model, self.image_encoder, tokens, images) as inputs:
                hidden = self._last_hidden_states(inputs, bool(images))
            states.append(hidden[0, torch.from_numpy(sequence.target_positions - 1)])
        return torch.cat(states)

    def _last_hidden_states(self, inputs: dict[str, Any], has_images: bool) -> Tensor:
        """Return the states [1, length, width] that a value head reads."""
        decoder = text_backbone(self.model)
        head = output_layer(self.model)
        width = head.weight.shape[1]
        hidden_size = getattr(self.model.config.get_text_config(), "hidden_size", width)
        if head not in decoder.modules() and hidden_size == width:
            arguments = decoder_arguments(self.model, inputs) if has_images else inputs | {"use_cache": False}
            hidden: Tensor = decoder(**arguments).last_hidden_state
            return hidden

        # Llama 4's decoder includes the head, and ELECTRA has a projection between the two.
        head_inputs: list[Tensor] = []
        with head.register_forward_pre_hook(lambda _module, arguments: head_inputs.append(arguments[0])):
            self.model(**inputs, use_cache=False)
        return head_inputs[0]

    def _inputs_of(self, sequence: TargetSequence) -> tuple[Tensor, PromptImages]:
        """Return the tokens [1, length] that come before the last target, and the images among them."""
        length = int(sequence.target_positions[-1])
        images = tuple(image for image in sequence.images if image.spans[0].start < length)
        return torch.tensor(sequence.tokens[None, :length], device=self.device), images

    def forward(
        self, tokens: Tensor, logits_to_keep: int, images: PromptImages = (), **options: Any
    ) -> tuple[Tensor, Any]:
        """Return the last fp32 logits [batch, logits_to_keep, vocabulary], and the model's whole output.

        Every row of `tokens` [batch, length] has the same `images`.
        """
        if self._accepts("logits_to_keep"):
            options["logits_to_keep"] = logits_to_keep
        with self.autocast(), model_inputs(self.model, self.image_encoder, tokens, images) as inputs:
            output = self.model(**inputs, **options)
        return output.logits[:, -logits_to_keep:].float(), output

    def next_logits(
        self, tokens: Tensor, cache: Any, mask: Tensor | None = None, images: PromptImages = ()
    ) -> tuple[Tensor, Any]:
        """Return the next token's logits [batch, vocabulary], and the new cache.

        `tokens` is [batch, length], and `mask` is 0 where they are left padding. `cache` is None, or it covers all
        tokens but the last.
        """
        name = self.decoding.cache_name
        is_prefill = cache is None or tokens.shape[1] - 1 == self.rope_switch
        start = 0 if is_prefill else -1
        options: dict[str, Any] = {"use_cache": name is not None}
        if name and not is_prefill:
            options[name] = cache
        if mask is not None and (is_prefill or self.decoding.padding == "masked"):
            options["attention_mask"] = mask
        if mask is not None and self._accepts("position_ids"):
            options["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, start:]
        logits, output = self.forward(tokens[:, start:], 1, images if is_prefill else (), **options)
        if is_prefill:
            self._keep_one_rope_delta(bool(images))
        return logits[:, 0], output[name] if name else None

    def _keep_one_rope_delta(self, has_images: bool) -> None:
        """Correct what Qwen-VL keeps from a prefill: for each row, by how much its images shift later positions.

        The shift is the same in all rows, and a single row of it suits a batch of any size. A prefill without images
        would leave the shift of an earlier batch.
        """
        for module in (self.model, self.model.base_model):
            attributes = vars(module)
            if attributes.get("rope_deltas") is not None:
                attributes["rope_deltas"] = attributes["rope_deltas"][:1] if has_images else None

    def _accepts(self, keyword: str) -> bool:
        return keyword in inspect.signature(self.model.forward).parameters

    def _score(self, sequence: TargetSequence, temperature: float, entropy: bool) -> Tensor:
        tokens = torch.tensor(sequence.tokens, device=self.device)
        positions = torch.tensor(sequence.target_positions, device=self.device)
        first = int(sequence.target_positions[0])
        last = int(sequence.target_positions[-1])
        inputs, images = self._inputs_of(sequence)
        logits, _ = self.forward(inputs, last - first + 1, images, use_cache=False)
        logprobs = (logits[0] / temperature).log_softmax(-1)
        target_logprobs = logprobs[positions - first, tokens[positions]]
        if not entropy:
            return target_logprobs
        entropies = -(logprobs.exp() * logprobs.clamp(min=BANNED_LOGIT)).sum(-1)[positions - first]
        return torch.stack([target_logprobs, entropies])
