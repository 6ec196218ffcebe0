"""Placement: the assignment of a run's learner and samplers to processes and devices.

The learner is the training side, and a sampler is an inference engine. The placement changes speed and float rounding,
but not the prompts, the batches or the loss.
"""

import os
from dataclasses import dataclass

from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.utils.text import pluralize


@dataclass(frozen=True)
class Placement:
    """The processes and devices that a config asks for."""

    config: Config
    on_this_machine: bool = True
    """False in a plan for other hardware, to which this process's RAY_ADDRESS does not apply."""

    @property
    def ranks(self) -> int:
        """The number of learner ranks."""
        return self.config.train.workers

    @property
    def uses_vllm(self) -> bool:
        return self.config.rollout.engine == "vllm"

    @property
    def sampler_actors(self) -> int:
        """The number of built-in samplers that have their own Ray actor and device."""
        return 0 if self.uses_vllm else self.config.rollout.workers

    @property
    def on_ray(self) -> bool:
        """Whether the run uses Ray."""
        return self.ranks > 1 or self.sampler_actors > 0 or self.config.cluster.address is not None

    @property
    def address(self) -> str | None:
        """The address of the Ray cluster to join. It is None if the run starts a private Ray, or needs none."""
        if not self.on_ray:
            return None
        from_environment = os.environ.get("RAY_ADDRESS") if self.on_this_machine else None
        return self.config.cluster.address or from_environment or None

    @property
    def colocated(self) -> bool:
        """Whether generation runs on the learner's devices."""
        return not self.config.rollout.workers and not (self.uses_vllm and self.config.vllm.urls)

    @property
    def copies_weights(self) -> bool:
        """Whether the samplers have their own copy of the weights, and so need weight sync."""
        return self.on_ray or self.uses_vllm or self.config.rollout.max_staleness > 0

    @property
    def starts_servers(self) -> bool:
        """Whether rollgrove starts the vLLM servers itself."""
        return self.uses_vllm and not self.config.vllm.urls

    @property
    def num_devices(self) -> int:
        """The number of devices that the run uses, not counting external vLLM servers."""
        devices_per_worker = self.config.vllm.tensor_parallel if self.uses_vllm else 1
        return self.ranks + self.config.rollout.workers * devices_per_worker

    def server_devices(self, gpus: bool) -> list[range]:
        """Return the device indices of each vLLM server to start. The learner uses the first devices.

        `gpus` is False for a run on the CPU.
        """
        tensor_parallel = self.config.vllm.tensor_parallel
        if self.colocated and not gpus:
            return [range(tensor_parallel)]
        devices = range(self.ranks) if self.colocated else range(self.ranks, self.num_devices)
        num_servers = len(devices) // tensor_parallel
        return [devices[index * tensor_parallel : (index + 1) * tensor_parallel] for index in range(num_servers)]

    def num_samplers(self, gpus: bool) -> int:
        if self.uses_vllm:
            return len(self.config.vllm.urls or self.server_devices(gpus))
        return self.sampler_actors or self.ranks

    def describe_settings(self) -> str:
        """Return the settings that determine the number of devices, as text for an error message."""
        config = self.config
        settings = [f"train.workers={config.train.workers}"]
        if config.rollout.workers > 0:
            settings.append(f"rollout.workers={config.rollout.workers}")
        if self.uses_vllm and not self.colocated and config.vllm.tensor_parallel > 1:
            settings.append(f"vllm.tensor_parallel={config.vllm.tensor_parallel}")
        return " and ".join(settings)

    def check(self, connected: bool = False) -> None:
        """Raise if the placement settings contradict each other.

        `connected` says whether the calling program is already connected to Ray.
        """
        config = self.config
        if ":" in config.model.device and (self.on_ray or self.starts_servers):
            raise InputError(
                f"model.device is {config.model.device}, but the run has other processes, which get a GPU each. Use "
                "model.device=cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
            )
        if connected and config.cluster.address not in (None, "auto"):
            raise InputError("cluster.address is set, but this program is already connected to Ray. Set it to auto.")
        if self.uses_vllm:
            self._check_vllm(connected)

    def _check_vllm(self, connected: bool) -> None:
        config = self.config
        launch_keys = config.changed("rollout.workers", "vllm.python", "vllm.tensor_parallel", "vllm.args")
        if config.vllm.urls and launch_keys:
            raise InputError(
                f"{launch_keys}: only for servers which rollgrove starts, but vllm.urls is set. Remove one of them."
            )
        if self.starts_servers and self.on_ray and (self.address or connected):
            raise InputError(
                "rollout.engine is vllm, and the run joins a Ray cluster, where rollgrove starts no servers. Start "
                "them on GPUs that Ray doesn't manage, and set vllm.urls."
            )
        for key, temperature in (("rollout", config.rollout.temperature), ("eval", config.eval.temperature)):
            if temperature > 2:
                raise InputError(
                    f"{key}.temperature is {temperature:g}, but vLLM accepts at most 2. Lower it, or use the built-in "
                    "sampler."
                )
        if (config.rollout.top_p < 1 or config.rollout.top_k) and config.importance != "none":
            raise InputError(
                "with rollout.top_p or rollout.top_k, vLLM gives no log-probs over the whole vocabulary, but "
                "importance sampling needs them. Leave out those keys, or set algorithm.importance=none."
            )
        if (config.rollout.top_p < 1 or config.rollout.top_k) and config.algorithm.rejects_sequences:
            raise InputError(
                "with rollout.top_p or rollout.top_k, vLLM gives no log-probs over the whole vocabulary, but sequence "
                f"rejection needs them. Leave out those keys, or {config.changed('algorithm.reject_')}."
            )

    def check_gpus(self, available: int) -> None:
        """Raise if the run does not fit on the `available` GPUs of this machine."""
        if self.num_devices > available:
            raise InputError(
                f"{self.describe_settings()}: the run needs {pluralize(self.num_devices, 'GPU')}, and this machine "
                f"has {available}. Use fewer workers, which doesn't change the experiment, or set cluster.address."
            )
        self.check_server_gpus()

    def check_server_gpus(self) -> None:
        """Raise if a colocated vLLM server needs more GPUs than the learner has."""
        if self.starts_servers and self.colocated and self.config.vllm.tensor_parallel > self.ranks:
            raise InputError(
                f"vllm.tensor_parallel is {self.config.vllm.tensor_parallel}, but the server shares the learner's "
                f"{pluralize(self.ranks, 'GPU')}. Lower it, or give the server its own with rollout.workers=1."
            )

    def notices(self) -> list[str]:
        """Return lines to print before the run, about placement settings that have no effect or waste time."""
        config = self.config
        notices = []

        vllm_keys = config.changed("vllm.")
        if vllm_keys and not self.uses_vllm:
            notices.append(f"{vllm_keys}: no effect without rollout.engine=vllm.")
        if self.uses_vllm and config.changed("rollout.cache_tokens"):
            notices.append("rollout.cache_tokens: no effect under vLLM, which sizes its own KV cache.")
        cluster_keys = config.changed("cluster.")
        if cluster_keys and not self.on_ray and not self.uses_vllm:
            notices.append(f"{cluster_keys}: no effect in a run of one process.")
        if not self.colocated and not config.rollout.max_staleness:
            notices.append(
                "the rollout workers and the learner have separate devices, but wait for each other. Set "
                "rollout.max_staleness=1 to overlap generation and training."
            )
        return notices
