"""Samples as lines of JSON."""

import math
from collections.abc import Iterator, Sequence

from rollgrove.runs.files import to_json
from rollgrove.types import Group, Vote
from rollgrove.utils.redaction import Redactor


def sample_lines(step: int | None, groups: Sequence[Group], max_bytes: float, redact: Redactor) -> Iterator[str]:
    """Whole groups for as long as they fit, and at least one."""
    written = 0
    for group in groups:
        lines = "".join(_group_lines(step, group, redact))
        if written and written + len(lines) > max_bytes:
            return
        written += len(lines)
        yield lines


def _group_lines(step: int | None, group: Group, redact: Redactor) -> Iterator[str]:
    prompt, advantages = group.prompt, group.advantages
    for number, (completion, score, advantage) in enumerate(
        zip(group.trajectories, group.scores, advantages, strict=True)
    ):
        readable = {
            "step": step,
            "row_index": prompt.row_index,
            "sample": number,
            "dataset": prompt.dataset,
            "prompt": prompt.text,
            "text": completion.text,
            "finish_reason": completion.finish_reason,
            "reward": score.reward,
            "advantage": advantage,
            "reward_fields": dict(score.fields),
            "reward_error": score.error,
            **(_vote(group.vote, number) if group.vote else {"answer": _text(prompt.answer)}),
            **({"turns": completion.turns} if completion.episode else {}),
        }
        by_token = {
            "prompt_tokens": list(completion.prompt_tokens(prompt)),
            "tokens": completion.tokens,
            "logprobs": [None if math.isnan(logprob) else logprob for logprob in completion.logprobs],
            "loss_mask": [int(trained) for trained in completion.loss_mask],
            "versions": completion.versions,
        }
        yield to_json(redact(readable) | by_token)


def _vote(vote: Vote, number: int) -> dict[str, object]:
    return {
        "answer": vote.answer,
        "vote": vote.ballots[number],
        "votes_for_answer": vote.count,
        "votes_cast": len(vote.ballots),
    }


def _text(answer: object) -> str | None:
    return None if answer is None else str(answer)
