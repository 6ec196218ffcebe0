"""The recurrent layers of hybrid models on the fast path: gated DeltaNet (Qwen3.5) and short convolutions (LFM2)."""
