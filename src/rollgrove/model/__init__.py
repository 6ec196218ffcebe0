"""Stock `transformers` models, run over a forest of shared prefixes."""
