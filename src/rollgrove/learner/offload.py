"""Frozen weights in host memory, while their device is needed for something else."""

from collections.abc import Iterable

import torch
from torch import Tensor


class CPUOffloader:
    """It frees and refills the tensors' own storage, so all who hold them, FSDP2 among them, can go on doing so."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        storages = (tensor.untyped_storage() for tensor in tensors if tensor.numel())
        self._storages = list({storage.data_ptr(): storage for storage in storages}.values())
        self._on_host: list[torch.UntypedStorage] = []

    def offload(self) -> None:
        """The values never change, so they are copied out only once."""
        if not self._on_host:
            self._on_host = [torch.UntypedStorage(storage.nbytes()).copy_(storage) for storage in self._storages]
        for storage in self._storages:
            storage.resize_(0)

    def reload(self) -> None:
        for storage, on_host in zip(self._storages, self._on_host, strict=False):
            storage.resize_(on_host.nbytes())
            storage.copy_(on_host)
