"""The peak memory of a full-size run, traced on the emulated GPU.

Operators allocate their results and compute nothing. Memory that is never touched costs nothing, so a 7B model fits on
any machine. The trace has the bytes of all live tensors, and so no fragmentation and no CUDA context.
"""

import contextlib
import weakref
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from emulated_gpu import library, operators
from emulated_gpu.graphs import tensors_in

aten = torch.ops.aten
# Smaller results are set to 0, since the host may read them.
_SMALL = 2**16
_META_RESULTS = {}
_TREE_ATTENTION = "rollgrove.model.attention.tree_attention"


class MemoryTrace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._live = {}
        self._held = 0
        self._graph_pool = 0
        self.peak = 0

    def take_peak(self):
        peak = self.peak
        self.peak = 0
        return peak

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:  # in inference mode, composite operators arrive whole
            result = operator.decompose(*args, **kwargs)
        if result is NotImplemented:
            result = self._run(operator, args, kwargs)
            for tensor in tensors_in(result):
                self._note(tensor)
        return result

    def _run(self, operator, args, kwargs):
        devices = {tensor.device.type for tensor in tensors_in(args, kwargs)}
        devices |= {torch.device(kwargs["device"]).type} if kwargs.get("device") else set()
        is_transfer = len(devices) > 1 and operator in (aten._to_copy.default, aten.copy_.default)
        is_free = operator.is_view or operator in (aten._unsafe_view.default, aten._local_scalar_dense.default)
        if "cuda" not in devices or is_transfer or is_free:
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0]) if operator._schema.returns else None
        if operator is aten._flash_attention_forward.default:
            return self._flash_forward(*args)
        if operator is aten._flash_attention_backward.default:
            return self._flash_backward(*args)
        return tree_map_only(torch.Tensor, _on_gpu, _meta_result(operator, args, kwargs))

    def _flash_forward(self, query, key, value, query_starts, key_starts, *_):
        operators.check_flash_inputs(query, key, value, query_starts, key_starts)
        lse = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        return torch.empty_like(query), lse, *(query.new_empty(2) for _ in range(3))

    def _flash_backward(self, grad, query, key, value, output, lse, query_starts, *_):
        """Allocate the gradients, and the buffers that FlashAttention 2 allocates inside the call."""
        _, heads, size = query.shape
        padded = len(query) + 128 * (len(query_starts) - 1)
        inside = [query.new_empty(padded, heads, size + 1, dtype=torch.float32)]
        if heads != key.shape[1]:
            inside.append(query.new_empty(2, len(key), heads, size))
        results = tuple(map(torch.empty_like, (query, key, value)))
        for tensor in (*inside, *results):
            self._note(tensor)
        return results

    def _note(self, tensor):
        storage = tensor.untyped_storage()
        if tensor.is_cuda and storage._cdata not in self._live:
            self._live[storage._cdata] = weakref.ref(storage, self._freed(storage._cdata, storage.nbytes()))
            self._held += storage.nbytes()
        self.peak = max(self.peak, self._held + self._graph_pool)

    def _freed(self, key, size):
        def forget(_):
            self._held -= size
            del self._live[key]

        return forget

    @contextlib.contextmanager
    def _capture(self, *_, **__):
        """A graph's memory stays reserved. Graphs of other sizes are counted as if they could share none of it."""
        outer = self.take_peak()
        held = self._held + self._graph_pool
        yield
        self._graph_pool += self.peak - held
        self.peak = max(outer, self.peak)

    @contextlib.contextmanager
    def tracing(self):
        with (
            library.filling_new_tensors(None),
            mock.patch.object(InterpretedFunction, "run", lambda *_, **__: None),
            mock.patch.object(torch.cuda, "graph", self._capture),
            mock.patch.object(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=lambda: None)),
            mock.patch("rollgrove.rollout.builtin.cuda.graphs._agree", lambda *_: True),  # there are no values
            mock.patch(f"{_TREE_ATTENTION}.scaled_dot_product_attention", _efficient_attention),
            mock.patch(f"{_TREE_ATTENTION}.causal_lower_right", lambda *_: None),  # it takes no GPU memory
            torch.autograd.set_multithreading_enabled(False),
            self,
        ):
            yield self


def _efficient_attention(query, key, value, mask, **_):
    """Call the kernel that a GPU has for the heads that FlashAttention refuses. A CPU build would keep the scores."""
    bias = None if mask is None else mask.expand(*query.shape[:2], -1, -1)
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, compute_log_sumexp=True)[0]


def _meta_result(operator, args, kwargs):
    """Return the operator's result on the meta device. That is slow, and every layer repeats the same calls."""
    key = operator, repr(tree_map_only(torch.Tensor, _layout, (args, kwargs)))
    if key not in _META_RESULTS:
        args, kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        kwargs |= {"device": "meta"} if "device" in kwargs else {}
        _META_RESULTS[key] = operator(*args, **kwargs)
    return _META_RESULTS[key]


def _layout(tensor):
    return tensor.shape, tensor.stride(), tensor.dtype


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _on_gpu(tensor):
    result = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")
    return result.zero_() if result.numel() <= _SMALL else result
