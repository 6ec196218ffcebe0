"""`rollgrove plan --hardware`, for full-size models of which only config.json exists."""

import json
import shlex

import pytest
import torch
import yaml
from support.chat_models import byte_tokenizer
from support.models import tiny_tokenizer
from support.project import invoke
from transformers import AutoConfig

import rollgrove
from rollgrove import InputError
from rollgrove.model import hardware
from rollgrove.plan.gpus import parse_hardware
from rollgrove.preflight import host_memory, inputs
from rollgrove.utils import extras

QWEN_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152_064,
    "max_position_embeddings": 131_072,
}
PARAMETERS = 7_615_616_512
EIGHT = "train.workers=8"


@pytest.fixture(autouse=True)
def seven_billion(project):
    AutoConfig.for_model("qwen2", **QWEN_7B).save_pretrained("7b")
    tiny_tokenizer().save_pretrained("7b")
    project.write_rows("train.jsonl", [{"prompt": f"{n}+{n}=", "answer": str(2 * n)} for n in range(64)])
    overrides = ["model.path=7b", "model.device=cuda", "train.prompts_per_step=64", "rollout.max_new_tokens=2048"]
    config = rollgrove.load_config("config.yaml", overrides)
    (project.path / "config.yaml").write_text(yaml.safe_dump(config.for_saving()))


def plan(gpus, *overrides):
    return rollgrove.plan_training("config.yaml", overrides, hardware=gpus)


def refusal(gpus, *overrides):
    with pytest.raises(InputError, match="does not fit") as caught:
        plan(gpus, *overrides)
    return caught.value


def test_7b_fits_eight_h100s(project):
    result = invoke("plan", "config.yaml", EIGHT, "--hardware", "8xH100", "--json")
    values = json.loads(result.stdout)
    assert result.exit_code == 0 and values["fits"] and values["parameters"] == PARAMETERS
    assert (values["precision"], values["kernels"], values["notices"]) == ("bf16", True, [])

    (gpus,) = values["devices"]
    assert (gpus["count"], gpus["role"]) == (8, "learner and sampler")
    assert gpus["memory"] == {"sampling": values["memory_sampling"], "training": values["memory_learning"]}
    training = gpus["memory_parts"]["training"]
    assert training["weights"] + training["gradients"] + training["optimizer"] == 16 * PARAMETERS // 8
    assert values["step_time_estimate"]["is_estimate"]

    text = str(plan("8xH100", EIGHT))
    assert "GPUs 0-7 (learner and sampler), training" in text and "estimate, not measured" in text
    assert not (project.path / "run").exists()


def test_7b_is_refused_on_one_h100_and_the_printed_cures_can_be_pasted():
    command = ["plan", "config.yaml", "--hardware", "1xH100"]
    result = invoke(*command)
    assert (result.exit_code, result.stdout) == (2, "")
    pasted = [line.strip() for line in result.stderr.splitlines() if line.strip().startswith(("model.", "train."))]
    assert pasted[0] == "model.lora.rank=16" and "--hardware" in pasted[-1]
    for line in pasted:
        assert invoke(*command, *shlex.split(line)).exit_code == 0, line


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        ("1xH100", [EIGHT], "fewer workers and LoRA"),
        ("4xH100", [EIGHT], "fewer workers"),
        ("1xL4", ["model.lora.rank=16", "rollout.max_new_tokens=32768"], "shorter completions"),
        ("1x16GB", ["model.lora.rank=8"], "4 bits (QLoRA)"),
        ("8xA100-40GB", [EIGHT], "another placement"),
        ("8xH100", [EIGHT, "rollout.cache_tokens=10000000", "rollout.samples_per_prompt=64"], "automatic memory"),
    ],
)
def test_every_cure_fits_when_it_is_planned_again(gpus, overrides, expected):
    cures = refusal(gpus, *overrides).plan["cures"]
    assert any(cure["name"].startswith(expected) for cure in cures), cures
    for cure in cures:
        assert plan(cure["hardware"], *overrides, *cure["overrides"])["memory_needed"] == cure["memory_needed"]


