"""`model.export_dtype`, for each of the three ways in which a model is written."""

import asyncio
import json

import pytest
import torch
from safetensors.torch import load_file
from support.components import at_once, config_with, hardware_of, model_at, skip_check, train_on_groups, uneven_groups
from support.models import save_tiny, tiny_model

from rollgrove import RunError
from rollgrove.algorithms.algorithm import load_algorithm
from rollgrove.checkpoint.model_files import save_model
from rollgrove.checkpoint.rounding import RoundingEstimate, sample_values
from rollgrove.learner.driver import LearnerDriver
from rollgrove.learner.fsdp import Sharding
from rollgrove.learner.models import LearnerSpec
from rollgrove.learner.worker import LearnerWorker
from rollgrove.learner.worker_group import LocalWorkerGroup
from rollgrove.model.loading.initial_model import load_initial_model
from rollgrove.model.lora import find_adapter
from rollgrove.plan.budgets import MemoryBudgets
from rollgrove.types import StepParams

# The settings, and whether the driver's own process holds the weights.
WAYS = {"local": ([], True), "gathered": ([], False), "merged": (["model.lora.rank=2"], True)}


@pytest.fixture(scope="module")
def bf16_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("bf16"), "llama-tied", torch.bfloat16)


def trained_learner(folder, way, export_dtype, lr):
    settings, in_process = WAYS[way]
    config, source = config_with([*settings, f"model.export_dtype={export_dtype}"]), model_at(folder)
    adapter = config.model.lora and find_adapter(config.model.lora, source.meta_model, "")
    hardware = hardware_of(torch.zeros(()), torch.float32)
    start = load_initial_model(source, adapter, hardware, 1000, 0, in_process=in_process, run_check=skip_check)
    budgets = MemoryBudgets(1000, 100, False)
    spec = LearnerSpec(
        start.model, start.capabilities, torch.float32, config, budgets, load_algorithm(config.algorithm)
    )
    worker = LearnerWorker(spec, Sharding(hardware.device))
    learner = LearnerDriver(LocalWorkerGroup(worker, at_once), spec, start, at_once)
    asyncio.run(learner.start())
    train_on_groups(learner, [uneven_groups()[:1]], StepParams(0, [lr], 0.0))
    return learner, worker


def exported(learner, folder):
    folder.mkdir()
    warnings = asyncio.run(learner.export("model", folder))
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text()), warnings


@pytest.mark.parametrize("way", WAYS)
def test_the_weights_are_rounded_once_and_the_config_names_the_type(tmp_path, bf16_folder, way):
    exact, config, warnings = exported(trained_learner(bf16_folder, way, "fp32", 0.05)[0], tmp_path / "fp32")
    assert config["dtype"] == "float32" and not warnings
    for name, dtype in (("bf16", "bfloat16"), ("fp16", "float16")):
        learner, worker = trained_learner(bf16_folder, way, name, 0.05)
        weights, config, warnings = exported(learner, tmp_path / name)
        assert config["dtype"] == dtype and weights.keys() == exact.keys() and not warnings
        for key, weight in weights.items():
            assert weight.dtype == getattr(torch, dtype) and torch.equal(weight, exact[key].to(weight.dtype))
        assert {weight.dtype for weight in worker.optimizer.weights.values()} == {torch.float32}


@pytest.mark.parametrize("way", WAYS)
def test_a_change_that_bf16_rounds_away_gets_a_warning(tmp_path, bf16_folder, way):
    _, _, (warning,) = exported(trained_learner(bf16_folder, way, "bf16", 1e-6)[0], tmp_path / "model")
    assert "rounding to bf16 loses much" in warning


@pytest.mark.parametrize("way", WAYS)
def test_an_overflow_in_fp16_is_an_error(tmp_path, bf16_folder, way):
    learner, _ = trained_learner(bf16_folder, way, "fp16", 1e6)
    with pytest.raises(RunError, match=r"can't be saved in fp16: model\..*bf16 or fp32"):
        exported(learner, tmp_path / "model")


@pytest.mark.parametrize("change", [1e-6, 3e-5, 1e-3])
def test_the_sampled_rounding_error_is_close_to_the_true_one(change):
    torch.manual_seed(0)
    # The small weight is rounded far more coarsely, and must count for no more than its size.
    starts = [(0.02 * torch.randn(512, 512)).bfloat16().float(), torch.ones(64)]
    ends = [start + change * torch.randn_like(start) for start in starts]
    rounding = RoundingEstimate()
    for start, end in zip(starts, ends, strict=True):
        rounding.add(sample_values(start), end, torch.bfloat16)
    start, end = (torch.cat([weight.flatten() for weight in weights]) for weights in (starts, ends))
    expected = (end.bfloat16().float() - end).norm() / (end - start).norm()
    assert rounding.relative == pytest.approx(float(expected), rel=0.1)


def test_a_weight_that_transformers_keeps_in_fp32_is_saved_so(tmp_path):
    model = tiny_model()
    model._keep_in_fp32_modules_strict = {"embed_tokens"}
    save_model(model, tmp_path, torch.bfloat16)
    weights = load_file(tmp_path / "model.safetensors")
    assert [name for name, weight in weights.items() if weight.dtype == torch.float32] == ["model.embed_tokens.weight"]
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"
    assert model.dtype == torch.float32 and model.config.dtype != torch.bfloat16
