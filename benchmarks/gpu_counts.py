"""Count the kernels and host waits of a decode step and of a micro-batch. They don't depend on the GPU.

The GPU may be emulated.
The model has 28 narrow layers and computes in bf16. A decode step has 512 rows. The micro-batch has 6 completions and
19 chunks of logits, as 16k tokens with Qwen's vocabulary would. A kernel is a Triton launch, or a torch operator that
writes GPU memory. Those in a CUDA graph count at every replay.
"""

import contextlib
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
import emulated_gpu

DEVICE = emulated_gpu.use_gpu_or_emulate()

import numpy as np
import torch
from emulated_gpu import library
from emulated_gpu.graphs import tensors_in
from support.components import choose_policy, group_of, learner_of, micro_batches_of
from support.models import TOKENS, tiny_model, tiny_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from rollgrove.learner.batching import RankBatch
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.model.device import device_tuning
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.rollout.builtin.cuda.engine import CudaEngine, EngineState
from rollgrove.rollout.builtin.cuda.graphs import DecodeGraphs
from rollgrove.rollout.builtin.cuda.model_runner import ModelRunner
from rollgrove.rollout.requests import RequestState
from rollgrove.types import GenerationRequest, SamplingParams, StepParams

PROMPTS = 64
SAMPLES = 8
NEW_TOKENS = 1024


class KernelCounter(TorchDispatchMode):
    """A counter of kernel launches. It must be active when a graph is captured, to know what a replay launches."""

    kernels = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:  # in inference mode, composite operators arrive whole
            result = operator.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = operator(*args, **kwargs)
        inputs = {tensor.untyped_storage()._cdata for tensor in tensors_in(args, kwargs) if tensor.is_cuda}
        outputs = {tensor.untyped_storage()._cdata for tensor in tensors_in(result) if tensor.is_cuda}
        if "empty" not in operator.__name__ and (outputs - inputs or (inputs and operator._schema.is_mutable)):
            self.kernels += 1
        return result

    @contextlib.contextmanager
    def counting(self):
        launcher = KernelInterface.__getitem__
        capture = torch.cuda.graph
        replay = torch.cuda.CUDAGraph.replay
        kernels_per_graph = {}

        def counted_launcher(kernel, grid):
            self.kernels += 1
            # No count depends on a value, and the interpreter would take minutes for each step.
            if emulated_gpu.active:
                return lambda *_, **__: None
            return launcher(kernel, grid)

        @contextlib.contextmanager
        def counted_capture(graph, *args, **kwargs):
            with capture(graph, *args, **kwargs):
                before = self.kernels
                yield
                kernels_per_graph[graph] = self.kernels - before
                self.kernels = before

        def counted_replay(graph):
            self.kernels += kernels_per_graph[graph]
            replay(graph)

        with (
            mock.patch.object(KernelInterface, "__getitem__", counted_launcher),
            mock.patch.object(torch.cuda, "graph", counted_capture),
            mock.patch.object(torch.cuda.CUDAGraph, "replay", counted_replay),
            library.filling_new_tensors(0) if emulated_gpu.active else contextlib.nullcontext(),
            self,
        ):
            yield self

    def count(self, work):
        """Return the kernels and the host waits of `work()`."""
        before = self.kernels
        waits = _host_waits(work)
        return np.array([self.kernels - before, waits])


def _host_waits(work):
    if emulated_gpu.active:
        before = library.host_waits()
        work()
        return library.host_waits() - before
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)


def _engine_and_requests(policy):
    work = Workload(3, NEW_TOKENS, SAMPLES, PROMPTS)
    state = EngineState.create(policy.for_sampling(), MemoryBudgets(16384, 10**6, False), work, frozenset())
    detokenizer = Detokenizer(tiny_tokenizer(), frozenset())
    requests = (
        GenerationRequest([4 + n % 20, 5 + n // 20, 6], SAMPLES, SamplingParams(NEW_TOKENS), (n,))
        for n in range(PROMPTS)
    )
    return CudaEngine(state, None), [RequestState(request, detokenizer) for request in requests]


def count_decoding(policy):
    """Return the kernels and host waits of one decode step."""
    with KernelCounter().counting() as counter:
        engine, request_states = _engine_and_requests(policy)
        engine.step(request_states, 0)  # prefill and capture
        before = len(request_states[0].samples[0].trajectory.tokens)
        counts = counter.count(lambda: engine.step([], 0))
    lengths = [len(sample.trajectory.tokens) for request in request_states for sample in request.samples]
    assert set(lengths) == {lengths[0]}, "not all 512 rows ran"
    return counts / (lengths[0] - before)


def time_bookkeeping(policy):
    """Return the host's microseconds per token, averaged over whole completions.

    That covers scheduling, uploads, reading the results, stop checks and decoding the final text.
    """
    engine, arrivals = _engine_and_requests(policy)
    request_states = arrivals
    tokens = 0
    with mock.patch.object(DecodeGraphs, "run", lambda *_: None), mock.patch.object(ModelRunner, "prefill"):
        engine._cache = "unused"
        start = time.thread_time()
        while any(request.unfinished for request in request_states):
            tokens += engine.step(arrivals, 0).tokens
            arrivals = []
        return (time.thread_time() - start) / tokens * 1e6


def count_training(model):
    """Return the kernels and host waits that one more micro-batch adds to a step, with its uploads and metrics."""
    _, learner, _ = learner_of(model, budget=2000, dtype=torch.bfloat16)
    tails = np.random.default_rng(0).integers(20, size=(6, 49)).tolist()
    group = group_of([1, 2, 3, 4], [[number + 1, *tail] for number, tail in enumerate(tails)], [0.0] * 6)

    def step(micro_batches):
        update = [micro_batches_of([group], 2000, columns=["advantages"])[0][0] for _ in range(micro_batches)]
        return lambda: learner.train(RankBatch([update], []), StepParams(0, [1e-6], 0.0))

    small_chunks = mock.patch.object(device_tuning(model.device), "logits_per_chunk", 16 * len(TOKENS))
    with small_chunks, KernelCounter().counting() as counter:
        step(1)()  # the first step allocates the bf16 copy
        return counter.count(step(2)) - counter.count(step(1))


def measure():
    print(DEVICE)
    model = tiny_model("llama", num_hidden_layers=28, attention_bias=True, initializer_range=0.02).cuda()
    policy, _ = choose_policy(model, torch.bfloat16, 3 + NEW_TOKENS)
    decode_kernels, decode_waits = count_decoding(policy).tolist()
    microseconds = time_bookkeeping(policy)
    train_kernels, train_waits = count_training(model).tolist()
    return {
        "decode_kernels": round(decode_kernels, 1),
        "decode_host_waits": decode_waits,
        "decode_host_us_per_token": round(microseconds, 2),
        "train_kernels": train_kernels,
        "train_host_waits": train_waits,
    }
