"""FSDP2 ranks against the plain implementation, and what it takes to feed and save them."""

import asyncio
import os
import pickle
import subprocess
import sys

import cloudpickle
import emulated_gpu
import numpy as np
import pytest
import torch
from support import reference
from support.algorithms import MIXTURES, OWN_PARTS, STILL, disturb, gradients, uneven_batch
from support.components import (
    Recording,
    at_once,
    config_with,
    group_of,
    model_at,
    skip_check,
    train_on_groups,
    uneven_groups,
)
from support.expert_models import groups_with_forced_experts
from support.forks import forked_groups
from support.models import FALLBACK, FAST, save_tiny, tiny_model
from support.other_models import learner_with_others, load_others, save_classifier
from support.parity import score_for
from support.paths import TESTS
from support.reference import PlainTrainer, relative_error
from support.sft_data import build_sft
from support.sft_runs import ROWS, TEMPLATE, plain_loss, save_sft_model
from support.vision_models import VISION, example_prompts, plain_logprobs, save_tiny_vlm, tiny_vlm, vlm_source

from rollgrove.algorithms.algorithm import load_algorithm
from rollgrove.learner.driver import LearnerDriver
from rollgrove.learner.models import LearnerSpec
from rollgrove.learner.worker import LearnerWorker
from rollgrove.model.hardware import Hardware
from rollgrove.model.loading.initial_model import load_initial_model
from rollgrove.model.lora import find_adapter
from rollgrove.model.vision.tower import vision_weights
from rollgrove.model.weights import checksum
from rollgrove.orchestrator.sft import HeldOutLoss, SftTrainer, demonstration_group
from rollgrove.plan.budgets import MemoryBudgets
from rollgrove.types import StepParams, TrainSample
from rollgrove.utils.supervisor import LOOPBACK_INTERFACE

RANKS = 3
TWO_SAMPLES = [group_of([4, 5, 6], [[7], [8, 9, 10]], [0.0, 1.0])]
# Family, groups, budget, recomputation.
CASES = {family: (family, uneven_groups(), 1000, False) for family in FAST | FALLBACK} | {
    "small micro-batches": ("llama-tied", uneven_groups(), 20, False),
    "one sample a pass, recomputed": ("gemma2", uneven_groups(), 1, True),
    "fewer samples than ranks": ("qwen3-moe", TWO_SAMPLES, 1000, False),
    "onednn": ("phi", uneven_groups(), 40, False),
    "onednn, recomputed": ("llama-tied", uneven_groups(), 40, True),
}


