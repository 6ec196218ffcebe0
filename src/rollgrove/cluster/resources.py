"""What a cluster has, and reserving it."""

import contextlib
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from rollgrove.config.schema import ModelConfig
from rollgrove.errors import InputError
from rollgrove.model.hardware import Hardware, find_hardware
from rollgrove.plan.placement import Placement
from rollgrove.utils.text import pluralize

_PLACING_SECONDS = 10
_SURVEY_SECONDS = 300
_SHARED_LIBRARIES = ("rollgrove", "torch", "transformers")


def inspect_worker_hardware(placement: Placement) -> Hardware:
    """The device of a worker, from a look at one. All are taken to be alike."""
    model = placement.config.model
    gpus = model.device == "cuda" or (model.device == "auto" and "GPU" in ray.cluster_resources())
    with reserve_placement_group(placement, gpus) as group:
        looking = ray.remote(max_calls=1)(_look_around).options(**in_bundle(group, 0)).remote(model)
        try:
            hardware, versions = ray.get(looking, timeout=_SURVEY_SECONDS)
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), InputError):
                raise cause from None
            raise InputError(
                "a worker of the Ray cluster can't run rollgrove. Install it on every node, in the environment that "
                f"Ray was started from. ({str(error).strip().splitlines()[-1][:300]})"
            ) from error
    for name, theirs in versions.items():
        if theirs != (ours := _versions()[name]):
            raise InputError(f"the Ray cluster has {name} {theirs}, and this process {ours}. Install one version.")
    return hardware


@contextlib.contextmanager
def reserve_placement_group(placement: Placement, gpus: bool) -> Iterator[PlacementGroup]:
    """A bundle for each rank, then one for each sampler."""
    workers, bundle = placement.ranks + placement.sampler_actors, {"CPU": 1.0} | ({"GPU": 1.0} if gpus else {})
    total = ray.cluster_resources()
    if any(total.get(kind, 0) < workers for kind in bundle):
        raise _shortage(placement, workers, bundle)
    group = placement_group([bundle] * workers, strategy="PACK")
    try:
        if not group.wait(_PLACING_SECONDS):
            raise _shortage(placement, workers, bundle)
        yield group
    finally:
        remove_placement_group(group)


def in_bundle(group: PlacementGroup, index: int) -> dict[str, Any]:
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, index)
    return {"num_cpus": 1, "num_gpus": group.bundle_specs[index].get("GPU", 0), "scheduling_strategy": strategy}


def _shortage(placement: Placement, workers: int, bundle: dict[str, float]) -> InputError:
    total, free = ray.cluster_resources(), ray.available_resources()
    needed = " and ".join(pluralize(workers, kind) for kind in bundle)
    there = " and ".join(f"{free.get(kind, 0):g} of {pluralize(int(total.get(kind, 0)), kind)}" for kind in bundle)
    return InputError(
        f"{placement.describe_settings()}: the run needs {needed}, and the Ray cluster has {there} free. Use fewer workers, "
        "which doesn't change the experiment, or add nodes."
    )


def _look_around(model: ModelConfig) -> tuple[Hardware, dict[str, str]]:
    return find_hardware(model), _versions()


def _versions() -> dict[str, str]:
    return {name: version(name).partition("+")[0] for name in _SHARED_LIBRARIES}
