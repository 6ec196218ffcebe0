"""Folders that tests read, wherever the test file itself lies."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
# Reference scripts and data sets beside the checkout. The tests that read them are skipped where they are missing.
SHARED = ROOT.parent / "shared"
SHARED_DATA = SHARED / "data"