class Ranks:
    """A worker group of `size` processes."""

    is_intact = True

    def __init__(self, folder, device="cpu", size=RANKS):
        self.folder, self.device, self.size = folder, torch.device(device), size
        env = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE}
        program = ["-m", "support.fsdp_rank" if device == "cpu" else "emulated_gpu.rank"]
        commands = ([sys.executable, *program, folder, str(rank), str(self.size), device] for rank in range(self.size))
        self.processes = [subprocess.Popen(command, env=env, cwd=TESTS, stdin=-1, stdout=-1) for command in commands]

    def close(self):
        for process in self.processes:
            process.kill()
            process.communicate()

    async def scatter(self, method, parts, *arguments):
        return self.call(method, [(part, *arguments) for part in parts])

    async def run(self, method, *arguments):
        return self.call(method, [arguments] * self.size)[0]

    def call(self, method, arguments):
        for rank, process in enumerate(self.processes):
            (self.folder / f"call-{rank}").write_bytes(cloudpickle.dumps((method, arguments[rank])))
            os.write(process.stdin.fileno(), b"\n")
        assert all(b"done\n" in iter(process.stdout.readline, b"") for process in self.processes)
        return [pickle.loads((self.folder / f"result-{rank}").read_bytes()) for rank in range(self.size)]

    def learner(self, folder, settings, budget, recompute=False, min_weights=2**16, precision="fp32", images=False):
        config, source = config_with([*settings, "train.max_grad_norm=null"]), model_at(folder)
        if images:
            source = source.with_image_processor(config.model)
        adapter = config.model.lora and find_adapter(config.model.lora, source.meta_model, "")
        hardware = Hardware(self.device, precision, 0, "")
        start = load_initial_model(source, adapter, hardware, 1000, 0, in_process=False, run_check=skip_check)
        budgets = MemoryBudgets(budget, 100, recompute, offload=True)
        others, specs = load_others(config, start, hardware)
        algorithm = load_algorithm(config.algorithm, config.teacher)
        spec = LearnerSpec(start.model, start.capabilities, hardware.dtype, config, budgets, algorithm, specs)
        self.call(LearnerWorker, [(spec, min_weights)] * self.size)
        asyncio.run((learner := LearnerDriver(self, spec, start, at_once, others)).start())
        return learner, start.capabilities

    def gather_state(self, kind):
        keys = [key for key in asyncio.run(self.run(LearnerWorker.state_shapes)) if key.startswith(f"{kind}/")]
        return asyncio.run(self.run(LearnerWorker.gather_state, dict.fromkeys(keys, torch.float32)))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, warm_server):
    with pytest.MonkeyPatch.context() as monkeypatch:
        warm_server.enable(monkeypatch)
        worker_group = Ranks(tmp_path_factory.mktemp("ranks"))
    yield worker_group
    worker_group.close()


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_three_ranks_have_the_plain_gradient(ranks, tmp_path, case):
    """Without momentum, AdamW's first moment is the gradient."""
    family, groups, budget, recompute = CASES[case]
    settings, min_weights = ["algorithm.kl_coef=0.3", "train.betas=[0, 0.9]"], 1 if "onednn" in case else 2**16
    learner, capabilities = ranks.learner(save_tiny(tmp_path, family), settings, budget, recompute, min_weights)
    assert (capabilities.fallback_reason is None) == (family in FAST)
    plain = PlainTrainer(tiny_model(family), kl_coef=0.3, score=score_for(family))
    for _ in range(2):
        metrics = train_on_groups(learner, [groups], StepParams(0, [1e-2], 0.3))
        plain.step([groups], 0.0)
        assert relative_error(gradient := flat(ranks.gather_state("exp_avg")), plain.gradients[-1]) < 1e-5
        assert metrics["grad_norm"] == pytest.approx(float(gradient.norm()), rel=1e-5)
        weights = {key.removeprefix("weight/"): weight for key, weight in ranks.gather_state("weight").items()}
        checksums = asyncio.run(learner.checksums(dict.fromkeys(weights, torch.bfloat16)))
        assert checksums == {name: int(checksum(weight, torch.bfloat16)) for name, weight in weights.items()}
        plain.model.load_state_dict(weights, strict=False)
        expected = reference.logprobs(plain.model, [([4], [5, 6, 7])])[0].tolist()
        assert asyncio.run(learner.sequence_logprobs([4, 5, 6, 7])) == pytest.approx(expected, abs=1e-4)
    held = asyncio.run(
        ranks.run(lambda trainer: sum(w.to_local().numel() for w in trainer._actor.policy.model.parameters()))
    )
    assert held < 0.5 * len(gradient)  # of four experts, the first rank has two


@pytest.mark.slow
def test_routing_replay_on_three_ranks_has_the_gradient_of_one_process(ranks, tmp_path):
    model = tiny_model("qwen3.5-moe")
    groups = groups_with_forced_experts(model)
    settings = ["train={betas: [0, 0.9], routing_replay: true}"]
    alone = Recording(model, settings)
    expected = alone.step([groups])
    learner, _ = ranks.learner(save_tiny(tmp_path, "qwen3.5-moe"), settings, 40, recompute=True)
    metrics = train_on_groups(learner, [groups], StepParams(0, [STILL], 0.0))
    assert relative_error(flat(ranks.gather_state("exp_avg")), alone.gradients[0]) < 1e-5
    assert metrics["routing/mismatch"] == expected["routing/mismatch"] > 0.5


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, warm_server):
    with pytest.MonkeyPatch.context() as monkeypatch:
        warm_server.enable(monkeypatch)
        worker_group = Ranks(tmp_path_factory.mktemp("two_ranks"), size=2)
    yield worker_group
    worker_group.close()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "gemma4-vl", "gpt-oss", "qwen3.5", "lfm2"])
def test_two_ranks_with_split_groups_and_checkpointing_have_the_plain_gradient(two_ranks, tmp_path, family):
    """The families whose layers do more than attend to their own keys. All share one pair of processes."""
    save, build = (save_tiny_vlm, tiny_vlm) if family in VISION else (save_tiny, tiny_model)
    rng = np.random.default_rng(0)
    prompt, *completions = (rng.integers(16, 24, length).tolist() for length in (9, 1, 4, 8, 11))  # no special token
    groups = [group_of(prompt, completions, [0.0, 1.0, 0.3, 1.0])]
    learner, capabilities = two_ranks.learner(save(tmp_path, family), ["train.betas=[0, 0.9]"], 22, recompute=True)
    assert capabilities.fallback_reason is None
    model = build(family)
    expected = reference.logprobs(model, [(prompt[:1], prompt[1:])])[0].tolist()
    assert asyncio.run(learner.sequence_logprobs(prompt)) == pytest.approx(expected, abs=1e-4)

    plain = PlainTrainer(model)
    plain.step([groups], 0.0)
    train_on_groups(learner, [groups], StepParams(0, [STILL], 0.0))
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    by_name = zip(sizes, plain.gradients[0].split(list(sizes.values())), strict=True)
    trained = {name: gradient for name, gradient in by_name if gradient.any()}  # text doesn't reach a vision tower
    assert relative_error(flat(two_ranks.gather_state("exp_avg")), flat(trained)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("family", "train_vision"), [("smolvlm", False), ("qwen3.5-vl", True), ("gemma3-vl", True)])
