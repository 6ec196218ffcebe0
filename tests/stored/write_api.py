"""Records the public interface of one release. Nothing that this script has written may ever be changed.

To add a release, put its source on PYTHONPATH and run `python tests/stored/write_api.py NAME`, which writes
`api-NAME.json`. The script uses only public names, and the tests call it to describe the present code.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pydantic

import rollgrove

MODULES = ["rollgrove", "rollgrove.rewards", "rollgrove.episodes", "rollgrove.compat.trl"]
# The verl front end writes this name into configs.
OTHER_NAMES = ["rollgrove.compat.verl.scorers:by_data_source"]
SPECIAL_METHODS = ("__fspath__",)
SMALLEST_CONFIG = {"model": {"path": "a/model"}, "data": {"train": "a/dataset"}, "reward": {"functions": ["exact"]}}
OPTIONAL_SECTIONS = ["model.lora={}", "ttrl.extractor=exact", "episode.environment=RunningTotal"]
# The schema has the choices of all other keys.
OTHER_CHOICES = {
    "algorithm.advantage": ["grpo", "rloo", "reinforce_pp", "reinforce_pp_baseline", "remax", "gae", "mine.py:ranks"],
    "algorithm.loss": ["clipped", "gspo", "cispo", "mine.py:reinforce"],
    "model.device": ["auto", "cpu", "cuda", "cuda:1"],
}
BUILTIN_DATA = [f"builtin:{name}/{split}" for name in ("arithmetic", "running-total") for split in ("train", "test")]

# A user's functions. Each takes every parameter that rollgrove fills by name, so a run fails if one is renamed.
USER_CODE = """
def single(completion, prompt, messages, answer, row, tokens, finish_reason, turns, environment_reward, environment):
    return {"score": sum(map(str.isdigit, completion)), "turns": len(turns)}

def group(completions, prompt, messages, answer, row, tokens, finish_reason, turns, environment_reward, environment):
    return [len(completion) for completion in completions]

def advantage(rewards, lengths):
    return rewards

def loss(logprobs, old_logprobs, advantages):
    return -advantages * logprobs

class Game:
    def reset(self, prompt, answer, row):
        return None

    def step(self, completion):
        return None, 1.0
"""
USER_CONFIG = {
    "output": "run",
    "model": {"path": "start", "device": "cpu"},
    "data": {"train": "rows.jsonl", "eval": "rows.jsonl"},
    "reward": {"functions": ["mine.py:single", "mine.py:group", "environment"], "workers": 0},
    "episode": {"environment": "mine.py:Game"},
    "algorithm": {"advantage": "mine.py:advantage", "loss": "mine.py:loss"},
    "rollout": {"samples_per_prompt": 4, "max_new_tokens": 40},
    "train": {"steps": 1, "prompts_per_step": 2},
}


def resolve(name):
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


def describe_object(value):
    """The parameters of a function. For a class, also its bases and its members."""
    if not inspect.isclass(value):
        return {"async": inspect.iscoroutinefunction(value), "parameters": _parameters(value)}
    ours = [base for base in value.__mro__ if base.__module__.startswith("rollgrove")]
    members = {}
    for name in sorted({name for base in ours for name in vars(base)}):
        member = inspect.getattr_static(value, name)
        if name.startswith(("_", "model_config")) and name not in SPECIAL_METHODS:
            continue
        if not dataclasses.is_dataclass(value) or name not in value.__dataclass_fields__:
            members[name] = describe_object(member) if inspect.isfunction(member) else {}
    bases = [base.__name__ for base in value.__mro__ if base not in ours]
    return {"bases": bases, "parameters": _constructor_parameters(value), "members": members}


def _parameters(function):
    """One string for each parameter: its kind, its name, and its default after an equals sign if it has one."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        # A caller never spells the name of *args or **kwargs.
        name = "*" if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) else parameter.name
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        described.append(f"{parameter.kind.name.lower()} {name}{default}")
    return described


def _constructor_parameters(cls):
    if not inspect.isfunction(cls.__init__):
        return []
    parameters = _parameters(cls.__init__)[1:]
    if cls.__name__ != "GRPOConfig":
        return parameters
    # The inherited fields change with the version of transformers, and so do the positions of all others.
    own = inspect.get_annotations(cls)
    by_name = [parameter.partition(" ")[2] for parameter in parameters]
    return parameters[:1] + [f"keyword_only {each}" for each in by_name if each.partition("=")[0] in own]


def command(*arguments, module="rollgrove"):
    """Runs `python -m MODULE ARGUMENTS` in this process, and returns what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, mock.patch("sys.argv", [module, *arguments]):
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, f"{module} {' '.join(arguments)} ended with status {stop.code}"
    return printed.getvalue()


def describe_command(line):
    """The flags and the positional arguments in the help of a command line, which begins with a module's name."""
    module, *arguments = line.split()
    text = command(*arguments, "--help", module=module)
    flags = []
    for spellings in re.findall(r"^  (-\S+(?: \S+)*)", text, re.MULTILINE):
        suffix = "" if spellings.split()[-1].startswith("-") else " VALUE"
        flags += [flag + suffix for flag in re.findall(r"(?<!\S)--?[\w-]+", spellings)]
    usage = " ".join(text.partition("\n\n")[0].split()).removeprefix("Usage:").removeprefix("usage:")
    usage = re.sub(r"\[OPTIONS\]|\[-.*", "", usage)
    # The names of the arguments are only wording. Their number, and which are optional or repeated, are not.
    positional = re.findall(r"\[?X(?: ?\.\.\.)?\]?(?:\.\.\.)?", re.sub(r"[A-Z][A-Z=_]+", "X", usage))
    return {"flags": sorted(flags), "arguments": positional}


