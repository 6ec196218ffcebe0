"""Reusing the sampler's activations in the learner's forward passes, while still checking the sampler.

The activations are valid only until a step's first optimizer update, which changes the weights.

The metric `logprob_gap` detects a wrong sampler. It is the mean absolute difference between the sampler's and the
learner's log-probs of the same tokens. Reused activations repeat the sampler's own errors, and would hide them. Two
sets of tokens are therefore recomputed from scratch:

- the "whole sample": one completion, and up to 64 prompt tokens before it;
- the "last tokens": the last 4 tokens of one completion of every prompt.

`logprob_gap` is then the largest of three means: over all trained tokens, and over each of these sets.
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
        """Let the linear layers read from the cache. Yields a mask over the trained tokens for each recomputed set."""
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
            prompt = tree.tokens[path[:prompt_length]].tobytes()  # here, different images have different tokens
            if not self._checked_prompts:
                in_whole_sample[path[max(0, prompt_length - _RECOMPUTED_PROMPT_TOKENS) :]] = True
            if prompt not in self._checked_prompts:
                self._checked_prompts.add(prompt)
                in_last_tokens[path[-_RECOMPUTED_LAST_TOKENS:]] = True

        predicting = predicting_indices(tree, sequences)
        with self.cache.reading(tree, np.flatnonzero(in_whole_sample | in_last_tokens)):
            yield in_whole_sample[predicting], in_last_tokens[predicting]
