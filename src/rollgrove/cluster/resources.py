"""Inspecting a Ray cluster's hardware, and reserving a placement group on it."""

import contextlib
import logging
import time
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from rollgrove.config.model import ModelConfig
from rollgrove.errors import InputError
from rollgrove.model.hardware import Hardware, find_hardware
from rollgrove.plan.placement import Placement
from rollgrove.utils.text import pluralize

logger = logging.getLogger(__name__)

_PLACEMENT_TIMEOUT_SECONDS = 10
_INSPECTION_TIMEOUT_SECONDS = 300
# The driver and the workers must have the same versions of these.
_VERSION_CHECKED_PACKAGES = ("rollgrove", "torch", "transformers")


def inspect_worker_hardware(placement: Placement) -> Hardware:
    """Return the hardware of one worker, and check its package versions. All workers are assumed to be the same."""
    model_config = placement.config.model
    use_gpus = model_config.device == "cuda" or (model_config.device == "auto" and "GPU" in ray.cluster_resources())
    with reserve_placement_group(placement, use_gpus) as group:
        logger.info("inspecting a worker of the Ray cluster")
        start_time = time.monotonic()
        task = ray.remote(max_calls=1)(_inspect_node).options(**bundle_options(group, 0)).remote(model_config)
        try:
            hardware, worker_versions = ray.get(task, timeout=_INSPECTION_TIMEOUT_SECONDS)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, InputError):
                raise cause from None
            last_line = str(error).strip().splitlines()[-1]
            raise InputError(
                "a worker of the Ray cluster can't run rollgrove. Install it on every node, in the environment that "
                f"Ray was started from. ({last_line[:300]})"
            ) from error
        logger.info("inspected the worker in %.1f s", time.monotonic() - start_time)

    _check_versions(worker_versions)
    return hardware


@contextlib.contextmanager
def reserve_placement_group(placement: Placement, gpus: bool) -> Iterator[PlacementGroup]:
    """Reserve one bundle for each learner rank, followed by one for each rollout worker.

    A bundle has one CPU, and one GPU if `gpus` is true.
    """
    num_workers = placement.ranks + placement.sampler_actors
    bundle = {"CPU": 1.0, "GPU": 1.0} if gpus else {"CPU": 1.0}
    total = ray.cluster_resources()
    if any(total.get(resource, 0) < num_workers for resource in bundle):
        raise _not_enough_resources(placement, num_workers, bundle)

    logger.info("reserving a Ray placement group of %s x %s", num_workers, bundle)
    start_time = time.monotonic()
    group = placement_group([bundle] * num_workers, strategy="PACK")
    try:
        if not group.wait(_PLACEMENT_TIMEOUT_SECONDS):
            raise _not_enough_resources(placement, num_workers, bundle)
        logger.info("reserved the placement group in %.1f s", time.monotonic() - start_time)
        yield group
    finally:
        remove_placement_group(group)


def bundle_options(group: PlacementGroup, index: int) -> dict[str, Any]:
    """Return the Ray options that run a task or an actor in bundle `index` of the placement group."""
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, index)
    return {"num_cpus": 1, "num_gpus": group.bundle_specs[index].get("GPU", 0), "scheduling_strategy": strategy}


def _not_enough_resources(placement: Placement, num_workers: int, bundle: dict[str, float]) -> InputError:
    total = ray.cluster_resources()
    free = ray.available_resources()
    needed = " and ".join(pluralize(num_workers, resource) for resource in bundle)
    available = " and ".join(
        f"{free.get(resource, 0):g} of {pluralize(int(total.get(resource, 0)), resource)}" for resource in bundle
    )
    return InputError(
        f"{placement.describe_settings()}: the run needs {needed}, and the Ray cluster has {available} free. Use "
        "fewer workers, which doesn't change the experiment, or add nodes."
    )


def _inspect_node(model_config: ModelConfig) -> tuple[Hardware, dict[str, str]]:
    """Return this node's hardware and package versions. It runs as a Ray task."""
    return find_hardware(model_config), _package_versions()


def _check_versions(worker_versions: dict[str, str]) -> None:
    driver_versions = _package_versions()
    for package, worker_version in worker_versions.items():
        if worker_version != driver_versions[package]:
            raise InputError(
                f"the Ray cluster has {package} {worker_version}, but this process has {driver_versions[package]}. "
                "Install the same version on every node."
            )


def _package_versions() -> dict[str, str]:
    """Return the installed versions, without build suffixes such as `+cpu`."""
    return {package: version(package).partition("+")[0] for package in _VERSION_CHECKED_PACKAGES}
