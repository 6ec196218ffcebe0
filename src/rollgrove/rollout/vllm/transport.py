"""Weight transports: the ways in which the weights of the learner (the training side) get into vLLM servers."""

import asyncio
import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch

from rollgrove.checkpoint.export import Exporter
from rollgrove.errors import RunError
from rollgrove.rollout.vllm.client import VllmServer

logger = logging.getLogger(__name__)

# For these model types, vLLM rejects an LM head that is not tied to the embeddings.
_ALWAYS_TIED_MODEL_TYPES = ("gemma2", "gptj", "cohere_compass")


class WeightTransport(Protocol):
    """The two phases of a weight transfer."""

    async def prepare(self) -> None:
        """Do the work that is possible while the servers are still sampling."""

    async def deliver(self, server: VllmServer) -> None:
        """Load the weights into a paused server.

        This is called for all servers concurrently, so it can start a collective transfer.
        """


@dataclass
class FileTransport:
    """A transport that writes all weights to safetensors files. The servers must see `folder` at the same path."""

    folder: Path
    exporter: Exporter
    dtype: torch.dtype
    _sync_count: int = 0

    async def prepare(self) -> None:
        await asyncio.to_thread(shutil.rmtree, self._latest_folder, ignore_errors=True)
        # Each sync uses a new folder name, since a network file system may have cached the old files.
        self._sync_count += 1
        await self.write(self._latest_folder)

    async def deliver(self, server: VllmServer) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(self._latest_folder)}}
        await server.load_from_folder("/collective_rpc", body, self._latest_folder)

    async def write(self, folder: Path) -> None:
        """Write the model's weights, without any LoRA adapter, into a new folder."""
        with _writing_to(folder):
            # When vLLM reloads tied embeddings, it can keep its old LM head. So the head is written separately.
            config = self.exporter.initial_model.base.config
            untie = {config.model_type, config.get_text_config().model_type}.isdisjoint(_ALWAYS_TIED_MODEL_TYPES)
            await self.exporter.export_weights(folder, self.dtype, untie=untie)

    @property
    def _latest_folder(self) -> Path:
        return self.folder / f"weights-{self._sync_count}"


@dataclass
class AdapterTransport:
    """A transport for LoRA. Each sync adds a new adapter. A running request keeps the one it started with."""

    folder: Path
    exporter: Exporter
    max_loaded: int
    """The number of adapters that a server keeps loaded, because running requests may still use them."""
    _adapters_on_disk: list[str] = field(default_factory=list)
    _loaded_adapters: dict[VllmServer, list[str]] = field(default_factory=dict)

    async def prepare(self) -> None:
        name = f"rollgrove-{os.urandom(6).hex()}"
        self._adapters_on_disk.append(name)
        with _writing_to(self.folder / name):
            await self.exporter.export_adapter(self.folder / name)

    async def deliver(self, server: VllmServer) -> None:
        name = self._adapters_on_disk[-1]
        folder = self.folder / name
        loaded = self._loaded_adapters.setdefault(server, [])
        await server.load_from_folder("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}, folder)
        server.model = name
        loaded.append(name)

        while len(loaded) > self.max_loaded:
            oldest = loaded.pop(0)
            await server.post("/v1/unload_lora_adapter", json={"lora_name": oldest})
        self._delete_unused_adapters()

    def _delete_unused_adapters(self) -> None:
        """Delete the files of the adapters that no healthy server has loaded."""
        in_use: set[str] = set()
        for server, names in self._loaded_adapters.items():
            if not server.lost:
                in_use.update(names)
        for name in set(self._adapters_on_disk) - in_use:
            shutil.rmtree(self.folder / name, ignore_errors=True)
            self._adapters_on_disk.remove(name)


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    """Create `folder`, and turn a failure to write there into a `RunError`."""
    logger.debug("writing the weights for vLLM to %s", folder)
    start_time = time.monotonic()
    try:
        folder.mkdir(parents=True)
        yield
    except OSError as error:
        raise RunError(
            f"the weights for vLLM can't be written to {folder}: {error}. Free some disk space there."
        ) from error
    logger.debug("wrote the weights for vLLM in %.1f s", time.monotonic() - start_time)
