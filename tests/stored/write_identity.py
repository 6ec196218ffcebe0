"""Records the experiment, the SLURM folder and the `eval/test_id` that commit 49cc34d computed for a few configs.

It imports that commit's internal modules, so it runs only with that commit's source on PYTHONPATH.
"""

import importlib
import json
import os
from pathlib import Path

import rollgrove

SMALLEST = {"model": {"path": "a/model"}, "data": {"train": "a/dataset"}, "reward": {"functions": ["exact"]}}
JUDGE = {"url": "http://localhost:8000/v1", "model": "my-judge", "retries": 2}
CONFIGS = {
    "smallest": SMALLEST,
    "async ppo": SMALLEST | {"algorithm": {"name": "ppo", "kl_coef": 0.1}, "rollout": {"max_staleness": 2}},
    "adapter": SMALLEST | {"model": {"path": "a/model", "lora": {"adapter": "/adapters/mine"}}, "ttrl": {}},
    "everything": {
        "seed": 3,
        "model": {"path": "a/model", "lora": {"rank": 4, "merge": False}, "overrides": {"rope_theta": 1e6}},
        "data": {"train": "a/dataset", "system_prompt": "Be brief."},
        "reward": {
            "functions": [
                {"function": "/code/mine.py:score", "name": "mine", "arguments": {"answer": ["answer"]}},
                {"function": "judge", "weight": 0.5, "concurrency": 4, "kwargs": JUDGE},
            ]
        },
        "rollout": {"stop": ["</answer>"], "workers": 2},
        "episode": {"tools": ["/code/mine.py:lookup"], "environment": {"function": "/code/mine.py:Game"}},
        "algorithm": {"name": "dapo"},
        "ttrl": {"extractor": {"function": "choice", "kwargs": {"letters": "ABCD"}}, "early_stop": True},
        "train": {"steps": 5, "warmup_steps": 2},
        "eval": {"every": 3, "temperature": 0.6, "samples_per_prompt": 4},
    },
}

if __name__ == "__main__":
    identity = importlib.import_module("rollgrove.runs.identity")
    evaluation = importlib.import_module("rollgrove.evaluation")
    os.environ["SLURM_JOB_ID"] = "42"
    recorded = {}
    for name, tree in CONFIGS.items():
        config = rollgrove.Config.model_validate(tree)
        recorded[name] = {
            "config": tree,
            "experiment": identity.experiment(config),
            "folder": str(identity.default_output(config, ["a/model", "a fingerprint", None])),
            "test_id": evaluation.comparison_id(config, []),
        }
    with Path(__file__).with_name("identity-49cc34d.json").open("x") as file:
        file.write(json.dumps(recorded, indent=1) + "\n")
