"""Compare each GPU kernel with its reference (a plain torch version), on this GPU and at this model's shapes.

The check runs when the model is loaded. It exists because the kernels have never run on a real GPU: their tests have
used only an emulated one. If a kernel fails, the run uses the slower reference in its place, and gives a warning.
"""

import logging
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.attention.interface import AttentionOptions
from rollgrove.model.attention.prefix_tree import build_prefix_tree
from rollgrove.model.attention.tree_attention import TreeLayout
from rollgrove.model.cuda.flash_attention import FlashTreeLayout, supports_head_sizes
from rollgrove.model.cuda.inputs import PAGE_TOKENS, LogitTransform, PagedLayerKV, SamplingBatch, StateRows
from rollgrove.model.cuda.inspection import AttentionShape
from rollgrove.model.cuda.operators import FLA, FLASH_ATTENTION, Operators, select_operators
from rollgrove.model.hardware import is_out_of_memory
from rollgrove.model.recurrent.interface import DeltaInputs
from rollgrove.model.recurrent.packing import CHUNK_TOKENS, Packing
from rollgrove.model.recurrent.sizes import RecurrentSizes
from rollgrove.utils.text import error_summary

logger = logging.getLogger(__name__)

# The largest relative error that passes. Rounding errors are several times smaller,
# and a wrong index or mask gives a far larger one.
_TOLERANCES = {torch.bfloat16: 0.03, torch.float32: 1e-3}


@dataclass(frozen=True)
class KernelCheck:
    """A self-test of the kernels. It can be pickled, so that a worker with a GPU can run it for a driver with none."""

    kernels: frozenset[str]
    attention: Sequence[AttentionShape]
    """The sizes and options of the model's attention layers. Layers that have the same ones share one entry."""
    hidden_size: int
    vocabulary: int
    dtype: torch.dtype
    device: torch.device
    recurrent: RecurrentSizes = field(default_factory=RecurrentSizes)

    def run(self) -> dict[str, str]:
        """Return a description of the problem for each kernel that fails."""
        logger.info("compiling and checking %d GPU kernels on %s", len(self.kernels), self.device)
        started = time.monotonic()
        problems = {}
        for kernel in sorted(self.kernels):
            logger.debug("checking the %s kernel", kernel)
            problem = self._problem(kernel)
            if problem:
                problems[kernel] = problem
        logger.info("checked the GPU kernels in %.1f s: %d failed", time.monotonic() - started, len(problems))
        return problems

    def _problem(self, kernel: str) -> str | None:
        from triton.errors import TritonError

        # Triton builds a launcher with the C compiler. torch reports an unsupported GPU as a RuntimeError.
        build_errors: tuple[type[Exception], ...] = (TritonError, subprocess.CalledProcessError)
        if kernel == FLASH_ATTENTION:
            build_errors = (RuntimeError,)
        elif kernel == FLA:  # another package, whose version may not fit this torch, Triton or GPU
            build_errors = (Exception,)
        expected = self._results(kernel, frozenset())
        try:
            actual = self._results(kernel, frozenset([kernel]))
        except build_errors as error:
            if is_out_of_memory(error):
                raise
            return f"can't run here ({error_summary(error)})"

        pairs = zip(actual, expected, strict=True)
        errors = torch.stack([(result - reference).norm() / reference.norm() for result, reference in pairs])
        largest_error = float(errors.max())
        if largest_error <= _TOLERANCES[self.dtype]:
            return None
        return f"differs from its torch reference by {largest_error:.1%}"

    @torch.enable_grad()
    def _results(self, kernel: str, enabled: frozenset[str]) -> list[Tensor]:
        """Run the test case for `kernel`, with only the `enabled` kernels in use, and return its results in fp32."""
        case = _CASES[kernel](self, select_operators(enabled), _Random(self.dtype, self.device))
        return [result.detach().float() for result in case]


