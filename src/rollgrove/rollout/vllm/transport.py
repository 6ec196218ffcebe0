"""How weights get from the learner into vLLM."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from transformers import PreTrainedModel

from rollgrove.errors import RunError
from rollgrove.model.weights import WeightSource
from rollgrove.model.writing import write_model
from rollgrove.rollout.vllm.client import Server
from rollgrove.runtime import Compute


class Transport(Protocol):
    async def prepare(self) -> None:
        """Do what can be done while the servers still sample."""

    async def deliver(self, server: Server) -> None:
        """Called for all servers at once, when they are paused. A collective transfer can start from here."""


@dataclass
class FileTransport:
    """Through safetensors files, in a folder that the servers see under the same path."""

    folder: Path
    model: PreTrainedModel
    learner: WeightSource
    dtype: torch.dtype
    compute: Compute
    _syncs: int = 0

    async def prepare(self) -> None:
        shutil.rmtree(self._latest, ignore_errors=True)
        self._syncs += 1  # a new name each time, since a network file system may have cached the old
        await self.write(self._latest)

    async def deliver(self, server: Server) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(self._latest)}}
        await server.post("/collective_rpc", json=call)

    async def write(self, folder: Path) -> None:
        """Untied, because vLLM can reload tied embeddings and keep its old output layer."""
        try:
            await self.compute(folder.mkdir, parents=True)
            await write_model(folder, self.model, self.learner, self.compute, self.dtype, untie=True)
        except OSError as error:
            raise RunError(f"the weights for vLLM can't be written to {folder}: {error}. Make room there.") from error

    @property
    def _latest(self) -> Path:
        return self.folder / f"weights-{self._syncs}"
