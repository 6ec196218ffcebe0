"""Cures: the smallest changes that make a run fit the target hardware.

A cure combines remedies of different kinds, such as more workers and LoRA. It is listed only if the run was planned
again with its settings and then fitted, and if it does not fit with a part of its remedies alone.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rollgrove.config import Config, load_config
from rollgrove.config.model import LoraConfig
from rollgrove.errors import InputError
from rollgrove.model.lora import DEFAULT_RANK, Adapter, find_adapter
from rollgrove.plan.gpus import TargetHardware
from rollgrove.plan.placement import Placement
from rollgrove.preflight.target.inputs import target_device
from rollgrove.preflight.target.run import TargetRun, size_on_target
from rollgrove.rewards.builtin.setup import kwargs_from_config, set_up_builtin

_SHORTEST_COMPLETION = 32
_MOST_GPUS_TO_SUGGEST = 1024
_BUDGET_KEYS = (
    "train.micro_batch_tokens",
    "train.activation_checkpointing",
    "train.offload",
    "rollout.cache_tokens",
)


@dataclass(frozen=True)
class Change:
    """One way to apply a remedy."""

    name: str
    settings: Mapping[str, object]
    target: TargetHardware | None = None
    """Other hardware, if the change needs it."""


@dataclass(frozen=True, eq=False)
class _Remedy:
    group: str
    """A cure has at most one remedy of a group."""
    changes: Sequence[Change]
    """The smallest change comes first."""
    smaller: "_Remedy | None" = None
    """A remedy that is always preferred to this one."""


@dataclass(frozen=True)
class Cure:
    changes: Sequence[Change]
    run: TargetRun = field(repr=False)
    """The run after the changes."""

    @property
    def name(self) -> str:
        return " and ".join(change.name for change in self.changes)

    @property
    def overrides(self) -> list[str]:
        return _as_overrides(self.changes)

    @property
    def arguments(self) -> list[str]:
        """What to add to the command line."""
        needs_other_hardware = any(change.target for change in self.changes)
        return [*self.overrides, "--hardware", self.run.target.argument] if needs_other_hardware else self.overrides

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "overrides": self.overrides,
            "hardware": self.run.target.argument,
            "memory_needed": self.run.peak_bytes,
            "tight": self.run.is_tight,
        }


def find_cures(run: TargetRun) -> list[Cure]:
    """Return the cures for a run that does not fit. Those on the same hardware come first."""
    planner = _Planner(run)
    remedies = _remedies(run)
    found: list[list[_Remedy]] = []
    cures: list[Cure] = []
    for size in range(1, len(remedies) + 1):
        for combination in map(list, itertools.combinations(remedies, size)):
            has_one_per_group = len({remedy.group for remedy in combination}) == size
            if not has_one_per_group or any(_makes_needless(smaller, combination) for smaller in found):
                continue
            new_cures = planner.smallest_cures(combination)
            if new_cures:
                found.append(combination)
                cures += new_cures

    on_same_hardware = [cure for cure in cures if cure.run.target == run.target]
    return [*on_same_hardware, *(cure for cure in cures if cure.run.target != run.target)]


def fits_with(run: TargetRun, settings: Mapping[str, object]) -> bool:
    """Return whether the run still fits its target with these settings."""
    return _Planner(run).try_changes([Change("", settings)]) is not None


def _makes_needless(smaller: Sequence[_Remedy], combination: Sequence[_Remedy]) -> bool:
    """Return whether the remedies `smaller`, which cure the run, ask for less than `combination` does."""
    return set(smaller) <= {*combination, *(remedy.smaller for remedy in combination)}


@dataclass
class _Planner:
    """Plans a run again with changed settings. The data is not read again, since no change affects it."""

    run: TargetRun

    def smallest_cures(self, remedies: Sequence[_Remedy]) -> list[Cure]:
        """Return the smallest use of these remedies that fits. If that is tight, add the smallest that is not."""
        fitting = self._fitting_cures(remedies)
        smallest = next(fitting, None)
        if smallest is None:
            return []
        if not smallest.run.is_tight:
            return [smallest]
        with_room = (cure for cure in fitting if not cure.run.is_tight)
        return [smallest, *itertools.islice(with_room, 1)]

    def _fitting_cures(self, remedies: Sequence[_Remedy]) -> Iterator[Cure]:
        """Yield each combination of the remedies' changes that fits, in the order of the last remedy's changes."""
        *others, last = remedies
        combinations = list(itertools.product(*(remedy.changes for remedy in others)))
        if last.group == "length":  # what doesn't fit with the shortest completions needs no further tries
            combinations = [changes for changes in combinations if self.try_changes([*changes, last.changes[-1]])]
        for last_change, changes in itertools.product(last.changes, combinations):
            cure = self.try_changes([*changes, last_change])
            if cure:
                yield cure

    def try_changes(self, changes: Sequence[Change]) -> Cure | None:
        """Return the changed run as a cure, or None if it does not fit."""
        target = next((change.target for change in changes if change.target), self.run.target)
        with contextlib.suppress(InputError):  # the change contradicts another setting
            config = load_config(self.run.plan.config, _as_overrides(changes))
            if Placement(config).num_devices > target.count or not self._rewards_accept(config):
                return None
            adapter = replace(self._adapter, settings=config.model.lora) if config.model.lora else None
            hardware = target_device(config, target)
            tasks = [replace(task, config=config.for_task(task.name)) for task in self.run.inputs.tasks]
            inputs = replace(self.run.inputs, config=config, hardware=hardware, adapter=adapter, tasks=tasks)
            run = size_on_target(inputs, target)
            if run.fits:
                return Cure(changes, run)
        return None

    @cached_property
    def _adapter(self) -> Adapter:
        """The run's own adapter, or the one that a cure adds. Its shapes are the same for a 4-bit base model."""
        source = self.run.inputs.model_source
        return self.run.inputs.adapter or find_adapter(LoraConfig(rank=DEFAULT_RANK), source.meta_model, source.path)

    def _rewards_accept(self, config: Config) -> bool:
        """Return whether the rewards that read a setting, as `overlong` reads the length limit, accept its value."""
        for name, reward in ((task.name, reward) for task in self.run.inputs.tasks for reward in task.rewards):
            changed_kwargs = kwargs_from_config(reward.function, config.for_task(name))
            if changed_kwargs:
                try:
                    set_up_builtin(reward.function, {**reward.parameters.kwargs, **changed_kwargs})
                except ValueError:
                    return False
        return True


