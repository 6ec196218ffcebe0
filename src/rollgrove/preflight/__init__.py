"""Preflight: everything that is checked, decided and printed about a run before its weights load."""
