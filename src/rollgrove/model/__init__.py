"""Running stock `transformers` models, with shared prefixes computed once through a prefix tree."""
