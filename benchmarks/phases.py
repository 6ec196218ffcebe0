"""Where a step's time goes, and the least that it could take. The timers are put around rollgrove from outside."""

import functools
import time
from collections import Counter
from collections.abc import Callable

import torch

from rollgrove.learner.optimizer import Optimizer
from rollgrove.learner.worker import LearnerWorker
from rollgrove.model.attention.prefix_tree import build_prefix_tree
from rollgrove.model.cpu import linear
from rollgrove.model.policy import TargetSequence
from rollgrove.orchestrator import loop, metrics
from rollgrove.rollout.builtin.cpu import engine
from rollgrove.rollout.builtin.cuda.engine import CudaEngine
from rollgrove.rollout.builtin.cuda.model_runner import ModelRunner
from rollgrove.runs.folder import RunFolder

TIMED = {
    "prefill": [(engine.CpuEngine, "refresh"), (engine.CpuEngine, "_prefill"), (ModelRunner, "prefill")],
    "decode": [(engine.CpuEngine, "step"), (CudaEngine, "step")],
    "sampling": [(engine, "append_next_tokens")],
    "forward": [(LearnerWorker, "_logprobs")],
    "backward": [(LearnerWorker, "_policy_backward")],
    "optimizer": [(Optimizer, "begin"), (Optimizer, "step")],
    "logging": [(RunFolder, "log_samples"), (loop, "batch_metrics")],
}
PHASES = [*TIMED, "rewards", "other"]


class Stopwatch:
    """A timed call inside another counts only for itself."""

    def __init__(self, device: str) -> None:
        self._wait = torch.cuda.synchronize if device.startswith("cuda") else lambda: None
        self._seconds: Counter[str] = Counter()
        for phase, places in TIMED.items():
            for owner, name in places:
                setattr(owner, name, self._timed(phase, getattr(owner, name)))

    def take(self, line: metrics.Metrics) -> dict[str, float]:
        """The phases of the step that has just ended."""
        seconds, self._seconds = self._seconds, Counter()
        # What is left of the wait for a batch once nothing is being sampled.
        seconds["rewards"] = max(0.0, line["time/sampler_idle"] - line["time/learn"] - line["time/sync"])
        seconds["other"] = line["time/step"] - seconds.total()
        return {phase: seconds[phase] for phase in PHASES}

    def _timed(self, phase: str, function: Callable) -> Callable:
        @functools.wraps(function)
        def timed(*args, **kwargs):
            self._wait()
            started, inner = time.perf_counter(), self._seconds.total()
            result = function(*args, **kwargs)
            self._wait()
            self._seconds[phase] += time.perf_counter() - started - (self._seconds.total() - inner)
            return result

        return timed


def product_rates(device: str) -> list[float]:
    """FLOP/s of large matrix products, each by the faster of the libraries that torch has."""
    on_gpu = device.startswith("cuda")
    size = 8192 if on_gpu else 1536
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if on_gpu else torch.float32)
    runs: dict[Callable, list[float]] = {torch.matmul: [], linear.linear: []}
    for product, rates in [*runs.items()] * 24:
        started = time.perf_counter()
        float(product(matrix, matrix)[0, 0])
        rates.append(2 * size**3 / (time.perf_counter() - started))
    return max(runs.values(), key=sum)


def floor_flop(groups, body_weights: int, head_weights: int) -> float:
    """Four passes over the step's tree: sampling, forward, and two for backward. Attention is not counted."""
    sequences = [
        TargetSequence(
            torch.tensor([*group.prompt.tokens, *completion.tokens]).numpy(),
            torch.arange(len(completion.tokens)).numpy() + len(group.prompt.tokens),
        )
        for group in groups
        for completion in group.trajectories
    ]
    tree = build_prefix_tree([each.inputs for each in sequences])
    predicting = {
        int(at) for path, each in zip(tree.paths, sequences, strict=True) for at in path[each.target_positions - 1]
    }
    return 4 * 2 * (len(tree.tokens) * body_weights + len(predicting) * head_weights)
