"""Stores runs whose data a later release reads differently. What it has written may never be changed.

`reading-49cc34d/` was written with that commit's source on PYTHONPATH, by
`python tests/stored/write_reading_runs.py reading-49cc34d`. Each run has made one step, from the model in
`prompts-49cc34d/start`. The tests call `write_data` and `arguments` too.
"""

import contextlib
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import rollgrove

STORED = Path(__file__).absolute().parent
prompt_runs = runpy.run_path(str(STORED / "write_prompt_runs.py"))
# The first words of each prompt, the file's encoding, the text after the rows, and the extra settings, by run.
RUNS = {
    "cp1251": ("Сколько будет", "cp1251", "", {}),
    "cp1252": ("Combien coûte", "cp1252", "", {}),
    "totals": ("What is", "utf-8", "Total,10\n", {}),
    "calculator": ("What is", "utf-8", "", {"episode.tools": "calculator"}),
}


def write_data(name, numbers=range(4)):
    words, encoding, end, _ = RUNS[name]
    rows = "".join(f"{words} {n}+1?,{n + 1}\n" for n in numbers)
    Path(f"{name}.csv").write_text(f"prompt,answer\n{rows}{end}", encoding)


def arguments(name):
    settings, objects = prompt_runs["arguments"]("dated")
    tokenizer = objects["tokenizer"]
    tokenizer.chat_template = prompt_runs["TEMPLATE"].partition("{% endif %}")[2]  # no support for tools
    settings |= {"data.train": f"{name}.csv", "output": name} | RUNS[name][-1]
    return settings, {"model": objects["model"], "tokenizer": tokenizer}


def main(target):
    with tempfile.TemporaryDirectory(prefix="rollgrove-") as folder, contextlib.chdir(folder):
        shutil.copytree(STORED / "prompts-49cc34d" / "start", "start")
        for name in RUNS:
            write_data(name)
            settings, objects = arguments(name)
            rollgrove.train(None, settings, **objects)
            left_out = shutil.ignore_patterns("report.html", ".lock", "logs", "model")
            shutil.copytree(name, target / name, ignore=left_out)


if __name__ == "__main__":
    main(STORED / sys.argv[1])
