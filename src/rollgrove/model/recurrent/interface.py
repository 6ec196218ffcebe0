"""What a recurrent layer needs from a forward pass: a causal convolution, and the gated delta rule.

Both carry information from token to token, so both depend on how the tokens of the packed row follow each other. A
`Recurrence` knows that, as an `AttentionLayout` does for attention.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from rollgrove.model.recurrent.packing import Packing

State = Tensor
"""[state size], in fp32: all that the recurrent layers remember of one sequence, after one of its tokens.

Each call of a `Recurrence` has the next part of it. A convolution keeps its last inputs, [taps - 1, channels], with the
oldest first. The delta rule keeps a matrix for each head, [heads, key size, value size]. A sequence starts from zeros.
"""


class DeltaInputs(NamedTuple):
    """The inputs of the gated delta rule. For each token and head, it updates a matrix S and reads from it:

    S = exp(log_decay) * S
    S = S + beta * outer(key, value - key @ S)
    output = query @ S
    """

    query: Tensor
    """[tokens, heads, key size], already normalized and scaled."""
    key: Tensor
    """[tokens, heads, key size], of length 1."""
    value: Tensor
    """[tokens, heads, value size]"""
    log_decay: Tensor
    """[tokens, heads], in fp32, and at most 0."""
    beta: Tensor
    """[tokens, heads], in fp32, between 0 and 1."""

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.key.shape[1], self.key.shape[2], self.value.shape[2]


DeltaScan = Callable[[DeltaInputs, Tensor, Packing], tuple[Tensor, Tensor]]
"""The delta rule over sequences that lie end to end, from their initial matrices [sequences, *state_shape].

It returns the outputs [tokens, heads, value size] in the values' dtype, and the final matrices in fp32.
"""


class Recurrence(Protocol):
    """The recurrent operations of one forward pass. The layers call them in the same order in every pass."""

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Return the causal depthwise convolution of `inputs` [tokens, channels], in their shape and dtype.

        `weight` is [channels, taps], and its last tap multiplies the token itself.
        """

    def delta_rule(self, inputs: DeltaInputs, scan: DeltaScan) -> Tensor:
        """Return the outputs [tokens, heads, value size]. A pass with several tokens in a sequence uses `scan`."""
