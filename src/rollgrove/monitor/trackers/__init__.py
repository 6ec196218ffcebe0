"""Copies of a run's metrics in experiment trackers."""
