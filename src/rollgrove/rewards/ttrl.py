"""Test-time RL: a way to score a group without its label, against the answer that most of its replies give."""

import statistics
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from rollgrove.rewards.scorer import Scorer
from rollgrove.rewards.voting import VoteTally, count_votes
from rollgrove.types import Group, Metrics, Prompt, Score, Trajectory, Vote

# Close votes move by chance, even in a healthy run. A vote that moves with this majority has been trained to.
_FIRM_MAJORITY = 0.75

MoreVotes = Callable[[int, int], Awaitable[list[Trajectory]]]
"""From the number of votes so far and the winner's lead, to the next replies, or none."""


class TtrlScorer:
    def __init__(self, scorer: Scorer, trained: int) -> None:
        self._scorer, self._trained = scorer, trained
        self._first_votes: dict[int, tuple[int, str]] = {}
        """By row: the visit that first elected an answer, and that answer."""

    def state(self) -> dict[str, Any]:
        return {"first_votes": [[row, visit, answer] for row, (visit, answer) in sorted(self._first_votes.items())]}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._first_votes = {row: (visit, answer) for row, visit, answer in state["first_votes"]}

    async def score(self, prompt: Prompt, more: MoreVotes, visit: int | None) -> Group:
        """All replies vote, and the first ones are kept. The label goes into the metrics, and nowhere else."""
        trajectories, readings, tally = list[Trajectory](), list[Score](), VoteTally([], [], [])
        while completions := await more(len(trajectories), tally.lead()):
            trajectories += completions
            readings += await self._scorer.read(prompt, completions)
            tally = await count_votes(self._scorer, readings)
        winner, kept = tally.winner(range(len(trajectories))), trajectories[: self._trained]
        voted = None if winner is None else tally.answers[winner]
        relabelled = replace(prompt, answer=voted)
        # Without a winner there are no rewards, which is no advantage under any estimator.
        scores = [Score(None)] * len(kept) if voted is None else (await self._scorer.score(relabelled, kept)).scores
        scores = [failure or score for failure, score in zip(tally.failures, scores, strict=False)]

        agrees = [winner is not None and pool == winner for pool in tally.pools]
        moved = await self._moved(prompt.row_index, visit, voted)
        metrics: Metrics = {
            "majority_ratio": statistics.fmean(agrees),
            "majority_voting_reward": statistics.fmean(agrees[: self._trained]),
            "abstained": statistics.fmean(pool is None for pool in tally.pools),
            "failed_votes": statistics.fmean(failure is not None for failure in tally.failures),
            "no_winner": float(winner is None),
            "vote_moved": moved,
            "vote_overturned": moved and float(statistics.fmean(agrees) >= _FIRM_MAJORITY),
            **await self._against_label(prompt.answer, tally, winner, agrees[: self._trained]),
        }
        tokens = sum(sum(completion.loss_mask) for completion in trajectories)
        return Group(relabelled, kept, scores, vote=Vote(voted, tally.answers, sum(agrees), tokens, metrics))

    async def _moved(self, row: int, visit: int | None, voted: str | None) -> float | None:
        """Whether the vote differs from the row's first. A checkpoint may hold a vote of a step that is then redone."""
        if voted is None or visit is None:  # a visit that dynamic sampling added has no place in the order
            return None
        first_visit, first = self._first_votes.setdefault(row, (visit, voted))
        if first_visit >= visit:
            return None
        (same,) = await self._scorer.compare([first], [voted])
        return None if same.reward is None else 1 - same.reward

    async def _against_label(self, label: Any, tally: VoteTally, winner: int | None, agrees: list[bool]) -> Metrics:
        assert self._scorer.extractor is not None
        if label is None or self._scorer.extractor.grader.gold_of(label) is None:
            return {}
        voted, kept = None if winner is None else tally.answers[winner], tally.answers[: self._trained]
        distinct = [answer for answer in dict.fromkeys([voted, *kept]) if answer is not None]
        verdicts = await self._scorer.compare([label] * len(distinct), distinct)
        if any(verdict.reward is None for verdict in verdicts):
            return {}
        right = {answer for answer, verdict in zip(distinct, verdicts, strict=True) if verdict.reward}
        truths = [answer in right for answer in kept]
        return {
            "label_accuracy": float(voted in right),
            "reward_accuracy": statistics.fmean(a == b for a, b in zip(agrees, truths, strict=True)),
            "ground_truth_reward": statistics.fmean(truths),
            f"pass@{self._trained}": float(any(truths)),
        }
