"""Shims for the operators that only CUDA has. Each refuses what the real one refuses."""

import torch

from emulated_gpu import device, library

_library = torch.library.Library("aten", "IMPL")
_HALF = (torch.float16, torch.bfloat16)


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _product(left, right, dtype):
    """Sums in fp32, as a GPU does. A CPU's own bf16 products can also be many times slower."""
    _require(left.dtype == right.dtype, f"expected mat1 and mat2 to have the same dtype: {left.dtype}, {right.dtype}")
    _require(dtype == left.dtype or (dtype == torch.float32 and left.dtype in _HALF), "unsupported out_dtype")
    wide = torch.float32 if left.dtype in _HALF else left.dtype
    return torch.mm(left.to(wide), right.to(wide), out=left.new_empty(len(left), right.shape[1], dtype=wide))


def _mm(left, right, out_dtype=None, *, out=None):
    dtype = out_dtype or left.dtype
    return _result(_product(left, right, dtype), dtype, out)


def _addmm(start, left, right, out_dtype=None, *, beta=1, alpha=1, out=None):
    dtype = out_dtype or left.dtype
    _require(start.dtype in (dtype, left.dtype), "self must have the dtype of the result or of mat1")
    total = _product(left, right, dtype).mul_(alpha)
    return _result(total.add_(start, alpha=beta) if beta else total, dtype, out)


def _result(values, dtype, out):
    if out is None:
        return values.to(dtype)
    _require(out.dtype == dtype and out.shape == values.shape, "out has the wrong dtype or shape")
    return out.copy_(values)


def check_flash_inputs(query, key, value, query_starts, key_starts):
    _require(device.properties.major >= 8, "FlashAttention only supports Ampere GPUs or newer")
    _require(query.dtype in _HALF, "FlashAttention only supports fp16 and bf16")
    _require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    for starts in (query_starts, key_starts):
        _require(starts.dtype == torch.int32 and starts.is_contiguous(), "cu_seqlens must be contiguous int32")
    _require(query_starts.shape == key_starts.shape and len(query_starts) > 1, "batch size must be positive")
    _require(all(each.is_cuda for each in (query, key, value, query_starts, key_starts)), "inputs must be on CUDA")
    head_size = query.shape[2]
    _require(head_size <= 256, "FlashAttention only supports head dimensions of at most 256")
    _require(head_size % 8 == 0, "the head dimension must be a multiple of 8")
    _require(key.shape == value.shape and key.shape[2] == head_size, "key and value must have the query's head size")
    _require(query.shape[1] % key.shape[1] == 0, "the key heads must divide the query heads")
    for states in (query, key, value):
        _require(states.stride(2) == 1, "the last dimension must be contiguous")
        _require(all(n % 8 == 0 for n in (states.storage_offset(), *states.stride()[:2])), "misaligned address")


def _sequences(query, key, query_starts, key_starts, max_query, max_key, causal, options):
    """Yield each sequence's rows of the queries and of the keys, and its scores as [heads, queries, keys].

    The causal mask and the window are aligned at the bottom right, as in FlashAttention 2.
    """
    query_starts = query_starts.tolist()
    key_starts = key_starts.tolist()
    _require((query_starts[-1], key_starts[-1]) == (len(query), len(key)), "cu_seqlens don't cover the tokens")
    left, right = (options.get(name) for name in ("window_size_left", "window_size_right"))
    right = 0 if causal else right
    for number in range(len(query_starts) - 1):
        queries, keys = (slice(*starts[number : number + 2]) for starts in (query_starts, key_starts))
        _require(len(query[queries]) <= max_query and len(key[keys]) <= max_key, "max_seqlen is too small")
        scores = _by_head(query[queries], query) @ _by_head(key[keys], query).mT * options["scale"]
        places = torch.arange(scores.shape[2], device=query.device)
        distance = places[scores.shape[2] - scores.shape[1] :, None] - places
        if right is not None and right >= 0:
            scores.masked_fill_(distance < -right, -torch.inf)
        if left is not None and left >= 0:
            scores.masked_fill_(distance > left, -torch.inf)
        yield queries, keys, scores


def _by_head(states, query):
    return states.float().repeat_interleave(query.shape[1] // states.shape[1], 1).transpose(0, 1)


def _flash_forward(query, key, value, query_starts, key_starts, max_query, max_key, dropout, causal, _, **options):
    check_flash_inputs(query, key, value, query_starts, key_starts)
    _require(dropout == 0 and options.get("seqused_k") is None, "the shim has no dropout or seqused_k")
    output = torch.empty_like(query)
    lse = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
    with library.inside_a_kernel(), torch.autocast("cuda", enabled=False):
        sequences = _sequences(query, key, query_starts, key_starts, max_query, max_key, causal, options)
        for queries, keys, scores in sequences:
            lse[:, queries] = scores.logsumexp(-1)
            output[queries] = (scores.softmax(-1) @ _by_head(value[keys], query)).transpose(0, 1)
    random_state = query.new_empty(2, dtype=torch.uint64)
    return output, lse, random_state, query.new_empty((), dtype=torch.uint64), query.new_empty(0)


def _flash_backward(grad, query, key, value, output, lse, query_starts, key_starts, *rest, **options):
    """Like the real kernel, it takes the probabilities from the forward pass's `lse` and `output`."""
    max_query, max_key, _, causal, *_ = rest
    check_flash_inputs(query, key, value, query_starts, key_starts)
    _require(grad.dtype == output.dtype == query.dtype, "out and dout must have the query's dtype")
    _require(grad.shape == output.shape == query.shape, "out and dout must have the query's shape")
    grad_query, grad_key, grad_value = map(torch.empty_like, (query, key, value))

    def summed_over_groups(by_head):
        return by_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)

    with library.inside_a_kernel(), torch.autocast("cuda", enabled=False):
        sequences = _sequences(query, key, query_starts, key_starts, max_query, max_key, causal, options)
        for queries, keys, scores in sequences:
            probs = (scores - lse[:, queries, None]).exp()
            upstream = _by_head(grad[queries], query)
            mean = (upstream * _by_head(output[queries], query)).sum(-1, keepdim=True)
            grad_scores = probs * (upstream @ _by_head(value[keys], query).mT - mean) * options["scale"]
            grad_query[queries] = (grad_scores @ _by_head(key[keys], query)).transpose(0, 1)
            grad_key[keys] = summed_over_groups(grad_scores.mT @ _by_head(query[queries], query))
            grad_value[keys] = summed_over_groups(probs.mT @ upstream)
    return grad_query, grad_key, grad_value


def _integer_histogram(values, bins=100, min=0, max=0):
    """Mixtures of experts count their tokens with it. The CPU has none for integers."""
    with library.inside_a_kernel():
        return torch.bincount(values.long().flatten() - int(min), minlength=bins)[:bins].to(values.dtype)


def install():
    shims = {
        **dict.fromkeys(("mm", "mm.dtype", "mm.dtype_out"), _mm),
        **dict.fromkeys(("addmm", "addmm.dtype", "addmm.dtype_out"), _addmm),
        "_flash_attention_forward": _flash_forward,
        "_flash_attention_backward": _flash_backward,
        "histc": _integer_histogram,
    }
    for name, function in shims.items():
        _library.impl(name, function, "CUDA")
