"""The training loop and its parts: rollout scheduling, evaluation, checkpoints, callbacks and health checks."""
