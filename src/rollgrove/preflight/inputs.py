"""Loading a config's functions, model files and data, and checking them against each other. No weights are read.

The placement says which processes and devices the learner and the samplers use. A notice is an informational line that
is printed before a run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rollgrove.algorithms.algorithm import Algorithm, load_algorithm
from rollgrove.algorithms.reward_parts import check_gdpo_functions
from rollgrove.cluster.session import caller_is_connected, join_ray, require_ray
from rollgrove.config import Config
from rollgrove.config.yaml_text import escape_notices
from rollgrove.data.dataset import PromptDataset
from rollgrove.data.mix import MixedDataset
from rollgrove.episodes.setup import EpisodeSetup
from rollgrove.errors import InputError
from rollgrove.model.capabilities import expected_capabilities
from rollgrove.model.experts.counts import ExpertWeights
from rollgrove.model.hardware import Hardware, find_hardware, visible_gpus
from rollgrove.model.loading.find import find_model
from rollgrove.model.loading.other_models import OtherModel, Role
from rollgrove.model.loading.source import ModelSource
from rollgrove.model.lora import Adapter, find_adapter
from rollgrove.model.vision.sizes import TowerSizes
from rollgrove.orchestrator.evaluation import combined_id, comparison_id
from rollgrove.plan.budgets import Workload
from rollgrove.plan.placement import Placement
from rollgrove.plan.training_plan import Plan
from rollgrove.preflight.agent_setup import agent_lengths
from rollgrove.preflight.earlier_runs import EarlierRun, find_earlier_runs
from rollgrove.preflight.image_setup import RunImages, model_image_notices
from rollgrove.preflight.memory_estimate import MemoryEstimate, estimate_memory
from rollgrove.preflight.routing import check_routing_replay
from rollgrove.preflight.sandbox import check_sandbox
from rollgrove.preflight.task_inputs import TaskInputs, TaskLoader, naming_task
from rollgrove.preflight.user_objects import UserObjects
from rollgrove.utils.thinking import ThinkingFormat


@dataclass(frozen=True)
class RunInputs:
    """Everything that a config refers to, loaded and checked."""

    config: Config
    model_source: ModelSource
    adapter: Adapter | None
    algorithm: Algorithm | None
    """The advantage estimator and the loss, or None in an evaluation."""
    hardware: Hardware
    tasks: list[TaskInputs]
    """A config without `tasks` has one. An evaluation has only those with eval data."""
    train_dataset: PromptDataset | None
    """The training prompts of all tasks."""
    notices: list[str]
    earlier_runs: list[EarlierRun]
    """The stored runs that this one may continue."""
    other_models: Mapping[Role, OtherModel] = field(default_factory=dict)
    """The teacher, KL reference and critic that the config names. `with_other_models` adds them, for training only."""

    @property
    def eval_datasets(self) -> list[PromptDataset]:
        return [dataset for task in self.tasks for dataset in task.eval_datasets]

    @property
    def episodes_by_task(self) -> dict[str | None, EpisodeSetup]:
        return {task.name: task.episodes for task in self.tasks if task.episodes}

    @property
    def comparison_id(self) -> int:
        """The metric `eval/test_id` that this run's evaluations have."""
        tasks = [task for task in self.tasks if task.eval_datasets]
        return combined_id({task.name: comparison_id(task.config, task.eval_datasets, task.rewards) for task in tasks})

    @property
    def trained_parameters(self) -> int:
        if self.adapter:
            return self.adapter.parameters
        tower = self._tower
        return self.model_source.parameters - tower.parameters + tower.trained_parameters

    @property
    def _tower(self) -> TowerSizes:
        return TowerSizes.of(self.model_source.meta_model, self.config.model.train_vision, self.most_image_tokens)

    @property
    def most_image_tokens(self) -> int:
        """The most placeholder tokens of images in one row of the data."""
        datasets = [*self.eval_datasets, *(task.train_dataset for task in self.tasks if task.train_dataset)]
        return max((dataset.images.most_tokens for dataset in datasets), default=0)

    def plan(self) -> Plan:
        """Return the plan of a new run on this training data."""
        sizes = tuple(len(task.train_dataset or ()) for task in self.tasks)
        return Plan(self.config, sum(sizes), task_sizes=sizes if self.config.tasks else ())

    def estimate_memory(self, prompts_at_once: int, samples_per_prompt: int) -> MemoryEstimate:
        """Estimate the memory for this many training prompts and samples at a time. Both are 0 in an evaluation."""
        config = self.config
        demonstrations = self._demonstration_workload(prompts_at_once) if config.is_sft else None
        if demonstrations:  # Only the evaluations sample.
            workload = self._sampling_workload(0, 0, demonstrations.longest_sequence)
        else:
            workload = self._sampling_workload(prompts_at_once, samples_per_prompt)
        return self._estimate_memory(
            workload,
            trains=self.train_dataset is not None,
            reference=self.algorithm is not None and self.algorithm.needs_reference_model,
            placement=Placement(config) if self.train_dataset else None,
            demonstrations=demonstrations,
        )

    def sampling_memory(self, workload: Workload) -> MemoryEstimate:
        """Estimate the memory without a learner. A model that takes many GPUs to train may still sample on one."""
        return self._estimate_memory(workload, trains=False)

    def _estimate_memory(self, workload: Workload, **options: Any) -> MemoryEstimate:
        return estimate_memory(
            self.model_source.config,
            self.model_source.parameters,
            workload,
            self.hardware,
            capabilities=expected_capabilities(self.model_source.meta_model, self.hardware, workload.longest_sequence),
            adapter=self.adapter.parameters if self.adapter else 0,
            adapter_trains_embeddings=self.adapter is not None and self.adapter.trains_embeddings,
            quantized=self.adapter is not None and self.adapter.settings.quantize,
            experts=ExpertWeights.of(self.model_source.meta_model, self.adapter),
            tower=self._tower,
            **options,
        )

    def _sampling_workload(self, prompts_at_once: int, samples_per_prompt: int, min_sequence: int = 0) -> Workload:
        """Return the limits of what the run samples. It has no prompts if nothing is sampled."""
        is_sft = self.config.is_sft
        tasks = [task for task in self.tasks if not is_sft or (task.rewards and task.eval_datasets)]
        num_eval_prompts = sum(len(dataset) for task in tasks for dataset in task.eval_datasets)
        if num_eval_prompts:
            samples_per_prompt = max(samples_per_prompt, self.config.eval.samples_per_prompt)
        lengths = [(1, 1)]
        for task in tasks:
            with naming_task(task.name):
                datasets = task.eval_datasets if is_sft else task.datasets
                lengths.append(_sampled_lengths(task, datasets, self.model_source.context_length))
        return Workload(
            longest_prompt=max(prompt for prompt, _ in lengths),
            max_new_tokens=max(completion for _, completion in lengths),
            samples_per_prompt=max(1, samples_per_prompt),
            prompts_at_once=max(prompts_at_once, num_eval_prompts),
            multi_turn=bool(self.episodes_by_task),
            sequence_limit=max(min_sequence, *map(sum, lengths)),
        )

    def _demonstration_workload(self, rows_per_step: int) -> Workload:
        """Return the limits of SFT's sequences, in a step or in the held-out loss. Each counts as one prompt."""
        datasets = [dataset for task in self.tasks for dataset in task.datasets]
        sequences_per_row = self.train_dataset.most_demonstrations if self.train_dataset else 0
        held_out = [dataset.num_demonstrations for dataset in self.eval_datasets]
        longest = 2
        for task in self.tasks:
            longest_of_task = max(dataset.longest_demonstration for dataset in task.datasets)
            # The data is not read again for a cure of `plan --hardware` that lowers this limit.
            longest = max(longest, min(longest_of_task, task.config.data.max_sequence_tokens or longest_of_task))
        longest_target = min(longest - 1, max(1, *(dataset.longest_target for dataset in datasets)))
        longest_prompt = min(longest - 1, max(dataset.longest for dataset in datasets))
        return Workload(
            # A later sequence of a row has the earlier turns in its prompt.
            longest_prompt=longest - 1 if sequences_per_row > 1 else longest_prompt,
            max_new_tokens=longest_target,
            samples_per_prompt=1,
            prompts_at_once=rows_per_step * sequences_per_row or max(1, *held_out),
            sequence_limit=longest,
        )


