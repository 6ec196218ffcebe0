"""The real tracker libraries, in their local modes. The results are read back from each tracker's own storage."""

import json
import logging
import os
import socket
import struct
import sys
import threading
from collections import defaultdict

import numpy as np
import pytest

from rollgrove import InputError
from rollgrove.model.loading.source import ModelSource
from rollgrove.monitor.trackers import backends, relay
from rollgrove.utils import extras

TRACKERS = list(backends.BACKENDS)


def from_tensorboard(path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(path / "run/tensorboard")).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def from_mlflow(path):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{path}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("sums").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params["train.lr"]) == ("first", "FINISHED", "0.001")
    histories = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return {name.replace("_at_", "@"): sorted((m.step, m.value) for m in points) for name, points in histories.items()}


def from_trackio(path):
    from trackio.sqlite_storage import SQLiteStorage

    (name,) = SQLiteStorage.get_runs("sums")
    curves = defaultdict(list)
    for metrics in sorted(SQLiteStorage.get_logs("sums", name), key=lambda metrics: metrics["step"]):
        for key, value in metrics.items():
            curves[key].append((metrics["step"], value))
    assert name.startswith("first-")
    return curves


def from_wandb(path):
    """Offline, each start writes a file of protobuf records, in LevelDB's blocks. The last has the whole run."""
    from wandb.proto.wandb_internal_pb2 import Record

    logs = sorted(path.glob("wandb/offline-run-*/run-*.wandb"))
    assert len({log.name for log in logs}) == 1
    content = logs[-1].read_bytes()
    offset = 7
    record = b""
    curves = defaultdict(list)
    while offset + 7 <= len(content):
        size, kind = struct.unpack_from("<HB", content, offset + 4)
        record += content[offset + 7 : offset + 7 + size]
        offset += 7 + size
        offset += -offset % 2**15 if -offset % 2**15 < 7 else 0
        if kind in (1, 4):
            history, record = Record.FromString(record).history, b""
            for item in history.item:
                curves[item.key or ".".join(item.nested_key)].append((history.step.num, json.loads(item.value_json)))
    return curves


@pytest.fixture(scope="session", autouse=True)
def trackio_folder(tmp_path_factory):
    os.environ["TRACKIO_DIR"] = str(tmp_path_factory.mktemp("trackio"))  # it is read at import time


