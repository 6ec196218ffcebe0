"""Rows of reasoning-gym tasks, read as a run reads them."""

import gc

import psutil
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
    """Keep a source open. All other sources of the module then share its process, which saves seconds for each.

    This also checks that the process ends with the last row.
    """
    children = set(psutil.Process().children())
    rows = open_source("gcd:size=1")
    started = set(psutil.Process().children()) - children
    yield
    list(rows)
    gc.collect()  # a test's traceback may still refer to a source
    assert not any(process.is_running() for process in started)