def test_ranks_with_different_numbers_of_images_have_the_plain_gradient(two_ranks, tmp_path, family, train_vision):
    """Each sample is a micro-batch, so the ranks run the tower different numbers of times in a pass."""
    settings = ["train.betas=[0, 0.9]", f"model.train_vision={train_vision}"]
    learner, _ = two_ranks.learner(save_tiny_vlm(tmp_path, family), settings, 1, recompute=True, images=True)
    model, processor = tiny_vlm(family), vlm_source(tmp_path).image_processor
    prompts = example_prompts(processor)[2:]
    samples = []
    for number, (text, files) in enumerate(prompts):
        tokens, images = processor.encode(text, files)
        columns = {"sampler_logprobs": np.full(2, np.nan), "advantages": np.full(2, number - 0.5)}
        loss_mask = np.arange(len(tokens) + 2) >= len(tokens)
        samples.append(TrainSample(np.array([*tokens, 40, 41]), loss_mask, columns, 0, (number, 0), images=images))
        (plain_logprobs(model, processor, text, files, [40, 41]).sum() * (0.5 - number) / 6).backward()
    asyncio.run(learner.train([samples], StepParams(0, [STILL], 0.0), []))

    gradient = two_ranks.gather_state("exp_avg")
    assert any(f"exp_avg/{name}" in gradient for name in vision_weights(model)) == train_vision
    expected = {key: model.get_parameter(key.removeprefix("exp_avg/")).grad for key in gradient}
    assert relative_error(flat(gradient), flat(expected)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("kept", "budget", "num_tokens"), [(slice(0, 3), 25, 59), (slice(1, 2), 1000, 12)])
def test_branches_of_an_episode_on_different_ranks_have_one_ratio(ranks, tmp_path, kept, budget, num_tokens):
    """The last group has no gradient. The one before it is so small that a rank only gets padding."""
    groups = forked_groups()[kept]
    algorithm = "{loss: gspo, aggregation: seq-mean-token-mean, importance: truncate, importance_level: sequence}"
    settings = [f"algorithm={algorithm}", "train={betas: [0, 0.9], passes: 2}"]
    learner, _ = ranks.learner(save_tiny(tmp_path, "llama-tied"), settings, budget)
    metrics = train_on_groups(learner, [groups], StepParams(0, [STILL] * 2, 0.0))
    plain = PlainTrainer(tiny_model("llama-tied"), by_sequence=True, weigh=lambda r: r.prod().clamp(max=2) + 0 * r)
    plain.step([groups], 0.0)
    assert relative_error(flat(ranks.gather_state("exp_avg")), plain.gradients[0]) < 1e-5
    assert metrics["tokens/trained"] == 2 * num_tokens


@pytest.mark.slow
@pytest.mark.parametrize("num_rows", [len(ROWS), 1])
def test_sft_on_three_ranks_has_the_plain_loss_and_gradient(ranks, tmp_path, num_rows):
    model = save_sft_model(tmp_path)
    learner, _ = ranks.learner(tmp_path, ["algorithm.name=sft", "reward=null", "train.betas=[0, 0.9]"], 100)
    dataset = build_sft(ROWS[:num_rows], TEMPLATE).dataset
    expected = plain_loss(model, ROWS[:num_rows])
    expected.backward()

    (held_out,) = asyncio.run(HeldOutLoss(learner, at_once).measure([dataset]))
    assert held_out.total / held_out.tokens == pytest.approx(expected.item(), rel=1e-5)
    groups = [demonstration_group(prompt) for prompt in dataset]
    metrics = asyncio.run(SftTrainer(learner, at_once).train([groups], StepParams(0, [1e-2], 0.0)))
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(flat(ranks.gather_state("exp_avg")), reference.flat_gradient(model)) < 1e-5


