"""Formatting samples as JSONL, for `rollouts/` and `eval/` in the run folder. docs/formats.md lists the fields."""

import math
from collections.abc import Iterator, Sequence

from rollgrove.runs.files import to_json
from rollgrove.types import Group, Vote
from rollgrove.utils.redaction import Redactor


def sample_lines(step: int | None, groups: Sequence[Group], max_bytes: float, redact: Redactor) -> Iterator[str]:
    """Yield the JSONL text of one whole group at a time, up to `max_bytes` in total.

    The first group is always yielded, even if it exceeds that limit.
    """
    written = 0
    for group in groups:
        lines = "".join(_group_lines(step, group, redact))
        if written and written + len(lines) > max_bytes:
            return
        written += len(lines)
        yield lines


def _group_lines(step: int | None, group: Group, redact: Redactor) -> Iterator[str]:
    prompt = group.prompt
    samples = zip(group.trajectories, group.scores, group.advantages, strict=True)
    for index, (trajectory, score, advantage) in enumerate(samples):
        fields: dict[str, object] = {
            "step": step,
            "row_index": prompt.row_index,
            "sample": index,
            "dataset": prompt.dataset,
            "prompt": prompt.text,
            "text": trajectory.text,
            "finish_reason": trajectory.finish_reason,
            "reward": score.reward,
            "advantage": advantage,
            "reward_fields": dict(score.fields),
            "reward_error": score.error,
        }
        if group.vote:
            fields |= _vote_fields(group.vote, index)
        else:
            fields["answer"] = None if prompt.answer is None else str(prompt.answer)
        if trajectory.episode:
            fields["turns"] = trajectory.turns

        # These hold only numbers, so they need no redaction.
        token_fields = {
            "prompt_tokens": list(trajectory.prompt_tokens(prompt)),
            "tokens": trajectory.tokens,
            "logprobs": [None if math.isnan(logprob) else logprob for logprob in trajectory.logprobs],
            "loss_mask": [int(trained) for trained in trajectory.loss_mask],
            # For each token, the weight version that sampled it: the number of training steps finished by then.
            "versions": trajectory.versions,
        }
        yield to_json(redact(fields) | token_fields)


def _vote_fields(majority: Vote, sample_index: int) -> dict[str, object]:
    """Return the TTRL fields of a sample. `majority` is the result of its prompt's majority vote.

    The field `vote` is this one sample's answer. The field `answer` is the majority answer, not the ground truth.
    """
    return {
        "answer": majority.answer,
        "vote": majority.sample_answers[sample_index],
        "votes_for_answer": majority.count,
        "votes_cast": len(majority.sample_answers),
    }
