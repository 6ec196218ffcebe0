"""Time the phases of a step, and compute a lower bound for it. The timers are patched into rollgrove from outside."""

import functools
import time
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch

from rollgrove.learner.optimizer import Optimizer
from rollgrove.learner.worker import LearnerWorker
from rollgrove.model.attention.prefix_tree import build_prefix_tree
from rollgrove.model.cpu import linear
from rollgrove.model.policy import TargetSequence
from rollgrove.orchestrator import loop
from rollgrove.rollout.builtin.cpu import engine
from rollgrove.rollout.builtin.cuda.engine import CudaEngine
from rollgrove.rollout.builtin.cuda.model_runner import ModelRunner
from rollgrove.runs.folder import RunFolder
from rollgrove.types import Metrics

# The functions that count as each phase, as (class or module, attribute name).
TIMED = {
    "prefill": [(engine.CpuEngine, "weights_changed"), (engine.CpuEngine, "_prefill"), (ModelRunner, "prefill")],
    "decode": [(engine.CpuEngine, "step"), (CudaEngine, "step")],
    "sampling": [(engine, "append_next_tokens")],
    "forward": [(LearnerWorker, "_logprobs")],
    "backward": [(LearnerWorker, "_policy_backward")],
    "optimizer": [(Optimizer, "begin"), (Optimizer, "step")],
    "logging": [(RunFolder, "log_samples"), (loop, "batch_metrics")],
}
PHASES = [*TIMED, "rewards", "other"]


class PhaseTimer:
    """The seconds spent in each phase. A timed call inside another one counts only for the inner phase."""

    def __init__(self, device: str) -> None:
        self._on_gpu = device.startswith("cuda")
        self._seconds: Counter[str] = Counter()
        for phase, functions in TIMED.items():
            for owner, name in functions:
                setattr(owner, name, self._timed(phase, getattr(owner, name)))

    def end_step(self, record: Metrics) -> dict[str, float]:
        """Return the seconds of each phase in the step that has just ended, and reset the timers."""
        seconds = self._seconds
        self._seconds = Counter()
        # The sampler is idle during learning, during the weight sync, and while the last rewards are computed.
        seconds["rewards"] = max(0.0, record["time/sampler_idle"] - record["time/learn"] - record["time/sync"])
        seconds["other"] = record["time/step"] - seconds.total()
        return {phase: seconds[phase] for phase in PHASES}

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def _timed(self, phase: str, function: Callable) -> Callable:
        @functools.wraps(function)
        def timed(*args, **kwargs):
            self._synchronize()
            started = time.perf_counter()
            counted_before = self._seconds.total()
            result = function(*args, **kwargs)
            self._synchronize()
            inner_seconds = self._seconds.total() - counted_before
            self._seconds[phase] += time.perf_counter() - started - inner_seconds
            return result

        return timed


def matmul_flop_per_s(device: str) -> list[float]:
    """Return the FLOP/s of 24 large matrix products, by the faster of `torch.matmul` and rollgrove's linear layer."""
    on_gpu = device.startswith("cuda")
    size = 8192 if on_gpu else 1536
    dtype = torch.bfloat16 if on_gpu else torch.float32
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    speeds: dict[Callable, list[float]] = {torch.matmul: [], linear.linear: []}
    for _ in range(24):
        for matmul in speeds:
            started = time.perf_counter()
            float(matmul(matrix, matrix)[0, 0])  # reading a value waits for the GPU
            speeds[matmul].append(2 * size**3 / (time.perf_counter() - started))
    return max(speeds.values(), key=sum)


def floor_flop(groups, body_weights: int, head_weights: int) -> float:
    """Return the fewest FLOPs that a step needs, without attention.

    That is four passes over the step's prefix tree: one for sampling, one forward, and two for the backward pass.
    """
    sequences = []
    for group in groups:
        prompt = group.prompt.tokens
        for completion in group.trajectories:
            tokens = np.array([*prompt, *completion.tokens])
            sequences.append(TargetSequence(tokens, np.arange(len(prompt), len(tokens))))
    tree = build_prefix_tree([sequence.inputs for sequence in sequences])

    # The LM head runs only on the tree's tokens that predict a completion token.
    predicting_tokens = set()
    for path, sequence in zip(tree.paths, sequences, strict=True):
        predicting_tokens.update(path[sequence.target_positions - 1].tolist())
    flop_per_pass = 2 * (len(tree.tokens) * body_weights + len(predicting_tokens) * head_weights)
    return 4 * flop_per_pass
