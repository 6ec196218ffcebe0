"""`rollgrove try`."""