@pytest.fixture
def local(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{project.path}/mlflow.db")
    monkeypatch.setenv("WANDB_DIR", str(project.path))
    yield project
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


@pytest.mark.slow
@pytest.mark.parametrize("tracker", TRACKERS)
def test_a_resumed_run_continues_its_curves(local, tracker):
    settings = [f"log.trackers={tracker}", "log.project=sums", "log.name=first", "data.eval=test.jsonl", "eval.every=2"]
    settings += [
        "train.steps=5",
        "checkpoint.every=2",
        "checkpoint.keep=null",
        "reward.functions=[rewards.py:digits, exact]",
    ]
    local.train(*settings, callback=lambda metrics: metrics["step"] == 3)
    # Simulate a kill: step 3 was sent to the tracker, but its checkpoint is lost, so it is trained again.
    (local.path / "run/checkpoints/step-000003").rename("lost")
    run = local.train(*settings)
    curves = globals()[f"from_{tracker}"](local.path)
    for name in ("reward/mean", "grad_norm", "eval/reward", "eval/pass@1"):
        expected = [(metrics["step"], metrics[name]) for metrics in run.metrics if name in metrics]
        assert len(expected) > 3 and np.array(curves[name]) == pytest.approx(np.array(expected))
    assert "tracker" not in (run.path / "warnings.jsonl").read_text()


def test_a_tracker_that_is_added_on_resume_gets_the_earlier_steps(local):
    local.train()
    local.train("log.trackers=tensorboard", "data.eval=test.jsonl")
    steps = {name: [step for step, _ in curve] for name, curve in from_tensorboard(local.path).items()}
    assert (steps["grad_norm"], steps["eval/reward"]) == ([1, 2], [2])


@pytest.mark.slow
def test_a_scripts_own_wandb_run_is_used_and_left_open(local):
    import wandb

    with wandb.init() as user_run:
        local.train("log.trackers=wandb")
        user_run.log({"later": 1})
    curves = from_wandb(local.path)
    assert [value for _, value in curves["rollgrove_step"]] == [1, 2] and curves["later"]


@pytest.mark.slow
def test_a_server_that_is_down_and_a_missing_login_are_warnings(project, tmp_path, warm_start):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        variables = {"MLFLOW_TRACKING_URI": url, "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "WANDB_BASE_URL": url}
        variables |= {"WANDB_MODE": "online", "WANDB_API_KEY": "", "HOME": str(tmp_path), "NETRC": "absent"}
        done = project.command("train", "config.yaml", "log.trackers=[mlflow, wandb]", env=os.environ | variables)
    assert done.returncode == 0 and "mlflow has failed" in done.stderr and "wandb login" in done.stderr
    assert len(project.lines("run/warnings.jsonl")) == 2


@pytest.mark.parametrize("fault", ["raise", "exit", "hang"])
@pytest.mark.parametrize("where", ["__init__", "log", "close"])
def test_a_faulty_tracker_stops_neither_the_run_nor_another_tracker(local, monkeypatch, fault, where):
    released = threading.Event()

    class Faulty:
        next_step = 0
        __init__ = log = close = lambda *_: None

    def fail(*_):
        if fault == "hang":
            released.wait()
        raise SystemExit(3) if fault == "exit" else OSError("the disk is full")

    setattr(Faulty, where, fail)
    monkeypatch.setitem(backends.BACKENDS, "trackio", Faulty)
    backends.TensorBoard(backends.TrackedRun("", "", None, {}, local.path)).close(False)  # its import is slow
    monkeypatch.setattr(relay, "TIMEOUT_SECONDS", 1.0)
    run = local.train("log.trackers=[trackio, tensorboard]")
    released.set()
    assert run.summary["steps"] == 2 and len(from_tensorboard(local.path)["grad_norm"]) == 2
    assert "the tracker trackio has" in local.lines("run/warnings.jsonl")[0]["message"]


def test_a_tracker_that_recovers_gets_what_it_missed(local, monkeypatch, caplog):
    caplog.set_level(logging.INFO, logger=relay.logger.name)
    monkeypatch.setattr(relay.logger, "handlers", [caplog.handler])  # works even if records don't propagate
    received, faults = [], [OSError("for a moment")]

    class Flaky:
        close = lambda *_: None  # noqa: E731

        def __init__(self, _):
            self.next_step = max(received, default=0) + 1

        def log(self, step, _):
            if step == 2 and faults:
                raise faults.pop()
            received.append(step)

    monkeypatch.setitem(backends.BACKENDS, "trackio", Flaky)
    local.train("log.trackers=trackio", "train.steps=4")
    assert received == [1, 2, 3, 4]
    assert "trackio failed with OSError (attempt 1)" in caplog.text
    assert "opening the tracker trackio (attempt 2)" in caplog.text
    assert "for a moment" not in caplog.text  # an error's message may hold credentials


@pytest.mark.parametrize("tracker", TRACKERS)
def test_a_missing_extra_says_what_to_install(project, monkeypatch, tracker):
    monkeypatch.setattr(ModelSource, "load", lambda *_: pytest.fail("weights were loaded"))
    (project.path / "left_by_a_tracker").mkdir()
    monkeypatch.syspath_prepend(project.path)
    monkeypatch.setitem(extras.MODULES, tracker, "left_by_a_tracker")
    with pytest.raises(InputError, match=f"needs the `{tracker}` extra.*pip install .*'{tracker}"):
        project.train(f"log.trackers={tracker}")
