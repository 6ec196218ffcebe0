"""The performance settings, optimizations and memory estimate for a CPU. `model/device.py` describes the settings."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import nn
from transformers import PreTrainedModel

from rollgrove.model.cpu import heap
from rollgrove.model.cpu.linear import speed_up_linear_layers
from rollgrove.model.cpu.policy import CpuPolicy
from rollgrove.model.device import CheckRunner, DeviceTuning
from rollgrove.model.fast_path import FastPath, fast_path_view
from rollgrove.model.hardware import Hardware
from rollgrove.model.memory import FP32, ComputeMemory, RunShape
from rollgrove.model.policy import Policy


class CpuMemory(ComputeMemory):
    @property
    def reuse_bytes_per_token(self) -> int:
        run = self.run
        if not run.trains or run.compute_dtype_bytes != FP32 or run.sampler_has_own_weights or run.workload.multi_turn:
            return 0
        sizes = run.sizes
        mlps = sum(2 * layer.intermediate for layer in sizes.by_layer)
        # The query projection of a model with DeltaNet layers also computes a gate of the same width.
        queries = 2 if run.recurrent.heads else 1
        attention = sum(queries * layer.query_width + 2 * layer.key_width for layer in sizes.attention_layers)
        recurrent = run.recurrent.layers * run.recurrent.projection_width
        return FP32 * (2 * sizes.hidden * sizes.layers + mlps + attention + recurrent)


@dataclass(frozen=True)
class CpuFastPath(FastPath):
    def policy(self, model: PreTrainedModel, dtype: torch.dtype) -> CpuPolicy:
        return CpuPolicy(fast_path_view(model), dtype)

    def colocated_sampler_policy(self, model: PreTrainedModel, learner_policy: Policy) -> Policy:
        assert isinstance(learner_policy, CpuPolicy)
        return replace(self.policy(model, learner_policy.dtype), activation_reuse=learner_policy.activation_reuse)

    def memory(self, run: RunShape) -> ComputeMemory:
        return CpuMemory(run)


class CpuTuning(DeviceTuning):
    max_decode_batch_size = 256
    target_micro_batch_tokens = 1024
    max_kv_cache_bytes = 2e9
    logits_per_chunk = 2**23
    attention_block_tokens = 128
    has_grouped_query_sdpa = True
    # Freed gradients would leave holes all over the heap, and those stay in the process's memory anyway.
    keeps_gradient_buffers = True
    can_offload = False

    def fast_path_for_probe(self) -> FastPath:
        return CpuFastPath()

    def expected_fast_path(self, meta_model: PreTrainedModel, hardware: Hardware) -> FastPath:
        return CpuFastPath()

    def find_fast_path(self, model: PreTrainedModel, hardware: Hardware, run_check: CheckRunner) -> FastPath:
        return CpuFastPath()

    def allocator_context(self) -> AbstractContextManager[None]:
        return heap.keeping_freed_memory()

    def before_checkpointed_layer(self) -> None:
        heap.trim_if_fragmented()

    def tune_for_inference(self, backbone: nn.Module, dtype: torch.dtype) -> None:
        if dtype == torch.float32:
            speed_up_linear_layers(backbone)


TUNING = CpuTuning()
