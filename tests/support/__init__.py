"""Helpers that several test files share. Shared fixtures are in tests/conftest.py."""
