"""Settings for the whole suite, and every fixture that more than one test file uses.

torch and transformers are imported inside the fixtures. The process that hands tests to the workers reads this file
too, and would otherwise hold them up for seconds.
"""

import gc
import os
import tempfile

import emulated_gpu
import pytest
import yaml
from hypothesis import settings

pytest.register_assert_rewrite("support")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# No test may upload anything, whoever is logged in.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
for name in ("MLFLOW_TRACKING_URI", "TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL"):
    os.environ.pop(name, None)
# transformers reads this when it is imported, so it must be the same for all tests and for the warm server.
_MODULES_CACHE = tempfile.TemporaryDirectory(prefix="modules")
os.environ["HF_MODULES_CACHE"] = _MODULES_CACHE.name
os.environ["HF_ASSETS_CACHE"] = _MODULES_CACHE.name  # the images that are embedded in data
os.environ["COLUMNS"] = "400"  # or plans would be wrapped within the phrases that tests look for

REWARDS = """
def digits(completion):
    return sum(map(str.isdigit, completion)) / max(1, len(completion))
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as slow the integration tests and the tests that train whole runs, except those of the basic features."""
    for item in items:
        is_basic = item.path.stem in ("test_train", "test_health", "test_commands", "test_data")
        if not is_basic and ("integration" in item.path.parts or "project" in item.fixturenames):
            item.add_marker("slow")


def pytest_collectstart():
    gc.disable()  # the imports make many lasting objects, and almost no garbage


def pytest_collection_finish():
    import transformers

    transformers.logging.disable_progress_bar()
    gc.freeze()  # or every full collection would walk through all of torch and transformers
    gc.set_threshold(20_000)  # the tests build many small models, which would start a collection all the time
    gc.enable()


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device. `make test-gpu` emulates one")


@pytest.fixture
def quick_kernels(monkeypatch):
    """Use torch references in place of Triton's slow interpreter on the emulated GPU. A real GPU runs the kernels."""
    if not emulated_gpu.active:
        yield
        return
    from emulated_gpu.reference_kernels import references_for_kernels

    with references_for_kernels():
        yield
        # If the test has patched a kernel, undoing that later would put the reference back for all later tests.
        monkeypatch.undo()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from support.models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def warm_server():
    """The server behind `warm_start`."""
    from support.warm_start import running_server

    with running_server() as server:
        yield server


@pytest.fixture
def warm_start(warm_server, monkeypatch):
    """Commands and Ray workers that the test starts don't import torch again. See support/warm_start."""
    warm_server.enable(monkeypatch)
    return warm_server


@pytest.fixture
def project(tmp_path, monkeypatch, model_folder):
    from support.project import Project

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    project = Project(tmp_path)
    rows = [{"prompt": f"{a}+{b}=", "answer": str(a + b)} for a in (1, 12, 345, 6789) for b in (2, 30, 4)]
    project.write_rows("train.jsonl", rows[:6])
    project.write_rows("test.jsonl", rows[6:11])
    (tmp_path / "rewards.py").write_text(REWARDS)
    config = {
        "output": "run",
        "model": {"path": str(model_folder), "device": "cpu"},
        "data": {"train": "train.jsonl"},
        "reward": {"functions": ["rewards.py:digits"], "workers": 0},
        "rollout": {"samples_per_prompt": 4, "max_new_tokens": 6},
        "train": {"steps": 2, "prompts_per_step": 2, "lr": 1e-3},
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    return project
