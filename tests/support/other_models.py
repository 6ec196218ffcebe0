"""A teacher, a KL reference and a reward model for the tiny policy, and a learner that has them."""

import asyncio

import torch
from transformers import AutoModelForSequenceClassification

from rollgrove.algorithms.algorithm import load_algorithm
from rollgrove.learner.driver import LearnerDriver
from rollgrove.learner.fsdp import Sharding
from rollgrove.learner.models import LearnerSpec, OtherModelSpec
from rollgrove.learner.worker import LearnerWorker
from rollgrove.learner.worker_group import LocalWorkerGroup
from rollgrove.model.hardware import Hardware
from rollgrove.model.loading.initial_model import load_initial_model
from rollgrove.model.loading.other_models import find_other_model, other_model_paths
from rollgrove.model.lora import find_adapter
from rollgrove.plan.budgets import MemoryBudgets
from support.components import at_once, config_with, model_at, skip_check
from support.models import tiny_model, tiny_tokenizer


def save_classifier(folder, family="qwen2", kind=AutoModelForSequenceClassification, **changes):
    """Save a reward model, and return it."""
    config = tiny_model(family, **({"num_labels": 1, "hidden_size": 16} | changes)).config
    model = kind.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("bias"):
                weight.normal_(std=0.1)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model


def load_others(config, start, hardware):
    """Return the other models that the config names, and what `LearnerSpec` has of them."""
    models = {
        role: find_other_model(role, path, False).load(start, hardware, 1000, 0, skip_check)
        for role, path in other_model_paths(config).items()
    }
    return models, {role: OtherModelSpec(each.model, each.capabilities) for role, each in models.items()}


def learner_with_others(folder, settings, device="cpu", precision="fp32", offload=False):
    """Return a started `LearnerDriver` in this process, and its `LearnerWorker`."""
    config = config_with([*settings, "train.max_grad_norm=null"])
    source = model_at(folder)
    hardware = Hardware(torch.device(device), precision, 0, "")
    adapter = config.model.lora and find_adapter(config.model.lora, source.meta_model, "")
    start = load_initial_model(source, adapter, hardware, 1000, 0, in_process=True, run_check=skip_check)
    others, specs = load_others(config, start, hardware)
    budgets = MemoryBudgets(1000, 1000, False, offload=offload)
    algorithm = load_algorithm(config.algorithm, config.teacher)
    spec = LearnerSpec(start.model, start.capabilities, hardware.dtype, config, budgets, algorithm, specs)
    worker = LearnerWorker(spec, Sharding(hardware.device))
    learner = LearnerDriver(LocalWorkerGroup(worker, at_once), spec, start, at_once, others)
    asyncio.run(learner.start())
    return learner, worker
