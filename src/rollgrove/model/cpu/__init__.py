"""Running a model fast on a CPU: C kernels, tuned linear layers, and reuse of the sampler's activations."""
