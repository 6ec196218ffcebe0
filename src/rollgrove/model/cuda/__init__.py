"""Running a model fast on a GPU: Triton kernels, FlashAttention with shared prefixes, and bf16 weight copies."""
