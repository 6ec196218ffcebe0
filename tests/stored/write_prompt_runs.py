"""Stores runs whose prompts a later release renders or hashes differently. What it has written may never be changed.

`prompts-49cc34d/` was written with that commit's source on PYTHONPATH, by
`python tests/stored/write_prompt_runs.py prompts-49cc34d`. Each run is a SLURM job that has made one step. The tests
call `arguments` and `train` too.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import rollgrove

START_DATE = datetime(2026, 3, 14, 15, 9)
TOKENS = ["<end>", "\n", *map(chr, range(32, 127))]
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}<end>{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking %}?{% endif %}{% endif %}"
)
DATED_TEMPLATE = "Today is {{ strftime_now('%d %b %Y') }}.<end>" + TEMPLATE
# The extra settings of each run, by its job id.
RUNS = {
    "tools": {"data.chat_template_kwargs.thinking": False},
    "dated": {},
    "objects": {},
}


class Board:
    def __init__(self, size):
        self.cells = [0] * size


def rows_of(job):
    rows = [{"prompt": f"{n}+1=", "answer": str(n + 1)} for n in range(4)]
    if job == "tools":
        return [row | {"tools": [{"type": "function", "function": {"name": "add"}}]} for row in rows]
    if job == "objects":
        return [row | {"board": Board(3), "moves": {"left", "right", "up"}} for row in rows]
    return rows


def arguments(job, rows=None):
    """The config and the keyword arguments of a run. The model is an object, so that no path is in the job's hash."""
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(TOKENS)}, []))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(TOKENS[:1])
    template = DATED_TEMPLATE if job == "dated" else TEMPLATE
    settings = {
        "model.device": "cpu",
        "reward.functions": "exact",
        "reward.workers": 0,
        "rollout.samples_per_prompt": 2,
        "rollout.max_new_tokens": 2,
        "train.prompts_per_step": 2,
        "train.steps": 1,
    }
    objects = {
        "model": AutoModelForCausalLM.from_pretrained("start"),
        "tokenizer": PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template),
        "data": rows or rows_of(job),
        "eval_data": rows_of(job)[:1],
    }
    return settings | RUNS[job], objects


def train(job, overrides=None, rows=None):
    settings, objects = arguments(job, rows)
    with mock.patch.dict(os.environ, SLURM_JOB_ID=job):
        return rollgrove.train(None, settings | (overrides or {}), **objects)


def main(target):
    with tempfile.TemporaryDirectory(prefix="rollgrove-") as folder, contextlib.chdir(folder):
        sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = LlamaConfig(
            vocab_size=len(TOKENS), bos_token_id=None, eos_token_id=0, tie_word_embeddings=True, **sizes
        )
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained("start")
        with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
            clock.now.return_value = START_DATE
            for job in RUNS:
                train(job)
        left_out = shutil.ignore_patterns("report.html", ".lock", "logs", "README.md")
        shutil.copytree(folder, target, ignore=left_out)


if __name__ == "__main__":
    main(Path(__file__).absolute().parent / sys.argv[1])
