"""How weights get from the learner into vLLM."""

import asyncio
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch

from rollgrove.checkpoint.export import Exporter
from rollgrove.errors import RunError
from rollgrove.rollout.vllm.client import VllmServer

# vLLM refuses an output layer of their own for these.
_NEVER_UNTIED = ("gemma2", "gptj", "cohere_compass")


class Transport(Protocol):
    async def prepare(self) -> None:
        """Do what can be done while the servers still sample."""

    async def deliver(self, server: VllmServer) -> None:
        """Called for all servers at once, when they are paused. A collective transfer can start from here."""


@dataclass
class FileTransport:
    """Through safetensors files, in a folder that the servers see under the same path."""

    folder: Path
    exporter: Exporter
    dtype: torch.dtype
    _syncs: int = 0

    async def prepare(self) -> None:
        await asyncio.to_thread(shutil.rmtree, self._latest, ignore_errors=True)
        self._syncs += 1  # a new name each time, since a network file system may have cached the old
        await self.write(self._latest)

    async def deliver(self, server: VllmServer) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(self._latest)}}
        await server.load("/collective_rpc", call, self._latest)

    async def write(self, folder: Path) -> None:
        """Without any adapter. Untied, because vLLM can reload tied embeddings and keep its old output layer."""
        with _writing(folder):
            untie = self.exporter.start.base.config.model_type not in _NEVER_UNTIED
            await self.exporter.weights(folder, self.dtype, untie=untie, merged=False)

    @property
    def _latest(self) -> Path:
        return self.folder / f"weights-{self._syncs}"


@dataclass
class AdapterTransport:
    """LoRA: each version is a new adapter beside the base, and a running request keeps the one it began with."""

    folder: Path
    exporter: Exporter
    kept: int
    """How many versions requests may still be running under."""
    _names: list[str] = field(default_factory=list)
    _loaded: dict[VllmServer, list[str]] = field(default_factory=dict)

    async def prepare(self) -> None:
        self._names.append(f"rollgrove-{os.urandom(6).hex()}")
        with _writing(self.folder / self._names[-1]):
            await self.exporter.adapter(self.folder / self._names[-1])

    async def deliver(self, server: VllmServer) -> None:
        name, loaded = self._names[-1], self._loaded.setdefault(server, [])
        folder = self.folder / name
        await server.load("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}, folder)
        server.model = name
        loaded.append(name)
        while len(loaded) > self.kept:
            await server.post("/v1/unload_lora_adapter", json={"lora_name": loaded.pop(0)})
        needed = {each for other, names in self._loaded.items() if not other.lost for each in names}
        for old in set(self._names) - needed:
            shutil.rmtree(self.folder / old, ignore_errors=True)
            self._names.remove(old)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True)
        yield
    except OSError as error:
        raise RunError(f"the weights for vLLM can't be written to {folder}: {error}. Make room there.") from error
