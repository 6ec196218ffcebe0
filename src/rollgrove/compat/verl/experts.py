"""Translating verl's settings for mixtures of experts. In verl's keys, `arr.` stands for `actor_rollout_ref.`."""

from typing import Any

from rollgrove.compat.verl.settings import VerlSettings

_MODE_KEYS = (
    "arr.actor.router_replay.mode",
    "arr.actor.megatron.router_replay.mode",
    "arr.actor.veomni.router_replay.mode",
)
_MODES = {name: name for name in ("disabled", "R2", "R3")}


def translate_routing_replay(verl: VerlSettings) -> dict[str, Any]:
    """Return `train.routing_replay`, which is verl's R3: the learner reuses the experts that the sampler chose."""
    modes = {key: verl.get_choice(key, _MODES) for key in _MODE_KEYS if verl.is_set(key)}
    if "R3" in modes.values():
        verl.get_bool("arr.rollout.enable_rollout_routing_replay")  # R3 needs it, and here that follows by itself.
        return {"train.routing_replay": True}
    for key, mode in modes.items():
        if mode == "R2":
            verl.add_notice(
                f"{verl.describe(key)}, which replays the experts of the learner's first pass. rollgrove replays the "
                "sampler's, as R3 does."
            )
            return {"train.routing_replay": True}
    return {}
