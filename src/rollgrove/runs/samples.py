"""Formatting samples as JSONL, for `rollouts/` and `eval/` in the run folder. docs/formats.md lists the fields."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rollgrove.runs.files import to_json
from rollgrove.runs.prompt_keys import prompt_key
from rollgrove.runs.thinning import Candidate, prioritize
from rollgrove.types import Episode, Group, JsonRecord, Message, Prompt, Trajectory, Vote
from rollgrove.utils.redaction import Redactor, without_credentials
from rollgrove.utils.saved_images import image_records, without_repeated_placeholders
from rollgrove.utils.thinking import CompletionParts

DecodeFn = Callable[[list[int]], Any]
"""A function that returns the text of token ids, with the special tokens, such as a tokenizer's `decode`."""


def sample_lines(
    step: int | None, groups: Sequence[Group], max_bytes: float, redact: Redactor, decode: DecodeFn | None = None
) -> Iterator[str]:
    """Yield the JSONL text of one whole group at a time, in the groups' order, up to `max_bytes` in total.

    The groups with the worst reward, the best reward and a failure are always yielded, even beyond that limit.
    """
    formatter = _GroupFormatter(step, len(groups), redact, decode)
    if math.isinf(max_bytes):
        yield from map(formatter.format, groups)
        return

    priorities = prioritize([_as_candidate(group) for group in groups])
    texts = {index: formatter.format(groups[index]) for index in priorities.essential}
    size = sum(map(len, texts.values()))
    for index in priorities.others:
        text = formatter.format(groups[index])
        size += len(text)
        if size > max_bytes:
            break
        texts[index] = text
    yield from (texts[index] for index in sorted(texts))


def group_key(group: Group, redact: Redactor) -> str:
    """Return the `prompt_key` that the saved samples of an evaluation's group have, whether or not they are saved."""
    prompt = group.prompt
    first = group.trajectories[0]
    messages = _messages_as_text(prompt.messages) if first.by_agent else _opening_messages(prompt, first)
    fields = redact({"prompt": prompt.text, "messages": messages, "answer": _answer_text(prompt)})
    return prompt_key(fields | {"images": image_records(first.images(prompt))})


def join_branches(lines: Iterable[JsonRecord]) -> list[JsonRecord]:
    """Return one record for each sample: the line of its last branch, with the lines of any others under `forks`."""
    samples: list[list[JsonRecord]] = []
    for line in lines:
        if samples and _is_later_branch(line, samples[-1][-1]):
            samples[-1].append(line)
        else:
            samples.append([line])
    return [{**last, "forks": forks} if forks else last for *forks, last in samples]


def _is_later_branch(line: JsonRecord, previous: JsonRecord) -> bool:
    if not all(isinstance(each.get("branch"), int) for each in (line, previous)):
        return False
    is_same_sample = all(line.get(name) == previous.get(name) for name in ("task", "dataset", "row_index", "sample"))
    return is_same_sample and bool(line["branch"] > previous["branch"])


def thinking_fields(text: str, parts: CompletionParts) -> dict[str, Any]:
    """Return the fields that tell a completion's thinking from its response.

    The response is nearly always the end of the text. Then one offset is enough, and no text is stored twice.
    """
    fields: dict[str, Any] = {"thinking_unfinished": parts.is_unfinished}
    if text.rstrip().endswith(parts.response):
        return fields | {"response_start": len(text.rstrip()) - len(parts.response)}
    return fields | {"reasoning": parts.reasoning, "response": parts.response}


def _as_candidate(group: Group) -> Candidate:
    return Candidate(
        name=f"{group.prompt.dataset} row {group.prompt.row_index}",
        rewards=[reward for reward in group.rewards if reward is not None],
        has_failure=any(score.error is not None for score in group.scores),
    )


