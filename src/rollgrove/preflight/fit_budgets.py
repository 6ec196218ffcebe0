"""The budgets that make a run fit its memory. They divide the work, and never change it."""

from dataclasses import replace

from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.model.cuda.inputs import PAGE_TOKENS, pages_for
from rollgrove.model.hardware import Hardware
from rollgrove.plan.budgets import MAX_DECODE_ROWS, MemoryBudgets
from rollgrove.preflight.memory_estimate import MemoryEstimate
from rollgrove.utils.text import format_bytes

# Beyond these, more is hardly faster.
_GOOD_MICRO_BATCH = {"cpu": 1024, "cuda": 16384}
_GOOD_CACHE_BYTES = {"cpu": 2e9, "cuda": float("inf")}
_GOOD_ACTIVATION_CACHE_BYTES = 0.8e9
# The rest is for fragmentation, and for the estimate being wrong.
_USABLE = 0.85


def fit_budgets(
    config: Config, memory: MemoryEstimate, hardware: Hardware, saved: MemoryBudgets | None = None
) -> MemoryBudgets:
    """The config's budgets where it sets them, and fitted ones elsewhere.

    Budgets change float rounding, so a resumed run keeps its `saved` ones for as long as they fit.
    """
    workload, kind = memory.workload, hardware.device.type
    tokens, cache = config.train.micro_batch_tokens, config.rollout.cache_tokens
    recompute, offload = config.train.activation_checkpointing, config.train.offload
    if cache is not None and cache < workload.longest_sequence:
        raise InputError(
            f"rollout.cache_tokens is {cache:,}, too small for the longest prompt and one reply. "
            f"Set it to {workload.longest_sequence:,} or more, or leave it out."
        )
    reuse = config.train.reuse_tokens if memory.activation_cache_per_token else 0
    if saved is not None:
        recomputed = saved.activation_checkpointing if recompute is None else recompute
        offloaded = saved.offload if offload is None else offload
        kept = MemoryBudgets(
            tokens or saved.micro_batch_tokens,
            cache or saved.cache_tokens,
            recomputed,
            offloaded,
            saved.reuse_tokens if reuse is None else reuse,
        )
        if memory.peak(kept) <= hardware.free_bytes and kept.cache_tokens >= workload.longest_sequence:
            return kept

    room = _USABLE * hardware.free_bytes
    least = workload.longest_sequence
    can_offload = kind == "cuda" and memory.trains and memory.colocated and not memory.keeps_cache
    lean = MemoryBudgets(tokens or least, least, False, can_offload if offload is None else offload, reuse or 0)
    if memory.keeps_cache:  # cache and activations compete for the same memory
        half = (room - memory.learning(replace(lean, activation_checkpointing=True))) / 2
        lean = replace(lean, cache_tokens=cache or max(least, int(half // memory.cache_per_token)))
    lean = replace(lean, activation_checkpointing=memory.learning(lean) > room if recompute is None else recompute)
    if tokens is None:
        # A long prompt should be shared by replies of at least its own length.
        tokens = max(_GOOD_MICRO_BATCH[kind], least, min(2 * workload.longest_prompt, workload.group_tokens))
        while tokens > least and memory.peak(replace(lean, micro_batch_tokens=tokens)) > room:
            tokens = max(least, tokens * 3 // 4)

    def filled(offload: bool) -> MemoryBudgets:
        empty = replace(lean, micro_batch_tokens=tokens, cache_tokens=0, offload=offload)
        used = memory.peak(empty) if memory.keeps_cache else memory.sampling(empty)
        fits = int(min(room - used, _GOOD_CACHE_BYTES[kind]) // memory.cache_per_token)
        row = least * (3 if workload.multi_turn else 1)
        if memory.capabilities.cuda:  # its cache has whole pages
            fits -= fits % PAGE_TOKENS
            row = pages_for(least) * PAGE_TOKENS
        most = MAX_DECODE_ROWS[kind] * row
        return replace(empty, cache_tokens=cache or max(least, min(fits, most)))

    budgets = filled(lean.offload)
    if offload is None and can_offload:  # it costs two copies a step, so it must buy a much larger cache
        plain, wanted = filled(False), min(budgets.cache_tokens, memory.cache_demand)
        if memory.sampling(plain) <= room and plain.cache_tokens >= wanted / 2:
            budgets = plain
    if reuse is None:
        demand = workload.prompts_at_once * (
            workload.longest_prompt + config.rollout.samples_per_prompt * workload.max_new_tokens
        )
        fits = int(min(room - memory.peak(budgets), _GOOD_ACTIVATION_CACHE_BYTES) // memory.activation_cache_per_token)
        # Where it would hold little of a step, its memory would come on top of the usual activations.
        budgets = replace(budgets, reuse_tokens=min(fits, demand) if 2 * fits >= demand else 0)
    if memory.peak(budgets) > hardware.free_bytes:
        raise InputError(_too_large(config, memory, hardware, budgets))
    return budgets


def _too_large(config: Config, memory: MemoryEstimate, hardware: Hardware, budgets: MemoryBudgets) -> str:
    least, fixed = (
        memory.workload.longest_sequence,
        memory.resident + memory.compute_copy + memory.gradients,
    )
    fitted = config.changed(
        "train.micro_batch_tokens", "train.activation_", "train.offload", "train.reuse_", "rollout.cache_"
    )
    if fixed > hardware.free_bytes:
        cure = (
            f"Its weights and their training state take {format_bytes(fixed)}. Use a smaller model or a larger device"
        )
        cure += ", or model.lora" * (memory.trains and config.model.lora is None)
        cure += ", or split them with train.workers." if memory.trains and hardware.device.type == "cuda" else "."
    elif (
        fitted and memory.peak(MemoryBudgets(least, least, True, hardware.device.type == "cuda")) <= hardware.free_bytes
    ):
        cure = f"Leave out {fitted}, to have it fitted."
    elif memory.colocated and memory.replica > hardware.free_bytes / 4:
        cure = (
            f"The sampler's copy of the weights takes {format_bytes(memory.replica)}. Give the samplers devices of "
            "their own with rollout.workers, or use a smaller model."
        )
    else:
        cure = (
            f"A sequence can reach {least:,} tokens. Lower rollout.max_new_tokens or data.max_prompt_tokens, or use "
            "a smaller model."
        )
    return (
        f"model.path is {config.model.path}, which does not fit in memory: the run needs about "
        f"{format_bytes(memory.peak(budgets))}, and {hardware.device} has {format_bytes(hardware.free_bytes)} free. {cure}"
    )