def test_a_refusal_in_json_has_the_fewest_workers_that_fit():
    result = invoke("plan", "config.yaml", "--hardware", "8xH100", "--json")
    values = json.loads(result.stdout)
    assert result.exit_code == 2 and not values["fits"] and values["memory_needed"] > values["memory_available"]
    (setting,) = values["cures"][0]["overrides"]
    workers = int(setting.removeprefix("train.workers="))
    refusal("8xH100", f"train.workers={workers - 1}")
    assert values["cures"][0]["tight"] and not values["cures"][1]["tight"]
    assert values["cures"][1]["overrides"] == [f"train.workers={workers + 1}"]
    assert {cure["hardware"] for cure in values["cures"]} == {"8xH100"}
    assert "To use them all, set train.workers=8" in str(plan("8xH100", setting))


def test_idle_gpus_are_offered_only_if_the_run_fits_on_all_of_them():
    # One process shares the frozen weights with its sampler, and a rank on Ray does not.
    (notice,) = plan("2xL4", "model.lora.rank=16")["notices"]
    assert notice == "the run uses 1 of the 2 GPUs, because of train.workers=1."


def test_a_cure_respects_the_buffer_of_the_overlong_reward():
    def lengths(buffer):
        reward = f"reward.functions=[{{function: overlong, kwargs: {{buffer: {buffer}}}}}]"
        cures = refusal("1xL4", "model.lora.quantize=true", "rollout.max_new_tokens=32768", reward).plan["cures"]
        return [int(cure["overrides"][-1].partition("=")[2]) for cure in cures if cure["name"] == "shorter completions"]

    longest = max(lengths(buffer=1))
    assert lengths(buffer=longest + 1) == []


