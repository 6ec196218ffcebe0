"""Translating verl's on-policy distillation into the `teacher` section."""

from typing import Any

from rollgrove.compat.verl.settings import VerlSettings
from rollgrove.utils.text import excerpt

_LOSS = "distillation.distillation_loss"
_TEACHER_PATH_KEY = "distillation.teacher_models.teacher_model.model_path"
# verl's distillation loss is its dual-clip PPO loss, but has no key for this bound.
_DUAL_CLIP = 3.0


def distills_without_rewards(verl: VerlSettings) -> bool:
    """Return whether the teacher's term is the whole loss. verl then also has no KL loss and no entropy bonus."""
    return verl.get_bool("distillation.enabled") and not verl.get_bool(f"{_LOSS}.use_task_rewards")


def distillation_loss(verl: VerlSettings) -> dict[str, Any]:
    """Return the keys of the `algorithm` section for the policy loss that verl gives the teacher's term."""
    section = {"loss": verl.get_choice(f"{_LOSS}.policy_loss_mode", {"vanilla": "clipped"}), "dual_clip": _DUAL_CLIP}
    return section | clip_range(verl, _LOSS)


def clip_range(verl: VerlSettings, section: str) -> dict[str, Any]:
    """Return `clip_low` and `clip_high`, from the clip ratios in one section of verl's config."""
    bounds = {}
    for side in ("low", "high"):
        key = f"{section}.clip_ratio_{side}"
        if verl.get(key) is None:
            key = f"{section}.clip_ratio"
        bounds[f"clip_{side}"] = verl.get_float(key)
    bounds["clip_low"] = min(1.0, bounds["clip_low"])  # the ratio is never below 0, so a larger value acts like 1
    return bounds


def translate_teacher(verl: VerlSettings, algorithm: dict[str, Any]) -> dict[str, Any]:
    """Return the `teacher.*` settings by dotted key. `algorithm` is the translated `algorithm` section."""
    if not verl.get_bool("distillation.enabled"):
        return {}
    _check_loss_mode(verl)
    settings = {"teacher.path": _teacher_path(verl), "teacher.clip": verl.get_float(f"{_LOSS}.loss_max_clamp") or None}
    if distills_without_rewards(verl):
        return settings

    own_loss = distillation_loss(verl)
    if any(algorithm.get(key) != own_loss[key] for key in ("loss", "clip_low", "clip_high")):
        verl.refuse(
            f"{_LOSS}.use_task_rewards",
            "the teacher's term and the reward's advantage share one policy loss. Use the actor's loss_mode vanilla, "
            f"and give {_LOSS} the actor's clip_ratio_low and clip_ratio_high.",
        )
    return settings | {"teacher.weight": verl.get_float(f"{_LOSS}.distillation_loss_coef")}


def _check_loss_mode(verl: VerlSettings) -> None:
    reason = "the teacher's term is always the log-ratio of the sampled token, used as an advantage"
    if verl.get_str(f"{_LOSS}.loss_mode") not in ("k1", "kl"):
        verl.refuse(f"{_LOSS}.loss_mode", f"{reason}. Set it to k1.")
    if not verl.get_bool(f"{_LOSS}.use_policy_gradient"):
        verl.refuse(f"{_LOSS}.use_policy_gradient", f"{reason}. Set it to True.")


def _teacher_path(verl: VerlSettings) -> str:
    """Return the teacher's path. Refuse other teachers, and any other key that the table does not have."""
    unknown = verl.get_subtree("distillation")
    other_teachers = unknown.pop("teacher_models", None)
    if other_teachers:
        verl.diagnostics.refusals.append(
            f"distillation.teacher_models has {excerpt(other_teachers)}, but a run has one teacher. Set only "
            f"{_TEACHER_PATH_KEY}."
        )
    if unknown:
        verl.diagnostics.refusals.append(f"distillation has {excerpt(unknown)}, but verl has no such key. Remove it.")

    paths = verl.get_paths(_TEACHER_PATH_KEY)
    if not paths and not other_teachers:
        verl.refuse(_TEACHER_PATH_KEY, "distillation needs a teacher. Set it.")
    return paths[0] if paths else "none"  # after a refusal, any path lets the translation find further errors
