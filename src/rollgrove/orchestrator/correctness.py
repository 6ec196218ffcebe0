"""Deciding which eval samples are correct, for pass@k, maj@k and `acc`.

A reward is not a verdict: it may pay for the format, the length or partial work. So for each prompt one reward function
is chosen to decide, and if none can, there is no pass@k. docs/evaluation.md has the rules for users.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import TypeVar

from rollgrove.orchestrator.questions import gold_answers
from rollgrove.rewards.builtin.graders import alternatives
from rollgrove.rewards.builtin.setup import built_in_name
from rollgrove.rewards.functions import LoadedFunction, without_partials
from rollgrove.types import Group, Score

T = TypeVar("T")
Verdicts = Sequence[bool | None]
"""Whether each sample of a group is correct, with None for a sample that has no score."""

# The fields in which a reward function can state correctness apart from its score. `acc` is verl's name.
_ACCURACY_FIELDS = ("acc", "accuracy", "correct", "is_correct")
_BINARY_SCORES = {-1, 0, 1}

_NAMES_A_FORM_CHECK = re.compile(
    r"(?i)format(?!ion)|length|overlong|repetition|penalty|punish|xml|(?<![a-z])tags?(?![a-z])"
)
_NAMES_CORRECTNESS = re.compile(r"(?i)accura|correct|answer|exact|verif|(?<![a-z])acc(?![a-z])")

_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_OPTION_LETTER = re.compile("[A-J]")
_FEW_WORDS = re.compile(r"[^\W\d_]+(?: [^\W\d_]+){0,2}")


@dataclass(frozen=True)
class Correctness:
    """The correctness of an evaluation's samples. The first two fields are [groups][samples]."""

    verdicts: list[Verdicts | None]
    """An entry is None if the group has rewards, but they don't say which samples are correct."""
    accuracies: list[Sequence[float | None] | None]
    """The `acc` field of each sample, or else its verdict. Every entry is None if no function returns that field."""
    deciders: list[str]
    """The names of the functions or fields that gave the verdicts."""
    doubts: list[str]
    """The reasons why some groups have no verdicts."""


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A reward function that may decide, with what it has returned in this evaluation."""

    reward: LoadedFunction
    accuracy_field: str | None
    values: list[list[float | None]]
    """[groups][samples]: the accuracy field if there is one, and otherwise the score."""

    @property
    def name(self) -> str:
        return self.accuracy_field or self.reward.name

    @property
    def states_correctness(self) -> bool:
        return bool(self.reward.builtin_info.grader or self.accuracy_field)

    @property
    def checks_form(self) -> bool:
        """Whether the function, by its name or its negative weight, is about how a completion is written."""
        reward = self.reward
        if self.states_correctness:
            return False
        is_built_in_check = built_in_name(without_partials(reward.function)) in ("regex", "json_schema")
        return is_built_in_check or reward.weight < 0 or _NAMES_A_FORM_CHECK.search(reward.name) is not None

    @property
    def takes_answer(self) -> bool:
        return "answer" in self.reward.parameters.required

    @property
    def rank(self) -> tuple[bool, ...]:
        """The function's claim to decide. The highest wins."""
        return (
            self.reward.builtin_info.grader is not None,
            self.accuracy_field is not None,
            not self.checks_form,
            self.takes_answer,
            _NAMES_CORRECTNESS.search(self.reward.name) is not None,
        )

    def has_scored(self, group_index: int) -> bool:
        return any(value is not None for value in self.values[group_index])

    def verdicts(self, group_index: int) -> Verdicts:
        return [None if value is None else value == 1 for value in self.values[group_index]]


def judge_correctness(rewards: Sequence[LoadedFunction], groups: Sequence[Group]) -> Correctness:
    """Return which samples of the scored `groups` are correct."""
    candidates = [candidate for reward in rewards for candidate in _read_candidates(reward, groups)]
    _clear_zeros_of_other_sets(candidates, groups)
    doubts = {candidate: _doubt_about(candidate, groups) for candidate in candidates}
    finalists_by_group = _choose_finalists(candidates, len(groups))

    verdicts: list[Verdicts | None] = []
    deciders = []
    reasons = []
    for index, finalists in enumerate(finalists_by_group):
        reason = _reason_against(finalists, doubts, index)
        if reason:
            reasons.append(reason)
            verdicts.append(None)
        elif finalists:
            decider = next(candidate for candidate in finalists if not doubts[candidate])
            deciders.append(decider.name)
            verdicts.append(decider.verdicts(index))
        else:
            verdicts.append([None] * len(groups[index].scores))

    for indices in _ungraded_subsets(groups, finalists_by_group):
        reasons.append("an eval set or a data source has no reward function that grades its answers")
        for index in indices:
            verdicts[index] = None

    accuracies = _accuracies(candidates, verdicts)
    verdicts = [_with_penalized_wrong(values, group, False) for values, group in zip(verdicts, groups, strict=True)]
    accuracies = [_with_penalized_wrong(values, group, 0.0) for values, group in zip(accuracies, groups, strict=True)]
    return Correctness(verdicts, accuracies, list(dict.fromkeys(deciders)), list(dict.fromkeys(reasons)))


