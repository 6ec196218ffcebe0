"""`rollgrove export`. The expected logits come from a checkpoint's tensors, through transformers and peft alone."""

import errno
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import peft
import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file
from support.lora import save_trained_adapter
from support.models import CHAT_TEMPLATE, EOS, edit_config, save_tiny, tiny_model, tiny_tokenizer
from support.paths import ROOT
from support.project import invoke
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import rollgrove
from rollgrove import InputError, Interrupted, RunError
from rollgrove.checkpoint import conversion, model_files
from rollgrove.config import yaml_text
from rollgrove.orchestrator.loop import TrainingLoop
from rollgrove.runs import checkpoints, files
from rollgrove.runs.folder import RunFolder
from rollgrove.runs.lock import locked

TOKENS = torch.tensor([[2, 5, 14, 6, 15, 0, 3, 7, 24]])
STORED = ROOT / "tests/stored"
KEEP_ALL = "checkpoint={every: 1, keep: null}"


def read_tensors(folder):
    return {name: tensor for path in Path(folder).glob("*.safetensors") for name, tensor in load_file(path).items()}


def at_step(model, run, step, **lora):
    """Return `model` with the policy's weights of a checkpoint. `lora` has the arguments of `peft.LoraConfig`."""
    tensors = read_tensors(f"{run}/checkpoints/step-{step:06}")
    weights = {key[7:]: value for key, value in tensors.items() if key.startswith("weight/") and "critic/" not in key}
    if lora:
        peft.inject_adapter_in_model(peft.LoraConfig(**{"target_modules": "all-linear"} | lora), model)
    parameters = {name.replace(".modules_to_save.default", ""): weight for name, weight in model.named_parameters()}
    for name, weight in weights.items():
        parameters[name].data.copy_(weight)
    return model.eval()


def load(folder):
    if Path(folder, "adapter_config.json").exists():
        return peft.AutoPeftModelForCausalLM.from_pretrained(os.fspath(folder))
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    return model


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual(TOKENS).logits, expected(TOKENS).logits, rtol=0, atol=1e-4)


