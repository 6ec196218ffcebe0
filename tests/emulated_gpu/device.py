"""The functions of `torch.cuda`, for one emulated H100."""

import contextlib
import importlib.util
from types import SimpleNamespace

import torch
import torch._dynamo  # it looks for devices when it is imported, so it must not see ours
import torch.nn.attention.bias

from emulated_gpu import graphs, library

properties = SimpleNamespace(
    name="Emulated GPU",
    major=9,
    minor=0,
    multi_processor_count=132,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    total_memory=85 * 10**9,
    free_memory=84 * 10**9,
)
"""Tests may change these, to have another card."""


class Stream(torch.cpu.Stream):
    def __init__(self, *_, **__):
        pass

    def record_event(self, *_):
        return torch.cpu.Event()

    def wait_event(self, _):
        pass


class CurrentDevice(contextlib.nullcontext):
    pass


def _synchronize(*_):
    library.variable("host_waits").value += 1


def _as_host_storage(method):
    """Methods of raw storages don't go through the dispatcher."""

    def call(*arguments, **options):
        on_gpu = [each for each in arguments if isinstance(each, torch.UntypedStorage) and each.device.type == "cuda"]
        for storage in on_gpu:
            library.set_storage_device(storage, on_gpu=False)
        try:
            return method(*arguments, **options)
        finally:
            for storage in on_gpu:
                library.set_storage_device(storage, on_gpu=True)

    return call


def _patch_storages():
    clone_on_host = _as_host_storage(torch.UntypedStorage.clone)

    def clone(storage):
        copy = clone_on_host(storage)
        library.set_storage_device(copy, storage.device.type == "cuda")
        return copy

    torch.UntypedStorage.clone = clone
    torch.UntypedStorage.copy_ = _as_host_storage(torch.UntypedStorage.copy_)
    torch.UntypedStorage.resize_ = _as_host_storage(torch.UntypedStorage.resize_)


def install():
    if importlib.util.find_spec("bitsandbytes"):
        import bitsandbytes  # noqa: F401 (while it sees no GPU, so that it takes its kernels in plain torch)

    _patch_storages()
    functions = {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda *_, **__: properties.major >= 8,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda _: None,
        "device": CurrentDevice,
        "get_device_name": lambda *_: properties.name,
        "get_device_capability": lambda *_: (properties.major, properties.minor),
        "get_device_properties": lambda *_: properties,
        "mem_get_info": lambda *_: (properties.free_memory, properties.total_memory),
        "memory_reserved": lambda *_: 0,
        "memory_allocated": lambda *_: 0,
        "max_memory_allocated": lambda *_: 0,
        "max_memory_reserved": lambda *_: 0,
        "reset_peak_memory_stats": lambda *_: None,
        "empty_cache": lambda: None,
        "synchronize": _synchronize,
        "manual_seed_all": lambda _: None,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda *_: None,
        "Stream": Stream,
        "Event": torch.cpu.Event,
        "stream": torch.cpu.stream,
        "current_stream": Stream,
        "is_current_stream_capturing": lambda: graphs.capturing is not None,
        "CUDAGraph": graphs.Graph,
        "graph": graphs.capture,
        "graph_pool_handle": object,
    }
    for name, function in functions.items():
        setattr(torch.cuda, name, function)
    torch.accelerator.current_accelerator = lambda *_, **__: None
    torch.nn.attention.bias._raise_kernel_warnings = lambda _: None
