"""Generating completions: the built-in sampler, the vLLM client, and the pool that balances rollout workers."""
