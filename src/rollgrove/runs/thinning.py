"""Choosing what to keep when not all groups of a step, or not all samples of a group, fit into a size limit."""

import itertools
import statistics
import zlib
from collections.abc import Sequence
from typing import NamedTuple


class Candidate(NamedTuple):
    """A group or a single sample that may be left out."""

    name: str
    """A name that is the same in every step, such as the dataset and the row of the prompt."""
    rewards: Sequence[float]
    has_failure: bool


class Priorities(NamedTuple):
    """The indices of all candidates, each once."""

    essential: list[int]
    """At most three candidates, which hold the worst reward, the best reward and a failure."""
    others: list[int]
    """The remaining candidates, the most wanted first."""


def prioritize(candidates: Sequence[Candidate]) -> Priorities:
    """Return the order in which to keep the candidates.

    All failures follow the essential candidates. Then three queues take turns: an order that depends only on the
    names, so that the same prompts can be followed from step to step, the next worst, and the next best.
    """
    by_name = sorted(range(len(candidates)), key=lambda index: zlib.crc32(ascii(candidates[index].name).encode()))
    rewards = {index: candidates[index].rewards for index in by_name if candidates[index].rewards}
    worst = sorted(rewards, key=lambda index: (min(rewards[index]), statistics.fmean(rewards[index])))
    best = sorted(rewards, key=lambda index: (-max(rewards[index]), -statistics.fmean(rewards[index])))
    failed = [index for index in by_name if candidates[index].has_failure]

    essential = list(dict.fromkeys([*worst[:1], *best[:1], *failed[:1]])) or by_name[:1]
    in_turns = [index for turn in itertools.zip_longest(by_name, worst, best) for index in turn if index is not None]
    ordered = list(dict.fromkeys([*essential, *failed, *in_turns]))
    return Priorities(essential, ordered[len(essential) :])
