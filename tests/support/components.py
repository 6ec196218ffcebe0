"""The sampler and the learner on their own, and groups to feed them."""

import asyncio
import contextlib
import copy
import functools
import random
import socket
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from rollgrove import load_config
from rollgrove.algorithms.algorithm import load_algorithm
from rollgrove.config.model import ModelConfig
from rollgrove.learner.batching import MicroBatcher
from rollgrove.learner.driver import LearnerDriver
from rollgrove.learner.fsdp import Sharding
from rollgrove.learner.models import LearnerSpec
from rollgrove.learner.worker import LearnerWorker
from rollgrove.learner.worker_group import LocalWorkerGroup
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.model.hardware import Hardware
from rollgrove.model.loading.capability_probe import probe_capabilities
from rollgrove.model.loading.find import find_model
from rollgrove.model.loading.initial_model import load_initial_model
from rollgrove.model.lora import find_adapter
from rollgrove.orchestrator.group_trainer import GroupTrainer, train_samples_of
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.rollout.builtin.engines import SamplerContext
from rollgrove.rollout.builtin.sampler import BuiltinSampler
from rollgrove.types import Group, Prompt, Score, StepParams, Trajectory
from rollgrove.utils.runtime import Runtime, gather
from support.models import EOS, TOKENS, tiny_model, tiny_tokenizer
from support.reference import flat_gradient, logprobs

MINIMAL = {"model": {"path": "org/model"}, "data": {"train": "rows.jsonl"}, "reward": {"functions": ["last_number"]}}


def config_with(overrides=()):
    return load_config(MINIMAL, overrides)


def group_of(prompt, completions, rewards):
    trajectories = [Trajectory(list(r), [0.0] * len(r), [True] * len(r), [0] * len(r)) for r in completions]
    return Group(Prompt(0, prompt, "", None, {}), trajectories, [Score(r) for r in rewards])


def uneven_groups(seed=0):
    """Return groups with sequences longer than the sliding windows, shared prefixes, duplicates and equal rewards."""
    rng = random.Random(seed)

    def tokens(length):
        return [rng.randrange(len(TOKENS)) for _ in range(length)]

    system, opening = tokens(4), tokens(3)
    duplicate = opening + tokens(5)
    return [
        group_of(system + tokens(7), [tokens(length) for length in (1, 2, 9, 16)], [0.0, 1.0, 0.3, 1.0]),
        group_of(system + tokens(2), [duplicate, duplicate, duplicate[:4], opening + tokens(9)], [1.0, 0.0, 0.5, 0.2]),
        group_of(tokens(9), [tokens(6), tokens(3), tokens(7)], [7.0, 7.0, 7.0]),
        group_of([5, EOS, 6], [[*tokens(7), EOS], tokens(12), tokens(2)], [1.0, 0.0, None]),
        group_of([7], [tokens(1), tokens(8)], [0.0, 1.0]),
    ]


def stale_groups():
    """Return groups whose log-probs look as if other weights than tiny_model's had sampled them."""
    return copy.deepcopy(_stale_groups())


@functools.cache
def _stale_groups():
    groups = uneven_groups()
    rng = random.Random(1)
    model = tiny_model()
    for group in groups:
        exact = logprobs(model, [(group.prompt.tokens, completion.tokens) for completion in group.trajectories])
        for completion, row in zip(group.trajectories, exact, strict=True):
            completion.logprobs = [logprob + rng.gauss(0, 0.6) for logprob in row.tolist()]
    return groups


