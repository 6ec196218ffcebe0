"""Torch references in place of the Triton launches, for runs that would take hours in the interpreter.

Everything else stays as on a GPU: the paged cache is still reached through its addresses, inside CUDA graphs.
"""

import contextlib
import ctypes
from dataclasses import replace
from importlib import import_module
from unittest import mock

import torch

from emulated_gpu import graphs
from rollgrove.model.cuda import reference
from rollgrove.model.cuda.inputs import PAGE_TOKENS, PagedLayerKV, StateRows, pages_for
from rollgrove.model.cuda.operators import TRITON_KERNELS
from rollgrove.model.recurrent.interface import DeltaInputs


def _cache_at(addresses, slots, shapes, dtype):
    """Return the first `slots` slots of the cache at these addresses, as CPU tensors over the same memory."""
    tensors = []
    for address, shape in zip(addresses.tolist(), shapes, strict=True):
        memory = (ctypes.c_byte * (slots * shape.numel() * dtype.itemsize)).from_address(address)
        tensors.append(torch.frombuffer(memory, dtype=dtype).view(slots, *shape))
    return PagedLayerKV(*tensors, addresses)


def write_kv(cache, slots, key, value):
    addresses = cache.addresses

    def call():
        on_host = _cache_at(addresses, int(slots.max()) + 1, (key.shape[1:], value.shape[1:]), key.dtype)
        reference.write_kv(on_host, slots.cpu(), key.cpu(), value.cpu())

    graphs.launch(call, [addresses, slots, key, value])


def paged_attention(query, cache, page_table, lengths, options):
    addresses = cache.addresses
    shapes = (cache.keys.shape[1:], cache.values.shape[1:])
    output = query.new_empty(*query.shape[:2], cache.values.shape[2])

    def call():
        table = page_table.cpu()[:, : max(1, pages_for(int(lengths.max())))]
        table = table * (torch.arange(table.shape[1]) * PAGE_TOKENS < lengths.cpu()[:, None])  # the rest is never read
        on_host = _cache_at(addresses, (int(table.max()) + 1) * PAGE_TOKENS, shapes, query.dtype)
        host_options = replace(options, sinks=None if options.sinks is None else options.sinks.cpu())
        output.copy_(reference.paged_attention(query.cpu(), on_host, table, lengths.cpu(), host_options))

    graphs.launch(call, [query, addresses, page_table, lengths, output])
    return output


def _on_states(step, tensors, rows, output):
    """Launch `step(*tensors, rows)` on the states at the rows' address."""
    state_size = rows.states.shape[1]
    _, address, offset, sources, targets = rows

    def call():
        memory = (ctypes.c_float * ((int(sources.max()) + 1) * state_size)).from_address(int(address))
        states = torch.frombuffer(memory, dtype=torch.float32).view(-1, state_size)
        on_host = StateRows(states, address, offset, sources.cpu(), targets.cpu())
        output.copy_(step(*(tensor.cpu() for tensor in tensors), on_host))

    graphs.launch(call, [*tensors, address, sources, targets, output])
    return output


def convolve_step(inputs, weight, rows):
    return _on_states(reference.convolve_step, (inputs, weight), rows, torch.empty_like(inputs))


def delta_rule_step(inputs, rows):
    def step(*arguments):
        return reference.delta_rule_step(DeltaInputs(*arguments[:-1]), arguments[-1])

    return _on_states(step, inputs, rows, inputs.value.new_empty(inputs.value.shape))


def grouped_matmul(inputs, matrices, ends):
    outputs = inputs.new_empty(len(inputs), matrices.shape[1])

    def call():
        rounded = matrices.cpu().to(inputs.dtype).float()
        outputs.copy_(reference.grouped_matmul(inputs.cpu().float(), rounded, ends.cpu()))

    graphs.launch(call, [inputs, matrices, ends, outputs])
    return outputs


def add_grouped_gradient(total, grad, inputs, ends):
    def call():
        on_host = total.cpu()
        reference.add_grouped_gradient(on_host, grad.cpu(), inputs.cpu(), ends.cpu())
        total.copy_(on_host)

    graphs.launch(call, [total, grad, inputs, ends])


@contextlib.contextmanager
def references_for_kernels():
    """Replace the Triton kernels with their torch references, for the policies that are built inside the context."""
    by_address = {each.__name__: each for each in (write_kv, paged_attention, convolve_step, delta_rule_step)}
    by_address |= {"grouped_matmul": grouped_matmul, "add_grouped_gradient": add_grouped_gradient}
    with contextlib.ExitStack() as stack:
        for kernel, names in TRITON_KERNELS.items():
            module = import_module(f"rollgrove.model.cuda.kernels.{kernel}")
            for name in names:
                assert getattr(module, name).__module__ == module.__name__, f"an earlier test left {name} patched"
                stack.enter_context(mock.patch.object(module, name, by_address.get(name) or getattr(reference, name)))
        yield
