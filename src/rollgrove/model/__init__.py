"""Running stock `transformers` models, with sequences packed so that a shared prefix is computed only once."""
