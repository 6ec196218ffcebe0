"""The GPUs and the engine that a script names, fitted to those that are there."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from rollgrove.compat.machine import count_gpus, vllm_obstacle
from rollgrove.compat.verl.settings import Settings
from rollgrove.utils.text import pluralize


def is_node_address(address: str) -> bool:
    """Scripts mostly name the dashboard, which takes jobs and no drivers."""
    return bool(address) and "://" not in address


def machine(script: Settings, is_async: bool, experiment: Mapping[str, Any], chosen: Collection[str]) -> dict[str, Any]:
    """`chosen` are our keys that the user sets, and so has no need to hear about."""
    sides = ["trainer", *["rollout"] * is_async]
    nodes = [script.count(f"{side}.nnodes") for side in sides]
    wanted = [number * script.count(f"{side}.n_gpus_per_node") for side, number in zip(sides, nodes, strict=True)]
    learners, samplers = wanted[0], sum(wanted[1:])
    on_cpu = script.choice("trainer.device", {"cuda": False, "npu": False, "cpu": True})
    settings: dict[str, Any] = {"model.device": "cpu" if on_cpu else "auto"}
    gpus = 0 if on_cpu else count_gpus()
    if joins := max(nodes) > 1 and "train.workers" not in chosen:
        named = (script.text("ray_kwargs.ray_init.address"), os.environ.get("RAY_ADDRESS", ""))
        settings["cluster.address"] = next(filter(is_node_address, named), "auto")
    elif sum(wanted) > gpus:
        samplers = max(1, samplers * gpus // sum(wanted)) if samplers and gpus > 1 else 0
        learners = max(1, gpus - samplers)
        if "train.workers" not in chosen:
            script.notice(
                f"the script names {pluralize(sum(wanted), 'GPU')}, and this machine has {gpus or 'none'}, so it runs on "
                f"{pluralize(gpus, 'GPU') if gpus else 'the CPU'}. The experiment is the same."
            )
    settings |= {"train.workers": learners, "rollout.workers": samplers}

    engine = script.text("arr.rollout.name")
    if {"rollout.engine", "vllm.urls"} & set(chosen):
        return settings | {"rollout.engine": "vllm"} | ({"rollout.workers": 0} if "vllm.urls" in chosen else {})
    if engine == "hf":
        return settings
    on_cluster = "rollgrove starts no servers on a cluster (--set vllm.urls=URL uses yours)"
    if obstacle := on_cluster if joins else vllm_obstacle(experiment, gpus, chosen):
        script.notice(f"the built-in sampler takes the place of {engine}, since {obstacle}.")
        return settings
    if engine != "vllm":
        script.notice(f"vLLM takes the place of {engine}.")
    room = 1 if "train.workers" in chosen else samplers or learners
    width = min(room, script.count("arr.rollout.tensor_model_parallel_size"))
    return settings | {"rollout.engine": "vllm", "vllm.tensor_parallel": width, "rollout.workers": samplers // width}
