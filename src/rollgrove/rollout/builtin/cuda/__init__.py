"""The built-in sampler's engine on a GPU: a scheduler, a paged KV cache, and decode steps as CUDA graphs."""
