"""Where reward functions run: in worker processes, or in the trainer's own process."""
