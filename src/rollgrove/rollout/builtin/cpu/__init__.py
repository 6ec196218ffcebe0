"""The built-in sampler's engine on a CPU: continuous batching, with each prompt's KV shared by its samples.

Start with `engine.py`. It calls `scheduler.py`, which chooses what runs, and `model_runner.py`, which runs the model.
"""