def _with_penalized_wrong(values: Sequence[T] | None, group: Group, wrong: T) -> Sequence[T] | None:
    """Put in `wrong` for the samples with one of `episode.exception_rewards`, which no function has scored."""
    if values is None:
        return None
    return [wrong if score.is_penalty else value for value, score in zip(values, group.scores, strict=True)]


def _read_candidates(reward: LoadedFunction, groups: Sequence[Group]) -> list[_Candidate]:
    """Return a function's score as a candidate, and its accuracy field as another if it returns one.

    One function may serve several data sources, and return the field for only some. The score covers the others.
    """
    scores = [[score.fields.get(reward.name) for score in group.scores] for group in groups]
    fields = [f"{reward.name}/{name}" for name in _ACCURACY_FIELDS]
    field = next((field for field in fields if any(_has_field(group, field) for group in groups)), None)
    if field is None:
        return [_Candidate(reward, None, scores)]

    accuracies: list[list[float | None]] = [[None] * len(group.scores) for group in groups]
    for indices in _subsets(groups):
        if any(_has_field(groups[index], field) for index in indices):
            for index in indices:
                accuracies[index] = [_accuracy(score, field, reward.name) for score in groups[index].scores]
                scores[index] = [None] * len(scores[index])
    return [_Candidate(reward, field, accuracies), _Candidate(reward, None, scores)]


def _has_field(group: Group, field: str) -> bool:
    return any(isinstance(score.fields.get(field), float) for score in group.scores)


def _accuracy(score: Score, field: str, function: str) -> float | None:
    """Return a sample's accuracy field. If the function has returned a plain number, the sample counts as wrong.

    Many functions return early with a number if they find no answer. To leave those samples out would raise the mean.
    """
    value = score.fields.get(field)
    if isinstance(value, float):
        return value
    return None if score.fields.get(function) is None else 0.0


def _subsets(groups: Sequence[Group]) -> list[list[int]]:
    """Return the group indices of each data source of each eval set."""
    subsets = defaultdict(list)
    for index, group in enumerate(groups):
        subsets[group.prompt.dataset, group.prompt.source].append(index)
    return list(subsets.values())


def _clear_zeros_of_other_sets(candidates: Sequence[_Candidate], groups: Sequence[Group]) -> None:
    """Replace by None the zeros with which a function passes over an eval set or data source that is not its own.

    That is assumed if several functions read the row, and no set has a score other than 0 from two of them.
    """
    rivals = [each for each in candidates if "row" in each.reward.parameters.inputs and not each.checks_form]
    owned_subsets = []
    for indices in _subsets(groups):
        owners = [each for each in rivals if any(any(each.values[index]) for index in indices)]
        if len(owners) > 1:
            return
        owned_subsets.append((owners[0] if owners else None, indices))

    all_owners = [each for each in rivals if any(each is owner for owner, _ in owned_subsets)]
    if len(all_owners) < 2:
        return
    for owner, indices in owned_subsets:
        # Where all give 0, one of those that have scored stands for all.
        keeper = owner or next((each for each in all_owners if any(map(each.has_scored, indices))), None)
        for other in all_owners:
            if other is not keeper:
                for index in indices:
                    other.values[index] = [None] * len(other.values[index])


def _choose_finalists(candidates: Sequence[_Candidate], num_groups: int) -> list[list[_Candidate]]:
    """Return, for each group, the best-ranked functions that have scored it.

    A function that is outranked in any group is an additional reward. It doesn't decide in the other groups either,
    where the better function has returned None.
    """
    scorers_by_group = [[each for each in candidates if each.has_scored(index)] for index in range(num_groups)]
    outranked: set[_Candidate] = set()
    for scorers in filter(None, scorers_by_group):
        best_rank = max(candidate.rank for candidate in scorers)
        outranked.update(candidate for candidate in scorers if candidate.rank < best_rank)
    return [[each for each in scorers if each not in outranked] for scorers in scorers_by_group]