@dataclass(frozen=True)
class _GroupFormatter:
    """The writer of the lines of one step."""

    step: int | None
    num_groups: int
    redact: Redactor
    decode: DecodeFn | None

    def format(self, group: Group) -> str:
        agent_key = group_key(group, self.redact) if group.trajectories[0].by_agent else None
        indices = range(len(group.trajectories))
        return "".join(line for index in indices for line in self._sample_lines(group, index, agent_key))

    def _sample_lines(self, group: Group, index: int, agent_key: str | None) -> Iterator[str]:
        """Yield a line for each branch of a sample. Only an agent's episode can have more than one."""
        trajectory = group.trajectories[index]
        sample_fields = self.redact(self._sample_fields(group, index))
        # A long system prompt is stored once for the group, unless a sample has its own.
        first_prompt = list(group.trajectories[0].prompt_tokens(group.prompt))
        branches = trajectory.branches
        for number, branch in enumerate(branches):
            has_opening = index == 0 or len(branches) > 1 or list(branch.prompt_tokens(group.prompt)) != first_prompt
            fields = sample_fields
            if trajectory.by_agent:
                fields = fields | {"branch": number, "prompt_key": agent_key}
            yield to_json(fields | self._branch_fields(group.prompt, branch, has_opening))

    def _sample_fields(self, group: Group, index: int) -> dict[str, object]:
        prompt = group.prompt
        trajectory = group.trajectories[index]
        score = group.scores[index]
        fields: dict[str, object] = {
            "step": self.step,
            "step_groups": self.num_groups,
            "row_index": prompt.row_index,
            "sample": index,
            "dataset": prompt.dataset,
            "task": prompt.task,
            "prompt": prompt.text,
            "text": trajectory.text,
            **self._thinking_fields(trajectory.text, trajectory.parts),
            "finish_reason": trajectory.finish_reason,
            "reward": score.reward,
            "advantage": group.advantages[index],
            "reward_fields": dict(score.fields),
            "reward_error": score.error and without_credentials(self.redact(score.error)),
        }
        if group.vote:
            fields |= _vote_fields(group.vote, index)
        else:
            fields["answer"] = _answer_text(prompt)
        if score.is_penalty:
            fields["penalized"] = True
        return fields

    def _branch_fields(self, prompt: Prompt, branch: Trajectory, has_opening: bool) -> dict[str, object]:
        fields: dict[str, object] = {}
        if branch.episode:
            fields["turns"] = self._turns(branch.episode)
        prompt_tokens = list(branch.prompt_tokens(prompt))
        images = branch.images(prompt)
        if images:
            fields["images"] = image_records(images)
        if has_opening:
            fields["messages"] = _opening_messages(prompt, branch)
            if self.decode:
                fields["rendered_prompt"] = self.decode(without_repeated_placeholders(prompt_tokens, images))

        # These hold only numbers, so they need no redaction.
        token_fields = {
            "prompt_tokens": prompt_tokens,
            "tokens": branch.tokens,
            "logprobs": [None if math.isnan(logprob) else logprob for logprob in branch.logprobs],
            "loss_mask": [int(trained) for trained in branch.loss_mask],
            # For each token, the weight version that sampled it: the number of training steps finished by then.
            "versions": branch.versions,
        }
        return {**self.redact(fields), **token_fields}

    def _turns(self, episode: Episode) -> list[Message]:
        return [
            turn | self._thinking_fields(turn["content"], episode.turn_parts.get(index))
            for index, turn in enumerate(episode.turns)
        ]

    def _thinking_fields(self, text: str, parts: CompletionParts | None) -> dict[str, Any]:
        if parts is None:
            return {}
        # Hiding a secret changes the length of the text, so it has to come before the offset is computed.
        return thinking_fields(self.redact(text), parts._replace(response=self.redact(parts.response)))


def _opening_messages(prompt: Prompt, trajectory: Trajectory) -> list[dict[str, str]]:
    """Return the messages before the trajectory."""
    if trajectory.episode and trajectory.episode.messages_after_reset:
        return _messages_as_text(trajectory.episode.messages_after_reset)
    return _messages_as_text(prompt.messages)


def _messages_as_text(messages: Sequence[Message]) -> list[dict[str, str]]:
    """Return the messages with JSON text for the values that are not text, such as tool calls."""
    return [{str(key): _as_text(value) for key, value in item.items() if value is not None} for item in messages]


def _answer_text(prompt: Prompt) -> str | None:
    return None if prompt.answer is None else str(prompt.answer)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)


def _vote_fields(majority: Vote, sample_index: int) -> dict[str, object]:
    """Return the TTRL fields of a sample. `majority` is the result of its prompt's majority vote.

    The field `vote` is this one sample's answer. The field `answer` is the majority answer, and `label` is the ground
    truth.
    """
    label_accuracy = majority.metrics.get("label_accuracy")
    fields: dict[str, object] = {
        "answer": majority.answer,
        "vote": majority.sample_answers[sample_index],
        "votes_for_answer": majority.count,
        "votes_cast": len(majority.sample_answers),
        "label": None if majority.label is None else str(majority.label),
        "answer_matches_label": None if label_accuracy is None else bool(label_accuracy),
    }
    if sample_index == 0:
        fields["tally"] = [{"answer": answer, "votes": votes} for answer, votes in majority.tally]
    return fields
