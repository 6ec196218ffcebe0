"""Attention over a prefix tree, inside stock `transformers` models."""
