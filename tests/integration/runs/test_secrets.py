import pytest
from support.secret_values import IN_CONFIG, IN_ENVIRONMENT, IN_URL

import rollgrove
from rollgrove import InputError
from rollgrove.utils.redaction import HIDDEN

LEAKY = """
import os
def leaky(tokens, api_key, database):
    if tokens[0] % 4 == 0:
        raise PermissionError(f"{api_key} was refused at {database}")
    return {"score": tokens[0], "headers": f"Bearer {os.environ['MY_SERVICE_TOKEN']}"}
"""


def test_no_secret_reaches_the_folder_the_report_or_the_terminal(project, monkeypatch, capsys):
    monkeypatch.setenv("MY_SERVICE_TOKEN", IN_ENVIRONMENT)
    (project.path / "leaky.py").write_text(LEAKY)

    def settings(key):
        kwargs = {"api_key": key, "database": f"postgres://me:{IN_URL}@localhost/db"}
        entries = [{"function": "leaky.py:leaky", "kwargs": kwargs}]
        return {"reward.functions": entries, "reward.max_failure_rate": 0.9, "data.eval": "test.jsonl"}

    run = rollgrove.train("config.yaml", settings(IN_CONFIG) | {"log.trackers": "tensorboard"})
    rollgrove.evaluate(run, settings(IN_CONFIG))
    saved = b"".join(path.read_bytes() for path in run.path.rglob("*") if path.is_file())
    with pytest.raises(rollgrove.RunError, match=f"{HIDDEN} was refused") as failure:
        rollgrove.train("config.yaml", settings(IN_CONFIG) | {"reward.max_failure_rate": 0, "output": "failed"})
    saved += repr([capsys.readouterr(), failure.value]).encode()
    assert not [secret for secret in (IN_CONFIG, IN_URL, IN_ENVIRONMENT) if secret.encode() in saved]
    assert f"{HIDDEN} was refused".encode() in saved and f"Bearer {HIDDEN}".encode() in saved

    with pytest.raises(InputError, match="password or key was not saved"):
        rollgrove.train("run/config.yaml")
    assert rollgrove.train("config.yaml", settings("a newer key") | {"train.steps": 3}).summary["steps"] == 3
