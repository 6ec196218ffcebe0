"""A mark that runs a test with in-process rewards and with reward workers."""

import pytest

both_ways = pytest.mark.parametrize("workers", [0, 2])
