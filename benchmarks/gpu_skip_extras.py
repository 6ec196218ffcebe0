"""A pytest plugin for the offline host: a test that imports an optional package which the host lacks is skipped."""

import re

import pytest

# Only these. Any other missing module is a fault of the pack, and must fail.
MISSING_EXTRA = re.compile(r"No module named '(ray|bitsandbytes|wandb|mlflow|trackio|playwright)'")


def _skip_if_an_extra_is_missing(report):
    missing = MISSING_EXTRA.search(report.longreprtext) if report.failed else None
    if missing:
        report.outcome = "skipped"
        report.longrepr = (report.fspath, 0, f"Skipped: this host lacks {missing[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skip_if_an_extra_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skip_if_an_extra_is_missing((yield))
