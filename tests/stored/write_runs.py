"""Stores runs of one release, for later releases to open. Nothing that this script has written may ever be changed.

To add a release, put its source on PYTHONPATH and run `python tests/stored/write_runs.py NAME`. The folder NAME gets:

- the inputs: `start/` (a tiny model), `train.jsonl`, `held-out.jsonl` and `rewards.py`;
- one folder for each of RUNS and TRL_RUNS, as the release left it after step 2 of 4;
- `expected/`: the metrics, the order of the prompts and the weights that the release got after step 2.

The runs are made in a temporary folder that is then deleted, so the absolute paths in them lead nowhere, as in a run
that was copied from another machine. The script uses only public names, and the tests call it too.
"""

import contextlib
import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from transformers import TrainerCallback

import rollgrove
from rollgrove.compat.trl import GRPOConfig, GRPOTrainer

STOP_STEP = 2
LAST_STEP = 4
SETTINGS = {
    "model": {"path": "start", "device": "cpu"},
    "data": {"train": "train.jsonl", "eval": "held-out.jsonl"},
    "reward": {"functions": ["rewards.py:digits"], "workers": 0},
    "rollout": {"samples_per_prompt": 4, "max_new_tokens": 4},
    "train": {"steps": LAST_STEP, "prompts_per_step": 2, "lr": 1e-2},
    "eval": {"every": 2, "samples_per_prompt": 2, "temperature": 1.0},
}
RUNS = {
    "sync": ["log.trackers=[tensorboard]", "train.schedule=cosine", "train.prompts_per_update=1"],
    "async": ["rollout.max_staleness=2"],
    "lora-kl": ["model.lora.rank=2", "algorithm.kl_coef=0.1", "algorithm.kl_target=0.01", "algorithm.kl_horizon=16"],
    "ppo": ["algorithm.name=ppo", "critic.lr=1e-2"],
    # This run is not interrupted. It ends after step 2, so it has an adapter/ folder.
    "finished": ["model.lora={rank: 2, merge: false}"],
}
TRL_RUNS = ["trl", "trl-lora"]
REWARDS = "def digits(completion):\n    return sum(map(str.isdigit, completion))\n"


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def prompt_order(run):
    """The step and the row of each group that the run in this folder has trained on."""
    samples = [sample for path in sorted(run.glob("rollouts/*")) for sample in read_lines(path)]
    return [[sample["step"], sample["row_index"]] for sample in samples if sample["sample"] == 0]


def count_digits(completions, **_):
    return [float(sum(map(str.isdigit, completion))) for completion in completions]


def trl_trainer(name, output, callbacks=()):
    """A TRL program, with LoRA if `name` says so."""
    adapter = None
    if name == "trl-lora":
        from peft import LoraConfig

        adapter = LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    args = GRPOConfig(
        output,
        max_steps=LAST_STEP,
        save_steps=STOP_STEP,
        logging_steps=1,
        learning_rate=1e-2,
        beta=0.1,
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=4,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    rows = read_lines("train.jsonl")
    return GRPOTrainer("start", count_digits, args, rows, callbacks=list(callbacks), peft_config=adapter)


def after_first_resumed_step(metrics):
    return metrics["step"] > STOP_STEP


def _interrupt(metrics):
    if metrics["step"] == STOP_STEP:
        signal.raise_signal(signal.SIGTERM)


class _InterruptTrl(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        _interrupt({"step": state.global_step})


def _write_inputs():
    shutil.copytree(Path(__file__).parent / "format-1" / "start", "start")
    rows = [json.dumps({"prompt": f"{n}+1=", "answer": str(n + 1)}) + "\n" for n in range(8)]
    Path("train.jsonl").write_text("".join(rows[:6]))
    Path("held-out.jsonl").write_text("".join(rows[6:]))
    Path("rewards.py").write_text(REWARDS)


def _write_expected(name, weights_folder, content):
    (weights,) = Path(weights_folder).glob("*.safetensors")
    shutil.copy(weights, f"expected/{name}.safetensors")
    Path(f"expected/{name}.json").write_text(json.dumps(content) + "\n")


def _write_run(name):
    overrides = [*RUNS[name], f"output={name}"]
    if name == "finished":
        rollgrove.train(SETTINGS, [*overrides, f"train.steps={STOP_STEP}"])
    else:
        with contextlib.suppress(rollgrove.Interrupted):
            rollgrove.train(SETTINGS, overrides, callback=_interrupt)
    assert [path.name for path in Path(name).glob("checkpoints/*")] == [f"step-{STOP_STEP:06}"]
    rollgrove.evaluate(name)

    reference = rollgrove.train(SETTINGS, [*overrides, f"output=scratch/{name}"])
    order = prompt_order(reference.path)
    if name == "async":
        # An asynchronous run depends on timing. Only the first step after a resume is repeatable, because all of its
        # samples come from the checkpoint's weights. So the reference is this release's own resume, for one step.
        shutil.copytree(name, "scratch/resumed")
        reference = rollgrove.train("scratch/resumed", callback=after_first_resumed_step)
    metrics = [record for record in reference.metrics if record["step"] > STOP_STEP]
    weights = reference.adapter_path if reference.config.model.lora else reference.model_path
    _write_expected(name, weights, {"metrics": metrics, "prompt_order": order, "summary": reference.summary})


def _write_trl_run(name):
    with contextlib.suppress(rollgrove.Interrupted):
        trl_trainer(name, name, [_InterruptTrl()]).train()
    assert [path.name for path in Path(name).glob("checkpoint-*")] == [f"checkpoint-{STOP_STEP}"]

    # A new adapter is random, so the reference is this release's own resume from a copy.
    if name == "trl-lora":
        shutil.copytree(name, f"scratch/{name}")
    reference = trl_trainer(name, f"scratch/{name}")
    reference.train(resume_from_checkpoint=name == "trl-lora")
    reference.save_model(f"scratch/{name}-result")
    _write_expected(name, f"scratch/{name}-result", {"log_history": reference.state.log_history[:LAST_STEP]})


def main(target):
    with tempfile.TemporaryDirectory(prefix="rollgrove-") as folder, contextlib.chdir(folder):
        _write_inputs()
        Path("expected").mkdir()
        for name in RUNS:
            _write_run(name)
        for name in TRL_RUNS:
            _write_trl_run(name)
        # rollgrove never reads these back. Reports are large, and TensorBoard's files are named after the host.
        left_out = shutil.ignore_patterns("scratch", "report.html", "tensorboard", ".lock", "README.md", "__pycache__")
        shutil.copytree(folder, target, ignore=left_out)


if __name__ == "__main__":
    main(Path(__file__).absolute().parent / sys.argv[1])
