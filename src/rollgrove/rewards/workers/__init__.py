"""The pools that run reward functions: in worker processes, or in the trainer's own process."""
