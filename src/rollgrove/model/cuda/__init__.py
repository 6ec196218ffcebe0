"""The fast path on a GPU: Triton kernels, FlashAttention over a prefix tree, and bf16 copies of the weights."""
