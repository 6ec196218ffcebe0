"""The built-in sampler's engine on a CPU: continuous batching, with each prompt's KV shared by its samples."""
