"""Deciding whether two evaluations measure the same thing, so that their difference is one between the models."""

from dataclasses import dataclass

from rollgrove.monitor.comparison.sources import Source
from rollgrove.monitor.report.aligning import TRAINING_ROLES
from rollgrove.runs.prompt_scores import PromptScores

# preflight/user_code.py names a function that is not a reward by its role. These roles affect both the rewards and
# which samples are correct. A built-in grader uses TTRL's extractor.
_SETUP_ROLES = ("tool ", "environment ", "agent ", "extractor ")


@dataclass(frozen=True)
class Comparability:
    metrics: tuple[str, ...]
    """The metrics that are comparable, of `reward` and `pass@1`."""
    notes: list[str]


def judge_comparability(baseline: Source, other: Source) -> Comparability:
    before = baseline.prompt_scores
    after = other.prompt_scores
    names = f"{baseline.run.name} and {other.run.name}"

    changed_keys = []
    if before.settings and after.settings:
        keys = before.settings | after.settings
        changed_keys = [key for key in keys if before.settings.get(key) != after.settings.get(key)]
    elif baseline.run.scores.get("test_id") != other.run.scores.get("test_id"):
        note = (
            f"{names} may not be comparable. Their eval/test_id differs, so their eval data, rewards or eval settings "
            "do, and the settings of that time were not saved."
        )
        return Comparability((), [note])

    changed_code = _changed_functions(before, after)
    setup_changes = [key for key in changed_keys if key != "reward.functions"]
    setup_changes += [f"the code of {name}" for name in changed_code if name.startswith(_SETUP_ROLES)]
    reward_changes = [key for key in changed_keys if key == "reward.functions"]
    reward_changes += [f"the code of {name}" for name in changed_code if not name.startswith(_SETUP_ROLES)]
    has_same_graders = (
        bool(before.graders)
        and list(before.graders.values()) == list(after.graders.values())
        and before.graders.keys().isdisjoint(changed_code)
    )

    notes = []
    if reward_changes:
        note = f"{names} have different rewards ({', '.join(reward_changes)}), so their rewards are not comparable."
        if has_same_graders and not setup_changes:
            note += " Their pass@1 is comparable, because the same function decides which samples are correct."
        else:
            note += " Score both models with the same reward, using rollgrove eval."
        notes.append(note)
    if setup_changes:
        notes.append(
            f"{names} were evaluated differently ({', '.join(setup_changes)}), so their scores are not comparable: the "
            "difference includes the effect of that change. To compare the models alone, score both with the same "
            "settings, using rollgrove eval."
        )
        return Comparability((), notes)
    if reward_changes:
        return Comparability(("pass@1",) if has_same_graders else (), notes)
    return Comparability(("reward", "pass@1"), notes)


def _changed_functions(before: PromptScores, after: PromptScores) -> list[str]:
    """Return the names of the user's functions that affect the scores, and have other code or hold other values."""
    names = []
    for kind, digests in before.user_code.items():
        other_digests = after.user_code.get(kind, {})
        names += [name for name in digests if name in other_digests and digests[name] != other_digests[name]]
    return [name for name in dict.fromkeys(names) if not name.startswith(TRAINING_ROLES)]