@pytest.mark.gpu
@pytest.mark.skipif(not emulated_gpu.active, reason="on real GPUs, the tests of Ray train on two")
def test_ranks_on_gpus_have_the_gradient_of_one_process(tmp_path, request):
    ranks = Ranks(tmp_path, "cuda:0", size=2)
    request.addfinalizer(ranks.close)
    cases = [("llama-tied", [], False), ("qwen2", ["algorithm.name=ppo"], True), ("qwen3", ["model.lora.rank=2"], True)]
    for family, settings, recompute in cases:
        settings = [*settings, "algorithm.kl_coef=0.3", "train.betas=[0, 0.9]"]
        learner, capabilities = ranks.learner(
            save_tiny(tmp_path / family, family), settings, 1000, recompute, precision="bf16"
        )
        alone = Recording(tiny_model(family).cuda(), [*settings, "train.max_grad_norm=null"], dtype=torch.bfloat16)
        assert capabilities.fast_path.uses_gpu_kernels and not capabilities.notices
        for _ in range(2):
            train_on_groups(learner, [uneven_groups()[:2]], StepParams(0, [1e-2], 0.3))
            alone.step([uneven_groups()[:2]], 1e-2)
            moments = ranks.gather_state("exp_avg")
            assert (
                relative_error(
                    flat(moments), flat(alone.trainer.gather_state(dict.fromkeys(moments, torch.float32))).cpu()
                )
                < 0.03
            )
            alone.trainer.load_state(ranks.gather_state("weight"))
    assert other_models_error(ranks, tmp_path, ("llama-tied", "qwen3", "qwen2"), [], "bf16") < 0.03


ON_RANKS = MIXTURES | {
    "lora": ["model.lora.rank=2", "algorithm={name: ppo, kl_coef: 0.3}"],
    "modules_to_save": ["model.lora={rank: 2, modules_to_save: [embed_tokens, lm_head]}", "algorithm.kl_coef=0.3"],
    "qlora": ["model.lora={rank: 2, quantize: true}", "algorithm.kl_coef=0.3"],
}


@pytest.mark.slow
@pytest.mark.parametrize("mixture", ON_RANKS)
def test_no_algorithms_gradient_depends_on_the_number_of_ranks(ranks, project, model_folder, mixture):
    (project.path / "own.py").write_text(OWN_PARTS)
    learner, _ = ranks.learner(model_folder, ON_RANKS[mixture], 40)
    asyncio.run(ranks.run(disturb))
    train_on_groups(learner, [uneven_batch()], StepParams(0, [STILL], learner._config.algorithm.kl_coef))
    assert relative_error(flat(ranks.gather_state("exp_avg")), gradients(ON_RANKS[mixture], 1000)) < 1e-5


def other_models_error(ranks, folder, families, settings, precision="fp32"):
    """Return the error of the ranks' gradient against that of one process, with a teacher, reference and critic."""
    teacher, sft, critic = families
    policy = save_tiny(folder / "policy")
    save_classifier(folder / "rm", critic, hidden_size=32)
    settings = [
        *settings,
        "algorithm={name: ppo, kl_coef: 0.3, kl_in: loss}",
        f"teacher.path={save_tiny(folder / 'teacher', teacher, seed=1)}",
        f"algorithm.kl_reference={save_tiny(folder / 'sft', sft, seed=2)}",
        f"critic.path={folder / 'rm'}",
    ]
    alone, worker = learner_with_others(policy, settings, ranks.device, precision)
    for learner in (alone, ranks.learner(policy, settings, 40, precision=precision)[0]):
        train_on_groups(learner, [uneven_groups()[:2]], StepParams(0, [STILL], 0.3))
    moments = ranks.gather_state("exp_avg")
    return relative_error(flat(moments), flat(worker.gather_state(dict.fromkeys(moments, torch.float32))).cpu())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("families", "settings"),
    [
        (("olmo-hybrid", "olmo-hybrid", "qwen2"), []),
        (("llama-tied", "qwen3", "bloom"), ["model.lora={rank: 2, quantize: true}"]),
    ],
)
def test_other_models_on_ranks_give_the_gradient_of_one_process(ranks, tmp_path, families, settings):
    assert other_models_error(ranks, tmp_path, families, settings) < 1e-5
    held = asyncio.run(
        ranks.run(lambda worker: sum(w.numel() for w in worker._frozen["teacher"].local_shards.values()))
    )
    assert held < 0.4 * tiny_model(families[0]).num_parameters()


@pytest.mark.slow
def test_ranks_keep_a_frozen_base_in_bf16(ranks, model_folder):
    learner, _ = ranks.learner(model_folder, ["model.lora.rank=2"], 1000, precision="bf16")
    alone = Recording(tiny_model(), ["model.lora.rank=2"], dtype=torch.bfloat16).step([uneven_groups()])
    metrics = train_on_groups(learner, [uneven_groups()], StepParams(0, [1e-3], 0.0))
    assert metrics["grad_norm"] == pytest.approx(alone["grad_norm"], rel=0.05)
    dtypes = asyncio.run(ranks.run(lambda trainer: {name: w.dtype for name, w in trainer._actor.weights.items()}))
    assert dtypes["model.layers.0.mlp.up_proj.base_layer.weight"] == torch.bfloat16
