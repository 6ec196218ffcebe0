"""Training the user's own agent: a function that calls the model through the OpenAI-compatible endpoint."""
