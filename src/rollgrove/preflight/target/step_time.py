"""An estimate of one step's time on the target hardware, from the bytes and FLOPs that the step needs.

It is a roofline model: work takes as long as its scarcest resource needs, at a fixed share of that resource's nominal
peak. The shares below are assumptions. None of them was measured with rollgrove on a GPU.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rollgrove.model.loading.other_models import Role
from rollgrove.model.memory import FP32, RunShape
from rollgrove.plan.gpus import PCIE_BANDWIDTH, SPEED_OF_UNKNOWN_GPUS
from rollgrove.preflight.fit_budgets import USABLE_FRACTION
from rollgrove.preflight.target.inputs import mean_by_task_weight
from rollgrove.preflight.target.run import TargetRun
from rollgrove.utils.text import pluralize

_SHARE_OF_FLOPS = 0.3
_SHARE_OF_BANDWIDTH = 0.6
_NETWORK_GB_PER_SECOND = 25.0
"""Between nodes, for each GPU: a link of 200 Gbit/s."""
_SYNC_THROUGH_HOST_GB_PER_SECOND = 2.0
_OVERHEAD_SECONDS = 0.5
"""What a step takes however small it is: the optimizer, metrics, and switching between the phases."""
# The time to launch one layer's kernels in a decode step: from a CUDA graph, or one by one from Python.
_LAYER_SECONDS_WITH_GRAPHS = 30e-6
_LAYER_SECONDS_WITHOUT_GRAPHS = 700e-6


@dataclass(frozen=True)
class StepTime:
    """The estimated seconds of a step, and of its phases."""

    seconds: float
    sampling: float
    training: float
    weight_sync: float
    """Sending the new weights to the samplers, and offloading."""
    overlaps: bool
    """Whether sampling and training run at the same time, so that a step takes less than the sum of its phases."""
    assumptions: list[str]

    def as_json(self) -> dict[str, Any]:
        return {
            "is_estimate": True,
            "seconds": _rounded(self.seconds),
            "sampling_seconds": _rounded(self.sampling),
            "training_seconds": _rounded(self.training),
            "weight_sync_seconds": _rounded(self.weight_sync),
            "phases_overlap": self.overlaps,
            "assumptions": self.assumptions,
        }


def estimate_step_time(run: TargetRun, mean_prompt_tokens: float) -> StepTime:
    model = _StepModel(run, mean_prompt_tokens)
    sampling = 0.0 if run.plan.config.is_sft else model.sampling_seconds()
    training = model.training_seconds()
    weight_sync = model.weight_sync_seconds()
    overlaps = not run.placement.colocated and run.plan.config.rollout.max_staleness > 0
    seconds = _OVERHEAD_SECONDS + weight_sync + (max(sampling, training) if overlaps else sampling + training)
    return StepTime(seconds, sampling, training, weight_sync, overlaps, model.assumptions())


@dataclass(frozen=True)
class _StepModel:
    run: TargetRun
    prompt_tokens: float
    role: Role | None = None
    """The other model whose passes are timed, or None for the policy."""

    def sampling_seconds(self) -> float:
        """Return the time of the busiest sampler. A prompt's samples all go to one sampler."""
        run = self.run
        plan = run.plan
        new_tokens = self._shape.workload.max_new_tokens
        in_vllm = run.placement.uses_vllm
        num_gpus, cache_tokens, kv_bytes_per_token = self._sampler_size
        num_prompts = math.ceil(plan.prompts_per_step / run.num_samplers)
        samples_per_prompt = plan.generated_per_step // plan.prompts_per_step
        num_samples = num_prompts * samples_per_prompt

        # Samples that don't fit into the KV cache together wait for a later batch.
        kv_tokens_per_sample = new_tokens + self.prompt_tokens / samples_per_prompt + self._shape.state_tokens
        largest_batch = min(self._shape.decode_batch_size, max(1, cache_tokens // kv_tokens_per_sample))
        if self._shape.uses_fallback_path and not in_vllm:  # each sample has its own copy of the prompt's KV
            largest_batch = min(largest_batch, max(1, cache_tokens // self._shape.workload.longest_sequence))
        num_batches = math.ceil(num_samples / largest_batch)
        batch = num_samples / num_batches

        weights = max(self._weight_read_seconds(batch), self._matmul_seconds(batch, in_vllm)) / num_gpus
        # A hybrid model's recurrent state is read and written in each step.
        kv_bytes = batch * (self.prompt_tokens + new_tokens / 2 + 2 * self._shape.state_tokens) * kv_bytes_per_token
        decode_step = weights + kv_bytes / self._memory_bytes_per_second + self._launch_seconds
        prefill = self._matmul_seconds(num_prompts * self.prompt_tokens, in_vllm) / num_gpus
        return prefill + num_batches * new_tokens * decode_step

    def training_seconds(self) -> float:
        """Return the time of the busiest rank, for the passes of all models."""
        run = self.run
        num_updates = run.plan.updates_per_step
        updates_per_pass = num_updates // run.plan.config.train.passes
        update, forward = self._pass_seconds()
        # The first update's own pass gives its old log-probs, unless the advantages need them before that.
        num_old_passes = updates_per_pass if "old_logprobs" in run.algorithm.advantage_columns else updates_per_pass - 1
        if run.plan.config.is_sft:
            num_old_passes = 0
        seconds = num_updates * update + num_old_passes * forward
        if run.algorithm.teacher_weight:
            seconds += updates_per_pass * self._of("teacher")._pass_seconds()[1]
        if run.algorithm.needs_reference_model:
            seconds += updates_per_pass * self._of("reference")._pass_seconds()[1]
        if run.plan.config.algorithm.has_critic:
            update, forward = self._of("critic")._pass_seconds()
            seconds += num_updates * update + updates_per_pass * forward
        return seconds

    def _of(self, role: Role) -> "_StepModel":
        """Return the timing of the model with this role. Unless the config names one, it has the policy's size."""
        return replace(self, role=role) if role in self.run.memory.other_models else self

    def _pass_seconds(self) -> tuple[float, float]:
        """Return the time for the samples of one update: with a backward pass, and without.

        FSDP2's collectives run at the same time as the computation.
        """
        run = self.run
        plan = run.plan
        shape = self._shape
        sequences_per_prompt, new_tokens = self._trained_sequences
        updates_per_pass = plan.updates_per_step // plan.config.train.passes
        samples_per_update = math.ceil(
            plan.prompts_per_step * sequences_per_prompt / updates_per_pass / shape.num_ranks
        )
        sharing = 1 if shape.uses_fallback_path else min(sequences_per_prompt, samples_per_update)
        tokens_per_update = samples_per_update * (new_tokens + self.prompt_tokens / sharing)
        sequences_per_batch = max(1, run.budgets.micro_batch_tokens // (new_tokens + self.prompt_tokens / sharing))
        batches_per_update = math.ceil(samples_per_update / (1 if shape.uses_fallback_path else sequences_per_batch))

        query_widths = sum(layer.query_width for layer in shape.sizes.attention_layers)
        attention_flops = 4 * query_widths * (self.prompt_tokens + new_tokens / 2)
        attention = tokens_per_update * attention_flops / self._flops_per_second
        matmuls = self._matmul_seconds(tokens_per_update)
        forward = matmuls + attention
        # A backward pass costs two forward passes, but LoRA computes no gradients for the frozen weights.
        backward = (1 if shape.adapter_parameters else 2) * matmuls + 2 * attention
        if run.budgets.activation_checkpointing:
            backward += forward
        gather, reduce = (batches_per_update * seconds for seconds in self._collective_seconds())
        return max(forward + backward, 2 * gather + reduce), max(forward, gather)

    @property
    def _trained_sequences(self) -> tuple[float, float]:
        """The mean number of sequences that are trained for a prompt, and the tokens of each after the prompt."""
        config = self.run.plan.config
        if not config.is_sft:
            return config.rollout.samples_per_prompt, self._shape.workload.max_new_tokens
        sequences = mean_by_task_weight(self.run.inputs, lambda rows: rows.num_demonstrations / len(rows))
        row_tokens = mean_by_task_weight(self.run.inputs, lambda rows: rows.demonstration_tokens / len(rows))
        return sequences, max(1.0, row_tokens / sequences - self.prompt_tokens)

    def weight_sync_seconds(self) -> float:
        run = self.run
        placement = run.placement
        seconds = 0.0
        if run.budgets.offload:
            seconds += 2 * run.memory.offloadable / (_SHARE_OF_BANDWIDTH * PCIE_BANDWIDTH * 1e9)
        if run.plan.config.is_sft:  # Only an evaluation syncs the weights.
            return seconds
        num_bytes = run.inputs.trained_parameters * self._shape.compute_dtype_bytes
        if placement.uses_vllm:  # the weights are written to files, and then read
            seconds += 2 * num_bytes / (_SYNC_THROUGH_HOST_GB_PER_SECOND * 1e9)
        elif not placement.colocated:
            seconds += num_bytes / (_SYNC_THROUGH_HOST_GB_PER_SECOND * 1e9)
        elif placement.ranks > 1:
            seconds += num_bytes / self._link_bytes_per_second
        return seconds

    def assumptions(self) -> list[str]:
        run = self.run
        config = run.plan.config
        gpu = run.target.gpu
        speeds = (
            f"the GPUs reach {_SHARE_OF_FLOPS:.0%} of {self._peak_tflops:,g} TFLOP/s, and {_SHARE_OF_BANDWIDTH:.0%} of "
            f"{gpu.memory_bandwidth:,g} GB/s in memory"
        )
        if run.placement.ranks > 1:
            speeds += f" and of {self._link_bandwidth:g} GB/s between ranks"
        lengths = (
            f"every completion has all {pluralize(config.max_new_tokens, 'token')} and is trained on, after a "
            f"prompt of {pluralize(round(self.prompt_tokens), 'token')}"
        )
        if config.is_sft:
            mean_tokens = round(self.prompt_tokens + self._trained_sequences[1])
            lengths = f"a sequence has {pluralize(mean_tokens, 'token')} on average, and rows share no prefix"
        assumptions = [lengths, speeds]
        if not gpu.family:
            assumptions.append(f"a GPU that is known only by its size is as fast as an {SPEED_OF_UNKNOWN_GPUS.name}")
        if run.placement.uses_vllm and not run.placement.starts_servers:
            assumptions.append(f"each server of vllm.urls has {pluralize(self._sampler_size[0], 'GPU')} of this kind")
        not_counted = ["rewards", "evaluation", "checkpoints"]
        if run.inputs.episodes_by_task:
            not_counted.append("tools, environments and agents")
        if config.algorithm.max_resamples:
            not_counted.append("dynamic sampling's extra groups")
        assumptions.append(f"all other work takes {_OVERHEAD_SECONDS} s a step (not counted: {', '.join(not_counted)})")
        return assumptions

    @property
    def _shape(self) -> RunShape:
        memory = self.run.memory
        return (memory.other_models[self.role] if self.role else memory).compute.run

    @property
    def _sampler_size(self) -> tuple[int, float, float]:
        """One sampler's number of GPUs, the tokens in its KV cache, and the bytes of such a token on each GPU."""
        run = self.run
        memory = run.memory
        if not run.placement.uses_vllm:
            return 1, run.budgets.cache_tokens, memory.kv_bytes_per_token
        if run.placement.starts_servers:
            return run.plan.config.vllm.tensor_parallel, run.budgets.cache_tokens, memory.kv_bytes_per_token
        # Nothing is known about the user's own servers. They get enough GPUs for the weights to take at most half.
        usable_bytes = USABLE_FRACTION * run.inputs.hardware.free_bytes
        num_gpus = 2 ** max(0, math.ceil(math.log2(2 * memory.sampler_replica / usable_bytes)))
        cache_tokens = (num_gpus * usable_bytes - memory.sampler_replica) / memory.kv_bytes_per_token
        return num_gpus, cache_tokens, memory.kv_bytes_per_token / num_gpus

    @cached_property
    def _expert_parameters(self) -> int:
        """The weights of the routed experts, of which a token uses only some."""
        if not self._shape.sizes.active_experts:
            return 0
        inputs = self.run.inputs
        source = inputs.other_models[self.role].source if self.role else inputs.model_source
        weights = source.meta_model.named_parameters()
        return sum(weight.numel() for name, weight in weights if ".experts." in name)

    @property
    def _dense_parameters(self) -> int:
        """The weights that every token is multiplied with. The embeddings are only looked up."""
        shape = self._shape
        return shape.decoder_parameters + shape.embedding_table_parameters - self._expert_parameters

    @property
    def _share_of_experts(self) -> float:
        sizes = self._shape.sizes
        return sizes.active_experts / max(1, sizes.experts, sizes.active_experts)

    def _matmul_seconds(self, tokens: float, in_vllm: bool = False) -> float:
        """Return the time of a forward pass's matrix products. Outside vLLM, some kinds of experts compute in fp32."""
        is_fp32 = self._shape.experts.in_fp32 and not in_vllm
        expert_tflops = self.run.target.gpu.fp32_tflops if is_fp32 else self._peak_tflops
        expert_flops_per_second = _SHARE_OF_FLOPS * expert_tflops * 1e12
        experts = self._share_of_experts * self._expert_parameters / expert_flops_per_second
        return 2 * tokens * (self._dense_parameters / self._flops_per_second + experts)

    def _weight_read_seconds(self, batch: float) -> float:
        """Return the time in which a decode step reads the weights, including the experts that any token chooses."""
        dense_bytes = self._dense_parameters * self._shape.compute_dtype_bytes
        adapter = self.run.inputs.adapter
        if adapter and adapter.settings.quantize and not self._shape.uses_vllm:
            dense_bytes *= 2  # each layer is first written in the compute precision, and then read
        share_in_use: float = 1 - (1 - self._share_of_experts) ** batch
        shape = self._shape
        is_fp32 = shape.experts.in_fp32 and not shape.uses_vllm
        expert_bytes = self._expert_parameters * (FP32 if is_fp32 else shape.compute_dtype_bytes)
        if shape.experts.dequantized_at_once and not shape.uses_vllm:  # all experts are written, whether used or not
            share_in_use += 1
        return (dense_bytes + share_in_use * expert_bytes) / self._memory_bytes_per_second

    def _collective_seconds(self) -> tuple[float, float]:
        """Return the times of one all-gather of a model's weights, and of one reduce-scatter of its gradients."""
        shape = self._shape
        adapter = self.run.inputs.adapter
        gradient_bytes = FP32 * (shape.adapter_parameters or shape.parameters) if shape.trains else 0
        weight_bytes = gradient_bytes
        if not shape.trains or (adapter and not adapter.settings.quantize):  # 4-bit weights are not sharded
            weight_bytes += shape.parameters * shape.compute_dtype_bytes
        seconds_per_byte = (shape.num_ranks - 1) / shape.num_ranks / self._link_bytes_per_second
        return weight_bytes * seconds_per_byte, gradient_bytes * seconds_per_byte

    @property
    def _launch_seconds(self) -> float:
        run = self.run
        has_graphs = self._shape.uses_vllm or "CUDA graphs" in run.memory.capabilities.fast_path.describe(
            run.plan.config
        )
        return self._shape.sizes.layers * (_LAYER_SECONDS_WITH_GRAPHS if has_graphs else _LAYER_SECONDS_WITHOUT_GRAPHS)

    @property
    def _peak_tflops(self) -> float:
        gpu = self.run.target.gpu
        return gpu.bf16_tflops if gpu.bf16_tflops and self.run.inputs.hardware.precision == "bf16" else gpu.fp32_tflops

    @property
    def _flops_per_second(self) -> float:
        return _SHARE_OF_FLOPS * self._peak_tflops * 1e12

    @property
    def _memory_bytes_per_second(self) -> float:
        return _SHARE_OF_BANDWIDTH * self.run.target.gpu.memory_bandwidth * 1e9

    @property
    def _link_bandwidth(self) -> float:
        target = self.run.target
        return target.gpu.link_bandwidth if target.nodes_for(self.run.placement.ranks) == 1 else _NETWORK_GB_PER_SECOND

    @property
    def _link_bytes_per_second(self) -> float:
        return _SHARE_OF_BANDWIDTH * self._link_bandwidth * 1e9


def _rounded(seconds: float) -> float:
    """Keep three digits, so that the number does not look more exact than it is."""
    return float(f"{seconds:.3g}")
