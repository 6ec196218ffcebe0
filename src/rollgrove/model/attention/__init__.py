"""Attention inside stock `transformers` models, over sequences that are packed with each shared prefix stored once."""
