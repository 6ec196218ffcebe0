"""Weights on disk: the tensors of a checkpoint, and the export of a model or an adapter."""
