"""Collecting what has gone wrong in the user's rewards, extractor, environment, agent and tools during a trial."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rollgrove.episodes.python_tool import SANDBOX_NAME
from rollgrove.episodes.runner import SERVER_FAILURE_PREFIX
from rollgrove.episodes.tool_log import RecordedToolCall
from rollgrove.rewards.outcomes import user_traceback
from rollgrove.rewards.recording import NOT_CALLED, RecordedSample, RecordingScorer
from rollgrove.types import Group, Score
from rollgrove.utils.text import excerpt

_FRAME = re.compile(r'^ *File ".*", line \d+', re.MULTILINE)
# The end of the result that the model reads when a tool has timed out.
_TOOL_TIMEOUT = "(episode.timeout_s)"


@dataclass(frozen=True)
class Failure:
    """One kind of failure, with its first example."""

    source: str
    """What has failed, such as `the reward brevity`."""
    setting: str
    """The config key that names it."""
    error: str
    """The traceback, or the reason if nothing was raised."""
    example: str
    """The input on which it has failed."""
    is_fatal: bool = True
    """False for an error with which a tool answers a bad call of the model."""
    count: int = 1


def find_failures(
    groups: Sequence[Group], scorer: RecordingScorer, tool_calls: Sequence[RecordedToolCall]
) -> list[Failure]:
    """Return the failures, the fatal ones first. Those that were raised from the same lines of code count as one."""
    totals: dict[int, Score] = {}
    for group in groups:
        totals.update(zip(map(id, group.trajectories), group.scores, strict=True))

    failures = []
    for key, sample in scorer.samples.items():
        found = list(_sample_failures(sample, scorer))
        error = totals[key].error if key in totals else None
        if error and not found and NOT_CALLED not in error:  # such as a comparison of two votes
            found = [Failure("the scoring", "reward.functions", error, _example(sample))]
        failures += found + list(_tool_timeouts(sample))
    failures += _tool_failures(tool_calls)

    kinds: dict[tuple[object, ...], list[Failure]] = {}
    for failure in failures:
        kind = (failure.source, failure.is_fatal, "timeout_s" in failure.error, *_FRAME.findall(failure.error))
        kinds.setdefault(kind, []).append(failure)
    merged = [replace(same[0], count=len(same)) for same in kinds.values()]
    return sorted(merged, key=lambda failure: not failure.is_fatal)


def _sample_failures(sample: RecordedSample, scorer: RecordingScorer) -> Iterator[Failure]:
    episode = sample.trajectory.episode
    if episode and episode.error and episode.error.startswith(SERVER_FAILURE_PREFIX):
        error = episode.error.removeprefix(SERVER_FAILURE_PREFIX)
        if error.startswith(SANDBOX_NAME):
            yield Failure("the tool python", "episode.tools", error, _example(sample))
        else:
            yield Failure("an MCP server", "episode.mcp_servers", error, _example(sample))
    elif episode and episode.error:
        source = "agent" if episode.by_agent else "environment"
        error = episode.error.removeprefix(f"The {source} failed: ")
        yield Failure(f"the {source}", f"episode.{source}", error, _example(sample))

    extractor = scorer.extractor
    extraction = sample.parts.get(extractor.extract) if extractor else None
    if extractor and extraction and extraction.error and extraction.error != NOT_CALLED:
        yield Failure(f"the extractor {extractor.extract.name}", "ttrl.extractor", extraction.error, _example(sample))

    for reward in scorer.rewards:
        score = sample.parts.get(reward)
        # A grader that uses the extractor passes on its failure, which is already listed.
        if score and score.error and score.error != NOT_CALLED and score is not extraction:
            yield Failure(f"the reward {reward.name}", "reward.functions", score.error, _example(sample))


def _tool_timeouts(sample: RecordedSample) -> Iterator[Failure]:
    for turn in sample.trajectory.turns:
        if turn["role"] == "tool" and "name" in turn and turn["content"].endswith(_TOOL_TIMEOUT):
            yield Failure(f"the tool {turn['name']}", "episode.tools", turn["content"], _example(sample))


def _tool_failures(calls: Sequence[RecordedToolCall]) -> Iterator[Failure]:
    """Yield the errors that tools have raised.

    A tool may raise on purpose, to tell the model that its arguments are wrong. A `ValueError` is taken for that,
    unless the tool has never returned. So is any error of a built-in tool.
    """
    num_returned = Counter(call.tool.name for call in calls if call.error is None)
    for call in calls:
        if call.error is None:
            continue
        tool = call.tool
        is_builtin = str(getattr(tool.function, "__module__", "")).startswith("rollgrove.")
        is_refusal = is_builtin or (isinstance(call.error, ValueError) and num_returned[tool.name] > 0)
        example = f"the arguments {excerpt(call.arguments)}"
        yield Failure(f"the tool {tool.name}", "episode.tools", user_traceback(call.error), example, not is_refusal)


def _example(sample: RecordedSample) -> str:
    return f"row {sample.prompt.row_index} and the completion {excerpt(sample.trajectory.text)}"