def load_inputs(
    config: Config,
    user_objects: UserObjects,
    *,
    training: bool,
    run: Path | None = None,
    hardware: Hardware | None = None,
    model_source: ModelSource | None = None,
) -> RunInputs:
    """Load and check everything but the weights. Quick checks come first, so that a typo is found before the data.

    `run` is the folder of the run that is evaluated, if any. A plan for another machine brings its own `hardware` and
    `model_source`.
    """
    notices: dict[str, None] = {}  # an ordered set
    loaders = []
    for name in config.task_names:
        task_config = config.for_task(name)
        if training or task_config.data.eval:
            with naming_task(name):
                loaders.append(TaskLoader(name, task_config, user_objects, notices.setdefault, training=training))
    notices.update(dict.fromkeys(escape_notices(config.flat())))
    algorithm = load_algorithm(config.algorithm, config.teacher) if training else None

    runs_here = hardware is None
    if hardware is None:
        hardware = _worker_hardware(Placement(config)) if training else find_hardware(config.model)
    if model_source is None:
        model_source = find_model(config.model, user_objects.model, user_objects.tokenizer)
    notices.update(dict.fromkeys(model_source.notices))
    eos_ids = model_source.stop_ids
    model_source = _for_chats(model_source, [loader.config for loader in loaders])
    if training:
        check_routing_replay(config, model_source.meta_model)
    adapter = None
    if config.model.lora:
        adapter = find_adapter(config.model.lora, model_source.meta_model, model_source.path, config.model.train_vision)
        notices.update(dict.fromkeys(adapter.notices if training else ()))

    earlier_runs = find_earlier_runs(config, run)
    images = RunImages(model_source, earlier_runs, resumes=training and run is None)
    tasks = []
    for loader in loaders:
        with naming_task(loader.name):
            task, uses_chat_template = loader.load_data(model_source, earlier_runs, images)
            if not uses_chat_template:
                model_source = model_source.for_templated_text(task.datasets[0][0].tokens)
        tasks.append(task)
    model_source = images.with_processor(model_source)
    for task in tasks:
        notices.update(dict.fromkeys(_stop_notices(task.config, model_source, eos_ids)))
    notices.update(dict.fromkeys(check_sandbox(tasks, runs_here=runs_here)))

    if training:
        weighted = [reward.name for task in tasks for reward in task.rewards if reward.weight]
        check_gdpo_functions(config.algorithm, dict.fromkeys(weighted))

    train_datasets = [task.train_dataset for task in tasks if task.train_dataset]
    notices.update(dict.fromkeys(model_image_notices(config, model_source, train_datasets)))
    if config.tasks and training:
        train_datasets = [MixedDataset(train_datasets)]
    return RunInputs(
        config=config,
        model_source=model_source,
        adapter=adapter,
        algorithm=algorithm,
        hardware=hardware,
        tasks=tasks,
        train_dataset=train_datasets[0] if training else None,
        notices=list(notices),
        earlier_runs=earlier_runs,
    )


