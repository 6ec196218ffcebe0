"""Reading a data source as a run does, without a model."""

from functools import partial
from typing import NamedTuple

from rollgrove.config.data import DataConfig
from rollgrove.data.columns import is_prompt_column
from rollgrove.data.readers.context import ReadContext
from rollgrove.data.readers.sources import read_source


class Reading(NamedTuple):
    rows: list
    """The values of each row, as a tuple."""
    notices: str
    version_1_differences: dict


def read(source, key="data.train", **settings):
    config = DataConfig(train=str(source), **settings)
    notices = {}
    context = ReadContext(partial(is_prompt_column, config), notices.setdefault, config.encoding)
    rows = [tuple(record.row.values()) for record in read_source(key, str(source), context)]
    return Reading(rows, "\n".join(notices), context.version_1_differences)
