"""Checking that a server applies all of a LoRA adapter.

vLLM accepts weights for layers that it can't adapt, or whose names it doesn't know, and then samples without them. A
new adapter changes nothing yet, so the check of a weight sync would notice that late, or never.
"""

import asyncio
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from rollgrove.errors import RunError
from rollgrove.rollout.vllm.client import VllmServer
from rollgrove.rollout.vllm.verify import CheckSequence

_WEIGHTS_FILE = "adapter_model.safetensors"
# An adapter adds B × A to a layer, so it has no effect where B is zero.
_B_MATRIX = re.compile(r"\.lora_(embedding_)?B\b.*")
# This is large enough to change a layer's output in bf16.
_TEST_WEIGHT_STD = 0.1
_NO_CHANGE = 1e-6


@dataclass(frozen=True)
class AdapterCheck:
    """Test adapters that each change one kind of layer. Every one of them must change the server's log-probs."""

    folder: Path
    export_adapter: Callable[[Path], Awaitable[object]]
    sequence: CheckSequence

    async def verify(self, server: VllmServer) -> None:
        """Raise `RunError` if the server ignores a kind of layer. It must not be running other requests."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            await self.export_adapter(self.folder)
            weights = {name: weight.clone() for name, weight in load_file(self.folder / _WEIGHTS_FILE).items()}
            unchanged = await self._logprobs_with(server, weights, changed=())
            ignored = []
            for kind, names in _b_matrices_by_kind(weights).items():
                logprobs = await self._logprobs_with(server, weights, changed=names)
                if np.allclose(logprobs, unchanged, rtol=0, atol=_NO_CHANGE):
                    ignored.append(kind)
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)
        if ignored:
            raise RunError(
                f"{server.name} loads the LoRA adapter, but ignores its weights for {', '.join(ignored)}, so it would "
                "sample from another model than the one that is trained. Leave those layers out of "
                "model.lora.targets, or set rollout.engine=builtin."
            )

    async def _logprobs_with(
        self, server: VllmServer, weights: dict[str, torch.Tensor], changed: Collection[str]
    ) -> list[float]:
        await asyncio.to_thread(self._write_test_weights, weights, changed)
        name = f"rollgrove-check-{os.urandom(6).hex()}"
        body = {"lora_name": name, "lora_path": str(self.folder)}
        await server.load_from_folder("/v1/load_lora_adapter", body, self.folder)
        logprobs = await server.sequence_logprobs(self.sequence, model=name)
        await server.post("/v1/unload_lora_adapter", json={"lora_name": name})
        return logprobs

    def _write_test_weights(self, weights: dict[str, torch.Tensor], changed: Collection[str]) -> None:
        generator = torch.Generator().manual_seed(0)
        for name, weight in weights.items():
            if name in changed:
                weight.normal_(std=_TEST_WEIGHT_STD, generator=generator)
            elif _B_MATRIX.search(name):
                weight.zero_()
        path = self.folder / _WEIGHTS_FILE
        path.unlink()  # The server may still have the last file mapped.
        save_file(weights, path)


def _b_matrices_by_kind(names: Iterable[str]) -> dict[str, set[str]]:
    """Group the names by their module, without its layer number: `model.layers.*.mlp.up_proj`."""
    kinds = defaultdict(set)
    for name in filter(_B_MATRIX.search, names):
        module = _B_MATRIX.sub("", name).removeprefix("base_model.model.")
        kinds[re.sub(r"\.\d+\.", ".*.", module)].add(name)
    return kinds
