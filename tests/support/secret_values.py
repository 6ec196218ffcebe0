"""Secrets that must never reach a run's output."""

IN_CONFIG, IN_URL, IN_ENVIRONMENT = "correct horse battery", "pa55-of-the-database", "Zq81-in-the-environment"
