"""`rollgrove export`."""
