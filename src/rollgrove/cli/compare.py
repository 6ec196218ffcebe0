"""`rollgrove compare`."""
