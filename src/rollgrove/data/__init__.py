"""Loading datasets: reading rows, validating them, and turning them into tokenized prompts."""
