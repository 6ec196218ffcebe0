"""Choosing the memory budgets that make a run fit its device. They divide the work, and never change the gradient.

The budgets (`MemoryBudgets`) are the memory settings: `train.micro_batch_tokens`, `rollout.cache_tokens`, activation
checkpointing and offloading. `DeviceTuning` has the device-specific performance settings that limit them.
"""

import math
from dataclasses import dataclass, replace

from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.model.device import DeviceTuning, device_tuning
from rollgrove.model.hardware import Hardware
from rollgrove.model.loading.other_models import KEYS
from rollgrove.plan.budgets import MemoryBudgets
from rollgrove.preflight.memory_estimate import MemoryEstimate
from rollgrove.utils.text import format_bytes

# Training can reuse activations kept from sampling (`train.reuse_tokens`). Keeping more bytes is hardly faster.
_MAX_REUSE_BYTES = 0.8e9
# The rest of the free memory is left for fragmentation, and for errors in the estimate.
USABLE_FRACTION = 0.85


def fit_budgets(
    config: Config, memory: MemoryEstimate, hardware: Hardware, saved: MemoryBudgets | None = None
) -> MemoryBudgets:
    """Return the result of `choose_budgets`. Raise `InputError` if the run does not fit with it."""
    budgets = choose_budgets(config, memory, hardware, saved)
    if memory.peak(budgets) > hardware.free_bytes:
        raise InputError(
            f"model.path is {config.model.path}, which does not fit in memory: the run needs about "
            f"{format_bytes(memory.peak(budgets))}, and {hardware.device} has {format_bytes(hardware.free_bytes)} "
            f"free. {_advice(config, memory, hardware)}"
        )
    return budgets


def choose_budgets(
    config: Config, memory: MemoryEstimate, hardware: Hardware, saved: MemoryBudgets | None = None
) -> MemoryBudgets:
    """Return the budgets that the config sets, and fitted values for the others. If none fit, these are the smallest.

    Budgets change float rounding, so a resumed run keeps its `saved` budgets for as long as they fit.
    """
    longest_sequence = memory.workload.longest_sequence
    cache_tokens = config.rollout.cache_tokens
    if cache_tokens is not None and cache_tokens < longest_sequence:
        raise InputError(
            f"rollout.cache_tokens is {cache_tokens:,}, too small for the longest prompt and one completion. "
            f"Set it to {longest_sequence:,} or more, or leave it out."
        )

    fitter = _BudgetFitter(config, memory, device_tuning(hardware.device), USABLE_FRACTION * hardware.free_bytes)
    if saved is not None:
        budgets = fitter.with_config_values(saved)
        if memory.peak(budgets) <= hardware.free_bytes and (
            budgets.cache_tokens >= longest_sequence or not memory.samples
        ):
            return budgets
    return fitter.fit()


