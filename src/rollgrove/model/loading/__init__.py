"""Finding a model, loading its weights, and testing which fast paths can run it."""
