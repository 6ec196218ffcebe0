"""Taking a vote among replies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollgrove.rewards.scorer import Scorer
from rollgrove.types import Prompt, Score, Trajectory


@dataclass(frozen=True)
class Tally:
    """Each list has an entry for each reply."""

    answers: list[str | None]
    pools: list[int | None]
    """The earliest reply whose answer is the same, or None for a reply that abstains."""
    failures: list[Score | None]

    def winner(self, voters: Sequence[int]) -> int | None:
        """The first of these replies to have voted for the winning answer. Of tied answers, the earliest wins."""
        counts = Counter(self.pools[voter] for voter in voters if self.pools[voter] is not None)
        return next((voter for voter in voters if counts and counts[self.pools[voter]] == max(counts.values())), None)


async def take_vote(scorer: Scorer, prompt: Prompt, trajectories: Sequence[Trajectory]) -> Tally:
    assert scorer.extractor is not None
    readings = await scorer.apply(scorer.extractor.read, replace(prompt, answer=None), trajectories)
    answers: list[str | None] = [reading.fields.get("answer") for reading in readings]
    outcomes: dict[str, int | Score] = {}
    leaders: dict[int, str] = {}
    for number, answer in enumerate(answers):
        if answer is not None and answer not in outcomes:
            verdicts = await compare(scorer, list(leaders.values()), [answer] * len(leaders))
            same = [leader for leader, verdict in zip(leaders, verdicts, strict=True) if verdict.reward]
            failed = [verdict for verdict in verdicts if verdict.error is not None]
            if not (same or failed):
                leaders[number] = answer
            outcomes[answer] = same[0] if same else failed[0] if failed else number
    results = [
        reading if answer is None else outcomes[answer] for answer, reading in zip(answers, readings, strict=True)
    ]
    name = scorer.extractor.read.name
    return Tally(
        answers,
        [result if isinstance(result, int) else None for result in results],
        [
            replace(result, error=f"The extractor {name} failed: {result.error}")
            if isinstance(result, Score) and result.error is not None
            else None
            for result in results
        ],
    )


async def compare(scorer: Scorer, golds: list[Any], guesses: list[str]) -> list[Score]:
    """Pair by pair, a reward of 1 where they are the same. In a worker, since that can take any time."""
    assert scorer.extractor is not None
    return await scorer.call(scorer.extractor.compare, {"answer": golds, "completions": guesses}) if golds else []
