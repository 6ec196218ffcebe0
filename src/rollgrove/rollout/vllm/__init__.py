"""Sampling on vLLM servers, over HTTP and in token ids. vLLM itself is never imported."""
