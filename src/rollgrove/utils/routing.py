"""The record of which experts the sampler of a mixture of experts (MoE) has chosen for each token.

A record has one value for each token. Under routing replay that value is the experts themselves, as [layers, experts
per token]. Otherwise it is a digest of them: one int32, which is enough to tell whether the learner chose the same.

A position is the index of a token in its whole sequence. The token at one position predicts the token at the next.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

RoutingValues = NDArray[np.integer[Any]]


class RoutingSpan(NamedTuple):
    """The routing of consecutive tokens, from the position `start` on."""

    start: int
    values: RoutingValues


class Routing(NamedTuple):
    """The routing of those tokens of a sequence for which the sampler has recorded it."""

    positions: NDArray[np.int32]
    """Ascending."""
    values: RoutingValues

    @property
    def has_experts(self) -> bool:
        """Whether the values are the experts, and not their digests."""
        return self.values.ndim > 1


def join_spans(spans: Sequence[RoutingSpan], length: int) -> Routing | None:
    """Return the routing of the first `length` positions, or None without spans.

    A later turn may compute a token again. The first record counts, since the next token was sampled from that one.
    """
    if not spans:
        return None
    all_positions = np.concatenate([np.arange(start, start + len(values), dtype=np.int32) for start, values in spans])
    positions, first_records = np.unique(all_positions, return_index=True)
    values = np.concatenate([span.values for span in spans])
    is_inside = positions < length
    return Routing(positions[is_inside], values[first_records[is_inside]])