def _reason_against(finalists: Sequence[_Candidate], doubts: dict[_Candidate, str | None], index: int) -> str | None:
    """Return why the finalists can't give the verdicts of the group `index`, or None if they can."""
    trusted = [candidate for candidate in finalists if not doubts[candidate]]
    if finalists and not trusted:
        return doubts[finalists[0]]
    if not trusted or trusted[0].states_correctness:
        return None
    # Nothing says which of the finalists grades the answer, so a verdict needs the agreement of all that might.
    for rival in finalists:
        if rival not in trusted and _is_binary(rival):
            continue  # It has been shown not to grade the answer.
        pairs = zip(trusted[0].verdicts(index), rival.verdicts(index), strict=True)
        if any(None not in pair and pair[0] != pair[1] for pair in pairs):
            return f"{trusted[0].name} and {rival.name} disagree, and either could be the one that grades the answer"
    return None


def _doubt_about(candidate: _Candidate, groups: Sequence[Group]) -> str | None:
    """Return why a value of 1 from this function does not mean a correct answer, or None if it does."""
    if not _is_binary(candidate):
        return f"{candidate.name} has values other than 1, 0 and -1"
    if candidate.states_correctness:
        return None
    if candidate.checks_form and not candidate.takes_answer and any(gold_answers(group.prompt) for group in groups):
        return f"{candidate.name} checks the form of a completion, not its answer"
    can_see_gold = {"answer", "row"} & candidate.reward.parameters.inputs
    if can_see_gold and _pays_without_the_answer(candidate, groups):
        return f"{candidate.name} gives 1 to completions that don't contain the gold answer"
    return None


def _is_binary(candidate: _Candidate) -> bool:
    return {value for values in candidate.values for value in values} - {None} <= _BINARY_SCORES


def _pays_without_the_answer(candidate: _Candidate, groups: Sequence[Group]) -> bool:
    """Return whether most completions that got 1 plainly lack the gold answer.

    A function that gives 1 for the format and 1 more for the answer looks binary as long as every answer is wrong.
    """
    findings = []
    for group, values in zip(groups, candidate.values, strict=True):
        # A gold answer that the prompt states, such as the target of a puzzle, need not be repeated.
        golds = [text for gold in gold_answers(group.prompt) for text in alternatives(gold)]
        golds = [gold for gold in golds if not _is_stated_number(gold, group)]
        for trajectory, value in zip(group.trajectories, values, strict=True):
            if value == 1:
                text = "\n".join([*(turn["content"] for turn in trajectory.turns), trajectory.text])
                mentions = {_mentions(text, gold) for gold in golds} - {None}
                findings.append(any(mentions) if mentions else None)
    return findings.count(False) > len(findings) / 2


def _is_stated_number(gold: str, group: Group) -> bool:
    return _NUMBER.fullmatch(gold) is not None and bool(_mentions(group.prompt.text, gold))


def _mentions(text: str, gold: str) -> bool | None:
    """Return whether `text` has the gold answer. Return None if the answer may be there in another spelling."""
    if _OPTION_LETTER.fullmatch(gold):  # Nearly every text has that letter inside a word or a tag.
        return re.search(rf"(?<![a-z</]){gold}(?![a-z])", text, re.IGNORECASE) is not None
    if _FEW_WORDS.fullmatch(gold):
        return gold.casefold() in text.casefold()
    digits = gold.removeprefix("-")
    if not _NUMBER.fullmatch(digits) or Decimal(digits) != Decimal(digits).to_integral_value():
        return None
    numbers = {Decimal(number) for number in _NUMBER.findall(f"{text} {text.replace(',', '')}")}
    if not numbers and len(digits) == 1:  # The gold answer may be the index of a class or of an option.
        return None
    return Decimal(digits) in numbers


def _ungraded_subsets(groups: Sequence[Group], finalists_by_group: Sequence[Sequence[_Candidate]]) -> list[list[int]]:
    """Return the group indices of each eval set or data source that has rewards, but no function to decide."""
    ungraded = []
    for indices in _subsets(groups):
        scores = [score for index in indices for score in groups[index].scores]
        has_rewards = any(score.reward is not None and not score.is_penalty for score in scores)
        if has_rewards and not any(finalists_by_group[index] for index in indices):
            ungraded.append(indices)
    return ungraded


def _accuracies(
    candidates: Sequence[_Candidate], verdicts: Sequence[Verdicts | None]
) -> list[Sequence[float | None] | None]:
    with_field = [candidate for candidate in candidates if candidate.accuracy_field]
    if not with_field:
        return [None] * len(verdicts)
    accuracies: list[Sequence[float | None] | None] = []
    for index, group_verdicts in enumerate(verdicts):
        candidate = next((each for each in with_field if each.has_scored(index)), None)
        accuracies.append(candidate.values[index] if candidate else group_verdicts)
    return accuracies