def _for_chats(model_source: ModelSource, task_configs: Sequence[Config]) -> ModelSource:
    """Return the source with the ends of turn and the thinking formats of all tasks, which share one sampler."""
    thinking_formats: list[ThinkingFormat] = []
    for config in task_configs:
        model_source = model_source.for_chat(config)
        thinking_formats += [each for each in model_source.thinking_formats if each not in thinking_formats]
    return replace(model_source, thinking_formats=tuple(thinking_formats))


def _stop_notices(config: Config, model_source: ModelSource, eos_ids: frozenset[int]) -> list[str]:
    """Say where completions end, unless that is just at the model's EOS tokens, `eos_ids`."""
    markers = [str(model_source.tokenizer.decode([token])) for token in sorted(model_source.stop_ids - eos_ids)]
    if model_source.end_of_turn_text:
        markers.append(model_source.end_of_turn_text)
    if markers:
        return [
            f"the chat template ends a turn with {' or '.join(map(repr, markers))}, which is not one of the model's "
            "EOS tokens. Completions end there too."
        ]
    if not eos_ids and not config.rollout.stop:
        return ["the model has no end-of-text token, so every completion runs to the length limit. Set rollout.stop."]
    return []


def _sampled_lengths(
    task: TaskInputs, datasets: Sequence[PromptDataset], context_length: int | None
) -> tuple[int, int]:
    """Return the longest prompt and completion, in tokens. Raise if the model has too few positions for them."""
    max_new_tokens = task.config.rollout.max_new_tokens
    longest_prompt = max(dataset.longest for dataset in datasets)
    if task.episodes and task.episodes.agent_runner:
        return agent_lengths(task.episodes.agent_runner.max_context_tokens, max_new_tokens, longest_prompt)
    if task.episodes:
        longest_prompt += task.episodes.max_added_prompt_tokens
    if context_length is None or longest_prompt + max_new_tokens <= context_length:
        return longest_prompt, max_new_tokens
    room = context_length - longest_prompt
    advice = f"Set it to {room:,} or less, or lower" if room > 0 else "Lower it and"
    raise InputError(
        f"rollout.max_new_tokens is {max_new_tokens:,} and the longest prompt has {longest_prompt:,} tokens, but the "
        f"model has only {context_length:,} positions. {advice} data.max_prompt_tokens."
    )


def _worker_hardware(placement: Placement) -> Hardware:
    """Return the device of one worker, which may be on another machine."""
    placement.check(caller_is_connected())
    if placement.on_ray:
        require_ray(placement)
    if placement.on_ray and (placement.address or caller_is_connected()):
        with join_ray(placement.address):
            from rollgrove.cluster.resources import inspect_worker_hardware

            hardware = inspect_worker_hardware(placement)
    else:
        hardware = find_hardware(placement.config.model)
        if hardware.device.type == "cuda":
            placement.check_gpus(len(visible_gpus()))
    if hardware.device.type == "cpu":  # the workers may all share the memory of one machine
        return replace(hardware, free_bytes=hardware.free_bytes // placement.num_devices)
    return hardware
