"""The `reasoning_gym` reward, which calls the graders of the reasoning-gym library."""
