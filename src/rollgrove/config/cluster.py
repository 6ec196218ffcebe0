"""The `cluster` and `vllm` config sections."""

from typing import Annotated

from pydantic import Field

from rollgrove.config.base import (
    NonEmptyStr,
    NonNegativeInt,
    OneOrMore,
    PositiveFloat,
    PositiveInt,
    Section,
)


class ClusterConfig(Section):
    """The `cluster` section: Ray and fault tolerance."""

    address: NonEmptyStr | None = None
    """The address of a Ray cluster to join: `host:port` or `auto`. Default: `RAY_ADDRESS` if it is set, otherwise a
    private Ray instance on this machine."""
    timeout_s: PositiveFloat = 300.0
    """The heartbeat timeout, in seconds. A worker or server that shows no progress for this long counts as hung."""
    max_restarts: NonNegativeInt = 3
    """The number of times that the learner's ranks, and each rollout worker, may be restarted after a failure."""


class VllmConfig(Section):
    """The `vllm` section, which applies if `rollout.engine` is `vllm`."""

    urls: Annotated[tuple[Annotated[str, Field(pattern=r"^https?://[^/\s]+")], ...], OneOrMore] = ()
    """The URLs of vLLM servers that are already running (server mode). Default: rollgrove starts the servers."""
    python: NonEmptyStr | None = None
    """The Python interpreter or virtual environment in which vLLM is installed. Default: the one that runs
    rollgrove."""
    tensor_parallel: PositiveInt = 1
    """The tensor parallel size: GPUs per server (verl: `tensor_model_parallel_size`)."""
    args: Annotated[tuple[NonEmptyStr, ...], OneOrMore] = ()
    """Extra command-line flags for the servers, such as `--enforce-eager`."""
