"""Sampling on vLLM servers. Requests go over HTTP and use token ids, so vLLM itself is never imported."""
