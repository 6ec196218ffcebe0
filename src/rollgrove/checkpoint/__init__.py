"""Weights on disk: reading and writing a checkpoint's tensors, and exporting a model or a LoRA adapter."""
