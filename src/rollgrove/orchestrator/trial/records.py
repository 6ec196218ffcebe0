"""A trial's groups as JSON values. A sample has the fields of a line in a run's `rollouts/`, where they apply."""

import itertools
import json
import math
from typing import Any

from rollgrove.rewards.recording import RecordingScorer
from rollgrove.runs.samples import DecodeFn, join_branches, sample_lines
from rollgrove.types import Group, Prompt, Trajectory
from rollgrove.utils.redaction import Redactor

_GROUP_FIELDS = ("task", "row_index", "prompt", "rendered_prompt", "images", "answer", "label", "tally")
_TRAINING_FIELDS = ("step", "step_groups", "advantage", "prompt_tokens", "tokens", "logprobs", "loss_mask", "versions")
_BRANCH_FIELDS = ("branch", "messages", "rendered_prompt", "turns")


def group_record(
    group: Group, has_signal: bool, scorer: RecordingScorer, decode: DecodeFn, redact: Redactor
) -> dict[str, Any]:
    samples = _sample_records(group, scorer, decode, redact)
    record = {name: samples[0][name] for name in _GROUP_FIELDS if name in samples[0]}
    if "forks" in samples[0]:  # The last branch may begin with a summary.
        record["rendered_prompt"] = samples[0]["forks"][0]["rendered_prompt"]
    record |= {"has_signal": has_signal, "samples": samples}
    if group.greedy:
        trajectory, score = group.greedy
        greedy_group = Group(group.prompt, [trajectory], [score])
        (record["greedy"],) = _sample_records(greedy_group, scorer, decode, redact)
    return record


def demonstration_record(prompt: Prompt, decode: DecodeFn) -> dict[str, Any]:
    """Return a row of SFT data. Each of its sequences is a list of spans, whose tokens are all trained or all not."""
    sequences = []
    for demonstration in prompt.demonstrations:
        spans = []
        pairs = zip(demonstration.tokens, demonstration.loss_mask, strict=True)
        for is_trained, span in itertools.groupby(pairs, key=lambda pair: pair[1]):
            tokens = [token for token, _ in span]
            spans.append({"text": decode(tokens), "length": len(tokens), "trained": bool(is_trained)})
        sequences.append(spans)
    return {"task": prompt.task, "row_index": prompt.row_index, "prompt": prompt.text, "sequences": sequences}


def _sample_records(group: Group, scorer: RecordingScorer, decode: DecodeFn, redact: Redactor) -> list[dict[str, Any]]:
    (lines,) = sample_lines(None, [group], math.inf, redact, decode)
    samples = join_branches(map(json.loads, lines.removesuffix("\n").split("\n")))
    records = []
    for sample, trajectory in zip(samples, group.trajectories, strict=True):
        record = {name: value for name, value in sample.items() if name not in _TRAINING_FIELDS}
        if "forks" in record:
            record["forks"] = [{name: fork[name] for name in _BRANCH_FIELDS} for fork in record["forks"]]
        record["length"] = len(trajectory.completion_tokens)
        record["reward_fields"] = redact(_reward_fields(trajectory, scorer))
        records.append(record)
    return records


def _reward_fields(trajectory: Trajectory, scorer: RecordingScorer) -> dict[str, Any]:
    """Return the result of each reward function that has worked. Training drops them all if one has failed."""
    parts = scorer.samples[id(trajectory)].parts
    fields: dict[str, Any] = {}
    for reward in scorer.rewards:
        if reward in parts and parts[reward].error is None:
            fields[reward.name] = parts[reward].reward
            fields |= {f"{reward.name}/{name}": value for name, value in parts[reward].fields.items()}
    return fields
