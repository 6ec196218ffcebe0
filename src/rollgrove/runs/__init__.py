"""The run folder on disk: its files, its lock, and the rules for resuming from it."""
