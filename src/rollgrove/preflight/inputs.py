"""Loading a config's functions, model files and data, and checking them against each other. No weights are read.

The extractor is the function that finds a completion's final answer, for majority voting. The placement says which
processes and devices the learner and the samplers use. A notice is an informational line that is printed before a run.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from rollgrove.algorithms.algorithm import Algorithm, load_algorithm
from rollgrove.cluster.session import caller_is_connected, join_ray, require_ray
from rollgrove.config import Config
from rollgrove.config.yaml_text import escape_notices
from rollgrove.data.dataset import PromptDataset
from rollgrove.episodes.chat_format import ChatFormat
from rollgrove.episodes.loading import load_environment, load_tools
from rollgrove.episodes.runner import EpisodeSetup
from rollgrove.errors import InputError
from rollgrove.model.capabilities import expected_capabilities
from rollgrove.model.hardware import Hardware, find_hardware, visible_gpus
from rollgrove.model.loading.find import find_model
from rollgrove.model.loading.source import ModelSource
from rollgrove.model.lora import Adapter, find_adapter
from rollgrove.plan.budgets import Workload
from rollgrove.plan.placement import Placement
from rollgrove.preflight.data_sources import open_data_sources, reward_answer_usage, ttrl_label_usage
from rollgrove.preflight.earlier_runs import EarlierRun, find_earlier_runs
from rollgrove.preflight.memory_estimate import MemoryEstimate, estimate_memory
from rollgrove.preflight.prompt_setup import set_up_prompts
from rollgrove.preflight.user_objects import UserObjects
from rollgrove.rewards.functions import AnswerExtractor, LoadedFunction, load_extractor, load_rewards
from rollgrove.rewards.signature_checks import signature_notices


@dataclass(frozen=True)
class RunInputs:
    """Everything that a config refers to, loaded and checked."""

    config: Config
    model_source: ModelSource
    adapter: Adapter | None
    algorithm: Algorithm | None
    """The advantage estimator and the loss, or None in an evaluation."""
    hardware: Hardware
    rewards: list[LoadedFunction]
    extractor: AnswerExtractor | None
    episodes: EpisodeSetup | None
    train_dataset: PromptDataset | None
    eval_datasets: list[PromptDataset]
    notices: list[str]
    earlier_runs: list[EarlierRun]
    """The stored runs that this one may continue."""

    @property
    def trained_parameters(self) -> int:
        return self.adapter.parameters if self.adapter else self.model_source.parameters

    def estimate_memory(self, prompts_at_once: int, samples_per_prompt: int) -> MemoryEstimate:
        """Estimate the memory for this many training prompts and samples at a time. Both are 0 in an evaluation."""
        config = self.config
        num_eval_prompts = sum(map(len, self.eval_datasets))
        if num_eval_prompts:
            samples_per_prompt = max(samples_per_prompt, config.eval.samples_per_prompt)
        longest_prompt = max(dataset.longest for dataset in (self.train_dataset, *self.eval_datasets) if dataset)
        if self.episodes:
            longest_prompt += self.episodes.max_added_prompt_tokens
        workload = Workload(
            longest_prompt=longest_prompt,
            max_new_tokens=config.rollout.max_new_tokens,
            samples_per_prompt=samples_per_prompt,
            prompts_at_once=max(prompts_at_once, num_eval_prompts),
            multi_turn=self.episodes is not None,
        )
        _check_context_length(workload, self.model_source.context_length)
        return estimate_memory(
            self.model_source.config,
            self.model_source.parameters,
            workload,
            self.hardware,
            trains=self.train_dataset is not None,
            reference=self.algorithm is not None and self.algorithm.needs_reference_model,
            capabilities=expected_capabilities(self.model_source.meta_model, self.hardware, workload.longest_sequence),
            adapter=self.adapter.parameters if self.adapter else 0,
            adapter_trains_embeddings=self.adapter is not None and self.adapter.trains_embeddings,
            quantized=self.adapter is not None and self.adapter.settings.quantize,
            placement=Placement(config) if self.train_dataset else None,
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
    sources = open_data_sources(config, user_objects, notices.setdefault, training=training)
    columns = sources[0].peek_columns()

    rewards = load_rewards(config, user_objects.functions, columns)
    for reward, entry in zip(rewards, config.reward.functions, strict=True):
        if not entry.arguments:
            notices.update(dict.fromkeys(signature_notices(reward)))
    extractor = load_extractor(config, rewards, user_objects.functions, columns)
    tools = load_tools(config, user_objects.functions)
    environment = load_environment(config, user_objects.functions)
    if environment:
        notices.update(dict.fromkeys(environment.notices))
    notices.update(dict.fromkeys(escape_notices(config.flat())))
    algorithm = load_algorithm(config.algorithm, config.teacher) if training else None

    if hardware is None:
        hardware = _worker_hardware(Placement(config)) if training else find_hardware(config.model)
    if model_source is None:
        model_source = find_model(config.model, user_objects.model, user_objects.tokenizer)
    eos_ids = model_source.stop_ids
    model_source = model_source.for_chat(config)
    adapter = None
    if config.model.lora:
        adapter = find_adapter(config.model.lora, model_source.meta_model, model_source.path)
        notices.update(dict.fromkeys(adapter.notices if training else ()))

    earlier_runs = find_earlier_runs(config, run)
    schemas = [tool.schema for tool in tools]
    prompt_setup = set_up_prompts(config, model_source, schemas, earlier_runs, user_objects, notices.setdefault)
    renderer = prompt_setup.renderer
    episodes = None
    if config.episode.active:
        chat_format = ChatFormat(model_source.tokenizer, renderer, model_source.stop_ids, model_source.end_of_turn_text)
        episodes = EpisodeSetup(config.episode, chat_format, tools, environment)
        chat_format.check(tools)
    if tools and not renderer.describes_tools:
        notices.setdefault(
            "the model's chat template has no support for tools, so each prompt's first message describes them."
        )
    if environment and not any({"environment_reward", "environment"} & reward.parameters.inputs for reward in rewards):
        notices.setdefault(
            "the environment's own rewards are not used. To use them, add environment to reward.functions."
        )

    environment_reads_answer = environment is not None and "answer" in environment.reset_inputs
    datasets = []
    for source in sources:
        if config.ttrl and extractor and source.key == "data.train":
            answer_usage = ttrl_label_usage(extractor)
        else:
            answer_usage = reward_answer_usage(rewards, extractor, environment_reads_answer)
        dataset = source.build(prompt_setup, answer_usage, notices.setdefault)
        datasets.append(dataset)
        marker = renderer.leading_special_token(dataset[0].text)
        if marker:
            notices.setdefault(
                f"the first prompt of {source.key} already has the chat template's {marker}. The template is applied "
                "again; to prevent that, set data.chat_template=false."
            )
    if not renderer.uses_chat_template:
        model_source = model_source.for_templated_text(datasets[0][0].tokens)
    notices.update(dict.fromkeys(_stop_notices(config, model_source, eos_ids)))

    return RunInputs(
        config=config,
        model_source=model_source,
        adapter=adapter,
        algorithm=algorithm,
        hardware=hardware,
        rewards=rewards,
        extractor=extractor,
        episodes=episodes,
        train_dataset=datasets[0] if training else None,
        eval_datasets=datasets[1:] if training else datasets,
        notices=list(notices),
        earlier_runs=earlier_runs,
    )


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


def _check_context_length(workload: Workload, context_length: int | None) -> None:
    if context_length is None or workload.longest_sequence <= context_length:
        return
    max_new_tokens = context_length - workload.longest_prompt
    advice = f"Set it to {max_new_tokens:,} or less, or lower" if max_new_tokens > 0 else "Lower it and"
    raise InputError(
        f"rollout.max_new_tokens is {workload.max_new_tokens:,} and the longest prompt has "
        f"{workload.longest_prompt:,} tokens, but the model has only {context_length:,} positions. {advice} "
        "data.max_prompt_tokens."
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