def _remedies(run: TargetRun) -> list[_Remedy]:
    """Return the remedies that apply. Those that keep the experiment the same come first."""
    config = run.plan.config
    target = run.target
    remedies = []

    set_budgets = [key for key in _BUDGET_KEYS if config.flat()[key] is not None]
    remedies.append(_Remedy("budgets", [Change("automatic memory settings", dict.fromkeys(set_budgets, "null"))]))
    if config.model.precision == "fp32" and target.gpu.bf16_tflops:
        remedies.append(_Remedy("precision", [Change("bf16", {"model.precision": "bf16"})]))

    on_target = _Remedy("workers", _placements_on_target(run))
    # A config with too many workers may well be meant for a larger machine, so both are listed for it.
    on_more_gpus = _Remedy("workers", _placements_on_more_gpus(run), on_target if run.has_enough_gpus else None)
    remedies += [on_target, on_more_gpus]

    lora = config.model.lora
    add_lora = {} if lora else {"model.lora.rank": DEFAULT_RANK}
    remedies.append(_Remedy("weights", [Change("LoRA", add_lora)]))
    if not (lora and lora.quantize):
        name = "4 bits (QLoRA)" if lora else "LoRA in 4 bits (QLoRA)"
        remedies.append(_Remedy("weights", [Change(name, {**add_lora, "model.lora.quantize": "true"})]))

    remedies += [_Remedy("length", _shorter_completions(run)), _Remedy("length", _shorter_rows(run))]
    return [remedy for remedy in remedies if any(change.settings or change.target for change in remedy.changes)]


def _shorter_completions(run: TargetRun) -> list[Change]:
    sampled = [task for task in run.inputs.tasks if task.config.samples_completions]
    limits = {task.name: task.config.rollout.max_new_tokens for task in sampled}
    return _lower_limits("shorter completions", "rollout.max_new_tokens", limits)


def _shorter_rows(run: TargetRun) -> list[Change]:
    """Return lower limits for SFT's sequences. None is below a dataset's mean length, which could leave it empty."""
    tasks = run.inputs.tasks
    if not run.plan.config.is_sft or any(task.config.data.overlong == "refuse" for task in tasks):
        return []
    datasets = [dataset for task in tasks for dataset in task.datasets if dataset.num_demonstrations]
    shortest = max(dataset.demonstration_tokens / dataset.num_demonstrations for dataset in datasets)
    limits = {task.name: max(dataset.longest_demonstration for dataset in task.datasets) for task in tasks}
    return _lower_limits("leaving out the longest rows", "data.max_sequence_tokens", limits, shortest)


def _lower_limits(name: str, key: str, limits: Mapping[str | None, int], shortest: float = 0) -> list[Change]:
    """Return a change for each shorter length. It sets `key` in the tasks whose limit is above that length."""
    keys = {task: f"tasks.{task}.{key}" if task else key for task in limits}
    lengths = [length for length in _shorter_lengths(max(limits.values(), default=0)) if length >= shortest]
    return [Change(name, {keys[task]: length for task in limits if limits[task] > length}) for length in lengths]


