import sys
import threading

import numpy as np
import pytest

from rollgrove import InputError


@pytest.mark.parametrize("wrap", [bool, np.bool_])
def test_a_callback_gets_each_record_on_the_callers_thread_and_can_stop(project, wrap):
    seen = []

    def callback(record):
        assert threading.current_thread() is threading.main_thread()
        seen.append(record)
        return wrap(record["step"] == 2) or 17

    settings = ["train.steps=4", "data.eval=test.jsonl", "eval.every=2"]
    run = project.train(*settings, callback=callback)
    assert seen == run.metrics[1:] and "eval/reward" in seen[1]
    assert (run.summary["steps"], run.summary["stop_reason"]) == (2, "callback") and run.model_path.is_dir()
    project.train(*settings), project.train(*settings, "output=unbroken")
    assert project.weights("run").equal(project.weights("unbroken"))


def test_an_async_callback_and_one_that_raises(project):
    async def stop(_):
        return True

    assert project.train("output=async", callback=stop).summary["steps"] == 1
    with pytest.raises(KeyError, match="rewrd"):
        project.train(callback=lambda record: record["rewrd"])
    assert (project.path / "run/checkpoints/step-000001").is_dir()
    for step, callback in enumerate((lambda _: next(iter(())), lambda _: sys.exit()), 2):
        with pytest.raises(RuntimeError, match=r"it raised (StopIteration|SystemExit)"):
            project.train("train.steps=4", callback=callback)
        assert (project.path / f"run/checkpoints/step-00000{step}").is_dir()


@pytest.mark.parametrize("callback", [lambda: None, lambda step, metrics: None, [print]])
def test_a_callback_that_cannot_be_called_is_refused(project, callback):
    with pytest.raises(InputError, match="function of one argument"):
        project.train(callback=callback)
