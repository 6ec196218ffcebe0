"""Activation checkpointing: recomputing a decoder layer in the backward pass, instead of keeping its activations.

Selective checkpointing keeps the expensive results, and recomputes only the cheap operators between them.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, noop_context_fn
from transformers.modeling_layers import GradientCheckpointingLayer

from rollgrove.model.attention.shared_kv import SHARED_STATES

Results = tuple[Tensor, ...]
_Handler = Callable[[Callable[[], Results]], Results]

_handler: ContextVar[_Handler] = ContextVar("selective_checkpointing", default=lambda compute: compute())


def saved_across_recompute(compute: Callable[[], Results]) -> Results:
    """Return `compute()`. Under selective checkpointing, the recomputation gets the saved result instead.

    Call this in the forward method of an autograd function. torch's own selective checkpointing does the same, but it
    inspects every operator in Python, which is slow.
    """
    return _handler.get()(compute)


def _selective_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Return the contexts for a layer's forward pass and for its recomputation."""
    saved: deque[tuple[Results, list[int]]] = deque()

    def compute_and_save(compute: Callable[[], Results]) -> Results:
        results = compute()
        saved.append((tuple(tensor.detach() for tensor in results), [tensor._version for tensor in results]))
        return results

    def use_saved(compute: Callable[[], Results]) -> Results:
        results, versions = saved.popleft()
        if versions != [tensor._version for tensor in results]:  # the model has overwritten a result in place
            return compute()
        return results

    return _using(compute_and_save), _using(use_saved)


@contextmanager
def _using(handler: _Handler) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def checkpoint_layers(model: nn.Module, before_layer: Callable[[], None], *, selective: bool = False) -> int:
    """Turn on checkpointing for each decoder layer, and return the number of layers.

    The layers are replaced in place, so `model` should be a view: a second module tree over the same weights.

    `before_layer` is called before each layer's forward pass. With `selective`, the results that go through
    `saved_across_recompute` are kept, and only the cheap operators between them are recomputed.

    We don't use the switch in `transformers`: it works only in training mode, which would also turn dropout on.
    """
    num_layers = 0
    for name, child in model.named_children():
        if isinstance(child, _CheckpointedLayer):
            child = child.layer
        if isinstance(child, GradientCheckpointingLayer):
            model.add_module(name, _CheckpointedLayer(child, before_layer, selective))
            num_layers += 1
        else:
            num_layers += checkpoint_layers(child, before_layer, selective=selective)
    return num_layers


def decoder_layers(model: nn.Module) -> Iterator[nn.Module]:
    for child in model.children():
        if isinstance(child, GradientCheckpointingLayer | _CheckpointedLayer):
            yield child
        else:
            yield from decoder_layers(child)


class _CheckpointedLayer(nn.Module):
    def __init__(self, layer: nn.Module, before_layer: Callable[[], None], selective: bool) -> None:
        super().__init__()
        self.layer = layer
        self._before_layer = before_layer
        self._context_fn = _selective_contexts if selective else noop_context_fn

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.layer(*args, **kwargs)
        self._before_layer()
        shared_states = kwargs.get(SHARED_STATES)
        if shared_states is None:
            return self._checkpoint(self.layer, *args, **kwargs)
        del kwargs[SHARED_STATES]
        # The checkpoint keeps its arguments, so it gets a copy that nobody writes to. The model's own mapping will hold
        # this layer's keys, which refer to the checkpoint: a cycle that keeps the graph alive if no backward pass runs.
        output, new_states = self._checkpoint(self._with_shared_states, copy.copy(shared_states), *args, **kwargs)
        shared_states.update(new_states)
        return output

    def _checkpoint(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return checkpoint(function, *args, use_reentrant=False, context_fn=self._context_fn, **kwargs)

    def _with_shared_states(self, earlier_states: MutableMapping[Any, Any], *args: Any, **kwargs: Any) -> Any:
        """Run a layer that may share KV. Return its output, and the shared keys and values after it."""
        states = copy.copy(earlier_states)
        return self.layer(*args, **kwargs, **{SHARED_STATES: states}), states

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        # Models read attributes of their layers, such as the attention type.
        if name == "layer" or name.startswith("__"):
            return super().__getattr__(name)
        value: Tensor | nn.Module = getattr(self.layer, name)
        return value
