"""Helpers that know nothing of training: text, secrets, threads, child processes and logging."""
