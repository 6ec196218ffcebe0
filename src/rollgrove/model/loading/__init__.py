"""Finding a model, loading its weights, and testing which of our optimizations it can use."""