def settings_of(section, prefix=""):
    """The attributes of a Config as JSON values, by dotted key. The key of a list's entry has the entry's index."""
    settings = {}
    for name in type(section).model_fields:
        value = getattr(section, name)
        if isinstance(value, pydantic.BaseModel):
            settings |= settings_of(value, f"{prefix}{name}.")
        elif isinstance(value, tuple) and value and isinstance(value[0], pydantic.BaseModel):
            for index, entry in enumerate(value):
                settings |= settings_of(entry, f"{prefix}{name}.{index}.")
        else:
            settings[prefix + name] = json.loads(json.dumps(value))
    return settings


def _choices():
    """Each key that takes one of several words, with those words."""
    schema = rollgrove.Config.model_json_schema()
    choices = dict(OTHER_CHOICES)
    for section, field in schema["properties"].items():
        definition = schema["$defs"].get(field.get("$ref", "").rpartition("/")[2], {})
        for name, key in definition.get("properties", {}).items():
            if "enum" in key.get("items", key):
                choices[f"{section}.{name}"] = key.get("items", key)["enum"]
    return choices


def _describe_configs():
    """The default settings, and for each recipe, preset and other choice, the settings that differ from them."""
    defaults = settings_of(rollgrove.load_config(SMALLEST_CONFIG))
    cases = [(line.split()[0], []) for line in command("recipes").splitlines()]
    cases += [(None, []), (None, OPTIONAL_SECTIONS)]
    for key, words in _choices().items():
        needed = ["algorithm.kl_coef=0.1"] if key.startswith("algorithm.kl_") else []
        cases += [(None, [*needed, f"{key}={word}"]) for word in words]
    described = []
    for recipe, overrides in cases:
        settings = settings_of(rollgrove.load_config(recipe or SMALLEST_CONFIG, overrides))
        changed = {key: value for key, value in settings.items() if key not in defaults or value != defaults[key]}
        absent = [key for key in defaults if key not in settings]
        described.append({"recipe": recipe, "overrides": overrides, "changed": changed, "absent": absent})
    every_key = rollgrove.load_config(SMALLEST_CONFIG, OPTIONAL_SECTIONS).model_dump(mode="json")
    return {"defaults": defaults, "cases": described, "every_key": every_key}


def describe_results():
    """The keys and attributes of all that a user gets back from a small run. It writes to the working directory."""
    shutil.copytree(Path(__file__).parent / "format-1" / "start", "start")
    rows = [{"prompt": f"{n}+1=", "answer": str(n + 1)} for n in range(2)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("mine.py").write_text(USER_CODE)
    Path("config.yaml").write_text(json.dumps(USER_CONFIG))

    plan = json.loads(command("plan", "config.yaml", "--json"))
    received = []
    run = rollgrove.train("config.yaml", callback=received.append)
    evaluation = rollgrove.evaluate(run)
    trl = importlib.import_module("rollgrove.compat.trl")
    args = trl.GRPOConfig("trl", use_cpu=True, bf16=False, report_to="none")
    trainer = trl.GRPOTrainer("start", lambda completions, **_: [0.0] * len(completions), args, rows * 4)
    results = {
        "plan --json": plan,
        "plan --json: budgets": plan["budgets"],
        "plan --json: algorithm": plan["algorithm"],
        "eval --json": json.loads(command("eval", "run", "--json")),
        "callback": received[0],
        "run folder": [path.name for path in run.path.iterdir()],
        "sample": json.loads((run.path / "rollouts/step-000001.jsonl").read_text().splitlines()[0]),
        "Run": dir(run),
        "Run.summary": run.summary,
        "Run.metrics": run.metrics[-1],
        "Evaluation": dir(evaluation),
        "Evaluation.scores": evaluation.scores,
        "evaluation folder": [path.name for path in evaluation.path.iterdir()],
        "GRPOTrainer": dir(trainer),
        "Interrupted": vars(rollgrove.Interrupted(2)),
    }
    described = {name: sorted(key for key in keys if key[0] not in "_.") for name, keys in results.items()}

    # A resumed run compares this fingerprint, so the built-in rows must stay as they are.
    builtin = ["episode.environment=RunningTotal", "reward.functions=environment", "output=unused", "data.eval=null"]
    for source in BUILTIN_DATA:
        plan = json.loads(command("plan", "config.yaml", *builtin, f"data.train={source}", "--json"))
        described[source] = [plan["data_fingerprint"]]
    return described


def main(target):
    names = [f"{module}:{name}" for module in MODULES for name in importlib.import_module(module).__all__]
    commands = re.findall(r"^  (\w+)", command("--help").partition("Commands:")[2], re.MULTILINE)
    lines = ["rollgrove", *(f"rollgrove {name}" for name in commands), "rollgrove.compat.verl"]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        interface = {
            "exports": {module: importlib.import_module(module).__all__ for module in MODULES},
            "objects": {name: describe_object(resolve(name)) for name in names + OTHER_NAMES},
            "commands": {line: describe_command(line) for line in lines},
            "config": _describe_configs(),
            "results": describe_results(),
        }
    with target.open("x") as file:
        file.write(json.dumps(interface, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(__file__).absolute().parent / f"api-{sys.argv[1]}.json")
