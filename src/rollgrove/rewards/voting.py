"""Taking a vote among replies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rollgrove.rewards.scorer import Scorer
from rollgrove.types import Prompt, Score, Trajectory


@dataclass(frozen=True)
class VoteTally:
    """Each list has an entry for each reply."""

    answers: list[str | None]
    pools: list[int | None]
    """The earliest reply whose answer is the same, or None for a reply that abstains."""
    failures: list[Score | None]

    def winner(self, voters: Sequence[int]) -> int | None:
        """The first of these replies to have voted for the winning answer. Of tied answers, the earliest wins."""
        counts = Counter(self.pools[voter] for voter in voters if self.pools[voter] is not None)
        return next((voter for voter in voters if counts and counts[self.pools[voter]] == max(counts.values())), None)

    def lead(self) -> int:
        """How many more votes the winner can bear to go to any one other answer. Below 0 if there is no winner."""
        if (winner := self.winner(range(len(self.pools)))) is None:
            return -1
        counts = Counter(pool for pool in self.pools if pool is not None)
        own = counts.pop(winner)
        # A tie is enough for an answer that came earlier.
        return min([own, *(own - votes - (pool < winner) for pool, votes in counts.items())])


async def take_vote(scorer: Scorer, prompt: Prompt, trajectories: Sequence[Trajectory]) -> VoteTally:
    return await count_votes(scorer, await scorer.read(prompt, trajectories))


async def count_votes(scorer: Scorer, readings: Sequence[Score]) -> VoteTally:
    """A reply's pool depends only on those before it, so later votes change nothing but the counts."""
    assert scorer.extractor is not None
    answers: list[str | None] = [reading.fields.get("answer") for reading in readings]
    outcomes: dict[str, int | Score] = {}
    for number, answer in enumerate(answers):
        if answer is not None and answer not in outcomes:
            pooled = {earlier: pool for earlier, pool in outcomes.items() if isinstance(pool, int)}
            verdicts = await scorer.compare(list(pooled), [answer] * len(pooled))
            # It must match all of a pool: 5 cm and 5 m each match 5, but not each other.
            against = {pool for pool, verdict in zip(pooled.values(), verdicts, strict=True) if not verdict.reward}
            failure = next((verdict for verdict in verdicts if verdict.error is not None), None)
            outcomes[answer] = failure or next((pool for pool in pooled.values() if pool not in against), number)
    results = [
        reading if answer is None else outcomes[answer] for answer, reading in zip(answers, readings, strict=True)
    ]
    name = scorer.extractor.read.name
    return VoteTally(
        answers,
        [result if isinstance(result, int) else None for result in results],
        [
            replace(result, error=f"The extractor {name} failed: {result.error}")
            if isinstance(result, Score) and result.error is not None
            else None
            for result in results
        ],
    )
