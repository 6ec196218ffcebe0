"""The built-in sampler, with one engine for a CPU, one for a GPU, and a simple one that runs any model."""
