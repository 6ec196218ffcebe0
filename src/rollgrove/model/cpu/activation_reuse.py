"""Taking the first forward passes of a step from the sampler's activations, while still checking the sampler.

Reused activations repeat the sampler's own errors, so comparing their log-probs with the sampler's would prove nothing.
Two sets of tokens are therefore recomputed from scratch: one whole sample, and the last tokens of one sample of every
prompt. Each set gets its own mean in `logprob_gap`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from rollgrove.model.attention.prefix_tree import build_prefix_tree
from rollgrove.model.cpu.activation_cache import ActivationCache
from rollgrove.model.policy import TargetSequence, TokenMasks, predicting_indices

# The whole sample is recomputed from this many tokens before its completion, which covers all of a short prompt.
_RECOMPUTED_PROMPT_TOKENS = 64
_RECOMPUTED_LAST_TOKENS = 4


class ActivationReuse:
    def __init__(self, capacity_tokens: int = 0) -> None:
        self.cache = ActivationCache(capacity_tokens)
        self._checked_prompts: set[bytes] = set()

    def clear(self) -> None:
        self.cache.clear()
        self._checked_prompts.clear()

    @contextmanager
    def training_pass(self, sequences: Sequence[TargetSequence]) -> Iterator[TokenMasks]:
        """Let the linear layers read from the cache. Yields a mask of the targets in each recomputed set."""
        if not self.cache:
            yield ()
            return

        tree = build_prefix_tree([sequence.inputs for sequence in sequences])
        in_whole_sample = np.zeros(len(tree.tokens), np.bool_)
        in_last_tokens = np.zeros(len(tree.tokens), np.bool_)
        longest_first = np.argsort([len(sequence.target_positions) for sequence in sequences])[::-1]
        for index in longest_first:
            path = tree.paths[index]
            prompt_length = sequences[index].target_positions[0]
            prompt = sequences[index].tokens[:prompt_length].tobytes()
            if not self._checked_prompts:
                in_whole_sample[path[max(0, prompt_length - _RECOMPUTED_PROMPT_TOKENS) :]] = True
            if prompt not in self._checked_prompts:
                self._checked_prompts.add(prompt)
                in_last_tokens[path[-_RECOMPUTED_LAST_TOKENS:]] = True

        predicting = predicting_indices(tree, sequences)
        with self.cache.reading(tree, np.flatnonzero(in_whole_sample | in_last_tokens)):
            yield in_whole_sample[predicting], in_last_tokens[predicting]
