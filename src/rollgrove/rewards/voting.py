"""Majority voting over the completions of one prompt, for TTRL and maj@k.

A vote is the answer of one completion. Equivalent answers, such as 1/2 and 0.5, form one cluster, and
their votes count together.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rollgrove.rewards.scorer import Scorer
from rollgrove.types import Group, Score
from rollgrove.utils.runtime import gather


@dataclass(frozen=True)
class VoteTally:
    """The votes of a prompt's completions. Each list is [completions]."""

    answers: list[str | None]
    """The extracted answers, with None where a completion has no answer."""
    clusters: list[int | None]
    """The cluster of each answer, as the index of the cluster's first completion. None means no vote."""
    failures: list[Score | None]
    """A score with the error where the extraction or the comparison failed, and None elsewhere."""

    def winner(self, voters: Sequence[int]) -> int | None:
        """Return the first of the completions `voters` that gave their majority answer. The earliest wins a tie."""
        counts = Counter(self.clusters[voter] for voter in voters if self.clusters[voter] is not None)
        if not counts:
            return None
        most_votes = max(counts.values())
        return next(voter for voter in voters if counts[self.clusters[voter]] == most_votes)

    def select(self, indices: Sequence[int]) -> "VoteTally":
        """Return the votes of some completions. The clusters keep their numbers, so `lead` does not apply to it."""
        return VoteTally(
            [self.answers[index] for index in indices],
            [self.clusters[index] for index in indices],
            [self.failures[index] for index in indices],
        )

    def counts(self) -> list[tuple[str, int]]:
        """Return the first answer of each cluster with the cluster's votes, the largest cluster first."""
        votes = Counter(cluster for cluster in self.clusters if cluster is not None)
        return [(str(self.answers[cluster]), count) for cluster, count in votes.most_common()]

    def lead(self) -> int:
        """Return how many more votes any other answer could get without winning, or -1 if there is no winner."""
        winner = self.winner(range(len(self.clusters)))
        if winner is None:
            return -1
        counts = Counter(cluster for cluster in self.clusters if cluster is not None)
        winner_votes = counts.pop(winner)

        margins = [winner_votes]  # over an answer that has not appeared yet
        for cluster, votes in counts.items():
            margin = winner_votes - votes
            if cluster < winner:  # an earlier answer needs only a tie
                margin -= 1
            margins.append(margin)
        return min(margins)


async def take_vote(scorer: Scorer, groups: Sequence[Group]) -> VoteTally:
    """Extract the answer of each trajectory, and count the votes. All groups must be for the same question."""
    extractions = await gather(scorer.extract_answers(group.prompt, group.trajectories) for group in groups)
    return await count_votes(scorer, [extraction for of_group in extractions for extraction in of_group])


async def count_votes(scorer: Scorer, extractions: Sequence[Score]) -> VoteTally:
    """Cluster the results of `Scorer.extract_answers`.

    An answer's cluster depends only on the answers before it, so later votes change nothing but the counts.
    """
    assert scorer.extractor is not None
    answers: list[str | None] = [extraction.fields.get("answer") for extraction in extractions]
    cluster_of: dict[str, int] = {}
    failure_of: dict[str, Score] = {}
    for index, answer in enumerate(answers):
        if answer is None or answer in cluster_of or answer in failure_of:
            continue
        comparisons = await scorer.compare(list(cluster_of), [answer] * len(cluster_of))
        errors = [comparison for comparison in comparisons if comparison.error is not None]
        if errors:
            failure_of[answer] = errors[0]
            continue
        # The answer must match every answer of a cluster: "5 cm" and "5 m" both match "5", but not each other.
        mismatched = {
            cluster
            for cluster, comparison in zip(cluster_of.values(), comparisons, strict=True)
            if not comparison.reward
        }
        cluster_of[answer] = next((cluster for cluster in cluster_of.values() if cluster not in mismatched), index)

    tally = VoteTally(answers, clusters=[], failures=[])
    for answer, extraction in zip(answers, extractions, strict=True):
        cluster = None
        failure: Score | None = extraction
        if answer is not None:
            cluster = cluster_of.get(answer)
            failure = failure_of.get(answer)
        tally.clusters.append(cluster)
        if failure is None or failure.error is None:
            tally.failures.append(None)
        else:
            message = f"The extractor {scorer.extractor.extract.name} failed: {failure.error}"
            tally.failures.append(replace(failure, error=message))
    return tally
