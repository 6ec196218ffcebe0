"""CUDA graphs: a replay runs the captured operators on the captured memory, with every Python value frozen."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from emulated_gpu import library

capturing = None


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _storage(tensor):
    return tensor.untyped_storage()._cdata


class Graph(TorchDispatchMode):
    captures = 0
    replays = 0

    def __init__(self):
        super().__init__()
        self._calls = []
        self._results = {}
        self._inputs = {}
        """Memory from outside the graph: each storage, with its address and its bytes when the graph first used it."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = tensors_in(args, kwargs)
        if operator._schema.is_mutable:
            self._note_inputs(inputs, will_write=True)
        before = library.host_waits(), library.variable("uploads").value
        output = operator(*args, **kwargs)
        if (library.host_waits(), library.variable("uploads").value) != before:
            raise RuntimeError(f"operation not permitted when stream is capturing: {operator}")
        known = set(map(_storage, inputs))
        new = [tensor for tensor in tensors_in(output) if tensor.is_cuda and _storage(tensor) not in known]
        self._results |= {_storage(tensor): tensor for tensor in new}
        if "empty" not in operator.__name__ and (new or operator._schema.is_mutable):
            self._note_inputs(inputs, will_write=False)
            self._calls.append((lambda: operator(*args, **kwargs), new))
        return output

    def record(self, call, tensors):
        """Record work that bypasses the dispatcher and writes to existing tensors. It runs only at a replay."""
        self._note_inputs(tensors, will_write=False)
        self._calls.append((call, []))

    def replay(self):
        Graph.replays += 1
        for storage, address, _ in self._inputs.values():
            if storage.data_ptr() != address:
                raise RuntimeError("an illegal memory access was encountered: the graph's input has moved")
        with _disable_current_modes(), torch.inference_mode(), torch.autocast("cuda", enabled=False):
            for call, results in self._calls:
                output = call()
                for result, value in zip(results, tensors_in(output), strict=False):
                    result.copy_(value)

    def undo_capture(self):
        """A real capture computes nothing."""
        for storage, _, contents in self._inputs.values():
            if contents is not None:
                storage.copy_(contents)
        for tensor in self._results.values():
            tensor.fill_(torch.nan if tensor.is_floating_point() and library.variable("fill").value else 0)

    def _note_inputs(self, tensors, will_write):
        for tensor in tensors:
            key = _storage(tensor)
            storage = tensor.untyped_storage()
            if tensor.is_cuda and key not in self._results:
                contents = self._inputs.get(key, (None, None, None))[2]
                if will_write and contents is None:
                    contents = storage.clone()
                self._inputs[key] = storage, storage.data_ptr(), contents


@contextlib.contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    global capturing
    Graph.captures += 1
    capturing = graph
    try:
        with graph:
            yield
    finally:
        capturing = None
        with _disable_current_modes():
            graph.undo_capture()
            graph._inputs = {key: (storage, address, None) for key, (storage, address, _) in graph._inputs.items()}


def launch(call, tensors, outputs=()):
    """Run a kernel, or record it if a graph is being captured.

    Operators that follow it in the capture do run, and may index with its integer `outputs`, so those are zeroed.
    """
    with _disable_current_modes(), library.inside_a_kernel():
        if capturing is None:
            call()
            return
        capturing.record(lambda: launch(call, tensors), tensors)
        for tensor in outputs:
            if not tensor.is_floating_point() and _storage(tensor) in capturing._results and (tensor == -1).all():
                tensor.zero_()
