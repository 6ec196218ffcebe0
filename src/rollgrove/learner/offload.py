"""CPU offloading: keeping frozen weights in host memory while their device is needed for something else."""

from collections.abc import Iterable

import torch
from torch import Tensor


class CPUOffloader:
    """Frees and refills the tensors' own storage, so that every reference to them stays valid, FSDP2's included."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        storages = (tensor.untyped_storage() for tensor in tensors if tensor.numel())
        self._storages = list({storage.data_ptr(): storage for storage in storages}.values())
        self._on_host: list[torch.UntypedStorage] = []

    def offload(self) -> None:
        """Free the device memory. The values never change, so they are copied to the host only the first time."""
        if not self._on_host:
            self._on_host = [torch.UntypedStorage(storage.nbytes()).copy_(storage) for storage in self._storages]
        for storage in self._storages:
            storage.resize_(0)

    def reload(self) -> None:
        for storage, on_host in zip(self._storages, self._on_host, strict=False):
            storage.resize_(on_host.nbytes())
            storage.copy_(on_host)
