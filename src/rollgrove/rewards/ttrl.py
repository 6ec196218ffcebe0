"""Test-time RL (TTRL): score a group without its label, using the majority answer of its completions as the label.

A vote is the answer of one completion. A prompt draw is one use of one prompt in training: each dataset row is drawn
once per epoch. Collapse means that the model learns to agree on wrong answers.
"""

import statistics
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from rollgrove.config.tasks import task_metric_prefix
from rollgrove.rewards.scorer import Scorer, score_of_ending
from rollgrove.rewards.voting import VoteTally, count_votes
from rollgrove.types import Group, Metrics, Prompt, Score, Trajectory, Vote

# A narrow majority changes by chance, even in a healthy run. If a new answer wins with this share of the votes, it is
# the training that has changed the answer.
_STRONG_MAJORITY = 0.75

SampleVotesFn = Callable[[int, int], Awaitable[list[Trajectory]]]
"""A function that samples the next round of completions, or returns an empty list to end the voting.

Its arguments are the number of votes so far and the current winner's lead (`VoteTally.lead`).
"""


class TtrlScorer:
    """The scorer of a TTRL run. All completions of a prompt vote, and the first `num_trained` become its group."""

    def __init__(self, scorer: Scorer, num_trained: int, task: str | None = None) -> None:
        self._state_key = f"{task_metric_prefix(task)}first_votes"
        self._scorer = scorer
        self._num_trained = num_trained
        self._first_majority_answers: dict[int, tuple[int, str]] = {}
        """The first majority answer of each row, for collapse detection: row index -> (prompt draw number, answer)."""

    def state(self) -> dict[str, Any]:
        """Return the state to save in a checkpoint."""
        return {
            self._state_key: [
                [row, draw, answer] for row, (draw, answer) in sorted(self._first_majority_answers.items())
            ]
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        first_votes = state.get(self._state_key, ())  # A branch may begin without any.
        self._first_majority_answers = {row: (draw, answer) for row, draw, answer in first_votes}

    async def score(self, prompt: Prompt, sample_votes: SampleVotesFn, draw_number: int | None) -> Group:
        """Sample completions, count the votes, and score the trained completions against the majority answer.

        `draw_number` is the position of this prompt draw in the run. It is None for a resample (dynamic sampling),
        which has no such position. The true label, `prompt.answer`, is used for metrics and logs only.
        """
        trajectories, tally = await self._collect_votes(prompt, sample_votes)
        winner = tally.winner(range(len(trajectories)))
        pseudo_label = None if winner is None else tally.answers[winner]
        relabelled_prompt = replace(prompt, answer=pseudo_label)

        trained = trajectories[: self._num_trained]
        if pseudo_label is None:
            # Without rewards, no estimator gives the group an advantage.
            scores = [score_of_ending(trajectory) or Score(None) for trajectory in trained]
        else:
            scores = (await self._scorer.score(relabelled_prompt, trained)).scores
        scores = [failure or score for failure, score in zip(tally.failures, scores, strict=False)]

        in_majority = [winner is not None and cluster == winner for cluster in tally.clusters]
        majority_ratio = statistics.fmean(in_majority)
        vote_moved = await self._vote_moved(prompt.row_index, draw_number, pseudo_label)
        vote_overturned = vote_moved
        if vote_moved:
            vote_overturned = float(majority_ratio >= _STRONG_MAJORITY)
        metrics: Metrics = {
            "majority_ratio": majority_ratio,
            "majority_voting_reward": statistics.fmean(in_majority[: self._num_trained]),
            "abstained": statistics.fmean(cluster is None for cluster in tally.clusters),
            "failed_votes": statistics.fmean(failure is not None for failure in tally.failures),
            "no_winner": float(winner is None),
            "vote_moved": vote_moved,
            "vote_overturned": vote_overturned,
        }
        metrics |= await self._label_metrics(prompt.answer, pseudo_label, tally, in_majority[: self._num_trained])

        num_tokens = sum(trajectory.num_sampled_tokens for trajectory in trajectories)
        vote = Vote(pseudo_label, tally.answers, sum(in_majority), num_tokens, metrics, tally.counts(), prompt.answer)
        return Group(relabelled_prompt, trained, scores, vote=vote)

    async def _collect_votes(self, prompt: Prompt, sample_votes: SampleVotesFn) -> tuple[list[Trajectory], VoteTally]:
        """Sample completions round by round, and return them all with their vote count."""
        trajectories: list[Trajectory] = []
        extractions: list[Score] = []
        tally = VoteTally(answers=[], clusters=[], failures=[])
        while True:
            new_trajectories = await sample_votes(len(trajectories), tally.lead())
            if not new_trajectories:
                return trajectories, tally
            trajectories += new_trajectories
            extractions += await self._scorer.extract_answers(prompt, new_trajectories)
            tally = await count_votes(self._scorer, extractions)

    async def _vote_moved(self, row_index: int, draw_number: int | None, pseudo_label: str | None) -> float | None:
        """Return 1 if the majority answer differs from the row's first one, 0 if not, and None if that is unknown."""
        if pseudo_label is None or draw_number is None:
            return None
        first_draw_number, first_answer = self._first_majority_answers.setdefault(
            row_index, (draw_number, pseudo_label)
        )
        # Either this is the row's first majority answer, or the stored one is from a step that is being repeated.
        if first_draw_number >= draw_number:
            return None
        (is_same,) = await self._scorer.compare([first_answer], [pseudo_label])
        if is_same.reward is None:
            return None
        return 1 - is_same.reward

    async def _label_metrics(
        self, label: Any, pseudo_label: str | None, tally: VoteTally, in_majority: list[bool]
    ) -> Metrics:
        """Return the metrics that need the true label, or none if it is missing or can't be compared.

        `in_majority` says for each trained completion whether it voted for the pseudo-label.
        """
        assert self._scorer.extractor is not None
        if label is None or self._scorer.extractor.grader.parse_gold(label) is None:
            return {}

        trained_answers = tally.answers[: self._num_trained]
        distinct = [answer for answer in dict.fromkeys([pseudo_label, *trained_answers]) if answer is not None]
        comparisons = await self._scorer.compare([label] * len(distinct), distinct)
        if any(comparison.reward is None for comparison in comparisons):
            return {}

        correct = {answer for answer, comparison in zip(distinct, comparisons, strict=True) if comparison.reward}
        is_correct = [answer in correct for answer in trained_answers]
        rewards_agree = [by_vote == by_label for by_vote, by_label in zip(in_majority, is_correct, strict=True)]
        return {
            "label_accuracy": float(pseudo_label in correct),
            "reward_accuracy": statistics.fmean(rewards_agree),
            "ground_truth_reward": statistics.fmean(is_correct),
            f"pass@{self._num_trained}": float(any(is_correct)),
        }
