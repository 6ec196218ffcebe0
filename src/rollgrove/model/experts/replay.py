"""Routing replay: making each router choose given experts.

Routers differ in how they turn scores into weights, but they all choose by `topk` over one score for each expert. So
the router's own code runs, and only the result of that call is replaced: by the given experts, and their scores. The
weights are thus the model's own formula for these experts, and the gradient reaches the router through them.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rollgrove.errors import InputError
from rollgrove.model.experts.grouped import GroupedExperts
from rollgrove.model.experts.routing import ChosenExperts, has_vision_experts
from rollgrove.model.experts.stock import ROUTER_NAMES, fused_experts, projection_names

_TEST_TOKENS = 16

Chooser = Callable[[Tensor], Tensor]
"""A function from the router's own choice to the experts that are used. Both are [tokens, experts per token]."""


class _ReplacedChoice(TorchFunctionMode):
    def __init__(self, num_experts: int, choose: Chooser) -> None:
        super().__init__()
        self._num_experts = num_experts
        self._choose = choose

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Some routers first choose groups of experts. Those calls have other shapes.
        if func not in (torch.topk, Tensor.topk) or args[0].shape[1:] != (self._num_experts,):
            return result
        experts = self._choose(result.indices)
        return torch.return_types.topk((args[0].gather(1, experts), experts))


class _ReplayingRouter(nn.Module):
    def __init__(self, router: nn.Module, num_experts: int) -> None:
        super().__init__()
        self.router = router
        self.num_experts = num_experts
        self.choose: Chooser | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.choose is None:
            return self.router(*args, **kwargs)
        with _ReplacedChoice(self.num_experts, self.choose):
            return self.router(*args, **kwargs)

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        # Some models read attributes of their routers.
        if name == "router" or name.startswith("__"):
            return super().__getattr__(name)
        value: Tensor | nn.Module = getattr(self.router, name)
        return value


class RoutingReplay:
    """Wraps the routers of a decoder in a view (a second module tree). `check_replay` must have accepted the model."""

    def __init__(self, decoder: nn.Module) -> None:
        self._routers = []
        for name, experts in list(decoder.named_modules()):
            if isinstance(experts, GroupedExperts):
                block = decoder.get_submodule(name.rpartition(".")[0])
                router_name = _router_name(block)
                router = _ReplayingRouter(block.get_submodule(router_name), experts.num_experts)
                block.add_module(router_name, router)
                self._routers.append(router)

    @contextmanager
    def replaying(self, experts: Tensor, is_recorded: Tensor) -> Iterator[ChosenExperts]:
        """Return the context for a forward pass and its backward pass. It yields the routers' own choice.

        `experts` is [tokens, layers, experts per token]. Where `is_recorded` [tokens] is false, the routers choose.
        """
        own_choice = ChosenExperts(experts.dtype)

        def chooser(layer: int) -> Chooser:
            def choose(own: Tensor) -> Tensor:
                own_choice.add(layer, own)
                tokens, width = own.shape  # the fallback path may run only the start of a sequence
                return torch.where(is_recorded[:tokens, None], experts[:tokens, layer, :width], own)

            return choose

        for layer, router in enumerate(self._routers):
            router.choose = chooser(layer)
        try:
            yield own_choice
        finally:
            for router in self._routers:
                router.choose = None


def check_replay(decoder: nn.Module, model_type: str, hidden_size: int) -> None:
    """Raise `InputError` unless each kind of router in the stock `decoder` can replay. No weights are read."""
    layers = fused_experts(decoder)
    if not layers:
        raise InputError(
            f"train.routing_replay is true, but this {model_type} model has no fused experts whose routing could be "
            "replayed. Set it to false."
        )
    if has_vision_experts(decoder):
        raise InputError(
            f"train.routing_replay is true, but this {model_type} model has separate experts for image tokens, and its "
            "routing is not recorded. Set it to false."
        )
    checked_kinds = set()
    for name, experts in layers.items():
        block = decoder.get_submodule(name.rpartition(".")[0])
        kind = tuple(type(child) for child in block.children())
        num_experts = len(experts.get_parameter(projection_names(experts)[0]))
        if kind not in checked_kinds and not _can_replay(block, num_experts, hidden_size):
            raise InputError(
                f"train.routing_replay is true, but the router of this {model_type} model can't be made to use the "
                "sampler's experts. Set it to false."
            )
        checked_kinds.add(kind)


def _router_name(block: nn.Module) -> str:
    children = dict(block.named_children())
    return next(name for name in ROUTER_NAMES if name in children)


@torch.no_grad()
def _can_replay(block: nn.Module, num_experts: int, hidden_size: int) -> bool:
    """Test the block's router with random weights: it must return the given experts, each with a positive weight."""
    generator = torch.Generator().manual_seed(0)
    given: list[Tensor] = []

    def choose_at_random(own: Tensor) -> Tensor:
        given.append(torch.rand(len(own), num_experts, generator=generator).argsort()[:, : own.shape[1]])
        return given[-1]

    try:
        router = copy.deepcopy(block.get_submodule(_router_name(block)), _meta_weights(block)).to_empty(device="cpu")
        for tensor in (*router.parameters(), *router.buffers()):
            tensor.uniform_(0, 1 / hidden_size, generator=generator)
        # Some blocks pass a bias for each expert.
        further_names = list(inspect.signature(router.forward).parameters)[1:]
        biases = {name: torch.zeros(num_experts) for name in further_names if "bias" in name}
        with _ReplacedChoice(num_experts, choose_at_random):
            outputs = router.eval()(torch.randn(_TEST_TOKENS, hidden_size, generator=generator), **biases)
        (experts,) = given
        results = [each for each in outputs if isinstance(each, Tensor) and each.shape == experts.shape]
    except Exception:  # a model's code can raise anything
        return False
    has_experts = any(not each.is_floating_point() and each.equal(experts) for each in results)
    return has_experts and any(each.is_floating_point() and bool((each > 0).all()) for each in results)


def _meta_weights(module: nn.Module) -> dict[int, Any]:
    """Return a `memo` for `deepcopy`, with which the copy gets fp32 parameters that have no memory."""
    return {id(weight): nn.Parameter(torch.empty(weight.shape, device="meta")) for weight in module.parameters()}
