"""The warning about tool results and environment messages that were truncated."""

from collections.abc import Iterator, Sequence

from rollgrove.config.rollout import EpisodeConfig
from rollgrove.types import JsonRecord

_METRIC = "episode/truncated_observations"
_REPEAT_EVERY_STEPS = 50


def truncation_warnings(records: Sequence[JsonRecord], config: EpisodeConfig) -> Iterator[tuple[str, str]]:
    """Yield a warning's kind and message at the first step with a truncation, and at every 50th such step after it.

    `records` is the run's metrics so far, ending with this step's.
    """
    count = records[-1].get(_METRIC)
    if not count:
        return
    num_earlier_steps = sum(1 for record in records[:-1] if record.get(_METRIC))
    if num_earlier_steps % _REPEAT_EVERY_STEPS == 0:
        message = (
            f"{count:,} of this step's tool results and environment messages had to be truncated to "
            f"episode.max_observation_tokens ({config.max_observation_tokens:,}), so the model did not see their "
            f"ends. Raise that limit, or return shorter text. The metric {_METRIC} counts them."
        )
        yield "truncated_observations", message