@dataclass(frozen=True)
class _BudgetFitter:
    config: Config
    memory: MemoryEstimate
    tuning: DeviceTuning
    usable_bytes: float

    @property
    def _min_tokens(self) -> int:
        """A micro-batch and the KV cache must each hold the longest sequence."""
        return self.memory.workload.longest_sequence

    def with_config_values(self, budgets: MemoryBudgets) -> MemoryBudgets:
        """Return `budgets`, with each value that the config sets in place of its own."""
        train = self.config.train
        values = {
            "micro_batch_tokens": train.micro_batch_tokens,
            "cache_tokens": self.config.rollout.cache_tokens,
            "activation_checkpointing": train.activation_checkpointing,
            "offload": train.offload,
            "reuse_tokens": train.reuse_tokens if self.memory.compute.reuse_bytes_per_token else 0,
        }
        return replace(budgets, **{name: value for name, value in values.items() if value is not None})  # type: ignore[arg-type]

    def fit(self) -> MemoryBudgets:
        """Start from the smallest budgets, and raise them one after another."""
        memory = self.memory
        train = self.config.train
        can_offload = self.tuning.can_offload and memory.trains and memory.colocated and not memory.keeps_kv_cache
        can_offload &= memory.samples
        budgets = self.with_config_values(MemoryBudgets(self._min_tokens, self._min_tokens, False, can_offload))
        budgets = replace(budgets, cache_tokens=self._min_tokens)

        if memory.keeps_kv_cache:  # the KV cache and the activations compete for the same memory, and each gets half
            unused_bytes = self.usable_bytes - memory.learning(replace(budgets, activation_checkpointing=True))
            half = max(self._min_tokens, int(unused_bytes / 2 // memory.kv_bytes_per_token))
            budgets = replace(budgets, cache_tokens=self.config.rollout.cache_tokens or half)
        if train.activation_checkpointing is None:
            budgets = replace(budgets, activation_checkpointing=memory.learning(budgets) > self.usable_bytes)
        if train.micro_batch_tokens is None:
            budgets = self._with_largest_micro_batch(budgets)
        budgets = self._with_largest_kv_cache(budgets)
        if train.offload is None and can_offload:
            budgets = self._without_needless_offload(budgets)
        if train.reuse_tokens is None and memory.compute.reuse_bytes_per_token and not memory.demonstrations:
            budgets = self._with_activation_reuse(budgets)
        return budgets

    def _with_largest_micro_batch(self, budgets: MemoryBudgets) -> MemoryBudgets:
        workload = self.memory.learner_workload
        # A long prompt should be shared by completions that are together at least as long as the prompt.
        tokens_for_sharing = min(2 * workload.longest_prompt, workload.group_tokens)
        if self.memory.demonstrations:  # Any of a step's rows may share a prefix, such as a system prompt.
            tokens_for_sharing = min(2 * workload.longest_prompt, workload.prompts_at_once * workload.group_tokens)
        tokens = max(self.tuning.target_micro_batch_tokens, self._min_tokens, tokens_for_sharing)
        while tokens > self._min_tokens:
            if self.memory.peak(replace(budgets, micro_batch_tokens=tokens)) <= self.usable_bytes:
                break
            tokens = max(self._min_tokens, tokens * 3 // 4)
        return replace(budgets, micro_batch_tokens=tokens)

    def _with_largest_kv_cache(self, budgets: MemoryBudgets) -> MemoryBudgets:
        if not self.memory.samples:
            return replace(budgets, cache_tokens=0)
        if self.config.rollout.cache_tokens:
            return replace(budgets, cache_tokens=self.config.rollout.cache_tokens)
        memory = self.memory
        without_cache = replace(budgets, cache_tokens=0)
        used_bytes = memory.peak(without_cache) if memory.keeps_kv_cache else memory.sampling(without_cache)
        cache_bytes = min(self.usable_bytes - used_bytes, self.tuning.max_kv_cache_bytes)
        tokens = math.floor(cache_bytes // memory.kv_bytes_per_token)
        tokens -= tokens % memory.compute.kv_cache_granularity
        tokens = min(tokens, self.tuning.max_decode_batch_size * memory.compute.kv_tokens_per_sample)
        return replace(budgets, cache_tokens=max(self._min_tokens, tokens))

    def _without_needless_offload(self, offloaded: MemoryBudgets) -> MemoryBudgets:
        """Offloading costs two copies in each step, so it is only kept if it at least doubles the useful KV cache.

        SFT samples only in its evaluations, so it offloads only if they don't fit otherwise.
        """
        not_offloaded = self._with_largest_kv_cache(replace(offloaded, offload=False))
        useful_tokens = min(offloaded.cache_tokens, self.memory.compute.kv_cache_demand)
        has_enough_cache = self.memory.demonstrations or not_offloaded.cache_tokens >= useful_tokens / 2
        if self.memory.sampling(not_offloaded) <= self.usable_bytes and has_enough_cache:
            return not_offloaded
        return offloaded

    def _with_activation_reuse(self, budgets: MemoryBudgets) -> MemoryBudgets:
        workload = self.memory.workload
        group_tokens = workload.longest_prompt + self.config.rollout.samples_per_prompt * workload.max_new_tokens
        step_tokens = workload.prompts_at_once * group_tokens
        reuse_bytes = min(self.usable_bytes - self.memory.peak(budgets), _MAX_REUSE_BYTES)
        tokens = int(reuse_bytes // self.memory.compute.reuse_bytes_per_token)
        # Keeping activations for less than half of a step's tokens would save little time, and still take memory.
        if 2 * tokens < step_tokens:
            return budgets
        return replace(budgets, reuse_tokens=min(tokens, step_tokens))


def _advice(config: Config, memory: MemoryEstimate, hardware: Hardware) -> str:
    """Return what the user can do about a run that does not fit."""
    tuning = device_tuning(hardware.device)
    if memory.training_state > hardware.free_bytes:
        shares = "".join(
            f", with {format_bytes(other.weights_and_optimizer)} for {KEYS[role]}"
            for role, other in memory.other_models.items()
        )
        advice = (
            f"Its weights and their training state take {format_bytes(memory.training_state)}{shares}. Use a smaller "
            "model or a larger device"
        )
        if memory.trains and config.model.lora is None:
            advice += ", or model.lora"
        if memory.trains and hardware.device.type != "cpu":
            advice += ", or split them with train.workers"
        return f"{advice}."

    longest_sequence = memory.workload.longest_sequence
    smallest = MemoryBudgets(longest_sequence, longest_sequence, True, offload=tuning.can_offload)
    budget_keys = config.changed(
        "train.micro_batch_tokens", "train.activation_", "train.offload", "train.reuse_", "rollout.cache_"
    )
    if budget_keys and memory.peak(smallest) <= hardware.free_bytes:
        return f"Leave out {budget_keys}, so that rollgrove can choose a value that fits."
    if memory.colocated and memory.sampler_replica > hardware.free_bytes / 4:
        return (
            f"The sampler's copy of the weights takes {format_bytes(memory.sampler_replica)}. Give the samplers "
            "devices of their own with rollout.workers, or use a smaller model."
        )
    limits = "rollout.max_new_tokens or data.max_prompt_tokens"
    if memory.demonstrations and memory.demonstrations.longest_sequence == longest_sequence:
        limits = "data.max_sequence_tokens, which leaves out the longer rows"
    return f"A sequence can reach {longest_sequence:,} tokens. Lower {limits}, or use a smaller model."
