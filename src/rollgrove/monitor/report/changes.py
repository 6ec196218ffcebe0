"""The data of the section "What was learned and lost". web/changes.js reads it.

The page may compare any two evaluations. So it gets the result of every prompt in each of them, and its counts never
depend on how many completions fit. Completions are added for the prompts whose result changes.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rollgrove.monitor.report.encoding import display_text, embedded_size, exact_number, shorten_texts
from rollgrove.monitor.report.evaluations import Evaluation, EvaluationChoice, choose_evaluations
from rollgrove.monitor.report.groups import MAX_BYTES_READ, MAX_FILES_READ, file_size
from rollgrove.monitor.report.prompt_results import EvaluationResults, PromptResult, read_results
from rollgrove.monitor.report.reported_run import ReportedRun

# The results may use this fraction of the section's bytes, and the completions get the rest.
_RESULTS_FRACTION = 0.5
# The approximate sizes, in the page's JSON, of one result and of the list of a prompt's eval sets.
_BYTES_PER_RESULT = 22
_BYTES_PER_PROMPT = 16
# Completions are added in rounds: for the default pair, for the notable evaluations, and for all. A round that is not
# the last may use this fraction of the bytes that are left.
_ROUND_FRACTION = 0.7
# Texts are shortened, to one of these numbers of characters, only if fewer than this many prompts would fit otherwise.
_TEXT_LIMITS = (64_000, 16_000, 4000, 1000)
_MIN_PROMPTS_PER_ROUND = 40

_Results = Mapping[Evaluation, EvaluationResults]


def changes_content(runs: Sequence[ReportedRun], max_bytes: float) -> dict[str, Any]:
    """Return the evaluations with their results, and the prompts with their completions, in about `max_bytes`."""
    choice = choose_evaluations(runs)
    results = _read_within_limits(choice, max_bytes * _RESULTS_FRACTION) if len(choice.all) > 1 else {}
    evaluations = sorted(results, key=lambda each: (runs.index(each.run), each.step))
    ids = {evaluation: f"{runs.index(evaluation.run)}-{evaluation.step}" for evaluation in evaluations}

    datasets_by_prompt: dict[str, dict[str | None, None]] = defaultdict(dict)
    for evaluation in evaluations:
        for key, result in results[evaluation].by_prompt.items():
            datasets_by_prompt[key] |= dict.fromkeys(result.datasets)
    datasets = list(dict.fromkeys(itertools.chain(*datasets_by_prompt.values())))
    prompts = {key: {"sets": [datasets.index(name) for name in names]} for key, names in datasets_by_prompt.items()}
    prompt_indices = {key: index for index, key in enumerate(prompts)}

    content = {
        "numSaved": len(choice.all),
        "defaultPair": [ids.get(evaluation) for evaluation in choice.default_pair],
        "sets": datasets,
        "prompts": list(prompts.values()),
        "evaluations": [
            {"id": ids[each], "run": runs.index(each.run), **_evaluation_content(each, results[each], prompt_indices)}
            for each in evaluations
        ],
    }
    completions = _select_completions(choice, results, ids, max_bytes - embedded_size(content))
    return content | {"prompts": [prompt | completions.get(key, {}) for key, prompt in prompts.items()]}


def _read_within_limits(choice: EvaluationChoice, max_bytes: float) -> _Results:
    """Read the evaluations by their importance, until the reading limits are reached or the results would not fit."""
    results = {}
    keys_by_row: dict[str, str] = {}
    prompt_keys: set[str] = set()
    num_results = 0
    bytes_read = 0
    for evaluation in choice.all[:MAX_FILES_READ]:
        bytes_read += sum(file_size(path) for path in (evaluation.samples_path, evaluation.scores_path) if path)
        if bytes_read > MAX_BYTES_READ and evaluation not in choice.notable:
            break
        evaluation_results = read_results(evaluation, keys_by_row)
        if evaluation_results is None:
            continue
        prompt_keys.update(evaluation_results.by_prompt)
        num_results += len(evaluation_results.by_prompt)
        if num_results * _BYTES_PER_RESULT + len(prompt_keys) * _BYTES_PER_PROMPT > max_bytes:
            break
        results[evaluation] = evaluation_results
    return results


def _evaluation_content(
    evaluation: Evaluation, results: EvaluationResults, prompt_indices: Mapping[str, int]
) -> dict[str, Any]:
    return {
        "step": evaluation.step,
        "testId": exact_number(evaluation.metrics.get("eval/test_id")),
        "numRows": results.num_rows,
        "numKnownRows": results.num_known_rows,
        "numSavedRows": results.num_saved_rows,
        "inferredFrom": [display_text(name, max_chars=80) for name in results.inferred_from],
        "results": [
            [prompt_indices[key], result.num_samples, result.num_graded, result.num_correct, result.mean_reward]
            for key, result in results.by_prompt.items()
        ],
    }


def _select_completions(
    choice: EvaluationChoice, results: _Results, ids: Mapping[Evaluation, str], max_bytes: float
) -> dict[str, dict[str, Any]]:
    """Return the completions that fit, by prompt key.

    In each round, a prompt gets its completions from all of the round's evaluations or from none. So the report never
    spends its room on one side of a change.
    """
    rounds = list(dict.fromkeys(tuple(each for each in evaluations if each in results) for evaluations in choice))
    selected: dict[str, dict[str, Any]] = {}
    openings: dict[str, Any] = {}
    bytes_left = max_bytes
    for evaluations in rounds:
        reserve = 0 if evaluations is rounds[-1] else bytes_left * (1 - _ROUND_FRACTION)
        changed = _changed_prompts({ids[each]: results[each] for each in evaluations})
        max_prompt_bytes = (bytes_left - reserve) / max(1, min(len(changed), _MIN_PROMPTS_PER_ROUND))
        for key, results_by_id in changed:
            opening = openings.setdefault(key, next(iter(results_by_id.values())).examples[0]["opening"])
            earlier = selected.get(key, {})
            extended = {"id": key} | _with_examples(earlier, results_by_id, opening, max_prompt_bytes)
            size = embedded_size(extended) - embedded_size(earlier)
            if size <= bytes_left - reserve:
                selected[key] = extended
                bytes_left -= size
            elif bytes_left - reserve < max_prompt_bytes:  # The round is full, and it is not just this prompt's size.
                break
    return selected


def _changed_prompts(evaluations: Mapping[str, EvaluationResults]) -> list[tuple[str, dict[str, PromptResult]]]:
    """Return the key of each prompt whose results differ, with those results by the id of their evaluation.

    The largest changes come first, and gains take turns with losses, so that many of one can't push out the other.
    """
    by_prompt: dict[str, dict[str, PromptResult]] = defaultdict(dict)
    for evaluation_id, evaluation in evaluations.items():
        for key, result in evaluation.by_prompt.items():
            if result.examples:
                by_prompt[key][evaluation_id] = result

    changes = {key: _largest_change(list(results.values())) for key, results in by_prompt.items()}
    # Keys are hashes, so among equal changes the order does not favour the first rows or the first eval set.
    ordered = sorted(changes, key=lambda key: (-abs(changes[key]), key))
    gains = [key for key in ordered if changes[key] > 0]
    losses = [key for key in ordered if changes[key] < 0]
    return [(key, by_prompt[key]) for turn in itertools.zip_longest(gains, losses) for key in turn if key is not None]


def _largest_change(results: Sequence[PromptResult]) -> float:
    """Return the largest change from the first result: in the share of correct samples, or else in the mean reward."""
    shares = [result.share_correct for result in results if result.share_correct is not None]
    rewards = [result.mean_reward for result in results if result.mean_reward is not None]
    changes = [share - shares[0] for share in shares]
    if len(shares) < len(results):
        changes += [reward - rewards[0] for reward in rewards]
    return max(changes, key=abs)


def _with_examples(
    prompt: Mapping[str, Any], results: Mapping[str, PromptResult], opening: Any, max_bytes: float
) -> dict[str, Any]:
    """Return a prompt's content with the examples that it still lacks, which are shortened to about `max_bytes`.

    `opening` is stored once for the prompt. An example keeps its own only if that differs.
    """
    examples = prompt.get("examples", {})
    whole = {
        "opening": None if prompt else opening,
        "examples": {
            evaluation_id: [_without_opening(example, opening) for example in result.examples]
            for evaluation_id, result in results.items()
            if evaluation_id not in examples
        },
    }
    added: dict[str, Any] = whole
    for max_chars in _TEXT_LIMITS:
        if embedded_size(added) <= max_bytes:
            break
        added = shorten_texts(whole, max_chars)
    return {"opening": prompt.get("opening", added["opening"]), "examples": examples | added["examples"]}


def _without_opening(example: dict[str, Any], opening: Any) -> dict[str, Any]:
    return example | {"opening": None} if example["opening"] == opening else example
