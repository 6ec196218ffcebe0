"""Log-probs and entropies from a chunk of logits, and their gradient. Each kernel reads the logits once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollgrove.model.cuda.inputs import LogitTransform
from rollgrove.model.cuda.kernels.common import tanh

_TILE_ELEMENTS = 4096


@triton.jit(do_not_specialize=["rows"])
def _forward(
    logits: tl.tensor,
    targets: tl.tensor,
    statistics: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
    CAPPED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    target = tl.load(targets + row, row < rows, 0)
    # An online softmax. `total` sums exp(score - largest), and `weighted` sums that times (score - largest).
    largest = tl.full([TILE_ROWS], -1e30, tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    weighted = tl.zeros([TILE_ROWS], tl.float32)
    chosen = tl.zeros([TILE_ROWS], tl.float32)
    for start in range(0, VOCABULARY, TILE_SIZE):
        token = (start + tl.arange(0, TILE_SIZE))[None, :]
        scores = tl.load(logits + row[:, None] * VOCABULARY + token, (row[:, None] < rows) & (token < VOCABULARY), 0.0)
        scores *= scale
        if CAPPED:
            scores = tanh(scores / softcap) * softcap
        scores = tl.where(token < VOCABULARY, scores / temperature, -1e30)
        chosen += tl.sum(tl.where(token == target[:, None], scores, 0.0), 1)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shift = largest - new_largest
        centered = scores - new_largest[:, None]
        weights = tl.exp(centered)
        weighted = tl.exp(shift) * (weighted + shift * total) + tl.sum(weights * centered, 1)
        total = tl.exp(shift) * total + tl.sum(weights, 1)
        largest = new_largest
    tl.store(statistics + row, chosen - largest - tl.log(total), row < rows)
    tl.store(statistics + rows + row, tl.log(total) - weighted / total, row < rows)
    tl.store(statistics + 2 * rows + row, largest + tl.log(total), row < rows)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    logits: tl.tensor,
    targets: tl.tensor,
    statistics: tl.tensor,
    grad: tl.tensor,
    grad_logits: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
    CAPPED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    token = (tl.program_id(1) * TILE_SIZE + tl.arange(0, TILE_SIZE))[None, :]
    inside = (row < rows) & (token < VOCABULARY)
    scores = tl.load(logits + row * VOCABULARY + token, inside, 0.0) * scale
    score_derivative = scale / temperature
    if CAPPED:
        squashed = tanh(scores / softcap)
        scores = squashed * softcap
        score_derivative = score_derivative * (1.0 - squashed * squashed)
    logprobs = scores / temperature - tl.load(statistics + 2 * rows + row, row < rows, 0.0)
    entropy = tl.load(statistics + rows + row, row < rows, 0.0)
    grad_logprob = tl.load(grad + row, row < rows, 0.0)
    grad_entropy = tl.load(grad + rows + row, row < rows, 0.0)
    # d log p(target) / d score = onehot(target) - p, and d entropy / d score = -p (log p + entropy).
    result = tl.where(token == tl.load(targets + row, row < rows, 0), grad_logprob, 0.0)
    result -= tl.exp(logprobs) * (grad_logprob + grad_entropy * (logprobs + entropy))
    result *= score_derivative
    tl.store(grad_logits + row * VOCABULARY + token, result.to(grad_logits.dtype.element_ty), inside)


def token_logprobs(logits: Tensor, targets: Tensor, transform: LogitTransform) -> Tensor:
    statistics = logits.new_empty(3, len(logits))
    grid, arguments = _launch_arguments(logits, transform)
    _forward[grid[:1]](logits.contiguous(), targets.contiguous(), statistics, *arguments, num_warps=8)
    return statistics


def logits_gradient(
    logits: Tensor, targets: Tensor, transform: LogitTransform, statistics: Tensor, grad: Tensor, dtype: torch.dtype
) -> Tensor:
    grad_logits = logits.new_empty(logits.shape, dtype=dtype)
    grid, arguments = _launch_arguments(logits, transform)
    tensors = (tensor.contiguous() for tensor in (logits, targets, statistics, grad))
    _backward[grid](*tensors, grad_logits, *arguments, num_warps=8)
    return grad_logits


def _launch_arguments(logits: Tensor, transform: LogitTransform) -> tuple[tuple[int, int], tuple[float, ...]]:
    rows, vocabulary = logits.shape
    tile_size = min(_TILE_ELEMENTS, triton.next_power_of_2(vocabulary))
    tile_rows = _TILE_ELEMENTS // tile_size
    grid = triton.cdiv(rows, tile_rows), triton.cdiv(vocabulary, tile_size)
    numbers = float(transform.scale), float(transform.softcap or 1), float(transform.temperature)
    return grid, (rows, *numbers, vocabulary, transform.softcap is not None, tile_rows, tile_size)