def names_in(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in (Path(folder), *Path(folder).rglob("*"))}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Read the tiny models' embeddings in several parts, as those of a real model are."""
    monkeypatch.setattr(conversion, "PIECE_BYTES", 1000)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("trained")
    config = {
        "output": str(folder / "run"),
        "model": {"path": str(model_folder), "device": "cpu"},
        "reward": {"workers": 0},
        "rollout": {"samples_per_prompt": 4, "max_new_tokens": 4},
        "train": {"steps": 2, "prompts_per_step": 2, "lr": 0.01},
    }
    rows = [{"prompt": "1+1="}, {"prompt": "1+2="}]
    return rollgrove.train(config, [KEEP_ALL], data=rows, reward=lambda completion: sum(completion.encode()) % 7).path


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """A run with the checkpoints of steps 1 and 2, in the folder `run` of the working directory."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(trained, tmp_path / "run")


@pytest.mark.parametrize(("family", "algorithm"), [("llama-tied", "ppo"), ("mixtral", "grpo"), ("gpt2", "grpo")])
def test_an_earlier_step_loads_with_its_logits(project, monkeypatch, family, algorithm):
    run = project.train(f"model.path={save_tiny(Path('base'), family)}", f"algorithm.name={algorithm}", KEEP_ALL)
    for name in ("train.jsonl", "rewards.py"):
        Path(name).unlink()
    shutil.rmtree("base")
    monkeypatch.chdir(run.path / "rollouts")
    result = rollgrove.export("..:1", project.path / "out", max_shard_size="20KB")

    assert_same_logits(load(result), at_step(tiny_model(family), run.path, 1))
    assert read_tensors(result).keys() == read_tensors(run.model_path).keys()
    shards = list(result.path.glob("*.safetensors"))
    assert len(shards) > 2 and all(
        sum(t.nbytes for t in load_file(p).values()) <= 20_000 or len(load_file(p)) == 1 for p in shards
    )
    assert (result.step, result.kind, result.dtype, result.warnings) == (1, "model", "fp32", [])


@pytest.mark.parametrize(
    ("family", "saved"),
    [("llama-tied", None), ("llama-tied", ["embed_tokens", "norm"]), ("gpt2", None), ("mixtral", None)],
)
def test_the_adapter_and_the_merged_model_have_the_logits_of_the_step(project, family, saved):
    lora = {"rank": 2, "modules_to_save": saved}
    project.train(
        f"model.path={save_tiny(Path('base'), family)}", f"model.lora={json.dumps(lora)}", "train.lr=0.02", KEEP_ALL
    )
    targets = json.loads(Path("run/adapter/adapter_config.json").read_text())["target_modules"]
    options = {"target_modules": targets, "modules_to_save": saved, "fan_in_fan_out": family == "gpt2"}
    expected = at_step(tiny_model(family), "run", 1, r=2, lora_alpha=4, **options)
    assert (expected(TOKENS).logits - tiny_model(family)(TOKENS).logits).abs().max() > 0.01

    assert_same_logits(load(rollgrove.export("run:1", "merged")), expected)
    assert_same_logits(load(rollgrove.export("run:1", "adapter", merged=False)), expected)
    assert Path("merged/config.json").exists() and not Path("adapter/config.json").exists()


def test_a_4_bit_base_is_merged_as_it_was_trained(project):
    run = project.train("model.lora={rank: 2, quantize: true}")
    torch.testing.assert_close(read_tensors(rollgrove.export(run, "out")), read_tensors(run.model_path), rtol=0, atol=0)
    assert "NF4" in rollgrove.export(run, "adapter", merged=False).warnings[0]
    assert "NF4" in Path("adapter/README.md").read_text()


def test_a_continued_adapter_on_a_base_that_unties_its_head(project):
    base = save_tiny(Path("base"), dtype=torch.bfloat16)
    edit_config(base, tie_word_embeddings=True)  # the files have two different weights, so they stay apart
    torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    save_trained_adapter("start", use_rslora=True)
    run = project.train("model.path=base", "model.lora={adapter: start, merge: false}")
    shutil.rmtree("start")
    expected = at_step(tiny_model().bfloat16().float(), "run", 2, r=3, use_rslora=True)
    expected.model.rotary_emb = tiny_model().model.rotary_emb
    assert rollgrove.export(run, "default").kind == "adapter"
    assert_same_logits(load(rollgrove.export(run, "merged", merged=True)), expected)


def test_the_adapter_that_a_run_continued_may_change_or_be_deleted(project):
    save_trained_adapter("start")
    project.train("model.lora.adapter=start", "train.steps=1")
    expected = load("run/model")
    shutil.rmtree("run/adapter")  # an unfinished run has none
    save_trained_adapter("start", lora_alpha=64)
    assert_same_logits(load(rollgrove.export("run", "changed")), expected)
    shutil.rmtree("start")
    assert_same_logits(load(rollgrove.export("run", "deleted", merged=False)), expected)
    assert "continued the adapter `start`" in Path("deleted/README.md").read_text()


def test_a_config_from_python_that_is_too_large_for_a_file_still_trains(project, monkeypatch):
    config = rollgrove.load_config("config.yaml", ["train.steps=1"])
    monkeypatch.setattr(yaml_text, "_MAX_VALUES", 20)
    assert rollgrove.train(config).model_path.exists()


def test_a_branch_does_not_keep_the_model_files_of_an_earlier_attempt(project, run, monkeypatch):
    other = save_tiny(Path("other"), rms_norm_eps=0.5)
    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "_train_step", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            project.train("output=branch", f"model.path={other}")
    project.train("output=branch", branch_from="run:1")
    shutil.rmtree(run)
    assert_same_logits(load(rollgrove.export("branch", "out")), load("branch/model"))


def test_the_base_model_is_verified_and_can_be_named(project):
    project.train(f"model.path={save_tiny(Path('base'))}", "model.lora.rank=2")
    Path("base").rename("moved")
    with pytest.raises(InputError, match=r"base.*--base-model"):
        rollgrove.export("run", "out")
    save_tiny(Path("base"), seed=1)
    with pytest.raises(InputError, match="base is not the model that the run started from"):
        rollgrove.export("run", "out")
    assert "could not be verified" in rollgrove.export("run", "adapter", merged=False).warnings[0]
    assert_same_logits(load(rollgrove.export("run", "out", base_model="moved")), load("run/model"))

    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("alpha: null", "alpha: 64"))
    with pytest.raises(InputError, match=r"edited after training: model\.lora"):
        rollgrove.export("run", "other")


def test_frozen_weights_come_from_the_files_of_a_model_object(project, model_folder):
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.bfloat16)
    model.model.layers[0].requires_grad_(False)
    run = project.train(model=model)
    torch.testing.assert_close(read_tensors(rollgrove.export(run, "out")), read_tensors(run.model_path), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_the_weights_are_rounded_once(run, dtype):
    result = rollgrove.export(run, "out", dtype=dtype)
    model = load(result)
    assert model.dtype == {"bf16": torch.bfloat16, "fp16": torch.float16}[dtype] and not result.warnings
    expected = at_step(tiny_model(), run, 2).to(model.dtype)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("lora", ["null", "{rank: 2}"])
def test_a_change_that_is_rounded_away_gets_a_warning(project, capsys, lora):
    project.train("train.lr=1e-6", f"model.lora={lora}", "model.export_dtype=bf16", "train.steps=1")
    capsys.readouterr()
    (warning,) = rollgrove.export("run", "out").warnings
    assert "rounding to bf16 loses much" in warning and "export it in fp32" in capsys.readouterr().err
    assert not rollgrove.export("run", "exact", dtype="fp32").warnings


def test_an_overflow_in_fp16_is_an_error(project):
    project.train("train.lr=1e6", "train.steps=1")
    with pytest.raises(RunError, match=r"can't be saved in fp16: .*Export it in bf16"):
        rollgrove.export("run", "new/out", dtype="fp16")
    assert not list(Path("new").iterdir())


def test_a_running_and_then_failed_run_is_exported_with_its_settings(project):
    base = save_tiny(Path("base"))
    template = CHAT_TEMPLATE.replace("<eos>", "<user>").replace("<user>{{", "?{{")
    (base / "chat_template.jinja").write_text(template)
    GenerationConfig(do_sample=True, top_k=7, eos_token_id=EOS).save_pretrained(base)

    def export_then_fail(metrics):
        if metrics["step"] == 1:
            before = snapshot("run/checkpoints")
            rollgrove.export("run", "running")
            assert snapshot("run/checkpoints") == before
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        project.train("model.path=base", "model.overrides={rope_theta: 50}", KEEP_ALL, callback=export_then_fail)
    before = snapshot("run")
    rollgrove.export("run", "failed")
    assert snapshot("run") == before and not Path("run/model").exists()

    expected = at_step(tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 50.0}), "run", 1)
    for folder in ("running", "failed"):
        model = load(folder)
        assert_same_logits(model, expected)
        assert (model.generation_config.eos_token_id, model.generation_config.top_k) == ([EOS, 2], 7)
        assert AutoTokenizer.from_pretrained(folder).chat_template == template


def test_an_unfinished_run_of_python_objects_has_their_config_and_template(project):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = f"?{CHAT_TEMPLATE}"

    def export(metrics):
        rollgrove.export("run", "out")

    project.train("train.steps=1", model=tiny_model(vocab_size=40), tokenizer=tokenizer, callback=export)
    assert_same_logits(load("out"), at_step(tiny_model(vocab_size=40), "run", 1))
    assert AutoTokenizer.from_pretrained("out").chat_template == tokenizer.chat_template


def test_embeddings_that_a_script_has_resized_are_kept_from_the_start(project):
    model = AutoModelForCausalLM.from_pretrained(save_tiny(Path("base"), "llama-tied"))
    model.resize_token_embeddings(28, mean_resizing=False)
    project.train("train.steps=1", "model.lora={rank: 2, modules_to_save: [embed_tokens]}", model=model)
    for name in ("model", "adapter"):
        Path("run", name).rename(name)  # a failed run has neither
    for name in ("model", "adapter"):
        result = rollgrove.export("run", f"exported-{name}", merged=name == "model")
        torch.testing.assert_close(read_tensors(result), read_tensors(name), rtol=0, atol=0)


def test_a_checkpoint_that_is_deleted_while_it_is_read(run, monkeypatch):
    expected = at_step(tiny_model(), run, 2)
    write = model_files.ModelWriter.write

    def prune_and_write(writer, tensors):
        files.remove(run / "checkpoints/step-000002")
        write(writer, tensors)

    monkeypatch.setattr(model_files.ModelWriter, "write", prune_and_write)
    assert_same_logits(load(rollgrove.export("run:2", "out")), expected)


@pytest.mark.parametrize("keeps_older", [False, True])
def test_a_checkpoint_that_is_replaced_while_it_is_verified(run, monkeypatch, keeps_older):
    if keeps_older:  # as checkpoint.keep_best does
        shutil.copytree(run / "checkpoints/step-000001", run / "checkpoints/step-000000")
    newer = (run / "checkpoints/step-000002").rename("newer")
    first_mismatch = checkpoints.first_mismatch

    def save_and_prune(folder, checksums):
        if newer.exists():
            newer.rename(run / "checkpoints/step-000002")
            files.remove(run / "checkpoints/step-000001")
        return first_mismatch(folder, checksums)

    monkeypatch.setattr(checkpoints, "first_mismatch", save_and_prune)
    result = rollgrove.export("run", "out")
    assert (result.step, result.warnings) == (2, [])


def test_pruning_survives_a_file_that_nfs_keeps_open(run, monkeypatch):
    unlink = os.unlink

    def busy(path, **options):
        if "tensors" in str(path):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", busy)
        files.remove(run / "checkpoints/step-000001")
    assert [step for step, _ in RunFolder(run).list_steps("checkpoints")] == [2]


def test_a_missing_model_config_is_named_with_a_cure_that_works(run):
    (run / "tokenizer/model_config.json").unlink()
    with pytest.raises(InputError, match=r"model_config\.json is damaged: it is missing.*move .*tokenizer away"):
        rollgrove.export("run", "out")
    (run / "tokenizer").rename("away")
    assert_same_logits(load(rollgrove.export("run", "out")), load("run/model"))


def test_a_damaged_checkpoint_is_never_exported(run):
    path = run / "checkpoints/step-000002/tensors-0000.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(path).items()}, path, {"format": "pt"})
    with pytest.raises(InputError, match="step-000002 is damaged"):
        rollgrove.export("run:2", "out")
    result = rollgrove.export("run", "out")
    assert result.step == 1 and "step-000002 is damaged" in result.warnings[0]


@pytest.mark.parametrize(
    ("release", "name", "is_lora"),
    [
        ("49cc34d", "ppo", False),
        ("49cc34d", "finished", True),
        ("49cc34d", "trl/rollgrove/*", False),
        ("format-1", "parts", True),
    ],
)
def test_a_run_of_version_1(tmp_path, release, name, is_lora):
    (run,) = (STORED / release).glob(name)
    expected = at_step(load(STORED / release / "start"), run, 2, **({"r": 2, "lora_alpha": 4} if is_lora else {}))
    result = rollgrove.export(run, tmp_path / "out")
    assert_same_logits(load(result), expected)
    assert AutoTokenizer.from_pretrained(result).chat_template


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing(run, monkeypatch, signum):
    monkeypatch.setattr(model_files.ModelWriter, "finish", lambda *_: signal.raise_signal(signum))
    with pytest.raises(Interrupted):
        rollgrove.export("run", "out")
    assert names_in() == ["run"]


@pytest.mark.parametrize("limit", [1000, 30_000], ids=["in the tokenizer", "in the weights"])
def test_a_failed_write_leaves_nothing(run, limit):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(RunError, match=r"out can't be written: .*File too large"):
            rollgrove.export("run", "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names_in() == ["run"]


def test_what_a_killed_export_left_is_removed_but_not_that_of_a_live_one(run):
    staging = files.temporary_path(Path("out"), "new")
    (staging / "content").mkdir(parents=True)
    (staging / "content/model-00001-of-00002.safetensors").touch()
    with locked(staging), pytest.raises(InputError, match="another process is writing"):
        rollgrove.export("run", "out")
    assert list((staging / "content").iterdir())
    assert "model-00001-of-00002.safetensors" not in rollgrove.export("run", "out").files
    assert names_in() == ["out", "run"]


def test_an_output_that_appears_meanwhile_is_kept(run, monkeypatch):
    Path("out").mkdir()
    monkeypatch.setattr(files, "sync_all", lambda _: Path("out/mine").touch())
    with pytest.raises(InputError, match="never overwritten"):
        rollgrove.export("run", "out")
    assert names_in("out") == ["mine"] and names_in() == ["out", "run"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run:7 out", "Saved steps: 1, 2"),
        ("run:best out", "checkpoint.keep_best"),
        ("nothing out", "not the folder of a run"),
        ("run run", "never overwritten"),
        ("run run/run.json", "never overwritten"),
        ("run run/checkpoints/step-000003", "belongs to the run"),
        ("run out --dtype int8", "Use bf16, fp16 or fp32"),
        ("run out --adapter", "has no LoRA adapter"),
        ("run out --max-shard-size 5", "such as 5GB"),
        ("run out --base-model run/rollouts", "no folder or hub model of that name has weights"),
    ],
)
def test_bad_input_is_refused(run, arguments, message):
    before = snapshot(".")
    result = invoke("export", *arguments.split())
    assert result.exit_code == 2 and message in result.stderr
    assert snapshot(".") == before


def test_the_command_prints_json_for_the_best_step(run):
    (run / "best.json").write_text(json.dumps({"format": 1, "step": 1, "metric": "reward/mean", "value": 3}))
    printed = json.loads(invoke("export", "run:best", "out", "--dtype", "bf16", "--json").stdout)
    assert (printed["step"], printed["dtype"], printed["path"]) == (1, "bf16", str(Path("out").resolve()))
    assert printed["files"] == names_in("out")
    card = Path("out/README.md").read_text()
    assert "selected as the best by `reward/mean`" in card and "Step 1 was not evaluated" in card


def test_the_card_has_the_scores_of_its_step_and_nothing_private(project, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "Zq81-in-the-environment")
    Path("mine.py").write_text("def odd(completion, password): return sum(completion.encode()) % 7")
    hostile = "```\n<script>x</script> ![a](b) \x1b[2J Zq81-in-the-environment"
    reward = {"function": "mine.py:odd", "kwargs": {"password": "correct horse battery"}, "name": "a|<b>`"}
    settings = {"data.system_prompt": hostile, "log.name": "`<i>\n# x", "reward.functions": [reward]}
    run = rollgrove.train("config.yaml", settings | {"data.eval": "test.jsonl", "eval.every": 1, "checkpoint.every": 1})
    out = rollgrove.export("run:1", "out").path

    card = ModelCard.load(out / "README.md")
    assert card.data.library_name == "transformers" and card.data.base_model is None
    before, at_1, _ = (f"{record['eval/reward']:.4g}" for record in run.metrics)
    assert f"| `eval/reward` | {before} | {at_1} |" in card.text and "Step 2" not in card.text
    assert all(text in card.text for text in ("GRPO", "train.jsonl", "`test.jsonl`", "mine.py:odd", "train.lr: 0.001"))
    html = MarkdownIt("commonmark").enable("table").render(card.text)
    assert not any(markup in html for markup in ("<script", "<img", "<b>", "<i>", "<h1>x", "\x1b"))
    assert "&lt;script&gt;" in html and "<code>reward/parts/a|&lt;b&gt;'</code>" in html
    for path in out.iterdir():
        private = (str(project.path.parent), "correct horse", "Zq81")
        assert not any(text.encode() in path.read_bytes() for text in private), path


def card_of(name):
    return (rollgrove.export(name, f"card-{len(names_in())}").path / "README.md").read_text()


def test_the_card_of_a_branch_claims_only_its_own_steps(project):
    project.train("algorithm.name=ppo", "train.steps=1", "data.eval=test.jsonl")
    assert "critic.lr: 1.0e-05" in card_of("run")
    project.write_rows("new.jsonl", [{"prompt": "7+7="}])
    project.train("output=branch", "data.eval=new.jsonl", KEEP_ALL, branch_from="run")
    shutil.rmtree("run")

    inherited = card_of("branch:1")
    assert "step 1 of `run`" in inherited and "grpo" not in inherited.lower() and "train.lr" not in inherited
    own = card_of("branch:2")
    assert "trained with GRPO" in own and "on `new.jsonl`" in own and "critic" not in own


def test_the_card_names_only_the_eval_data_that_gave_its_scores(project):
    project.train("train.steps=1", "data.eval=test.jsonl")
    project.write_rows("new.jsonl", [{"prompt": "7+7="}])
    cards = []

    def export_step_1(metrics):
        cards.append(card_of("run:1"))

    project.train("train.steps=3", "data.eval=new.jsonl", KEEP_ALL, callback=export_step_1)
    assert cards and all("`eval/reward`" in card and "new.jsonl" not in card for card in cards)


def test_the_card_does_not_compare_two_versions_of_the_scores(project):
    project.train("train.steps=1", "data.eval=test.jsonl")
    assert "Before training" in card_of("run")
    before, after = project.lines("run/metrics.jsonl")
    del before["eval/version"]
    project.write_rows("run/metrics.jsonl", [before, after])
    assert "Before training" not in card_of("run")
