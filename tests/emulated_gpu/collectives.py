"""Collectives between emulated GPUs: gloo, on host copies of the tensors."""

from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.utils._pytree import tree_map_only

from emulated_gpu.graphs import tensors_in


def _through_the_host(collective):
    def call(*args, **kwargs):
        host_args, host_kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), (args, kwargs))
        collective(*host_args, **host_kwargs | {"async_op": False})
        # The first tensor, or list of tensors, is the output.
        outputs = tensors_in(args[0] if args else kwargs["output"])
        for output, values in zip(outputs, tensors_in(host_args, host_kwargs), strict=False):
            output.copy_(values)

    return call


def install():
    for name in ("all_gather", "all_gather_single", "reduce_scatter_single", "all_reduce"):
        setattr(dist, name, _through_the_host(getattr(dist, name)))
    # With a GPU in sight, a mesh would add NCCL to the gloo group.
    without_gpu = mock.patch.object(torch.cuda, "is_available", lambda: False)
    device_mesh.init_device_mesh = without_gpu(device_mesh.init_device_mesh)
