"""The docs' examples and the recipes, with a tiny model in place of each real one."""

import json
import re
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from support.models import save_tiny
from support.paths import ROOT
from support.vision_models import noise_png, save_tiny_vlm
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.main import get_command
from typer.testing import CliRunner

import rollgrove
from rollgrove import cli, recipes

PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = ("Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-Math-1.5B", "Qwen/Qwen2.5-7B-Instruct")
MOE = "Qwen/Qwen3-30B-A3B"
TUTORIAL = "first-run.md"


def blocks(page):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", PAGES[page])


def examples(language):
    found = [
        (page, text) for page in sorted(PAGES) if page != TUTORIAL for kind, text in blocks(page) if kind == language
    ]
    return [pytest.param(page, text, id=page) for page, text in found]


def commands(text):
    return [
        shlex.split(line.rstrip(" &"), comments=True)[1:] for line in text.splitlines() if line.startswith("rollgrove ")
    ]


def succeeds(*arguments):
    result = CliRunner().invoke(cli.app, arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def substitute_models(project, model_folder):
    """Link hub names to the tiny model. This works because a local folder is preferred to a hub name."""

    def substitute(*names):
        for path in map(Path, names):
            path.parent.mkdir(exist_ok=True)
            path.symlink_to(model_folder)

    substitute(*LARGE)
    return substitute


def test_the_first_run(project, substitute_models):
    substitute_models(SMALL)
    for language, text in blocks(TUTORIAL):
        if named := re.match(r"# (\w+\.(?:py|yaml))\n", text):
            Path(named[1]).write_text(text)
        elif language == "python":
            exec(text, {"__name__": "__main__"})
        for arguments in commands(text) if language == "sh" else ():
            succeeds(*arguments)
    summary = json.loads(Path("runs/slower/summary.json").read_text())
    assert (summary["parent"]["step"], summary["steps"]) == (4, 8)
    assert Path("report.html").exists() and Path("larger-model/README.md").exists()


@pytest.mark.parametrize(("page", "text"), examples("python"))
def test_python(page, text, project, substitute_models):
    substitute_models(SMALL)
    project.write_rows("train.jsonl", [{"prompt": "1+1=", "answer": "2", "secret": 2}] * 2)
    scope = {"__name__": "__main__", "rollgrove": rollgrove, "config": "config.yaml", "MODEL": SMALL, "torch": torch}
    exec(text, scope := scope | {"AutoModelForCausalLM": AutoModelForCausalLM, "AutoTokenizer": AutoTokenizer})
    if page == "rewards.md":
        project.train(reward=scope["short_and_right"])
    if page == "evaluation.md" and "score" in scope:
        project.train(reward=scope["score"])
    if "with_langchain" in scope:
        for name in ("with_agents_sdk", "with_langchain"):
            project.train("train.steps=1", "rollout.samples_per_prompt=2", f"output={name}", agent=scope[name])
    if "with_screenshot" in scope:
        scope["take_screenshot"] = lambda: noise_png(0)
        model = save_tiny_vlm(Path("vlm"))
        project.train("train.steps=1", "rollout.samples_per_prompt=2", model=model, agent=scope["with_screenshot"])
    if page == "algorithms.md":
        Path("mine.py").write_text(text)
        project.train(*re.findall(r"# (algorithm\.\S+)", text))
    assert list(project.path.rglob("model.safetensors")) or "GRPOTrainer" in scope


@pytest.mark.parametrize(("page", "text"), examples("yaml"))
def test_settings(page, text, project, substitute_models, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "key")
    Path("questions.jsonl").write_text('{"prompt": "1+1="}')
    Path("problems.csv").write_text("prompt,answer,subject\n1+1=,2,sums\n")
    Path("style.py").write_text("def brevity(completion, limit): return 0")
    Path("agent.py").write_text("import agents\ndef run(base_url, api_key): ...")
    thinking = Path(save_tiny("thinking")) / "chat_template.jinja"
    thinking.write_text("{% if enable_thinking %}?{% endif %}" + thinking.read_text())
    if MOE in text:
        save_tiny(MOE, "qwen3-moe")
    settings = yaml.safe_load(text)
    base = ["data=null", "reward=null"] if "tasks" in settings else ["reward.functions=exact"]
    config = rollgrove.load_config("config.yaml", ["model.path=thinking", *base], settings)
    Path("mine.yaml").write_text(yaml.safe_dump(config.for_saving()))
    if page == "vllm.md":  # its plan would need vLLM
        assert rollgrove.load_config("mine.yaml").vllm.args
    else:
        assert json.loads(succeeds("plan", "mine.yaml", "--json"))["steps"] == 2


@pytest.mark.parametrize(("page", "text"), [example for example in examples("sh") if commands(example.values[1])])
def test_commands_have_real_flags_and_settings(page, text, project):
    """Most need GPUs or servers, so they are only parsed."""
    for name, *arguments in commands(text):
        command = get_command(cli.app).commands[name]
        if name != "verl":
            parameters = command.make_context(name, arguments[: [*arguments, ">"].index(">")]).params
            config = arguments[0] if arguments and arguments[0] in recipes.names() else "config.yaml"
            assert rollgrove.load_config(config, parameters.get("overrides") or ())


@pytest.mark.real_model
@pytest.mark.parametrize("name", recipes.names())
def test_every_recipe_passes_plan(name, project, substitute_models):
    gsm8k = {"question": "1+1=", "answer": "1+1=<<1+1=2>>2\n#### 2"}
    math = {"problem": "1+1=", "solution": r"It is $\boxed{2}$.", "answer": "2", "subject": "Algebra", "level": 1}
    for file, row in {
        "openai/gsm8k/main/train.parquet": gsm8k,
        "openai/gsm8k/main/test.parquet": gsm8k,
        "HuggingFaceH4/MATH-500/test.parquet": math,
    }.items():
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist([row] * 70), file)
    Path("openai/gsm8k/README.md").write_text("---\nconfigs:\n- config_name: main\n  data_dir: main\n---\n")
    teacher = [f"teacher.path={SMALL}"] if rollgrove.load_config(name).teacher else []  # the recipe's must be trained
    plan = json.loads(succeeds("plan", name, "--json", *teacher))
    assert plan["steps"] > 1 and plan["eval_prompts"] >= 64 and not plan["rows_dropped"]
