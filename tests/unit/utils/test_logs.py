import logging
import re
from pathlib import Path

import pytest

from rollgrove.utils.logs import LOG_FILE_NAME, hide_secrets_in_logs, log_phase, log_to_file, log_to_stderr
from rollgrove.utils.redaction import HIDDEN, Redactor

PACKAGE_LOGGER = logging.getLogger("rollgrove")
logger = logging.getLogger("rollgrove.example")


class Collector(logging.Handler):
    """A handler without a level, like the one that `logging.basicConfig` adds."""

    def __init__(self):
        super().__init__()
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())


def logging_state():
    return [(log.level, list(log.handlers), log.propagate) for log in (logging.getLogger(), PACKAGE_LOGGER)]


def log_at_three_levels():
    logger.debug("debug")
    logger.info("info")
    logger.warning("warning")


def messages_in(folder):
    return [line.partition(": ")[2] for line in (folder / LOG_FILE_NAME).read_text().splitlines()]


def test_the_package_has_only_a_null_handler():
    assert [type(handler) for handler in PACKAGE_LOGGER.handlers] == [logging.NullHandler]
    assert PACKAGE_LOGGER.level == logging.NOTSET and PACKAGE_LOGGER.propagate


@pytest.mark.parametrize("handler_owner", ["", "rollgrove"])
@pytest.mark.parametrize("level_owner", ["", "rollgrove", "rollgrove.example"])
@pytest.mark.parametrize(
    ("level", "expected"),
    [("WARNING", ["warning"]), ("INFO", ["info", "warning"]), ("DEBUG", ["debug", "info", "warning"])],
)
def test_the_callers_handlers_get_what_the_caller_asked_for(
    tmp_path, monkeypatch, caplog, handler_owner, level_owner, level, expected
):
    collector = Collector()
    monkeypatch.setattr(logging.getLogger(handler_owner), "handlers", [collector])
    with caplog.at_level(level, level_owner):
        before = logging_state()
        with log_to_file(Redactor()) as log_file:
            log_file.open(tmp_path)
            log_at_three_levels()
            assert logging_state()[0] == before[0]
        assert logging_state() == before
    assert collector.messages == expected
    silenced_by_caller = (level_owner, level) == ("rollgrove.example", "WARNING")
    assert messages_in(tmp_path) == (["warning"] if silenced_by_caller else ["info", "warning"])


def test_the_logger_is_restored_after_an_error_and_after_overlapping_runs():
    before = logging_state()
    with pytest.raises(KeyError), log_to_stderr(), log_to_file(Redactor()):
        raise KeyError
    assert logging_state() == before

    first, second = log_to_file(Redactor()), log_to_file(Redactor())
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert logger.isEnabledFor(logging.INFO)
    second.__exit__(None, None, None)
    assert logging_state() == before


def test_early_records_are_kept_and_a_second_run_appends(tmp_path):
    for run in ("first", "second"):
        with log_to_file(Redactor()) as log_file:
            logger.info("%s early", run)
            log_file.open(tmp_path / "logs")
            log_file.open(tmp_path / "logs")
            logger.info("%s late", run)
            assert messages_in(tmp_path / "logs")[-1] == f"{run} late"
    assert messages_in(tmp_path / "logs") == ["first early", "first late", "second early", "second late"]
    line = (tmp_path / "logs" / LOG_FILE_NAME).read_text().splitlines()[0]
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} INFO rollgrove\.example: first early", line)


def test_verbose_adds_debug_records_and_both_outputs_are_safe(tmp_path, capsys):
    with log_to_stderr(), log_to_file(Redactor({"api_key": "swordfish-123"})) as log_file:
        log_file.open(tmp_path)
        logger.debug("%s http://me:pw@host/v1 [red]\x1b[2J\ud800", "swordfish-123")
    expected = f"{HIDDEN} http://{HIDDEN}@host/v1 [red]\\x1b[2J\\ud800"
    printed = capsys.readouterr()
    assert messages_in(tmp_path) == [expected]
    assert printed.err.endswith(f"DEBUG rollgrove.example: {expected}\n") and not printed.out


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_or_a_missing_folder_is_ignored(tmp_path, capsys):
    (tmp_path / LOG_FILE_NAME).symlink_to("/dev/full")
    for folder in (tmp_path, tmp_path / "missing" / "logs"):
        with log_to_file(Redactor()) as log_file:
            logger.info("early")
            log_file.open(folder)
            logger.info("late")
    assert not capsys.readouterr().err


def test_a_phase_logs_its_start_and_how_it_ended(caplog):
    caplog.set_level("INFO", "rollgrove")
    with log_phase(logger, "saving"):
        assert caplog.messages == ["saving started"]
    with pytest.raises(KeyError), log_phase(logger, "export"):
        raise KeyError
    messages = [re.sub(r"\d+\.\d\d s", "N s", message) for message in caplog.messages]
    assert messages == [
        "saving started",
        "saving finished in N s",
        "export started",
        "export ended by KeyError after N s",
    ]


def test_the_callers_handlers_never_get_a_secret(monkeypatch, caplog):
    collector = Collector()
    monkeypatch.setattr(logging.getLogger(), "handlers", [collector])
    with caplog.at_level("INFO"), hide_secrets_in_logs(Redactor({"api_key": "abcd1234efgh5678"})):
        logger.info("bad key %s", "abcd1234efgh5678")
    assert collector.messages == [f"bad key {HIDDEN}"]
