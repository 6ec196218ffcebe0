"""Computing a decoder layer again in the backward pass, instead of keeping its activations."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, noop_context_fn
from transformers.modeling_layers import GradientCheckpointingLayer

from rollgrove.model.cpu.heap import shed_holes

Results = tuple[Tensor, ...]

_memo: ContextVar[Callable[[Callable[[], Results]], Results]] = ContextVar("memo", default=lambda compute: compute())


def kept(compute: Callable[[], Results]) -> Results:
    """For an autograd function's forward pass. In a layer that keeps such results, it runs only the first time.

    torch's selective checkpointing does the same, but looks at every operator from Python.
    """
    return _memo.get()(compute)


def _first_and_second_time() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    waiting: deque[tuple[Results, list[int]]] = deque()

    def store(compute: Callable[[], Results]) -> Results:
        results = compute()
        waiting.append((tuple(each.detach() for each in results), [each._version for each in results]))
        return results

    def recall(compute: Callable[[], Results]) -> Results:
        results, versions = waiting.popleft()
        return results if versions == [each._version for each in results] else compute()  # a model may overwrite one

    @contextmanager
    def using(memo: Callable[[Callable[[], Results]], Results]) -> Iterator[None]:
        token = _memo.set(memo)
        try:
            yield
        finally:
            _memo.reset(token)

    return using(store), using(recall)


def checkpoint_layers(model: nn.Module, *, keep: bool = False) -> int:
    """Checkpoint each decoder layer of a view, and return how many there are. With `keep`, what is `kept` stays.

    The switch in `transformers` works only in training mode, which would also turn dropout on.
    """
    layers = 0
    for name, child in model.named_children():
        if isinstance(child, GradientCheckpointingLayer | _CheckpointedLayer):
            model.add_module(
                name, _CheckpointedLayer(child.layer if isinstance(child, _CheckpointedLayer) else child, keep)
            )
            layers += 1
        else:
            layers += checkpoint_layers(child, keep=keep)
    return layers


def decoder_layers(model: nn.Module) -> Iterator[nn.Module]:
    for child in model.children():
        yield from (
            [child] if isinstance(child, GradientCheckpointingLayer | _CheckpointedLayer) else decoder_layers(child)
        )


class _CheckpointedLayer(nn.Module):
    def __init__(self, layer: nn.Module, keep: bool) -> None:
        super().__init__()
        self.layer = layer
        self.contexts = _first_and_second_time if keep else noop_context_fn

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.layer(*args, **kwargs)
        shed_holes()
        return checkpoint(self.layer, *args, use_reentrant=False, context_fn=self.contexts, **kwargs)

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        # Models read attributes of their layers, such as the kind of attention.
        if name == "layer" or name.startswith("__"):
            return super().__getattr__(name)
        value: Tensor | nn.Module = getattr(self.layer, name)
        return value