class Operators(TorchDispatchMode):
    """Records the name and arguments of each torch operator, with tensors replaced by their shapes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((str(function), tree_map_only(torch.Tensor, lambda each: each.shape, (args, kwargs))))
        return function(*args, **(kwargs or {}))


def hardware_of(model, dtype):
    return Hardware(model.device, "bf16" if dtype == torch.bfloat16 else "fp32", 0, "")


def skip_check(check):
    """Skip the kernel check at load, which would hide a wrong kernel by falling back to its torch reference."""
    return {}


def choose_policy(model, dtype, longest_sequence):
    capabilities = probe_capabilities(model, hardware_of(model, dtype), longest_sequence, skip_check)
    return capabilities.policy(model, dtype), capabilities.fallback_reason


async def at_once(work, *arguments, **options):
    return work(*arguments, **options)


def learner_of(model, overrides=(), *, budget=1000, recompute=False, dtype=torch.float32, compute=at_once, **budgets):
    config, source = config_with(overrides), find_model(ModelConfig(path="<python>"), model, tiny_tokenizer())
    adapter = config.model.lora and find_adapter(config.model.lora, model, "", config.model.train_vision)
    start = load_initial_model(
        source, adapter, hardware_of(model, dtype), 1000, 0, in_process=True, run_check=skip_check
    )
    budgets = MemoryBudgets(budget, 1000, recompute, **budgets)
    spec = LearnerSpec(start.model, start.capabilities, dtype, config, budgets, load_algorithm(config.algorithm))
    trainer = LearnerWorker(spec, Sharding(model.device))
    return LearnerDriver(LocalWorkerGroup(trainer, compute), spec, start, compute), trainer, spec


def train_on_groups(learner, updates, step_params, logprob_check_group=None):
    """Run one training step of a `LearnerDriver`, from the groups of each update."""
    trainer = GroupTrainer(learner, learner._algorithm, learner._compute)
    return asyncio.run(trainer.train(updates, step_params, logprob_check_group))


def micro_batches_of(groups, micro_batch_tokens, num_ranks=1, columns=()):
    """Return the micro-batches of each rank. The named columns are filled with ones."""
    samples = [sample for group in groups for sample in train_samples_of(group)]
    for sample in samples:
        sample.columns.update(dict.fromkeys(columns, np.ones(sample.num_trained_tokens)))
    batcher = MicroBatcher(load_algorithm(config_with().algorithm), 1, micro_batch_tokens, num_ranks)
    return batcher.split_across_ranks(samples)


class Recording:
    """A learner that keeps each update's gradient as it was before clipping."""

    def __init__(self, model, overrides=(), **options):
        self.learner, self.trainer, spec = learner_of(model, overrides, **options)
        self.model, self.config, self.fallback_reason = spec.model, spec.config, spec.capabilities.fallback_reason
        self.gradients = self._record(self.trainer.optimizer, lambda: flat_gradient(self.model))
        critic = self.trainer._optimizers[-1]
        self.critic_gradients = self._record(critic, lambda: {n: w.grad.clone() for n, w in critic.weights.items()})

    def _record(self, optimizer, read):
        step, seen = optimizer.step, []
        optimizer.step = lambda lr: seen.append(read()) or step(lr)
        return seen

    def step(self, updates, lr=1e-3, version=0, check_group=None):
        step_params = StepParams(version, [lr] * len(updates) * self.config.train.passes, self.config.algorithm.kl_coef)
        with mock.patch.object(self.learner, "train", wraps=self.learner.train) as train:
            metrics = train_on_groups(self.learner, updates, step_params, check_group)
        self.samples = [sample for update in train.call_args.args[0] for sample in update]
        return metrics


def sample(model, requests, *, cache_tokens=10_000, stop_ids=(EOS,), dtype=torch.float32, prefill_tokens=1000):
    """Return the trajectories of each request, sampled in one batch."""
    work = Workload(
        max(len(request.tokens) for request in requests),
        max(request.sampling.max_new_tokens for request in requests),
        max(request.num_samples for request in requests),
        len(requests),
    )
    policy, _ = choose_policy(model, dtype, work.longest_sequence)
    runtime, vocabulary = Runtime(), Detokenizer(tiny_tokenizer(), frozenset(stop_ids))
    sampler = BuiltinSampler(
        policy, SamplerContext(vocabulary, MemoryBudgets(prefill_tokens, cache_tokens, False), work), runtime.compute
    )
    return runtime.run(gather(sampler.generate(request) for request in requests))


@contextlib.contextmanager
def closed_port():
    """Yield a loopback port that this process has reserved, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def model_at(folder):
    return find_model(ModelConfig(path=str(folder)))
