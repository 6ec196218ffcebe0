"""The bytes and FLOPs that a step needs. What a trainer does beyond them lowers its share of the peak.

`shape` is an entry of `gpu_models.MODELS`, and `lengths` has the completion lengths as [prompts][samples].
"""

BF16_BYTES = 2


def _head_dim(shape: dict) -> int:
    return shape.get("head_dim") or shape["hidden_size"] // shape["num_attention_heads"]


def layer_weights(shape: dict) -> int:
    """Return the number of weights in the matrices of all decoder layers."""
    attention = 2 * (shape["num_attention_heads"] + shape["num_key_value_heads"]) * _head_dim(shape)
    return shape["num_hidden_layers"] * shape["hidden_size"] * (attention + 3 * shape["intermediate_size"])


def head_weights(shape: dict) -> int:
    return shape["hidden_size"] * shape["vocab_size"]


def kv_bytes_per_token(shape: dict) -> int:
    return 2 * shape["num_hidden_layers"] * shape["num_key_value_heads"] * _head_dim(shape) * BF16_BYTES


def _keys_attended(prompt_tokens: int, lengths: list[list[int]]) -> int:
    """Return the total of keys that the completion tokens attend to. A completion's last token is never an input."""
    return sum((length - 1) * prompt_tokens + (length - 1) * length // 2 for group in lengths for length in group)


def decode_bytes(shape: dict, prompt_tokens: int, lengths: list[list[int]]) -> int:
    """Return the bytes that decoding must read.

    These are the weights once for each decode step of the longest completion, and each token's whole KV context once.
    """
    steps = max(map(max, lengths)) - 1
    weights = (layer_weights(shape) + head_weights(shape)) * BF16_BYTES
    return steps * weights + _keys_attended(prompt_tokens, lengths) * kv_bytes_per_token(shape)


def training_flop(shape: dict, prompt_tokens: int, lengths: list[list[int]]) -> int:
    """Return the FLOPs of one forward and one backward pass, with causal attention and no recomputation.

    A group's prompt counts once.
    """
    scored = sum(map(sum, lengths))
    inputs = len(lengths) * prompt_tokens + scored - sum(map(len, lengths))
    pairs = len(lengths) * prompt_tokens * (prompt_tokens + 1) // 2 + _keys_attended(prompt_tokens, lengths)
    attention = 4 * pairs * shape["num_hidden_layers"] * shape["num_attention_heads"] * _head_dim(shape)
    forward = 2 * inputs * layer_weights(shape) + 2 * scored * head_weights(shape) + attention
    return 3 * forward
