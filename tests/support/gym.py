"""Rows of reasoning-gym tasks, read as a run reads them."""

import pytest

from rollgrove.data.readers.context import ReadContext
from rollgrove.data.readers.sources import read_source


def open_source(source, key="data.train", notices=None):
    notify = (lambda notice: None) if notices is None else notices.append
    return read_source(key, f"reasoning-gym:{source}", ReadContext(lambda name: False, notify))


def gym_rows(source, key="data.train", notices=None):
    return [record.row for record in open_source(source, key, notices)]


@pytest.fixture(scope="module", autouse=True)
def shared_generator():
    """Keep a source open. All other sources of the module then share its process, which saves seconds for each."""
    rows = open_source("gcd:size=1")
    yield
    list(rows)
