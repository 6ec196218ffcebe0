"""Rows of reasoning-gym tasks, read as a run reads them."""

import functools

from rollgrove.data.readers.context import ReadContext
from rollgrove.data.readers.sources import read_source


def open_source(source, key="data.train", notices=None):
    notify = (lambda notice: None) if notices is None else notices.append
    return read_source(key, f"reasoning-gym:{source}", ReadContext(lambda name: False, notify))


@functools.cache
def keep_generator_running():
    """Return an unread source. While it exists, all other sources share its process, which saves seconds for each."""
    return open_source("chain_sum")


def gym_rows(source, key="data.train", notices=None):
    keep_generator_running()
    return [record.row for record in open_source(source, key, notices)]
