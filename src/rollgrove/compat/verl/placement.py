"""Fitting the GPU counts and the rollout engine that a script asks for to what this machine has.

Placement means which processes and devices are used by the learner (verl's actor worker) and by the samplers (verl's
rollout). A notice is an informational line that is printed before the run.
"""

import os
from collections.abc import Collection, Mapping
from typing import Any

from rollgrove.compat.machine import count_gpus, why_vllm_is_unusable
from rollgrove.compat.verl.settings import VerlSettings
from rollgrove.utils.text import pluralize


def is_node_address(address: str) -> bool:
    """Return whether a Ray address is `host:port`. Most scripts give the dashboard's URL, which a driver can't join."""
    return bool(address) and "://" not in address


def translate_placement(
    verl: VerlSettings, is_async: bool, experiment: Mapping[str, Any], overridden_keys: Collection[str]
) -> dict[str, Any]:
    """Return rollgrove's settings for the device, the workers, the cluster and the rollout engine.

    `experiment` holds the settings that are translated so far. `overridden_keys` are the rollgrove keys that the user
    gives with `--set`. There is no notice about a value that the user replaces anyway.
    """
    learner_nodes = verl.get_positive_int("trainer.nnodes")
    rollout_nodes = verl.get_positive_int("rollout.nnodes") if is_async else 0
    learner_gpus = learner_nodes * verl.get_positive_int("trainer.n_gpus_per_node")
    rollout_gpus = rollout_nodes * verl.get_positive_int("rollout.n_gpus_per_node") if is_async else 0
    requested_gpus = learner_gpus + rollout_gpus

    on_cpu = verl.get_choice("trainer.device", {"cuda": False, "gpu": False, "npu": False, "cpu": True})
    available_gpus = 0 if on_cpu else count_gpus()
    settings: dict[str, Any] = {"model.device": "cpu" if on_cpu else "auto"}

    workers_are_overridden = "train.workers" in overridden_keys
    joins_cluster = max(learner_nodes, rollout_nodes) > 1 and not workers_are_overridden
    if joins_cluster:
        addresses = (verl.get_str("ray_kwargs.ray_init.address"), os.environ.get("RAY_ADDRESS", ""))
        settings["cluster.address"] = next(filter(is_node_address, addresses), "auto")
    elif requested_gpus > available_gpus:
        learner_gpus, rollout_gpus = _scale_down(rollout_gpus, requested_gpus, available_gpus)
        if not workers_are_overridden:
            hardware = pluralize(available_gpus, "GPU") if available_gpus else "the CPU"
            verl.add_notice(
                f"the script asks for {pluralize(requested_gpus, 'GPU')}, and this machine has "
                f"{available_gpus or 'none'}, so it runs on {hardware}. The experiment is the same."
            )
    settings["train.workers"] = learner_gpus
    settings["rollout.workers"] = rollout_gpus

    engine = verl.get_str("arr.rollout.name")
    if "vllm.urls" in overridden_keys:
        return settings | {"rollout.engine": "vllm", "rollout.workers": 0}
    if "rollout.engine" in overridden_keys:
        return settings | {"rollout.engine": "vllm"}
    if engine == "hf":
        return settings

    reason: str | None
    if joins_cluster:
        reason = "rollgrove starts no vLLM servers on a cluster (to use your own, add --set vllm.urls=URL)"
    else:
        reason = why_vllm_is_unusable(experiment, available_gpus, overridden_keys) or _beyond_vllm(verl, experiment)
    if reason:
        verl.add_notice(f"the built-in sampler is used instead of {engine}, since {reason}.")
        return settings
    if engine != "vllm":
        verl.add_notice(f"vLLM is used instead of {engine}.")

    # Without GPUs of its own, vLLM is colocated with the learner.
    gpus_for_vllm = 1 if workers_are_overridden else (rollout_gpus or learner_gpus)
    tensor_parallel = min(gpus_for_vllm, verl.get_positive_int("arr.rollout.tensor_model_parallel_size"))
    return settings | {
        "rollout.engine": "vllm",
        "vllm.tensor_parallel": tensor_parallel,
        "rollout.workers": rollout_gpus // tensor_parallel,
    }


def _beyond_vllm(verl: VerlSettings, experiment: Mapping[str, Any]) -> str | None:
    """Return what the experiment needs that only the built-in sampler does, or None."""
    if experiment.get("train.routing_replay"):
        return "routing replay needs it"
    if experiment["model.lora"] and (
        experiment.get("model.train_vision") or verl.is_set("arr.model.target_parameters")
    ):
        return "vLLM may skip an adapter's weights for experts or for a vision tower"
    return None


def _scale_down(rollout_gpus: int, requested_gpus: int, available_gpus: int) -> tuple[int, int]:
    """Split the available GPUs in the script's proportion. Return the GPU counts for the learner and for rollout.

    The learner's count is at least 1, which on a machine without GPUs means one process on the CPU.
    """
    if not rollout_gpus or available_gpus <= 1:
        return max(1, available_gpus), 0
    rollout_gpus = max(1, rollout_gpus * available_gpus // requested_gpus)
    return max(1, available_gpus - rollout_gpus), rollout_gpus