def _shorter_lengths(length: int) -> list[int]:
    """Return the round lengths below `length`, longest first: ..., 1536, 1024, 768, 512, ..."""
    powers_of_two = [2**exponent for exponent in range(length.bit_length())]
    lengths = [*powers_of_two, *(power * 3 // 2 for power in powers_of_two)]
    return sorted((each for each in lengths if _SHORTEST_COMPLETION <= each < length), reverse=True)


def _placements_on_target(run: TargetRun) -> list[Change]:
    """Return other placements on the target's GPUs, beginning with the number of GPUs that is nearest to the run's."""
    now = run.placement.num_devices
    counts = [count for count in _gpu_counts(run.target, run.target.count) if count >= now]
    if not run.has_enough_gpus:
        counts = [run.target.count]
    # One process can need less than two ranks, since it shares a LoRA model's frozen weights with its sampler.
    if now > 1 and 1 not in counts:
        counts.append(1)
    changes = [change for count in counts for change in _placements(run, count) if change.settings]
    return sorted(changes, key=_changes_the_engine)


def _placements_on_more_gpus(run: TargetRun) -> list[Change]:
    """Return placements on more GPUs of the same kind: the run's own if it has too many workers, then larger ones."""
    target = run.target
    now = run.placement.num_devices
    changes = []
    if not run.has_enough_gpus:
        count = now if now <= target.gpus_per_node else target.nodes_for(now) * target.gpus_per_node
        changes.append(Change("more GPUs", {}, replace(target, count=count)))
    for count in _gpu_counts(target, _MOST_GPUS_TO_SUGGEST):
        if count > target.count and count >= now:
            larger = replace(target, count=count)
            changes += [Change("more GPUs", change.settings, larger) for change in _placements(run, count)]
    return sorted(changes, key=_changes_the_engine)


def _changes_the_engine(change: Change) -> bool:
    return "rollout.engine" in change.settings


def _gpu_counts(target: TargetHardware, most: int) -> list[int]:
    """Return each count within one node, then 2, 4, 8, ... whole nodes, and `most` if that is the target's own."""
    counts = {*range(1, target.gpus_per_node + 1), target.count}
    counts.update(target.gpus_per_node * 2**exponent for exponent in range(most.bit_length()))
    return sorted(count for count in counts if count <= most)


def _placements(run: TargetRun, num_gpus: int) -> Iterator[Change]:
    """Yield the changes that spread the run over exactly `num_gpus` GPUs. Each has only the settings that differ."""
    config = run.plan.config
    current = config.flat()
    for settings in _placement_settings(run, num_gpus):
        differing = {key: value for key, value in settings.items() if value != current[key]}
        if ":" in config.model.device and num_gpus > 1:
            differing["model.device"] = "cuda"
        name = "more workers" if num_gpus > run.placement.num_devices else "fewer workers"
        if num_gpus == run.placement.num_devices:
            name = "another placement"
        yield Change(name, differing)


def _placement_settings(run: TargetRun, num_gpus: int) -> Iterator[dict[str, object]]:
    placement = run.placement
    if placement.uses_vllm and not placement.starts_servers:
        yield {"train.workers": num_gpus}
        return
    if not placement.uses_vllm:
        yield from _divisions(placement, num_gpus, gpus_per_sampler=1)
    if num_gpus > run.target.gpus_per_node:  # rollgrove starts vLLM servers only in a run on one machine
        return

    # Only vLLM can split a sampler's weights over several GPUs.
    sizes = [placement.config.vllm.tensor_parallel, 1] if placement.uses_vllm else []
    for size in dict.fromkeys([*sizes, 2, 4, 8]):
        if size <= num_gpus and run.memory.compute.run.sizes.heads % size == 0:
            for division in _divisions(placement, num_gpus, gpus_per_sampler=size):
                yield {**division, "rollout.engine": "vllm", "vllm.tensor_parallel": size}


def _divisions(placement: Placement, num_gpus: int, gpus_per_sampler: int) -> Iterator[dict[str, object]]:
    """Yield ways to divide the GPUs between ranks and samplers, beginning with the run's own number of samplers."""
    most_samplers = num_gpus // gpus_per_sampler
    own = placement.config.rollout.workers
    dedicated = [max(1, most_samplers // share) for share in (2, 4, 8)]
    for num_samplers in dict.fromkeys([own, *dedicated, 1, 0]):
        num_ranks = num_gpus - num_samplers * gpus_per_sampler
        if num_ranks > 0:
            yield {"train.workers": num_ranks, "rollout.workers": num_samplers}


def _as_overrides(changes: Sequence[Change]) -> list[str]:
    return [f"{key}={value}" for change in changes for key, value in change.settings.items()]
