"""Where the parts of a run go. That divides the work, and never changes the experiment."""

import os
from dataclasses import dataclass

from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.utils.text import pluralize


@dataclass(frozen=True)
class Placement:
    config: Config

    @property
    def ranks(self) -> int:
        return self.config.train.workers

    @property
    def uses_vllm(self) -> bool:
        return self.config.rollout.engine == "vllm"

    @property
    def sampler_actors(self) -> int:
        """Built-in samplers with a process and a device of their own."""
        return 0 if self.uses_vllm else self.config.rollout.workers

    @property
    def on_ray(self) -> bool:
        return self.ranks > 1 or self.sampler_actors > 0 or self.config.cluster.address is not None

    @property
    def address(self) -> str | None:
        """Of the cluster to join. None where Ray is private, or not needed."""
        return (self.config.cluster.address or os.environ.get("RAY_ADDRESS") or None) if self.on_ray else None

    @property
    def colocated(self) -> bool:
        """Whether the learner's devices also sample."""
        return not self.config.rollout.workers and not (self.uses_vllm and self.config.vllm.urls)

    @property
    def copies_weights(self) -> bool:
        """Whether the samplers have weights of their own, which must be synced."""
        return self.on_ray or self.uses_vllm or self.config.rollout.max_staleness > 0

    @property
    def starts_servers(self) -> bool:
        return self.uses_vllm and not self.config.vllm.urls

    @property
    def num_devices(self) -> int:
        """All that the run itself takes."""
        width = self.config.vllm.tensor_parallel if self.uses_vllm else 1
        return self.ranks + self.config.rollout.workers * width

    def server_devices(self, gpus: bool) -> list[range]:
        """For each vLLM server to be started, its places among this machine's GPUs. The learner has the first."""
        width = self.config.vllm.tensor_parallel
        if self.colocated and not gpus:
            return [range(width)]
        first, last = (0, self.ranks) if self.colocated else (self.ranks, self.num_devices)
        return [range(start, start + width) for start in range(first, last - width + 1, width)]

    def num_samplers(self, gpus: bool) -> int:
        if self.uses_vllm:
            return len(self.config.vllm.urls or self.server_devices(gpus))
        return self.sampler_actors or self.ranks

    def describe_settings(self) -> str:
        """The settings that ask for the devices."""
        keys = ["train.workers"] + ["rollout.workers"] * (self.config.rollout.workers > 0)
        keys += ["vllm.tensor_parallel"] * (
            self.uses_vllm and not self.colocated and self.config.vllm.tensor_parallel > 1
        )
        flat = self.config.flat()
        return " and ".join(f"{key}={flat[key]}" for key in keys)

    def check(self, connected: bool = False) -> None:
        """`connected` is for a caller that already has a connection to Ray."""
        config, rollout = self.config, self.config.rollout
        if ":" in config.model.device and (self.on_ray or self.starts_servers):
            raise InputError(
                f"model.device is {config.model.device}, but the run has other processes, which get a GPU each. Use "
                "model.device=cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
            )
        if connected and config.cluster.address not in (None, "auto"):
            raise InputError("cluster.address is set, but this program is already connected to Ray. Set it to auto.")
        if not self.uses_vllm:
            return
        if config.vllm.urls and (keys := config.changed("rollout.workers", "vllm.py", "vllm.tensor", "vllm.args")):
            raise InputError(f"{keys}: that is for servers which rollgrove starts, but vllm.urls is set. Remove one.")
        if self.starts_servers and self.on_ray and (self.address or connected):
            raise InputError(
                "rollout.engine is vllm, and the run joins a Ray cluster, where rollgrove starts no servers. Start "
                "them on GPUs that Ray doesn't manage, and set vllm.urls."
            )
        if (rollout.top_p < 1 or rollout.top_k) and config.importance != "none":
            raise InputError(
                "under rollout.top_p or rollout.top_k, vLLM gives no log-probs over the whole vocabulary, and the "
                "correction for lag needs them. Leave out those keys, or set algorithm.importance=none."
            )

    def check_gpus(self, available: int) -> None:
        """For a run on the GPUs of this machine."""
        if self.num_devices > available:
            raise InputError(
                f"{self.describe_settings()}: the run needs {pluralize(self.num_devices, 'GPU')}, and this machine has {available}. Use "
                "fewer workers, which doesn't change the experiment, or set cluster.address."
            )
        if self.starts_servers and not self.server_devices(gpus=True):
            raise InputError(
                f"vllm.tensor_parallel is {self.config.vllm.tensor_parallel}, but the server shares the learner's "
                f"{pluralize(self.ranks, 'GPU')}. Lower it, or give the server its own with rollout.workers=1."
            )

    def notices(self) -> list[str]:
        config, notices = self.config, []
        if not self.uses_vllm and (keys := config.changed("vllm.")):
            notices.append(f"{keys}: no effect without rollout.engine=vllm.")
        if self.uses_vllm and (keys := config.changed("rollout.cache_tokens")):
            notices.append(f"{keys}: no effect under vLLM, which sizes its own cache.")
        if not (self.on_ray or self.uses_vllm) and (keys := config.changed("cluster.")):
            notices.append(f"{keys}: no effect in a run of one process.")
        if not self.colocated and not config.rollout.max_staleness:
            notices.append("samplers and learner wait for each other. With rollout.max_staleness=1 they work at once.")
        return notices
