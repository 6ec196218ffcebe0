"""Measure the device's peak speeds: the bandwidth of a copy, and the FLOP/s of a bf16 matrix product."""

import time
from importlib.metadata import version

import torch


def synchronized_time(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _best_seconds(call, device: str) -> float:
    """Return the time of one call, from the fastest of five rounds. A lower peak would flatter the trainers."""
    rounds = []
    for _ in range(5):
        started = synchronized_time(device)
        for _ in range(10):
            call()
        rounds.append((synchronized_time(device) - started) / 10)
    return min(rounds)


def measure(part) -> None:
    copied_bytes = 2**20 if part.rehearsal else 2**31
    source = torch.ones(copied_bytes // 4, device=part.device)
    target = torch.empty_like(source)
    copy_seconds = _best_seconds(lambda: target.copy_(source), part.device)

    # Random values, because a GPU multiplies zeros faster.
    size = 64 if part.rehearsal else 8192
    left, right = torch.randn(2, size, size, device=part.device, dtype=torch.bfloat16)
    product_seconds = _best_seconds(lambda: left @ right, part.device)

    part.record(
        "peaks",
        copy_bytes_per_s=2 * copied_bytes / copy_seconds,  # read and written
        matmul_flop_per_s=2 * size**3 / product_seconds,
        versions={package: version(package) for package in ("rollgrove", "torch", "transformers")},
    )