@pytest.mark.parametrize(
    "overrides",
    [["model.lora.rank=16", "algorithm.kl_coef=0.1"], [EIGHT, "algorithm.name=ppo", "data.eval=test.jsonl"]],
)
def test_a_run_on_that_gpu_gets_the_same_memory_and_budgets(project, monkeypatch, overrides):
    planned = plan("8xH100", *overrides).as_json()

    gpu = parse_hardware("H100").gpu
    (project.path / "7b/model.safetensors").touch()
    answers = {
        "is_available": True,
        "device_count": 8,
        "get_device_name": "NVIDIA H100 80GB HBM3",
        "get_device_capability": (9, 0),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "mem_get_info": (gpu.free_bytes, gpu.total_bytes),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(hardware, "triton_unavailable_reason", lambda *_: None)
    monkeypatch.setattr(host_memory, "free_host_memory", lambda: 10**12)
    there = plan(None, *overrides).as_json()

    shared = (planned.keys() & there.keys()) - {"notices"}
    assert {"budgets", "memory_sampling", "memory_learning", "steps"} < shared
    assert {key: planned[key] for key in shared} == {key: there[key] for key in shared}


def test_this_machine_does_not_change_the_answer(monkeypatch, model_folder):
    rewards = [
        {"function": "judge", "kwargs": {"url": "http://127.0.0.1:9/v1", "model": "m", "api_key_env": "UNSET_KEY"}},
        {"function": "reward_model", "kwargs": {"model": str(model_folder), "device": "cuda:7", "label": 0}},
    ]
    overrides = [EIGHT, "rollout.engine=vllm", "vllm.python=/not/here", "output=/proc/not/writable"]
    overrides += ["model.lora.quantize=true", "log.trackers=wandb", f"reward.functions={json.dumps(rewards)}"]
    before = plan("8xH100", *overrides)

    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:9")
    monkeypatch.setenv("PATH", "")  # no C compiler
    monkeypatch.setattr(extras, "is_installed", lambda _: False)
    monkeypatch.setattr(host_memory, "free_host_memory", lambda: 1)
    monkeypatch.setattr(inputs, "find_hardware", None)
    assert plan("8xH100", *overrides) == before
    assert "its memory is not counted" in str(before)


def test_a_config_without_a_tokenizer_is_planned_with_the_longest_prompts():
    AutoConfig.for_model("qwen2", **QWEN_7B).save_pretrained("bare")
    overrides = [EIGHT, "model.path=bare", "data.system_prompt=Think.", "data.chat_template_kwargs={thinking: true}"]
    overrides += ["episode.tools=calculator"]
    short, long = (plan("8xH100", *overrides, f"data.max_prompt_tokens={tokens}") for tokens in (100, 8000))
    assert (long["prompts"], long["prompts_tokenized"]) == (64, False)
    (notice,) = long["notices"]
    assert "each has 8,000 tokens" in notice
    assert long["step_time_estimate"]["seconds"] > short["step_time_estimate"]["seconds"]
    with pytest.raises(InputError, match="has no weights"):
        plan(None, "model.path=bare", "model.device=cpu")


def test_a_critic_and_a_reference_model_cost_memory_and_time():
    plain, kl, ppo = (plan("8xH200", EIGHT, each) for each in ("seed=0", "algorithm.kl_coef=0.1", "algorithm.name=ppo"))

    def training(planned):
        return planned["devices"][0]["memory_parts"]["training"]

    assert (training(plain)["reference"], training(kl)["reference"]) == (0, 4 * PARAMETERS // 8)
    assert training(ppo)["optimizer"] == 2 * training(plain)["optimizer"]
    seconds = [each["step_time_estimate"]["training_seconds"] for each in (plain, kl, ppo)]
    # In forward passes: 3, one more for the reference, and for the critic 3 more and one for its values.
    assert [each / seconds[0] for each in seconds] == pytest.approx([1, 4 / 3, 7 / 3], rel=0.02)


def test_separate_samplers_and_vllm_servers():
    def roles(planned):
        return [(gpus["first"], gpus["count"], gpus["role"]) for gpus in planned["devices"]]

    separate = plan("8xH100", "train.workers=6", "rollout.workers=2", "rollout.max_staleness=1")
    assert roles(separate) == [(0, 6, "learner"), (6, 2, "sampler")]
    assert "kv_cache" not in separate["devices"][0]["memory_parts"]["sampling"]
    time = separate["step_time_estimate"]
    slower_phase = max(time["sampling_seconds"], time["training_seconds"])
    assert time["seconds"] == pytest.approx(slower_phase + time["weight_sync_seconds"] + 0.5, rel=0.01)

    split = plan("8xH100", "train.workers=4", "rollout.workers=2", "rollout.engine=vllm", "vllm.tensor_parallel=2")
    assert roles(split) == [(0, 4, "learner"), (4, 4, "vLLM")]
    assert split["devices"][1]["memory_parts"]["sampling"]["sampler_weights"] == 2 * PARAMETERS // 2

    external = plan("8xH100", EIGHT, "rollout.engine=vllm", "vllm.urls=http://127.0.0.1:9")
    assert roles(external) == [(0, 8, "learner")] and "not contacted" in str(external)


def test_the_training_time_is_that_of_six_flops_for_each_parameter_and_token():
    tokens = 64 * 4 * 2048
    by_hand = 6 * PARAMETERS * tokens / (8 * 0.3 * 989e12)
    assert plan("8xH100", EIGHT)["step_time_estimate"]["training_seconds"] == pytest.approx(by_hand, rel=0.1)


def test_a_gpu_without_bf16_and_a_config_for_the_cpu(model_folder):
    planned = plan("T4", f"model.path={model_folder}", "model.device=cpu")
    assert (planned["precision"], planned["kernels"]) == ("fp32", False)
    assert "model.device is cpu, but this plan is for GPUs" in str(planned)


@pytest.mark.parametrize(
    ("gpus", "overrides", "message"),
    [
        ("8xV100", ["model.precision=bf16"], "which the V100 32GB lacks"),
        ("2xH100", ["model.device=cuda:2"], "model.device is cuda:2"),
        ("8xH100", ["rollout.engine=vllm", "vllm.tensor_parallel=2"], "shares the learner's 1 GPU"),
        ("8xH100", ["rollout.engine=vllm", "vllm.args=[--port=1]"], "vllm.args has --port"),
        ("8xH100", ["rollout.max_new_tokens=200000"], "only 131,072 positions"),
        ("8xH100", [f"rollout.samples_per_prompt={10**400}"], "more than any machine has"),
        ("8xH100", ["data.train=missing.jsonl"], "missing.jsonl"),
    ],
)
def test_bad_input_is_named(gpus, overrides, message):
    with pytest.raises(InputError, match=message):
        plan(gpus, *overrides)


def test_a_branch_is_not_planned_for_other_hardware(project):
    with pytest.raises(InputError, match="--from and --hardware can't be combined"):
        rollgrove.plan_training("config.yaml", hardware="8xH100", branch_from="parent")


def test_a_run_without_a_cure_is_told_so(model_folder):
    error = refusal("1x0.5GB", f"model.path={model_folder}", "rollout.max_new_tokens=8")
    assert error.plan["cures"] == [] and "Use a smaller model" in str(error)


def test_the_function_returns_what_the_command_prints(model_folder):
    overrides = [f"model.path={model_folder}", "model.device=cpu"]
    planned = plan(None, *overrides)
    assert json.loads(invoke("plan", "config.yaml", *overrides, "--json").stdout).keys() == planned.as_json().keys()
    rows = [{"prompt": "1+1="}] * 3
    assert rollgrove.plan_training("config.yaml", overrides, data=rows, reward=lambda completion: 1)["prompts"] == 3


def test_shorter_completions_are_set_in_the_tasks_that_need_them():
    tasks = [
        {"name": "long", "data": {"train": "train.jsonl"}, "rollout": {"max_new_tokens": 100_000}},
        {"name": "short", "data": {"train": "train.jsonl"}, "rollout": {"max_new_tokens": 16}},
    ]
    settings = ["data=null", "rollout=null", "model.lora.rank=8", f"tasks={json.dumps(tasks)}"]
    cures = {cure["name"]: cure["overrides"] for cure in refusal("1x24GB", *settings).plan["cures"]}
    (override,) = cures["shorter completions"]
    key, _, length = override.partition("=")
    assert key == "tasks.long.rollout.max_new_tokens"
    assumptions = plan("1x24GB", *settings, override)["step_time_estimate"]["assumptions"]
    assert f"all {int(length):,} tokens" in assumptions[0]


def test_sft_is_planned_for_its_rows_and_without_sampling(project):
    byte_tokenizer().save_pretrained("7b")
    rows = [{"prompt": f"{number}", "completion": "a" * 1000} for number in range(63)]
    project.write_rows("train.jsonl", [*rows, {"prompt": "long", "completion": "a" * 60_000}])
    config = {
        "model": {"path": "7b", "lora": {"rank": 8}},
        "data": {"train": "train.jsonl"},
        "algorithm": {"name": "sft"},
    }
    (project.path / "config.yaml").write_text(yaml.safe_dump(config))
    cures = {cure["name"]: cure["overrides"] for cure in refusal("1x24GB").plan["cures"]}
    assert "shorter completions" not in cures

    fitting = plan("1x24GB", *cures["leaving out the longest rows"], "train.prompts_per_step=16")
    assert (fitting["rows_dropped"], fitting["devices"][0]["memory"]["sampling"]) == (1, 0)
    assert not fitting["budgets"]["offload"]
    estimate = fitting["step_time_estimate"]
    assert estimate["sampling_seconds"] == estimate["weight_sync_seconds"] == 0
    doubled = plan("1x24GB", *cures["leaving out the longest rows"], "train.prompts_per_step=32")
    assert doubled["step_time_estimate"]["training_seconds"] == pytest.approx(
        2 * estimate["training_seconds"], rel=0.02
    )