class _Random:
    """Random inputs that are the same for a kernel and its reference. torch's global random state is not touched."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._dtype = dtype
        self._device = device

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device, dtype or self._dtype)

    def with_gradients(self, function: Callable[..., Tensor | Sequence[Tensor]], *inputs: Tensor) -> list[Tensor]:
        """Return the outputs of `function`, followed by the gradients of its inputs."""
        result = function(*(tensor.requires_grad_() for tensor in inputs))
        outputs = [result] if isinstance(result, Tensor) else list(result)
        upstream = [self(*output.shape, dtype=output.dtype) for output in outputs]
        return [*outputs, *torch.autograd.grad(outputs, inputs, upstream)]


def _norm(check: KernelCheck, operators: Operators, random: _Random) -> Iterator[Tensor]:
    norm = partial(operators.rms_norm, eps=1e-6, offset=1.0, dtype=check.dtype)
    layer = check.attention[0]
    for inputs in (random(1, 9, check.hidden_size, dtype=torch.float32), random(9, layer.heads, layer.key_size)):
        yield from random.with_gradients(norm, inputs, random(inputs.shape[-1], dtype=torch.float32))


def _rotary(check: KernelCheck, operators: Operators, random: _Random) -> Iterator[Tensor]:
    layer = check.attention[0]
    angles = random(9, layer.key_size // 2, dtype=torch.float32)
    states = random(9, layer.heads, layer.key_size), random(9, layer.key_heads, layer.key_size)
    yield from random.with_gradients(partial(operators.rotary, cos=angles.cos(), sin=angles.sin()), *states)


def _activation(check: KernelCheck, operators: Operators, random: _Random) -> Iterator[Tensor]:
    for activation in ("silu", "gelu_tanh"):
        states = random(1, 3, 3 * check.hidden_size), random(1, 3, 3 * check.hidden_size)
        yield from random.with_gradients(partial(operators.gated_activation, activation=activation), *states)


def _grouped_matmul(check: KernelCheck, operators: Operators, random: _Random) -> Iterator[Tensor]:
    """Few and many rows get different tiles. The second expert has no rows."""
    size = min(check.hidden_size, 320)
    for ends in ([2, 2, 5], [140, 140, 150]):
        on_device = torch.tensor(ends, dtype=torch.int32, device=check.device)
        inputs = random(ends[-1], size)
        for matrices in (random(3, size + 8, size), random(3, size, size + 8, dtype=torch.float32).mT):
            yield operators.grouped_matmul(inputs, matrices, on_device)
        total = random(3, size + 8, size, dtype=torch.float32)
        operators.add_grouped_gradient(total, random(ends[-1], size + 8), inputs, on_device)
        yield total


def _logprobs(check: KernelCheck, operators: Operators, random: _Random) -> Iterator[Tensor]:
    logits = 3 * random(3, check.vocabulary, dtype=torch.float32)
    targets = torch.tensor([0, check.vocabulary // 2, check.vocabulary - 1], device=check.device)
    for transform in (LogitTransform(1.0, None, 1.0), LogitTransform(0.5, 5.0, 0.7)):
        statistics = operators.token_logprobs(logits, targets, transform)
        yield from statistics
        grad = random(2, 3, dtype=torch.float32)
        yield operators.logits_gradient(logits, targets, transform, statistics, grad, check.dtype)


def _sampling(check: KernelCheck, operators: Operators, random: _Random) -> Iterator[Tensor]:
    column = partial(torch.tensor, device=check.device)
    batch = SamplingBatch(
        temperature=column([1.0, 0.7, 0.0, 1.3]),
        top_p=column([1.0, 0.9, 1.0, 0.8]),
        top_k=column([0, 0, 0, 20]),
        seeds=column([1, 2**40, 3, 2**62]),
        counters=column([0, 1, 2, 4000]),
    )
    logits = 3 * random(4, check.vocabulary, dtype=torch.float32)
    thresholds = operators.truncation_thresholds(logits, batch)
    # Compare the total probability of the kept tokens, since rounding may move one token across the top-p cutoff.
    yield (logits.softmax(-1) * (logits >= thresholds[:, None])).sum(-1)
    for truncation in (None, thresholds):
        tokens, logprobs = operators.sample_tokens(logits, batch, truncation)
        yield torch.arange(check.vocabulary, device=check.device) == tokens[:, None]
        yield logprobs


def _delta_inputs(check: KernelCheck, random: _Random, tokens: int) -> DeltaInputs:
    sizes = check.recurrent
    query, key = torch.nn.functional.normalize(random(2, tokens, sizes.heads, sizes.key_size), dim=-1)
    decay, beta = random(2, tokens, sizes.heads, dtype=torch.float32).sigmoid()
    # The decay is slow, so that the initial state still matters after a chunk.
    return DeltaInputs(query.clone(), key.clone(), random(tokens, sizes.heads, sizes.value_size), -0.05 * decay, beta)


def _recurrent(check: KernelCheck, operators: Operators, random: _Random) -> Iterator[Tensor]:
    sizes = check.recurrent
    states = random(4, sizes.state_size // sizes.layers, dtype=torch.float32)
    states[0] = 0
    column = partial(torch.tensor, device=check.device)
    rows = StateRows(states, column([states.data_ptr()]), 0, sources=column([3, 1, 2]), targets=column([3, 0, 2]))
    yield operators.convolve_step(
        random(3, sizes.channels), random(sizes.channels, sizes.taps, dtype=torch.float32), rows
    )
    offset = (sizes.taps - 1) * sizes.channels
    yield states[:, :offset]
    if sizes.heads:
        yield operators.delta_rule_step(_delta_inputs(check, random, 3), rows._replace(offset=offset))
        yield states[:, offset:]


def _fla(check: KernelCheck, operators: Operators, random: _Random) -> Iterator[Tensor]:
    lengths = 2 * CHUNK_TOKENS + 9, CHUNK_TOKENS, 1
    inputs = _delta_inputs(check, random, sum(lengths))
    packing = Packing(lengths, check.device)

    def scan(initial: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        return operators.delta_scan(DeltaInputs(*tensors), initial, packing)

    yield from random.with_gradients(scan, random(len(lengths), *inputs.state_shape, dtype=torch.float32), *inputs)


def _options(layer: AttentionShape, random: _Random, window: int) -> AttentionOptions:
    """Return the layer's options, with any sliding window shortened to `window` so that it affects the test.

    The scale is the usual one, because the inputs have unit variance.
    """
    sinks = random(layer.heads, dtype=torch.float32) if layer.has_sinks else None
    return AttentionOptions(layer.key_size**-0.5, layer.window and window, layer.softcap, sinks)


def _paged_attention(check: KernelCheck, operators: Operators, random: _Random) -> Iterator[Tensor]:
    pages = 8
    lengths = torch.tensor([1, PAGE_TOKENS + 1, 5 * PAGE_TOKENS], device=check.device)
    table = torch.tensor([[3, 0, 0, 0, 0], [7, 1, 0, 0, 0], [7, 6, 2, 5, 4]], dtype=torch.int32, device=check.device)
    slots = torch.tensor([3 * PAGE_TOKENS, PAGE_TOKENS, 5 * PAGE_TOKENS - 1], device=check.device)
    for layer in check.attention:
        sizes = layer.key_size, layer.value_size
        keys, values = (random(pages * PAGE_TOKENS, layer.key_heads, size) for size in sizes)
        cache = PagedLayerKV(keys, values, torch.tensor([keys.data_ptr(), values.data_ptr()], device=check.device))
        operators.write_kv(cache, slots, *(random(3, layer.key_heads, size) for size in sizes))
        query = random(3, layer.heads, layer.key_size)
        yield from operators.paged_attention(query, cache, table, lengths, _options(layer, random, window=100))


def _flash_attention(check: KernelCheck, operators: Operators, random: _Random) -> Iterator[Tensor]:
    prompt = np.zeros(70, np.int64)
    tree = build_prefix_tree([np.r_[prompt, np.full(length, length)] for length in (1, 30, 140)] + [prompt[:9] + 1])
    layout_class = FlashTreeLayout if FLASH_ATTENTION in operators.kernels else TreeLayout
    layout = layout_class(tree, check.device)
    for layer in check.attention:
        if supports_head_sizes(layer.key_size, layer.value_size) and not layer.softcap:
            heads = layer.heads, layer.key_heads, layer.key_heads
            states = [random(len(tree.tokens), number, layer.key_size) for number in heads]
            options = _options(layer, random, window=40)
            if options.sinks is not None:
                states.append(options.sinks)
            yield from random.with_gradients(partial(_attend, layout, options), *states)


def _attend(
    layout: TreeLayout, options: AttentionOptions, query: Tensor, key: Tensor, value: Tensor, *_: Tensor
) -> Tensor:
    """Call the layout. A further input is `options.sinks`, whose gradient is compared too."""
    return layout.attend(query, key, value, options)


_CASES: dict[str, Callable[[KernelCheck, Operators, _Random], Iterator[Tensor]]] = {
    "norm": _norm,
    "rotary": _rotary,
    "activation": _activation,
    "logprobs": _logprobs,
    "grouped_matmul": _grouped_matmul,
    "sampling": _sampling,
    "recurrent": _recurrent,
    FLA: _fla,
    "paged_attention": _paged_attention,
    FLASH_ATTENTION: _flash_attention,
}
