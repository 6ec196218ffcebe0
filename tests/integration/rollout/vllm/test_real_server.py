"""A real vLLM server. `make test-vllm` runs these."""

import copy
import os
import statistics

import pytest
import torch
from support.components import config_with
from support.image_runs import image_settings
from support.models import tiny_tokenizer
from support.sampler_contract import CONTEXT, PROMPT, SamplerContract, contract_model
from support.scripted_agents import FORKING
from support.vision_models import VISION, save_tiny_vlm

import rollgrove
from rollgrove.rollout.vllm.backend import VllmBackend
from rollgrove.rollout.vllm.launch import VllmLauncher
from rollgrove.rollout.vllm.transport import FileTransport
from rollgrove.rollout.vllm.verify import CheckSequence

PYTHON = os.environ.get("ROLLGROVE_TEST_VLLM")
pytestmark = [
    pytest.mark.vllm,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not PYTHON, reason="run `make test-vllm`"),
]


class TestVllm(SamplerContract):
    weight_loading_method = FileTransport, "deliver"

    @pytest.fixture(scope="class")
    @classmethod
    def real_server(cls, tmp_path_factory):
        """Launch a server whose weights differ from the tests' model, so that the first sync matters."""
        folder, model = tmp_path_factory.mktemp("vllm"), contract_model(seed=1)
        model.config.tie_word_embeddings = False
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        model.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        config = config_with({"vllm": {"python": PYTHON, "args": ["--enforce-eager"]}})
        gpus = [["0"]] if torch.cuda.is_available() else None
        launcher = VllmLauncher(config.vllm, torch.float32, CONTEXT, gpus, 0.2 if gpus else None, folder)
        url, process = launcher.launch(0, folder, 0)
        yield url, launcher
        process.stop()

    @pytest.fixture
    def make_backend(self, real_server, tmp_path):
        def backend(learner, spec, detokenizer, compute):
            config = config_with({"vllm.urls": real_server[0]})
            transport = FileTransport(tmp_path, learner.exporter, torch.float32)
            return VllmBackend(
                config,
                1,
                torch.cuda.is_available(),
                real_server[1],
                None,
                transport,
                learner,
                detokenizer,
                CheckSequence(PROMPT[:48]),
                (1e-3, 0.05),
            )

        return backend

    def test_it_sleeps_and_wakes(self, run_with_sampler, monkeypatch):
        async def check(sampler, _):
            server = sampler._workers[0]
            monkeypatch.setattr(server, "_sleep_mode", True)
            await sampler.release_memory()
            assert (await server._connection.request("GET", "/is_sleeping"))["is_sleeping"]
            await sampler.update_weights(1)
            assert not (await server._connection.request("GET", "/is_sleeping"))["is_sleeping"]

        run_with_sampler(check)

    def test_its_progress_is_seen_and_sync_checks_have_priority(self, run_with_sampler):
        async def check(sampler, _):
            server = sampler._workers[0]
            server._running_requests = 1
            before = await server._connection._heartbeat()
            await server.sequence_logprobs(CheckSequence(PROMPT))
            assert await server._connection._heartbeat() > before and server._high_priority == -1

        run_with_sampler(check)


@pytest.mark.timeout(1800)  # vLLM's LoRA takes ten minutes on 2 cores
@pytest.mark.parametrize("changes", [[], ["rollout.max_staleness=1"], ["model.lora.rank=16", "train.lr=3e-4"]])
def test_arithmetic_learns(tmp_path, changes):
    settings = {"output": str(tmp_path), "model.precision": "fp32", "data.eval": None, "eval": None, "train.steps": 12}
    vllm = {"rollout.engine": "vllm", "vllm": {"python": PYTHON, "args": "--enforce-eager"}}
    run = rollgrove.train(rollgrove.load_config("arithmetic", settings | vllm), changes)
    rewards = [record["reward/mean"] for record in run.metrics]
    assert statistics.fmean(rewards[-3:]) > statistics.fmean(rewards[:3]) + 0.25
    assert max(record["logprob_gap"] for record in run.metrics) < 1e-3


def test_an_agent_that_forks(tmp_path):
    settings = {"output": str(tmp_path), "model.precision": "fp32", "data.eval": None, "eval": None, "train.steps": 2}
    vllm = {"rollout.engine": "vllm", "vllm": {"python": PYTHON, "args": "--enforce-eager"}}
    config = rollgrove.load_config("arithmetic", settings | vllm)
    changes = *FORKING, "episode.max_context_tokens=128", "train.prompts_per_step=2"
    run = rollgrove.train(config, changes, reward=lambda completion: len(completion))
    for record in run.metrics:
        assert record["episode/forks"] == 2 and record["logprob_gap"] < 1e-3 and record["grad_norm"] > 0


def wide_vlm(folder, family, monkeypatch):
    """Save a tiny VLM with attention heads of 32, the smallest that vLLM has kernels for."""
    kind, settings, *files = copy.deepcopy(VISION[family])
    settings["text_config"] |= {"hidden_size": 64, "head_dim": 32, "initializer_range": 0.1}
    settings["vision_config"] |= {"hidden_size": 64}
    if "out_hidden_size" in settings["vision_config"]:
        settings["vision_config"]["out_hidden_size"] = 64
        settings["text_config"]["rope_parameters"]["mrope_section"] = [8, 4, 4]
    monkeypatch.setitem(VISION, family, (kind, settings, *files))
    return save_tiny_vlm(folder, family)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("smolvlm", ["model.train_vision=true", "model.processor_kwargs={size: {longest_edge: 48}}"]),
        ("smolvlm", ["model.lora.rank=8"]),
        ("smolvlm", ["data.image_column=false"]),
        ("qwen2.5-vl", ["rollout.max_staleness=1"]),
    ],
    ids=["trained tower", "lora", "text only", "qwen"],
)
def test_a_model_that_reads_images(project, monkeypatch, family, changes):
    settings = image_settings(project, wide_vlm(project.path / "vlm", family, monkeypatch))
    vllm = "rollout.engine=vllm", f"vllm={{python: {PYTHON}, args: [--enforce-eager]}}"
    run = project.train(*settings, *vllm, "train.steps=3", *changes)
    assert all(record["logprob_gap"] < 1e-3 and record["grad_norm"] > 0 for record in run.metrics)
